import copy
import doctest

import numpy as np
import oracle
import pytest
import scipy.linalg
import scipy.signal
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from wiener_bert import WienerLoss, WienerSimilarityMetric, plot_filter
from wiener_bert.metric import loss, similarity, spectra, toeplitz

SHAPES = {1: (3, 6), 2: (2, 2, 3, 4), 3: (2, 2, 3, 2)}
CASES = [
    pytest.param(dim, options, id=f"{dim}d-{oracle.get_test_id(options)}")
    for dim in SHAPES
    for options in oracle.OPTIONS
    if not (dim == 3 and options.get("method") == "direct")
]
parametrize_cases = pytest.mark.parametrize(("dim", "options"), CASES)


def make_signal_pair(*shape):
    return torch.randn(2, *shape, dtype=torch.float64).unbind()


@parametrize_cases
def test_distance_matches_reference(dim, options):
    recon, target = make_signal_pair(*SHAPES[dim])
    actual = WienerSimilarityMetric(filter_dim=dim, reduction="none", **options)(recon, target)
    signals = (x.reshape(-1, *x.shape[-dim:]) for x in (recon, target))
    expected = torch.stack([oracle.compute_distance(a, b, **options) for a, b in zip(*signals, strict=True)])
    assert_close(actual.flatten(), expected, rtol=1e-9, atol=1e-9)


@parametrize_cases
def test_distance_passes_gradcheck(dim, options):
    signals = [x.requires_grad_() for x in make_signal_pair(*SHAPES[dim])]
    assert torch.autograd.gradcheck(WienerSimilarityMetric(filter_dim=dim, **options), signals, fast_mode=True)


@parametrize_cases
def test_equal_signals_have_zero_distance(dim, options):
    if options.get("method") == "direct":
        options = options | {"epsilon": 1e-12}
    signal = make_signal_pair(*SHAPES[dim])[0].requires_grad_()
    distances = WienerSimilarityMetric(filter_dim=dim, **options)(signal, signal.detach())
    assert distances.abs().max() < 1e-12
    assert torch.autograd.grad(distances.sum(), signal)[0].isfinite().all()


@parametrize_cases
def test_distance_is_independent_of_other_batch_rows(dim, options):
    recon, target = make_signal_pair(*SHAPES[dim])
    target[1:] *= 100
    metric = WienerSimilarityMetric(filter_dim=dim, **options)
    assert_close(metric(recon, target)[:1], metric(recon[:1], target[:1]))


@parametrize_cases
@pytest.mark.parametrize("scales", [(0, 0), (0, 1), (1, 0)])
def test_zero_signals_have_finite_distances_and_gradients(dim, options, scales):
    signals = [
        (x.float() * scale).requires_grad_() for x, scale in zip(make_signal_pair(*SHAPES[dim]), scales, strict=True)
    ]
    distances = WienerSimilarityMetric(filter_dim=dim, **options)(*signals)
    assert all(x.isfinite().all() for x in (distances, *torch.autograd.grad(distances.sum(), signals)))


@parametrize_cases
def test_instance_supports_varying_shapes_dtypes_and_deepcopy(dim, options):
    metric = WienerSimilarityMetric(filter_dim=dim, store_filters="unorm", **options)
    for size_increment, dtype in enumerate([torch.float32, torch.bfloat16, torch.float16]):
        recon, target = (
            x.to(dtype).requires_grad_() for x in make_signal_pair(*(n + size_increment for n in SHAPES[dim]))
        )
        actual = metric(recon, target)
        assert_close(actual.double(), copy.deepcopy(metric)(recon.double(), target.double()), rtol=0.02, atol=1e-4)


@pytest.mark.parametrize("dim", SHAPES)
def test_instance_supports_changing_device(dim):
    metric, signals = (
        WienerSimilarityMetric(filter_dim=dim, penalty_function="gaussian"),
        make_signal_pair(*SHAPES[dim]),
    )
    before = metric(*signals)
    assert metric(*(x.to("meta") for x in signals)).is_meta
    assert_close(metric(*signals), before)


@pytest.mark.parametrize(("method", "dim"), [("fft", 1), ("fft", 2), ("fft", 3), ("direct", 1), ("direct", 2)])
@pytest.mark.parametrize("mode", ["forward", "reverse"])
@settings(max_examples=5, derandomize=True, deadline=None)
@given(shifts=st.lists(st.integers(-2, 2), min_size=3, max_size=3), scale=st.sampled_from([1, 2, 3]))
def test_filter_peaks_at_shift_and_reproduces_shifted_signal(method, dim, mode, shifts, scale):
    source = torch.nn.functional.pad(make_signal_pair(*(3, 4, 3)[:dim])[0], (2, 2) * dim)
    desired = source.roll(shifts[:dim], tuple(range(dim)))
    metric = WienerSimilarityMetric(method, dim, scale, mode=mode, store_filters="unorm", epsilon=1e-11)
    signals = [x[None, None] if dim == 2 else x[None] for x in (source, desired)]
    metric(*(signals if mode == "forward" else signals[::-1]))
    taps = metric.filters.squeeze().numpy()
    assert list(np.unravel_index(taps.argmax(), taps.shape) - np.array(taps.shape) // 2) == shifts[:dim]
    np.testing.assert_allclose(scipy.signal.convolve(source, taps, mode="same"), desired, atol=1e-5)


@pytest.mark.parametrize("recursive", [False, True])
def test_direct_solvers_match_scipy_and_pass_gradcheck(recursive, monkeypatch):
    monkeypatch.setattr(toeplitz, "RECURSION_MIN_ENTRIES", 0 if recursive else 10**9)
    x, y = make_signal_pair(2, 9)
    metric = WienerSimilarityMetric("direct", 1, epsilon=0.01)
    for taps, source, desired in zip(metric.wiener(x, y, (17,), 0.01), x.numpy(), y.numpy(), strict=True):
        column = np.pad(np.correlate(source, source, "full")[8:], (0, 8))
        column[0] *= 1.01
        np.testing.assert_allclose(taps, scipy.linalg.solve_toeplitz(column, np.correlate(desired, source, "full")))
    signals = (x.requires_grad_(), y.requires_grad_())
    assert torch.autograd.gradcheck(metric, signals)
    assert torch.autograd.gradgradcheck(metric, signals, fast_mode=True)


@pytest.mark.parametrize("dim", SHAPES)
def test_fft_path_matches_matmul_path(dim, monkeypatch):
    signals = [x.requires_grad_() for x in make_signal_pair(*SHAPES[dim])]
    metric = WienerSimilarityMetric(filter_dim=dim, epsilon=0.1)
    matmul_distances = metric(*signals)
    monkeypatch.setattr(spectra, "MATRIX_MAX_LENGTH", 0)
    assert_close(metric(*signals), matmul_distances)
    assert torch.autograd.gradcheck(metric, signals)


def test_metric_reduces_channels_and_loss_reduces_all_axes():
    recon, target = make_signal_pair(3, 2, 4, 4)
    per_channel = WienerSimilarityMetric(reduction="none")(recon, target)
    assert per_channel.shape == (3, 2)
    for reduction, reduce in (("mean", torch.mean), ("sum", torch.sum)):
        assert_close(WienerSimilarityMetric(reduction=reduction)(recon, target), reduce(per_channel, 1))
        assert_close(WienerLoss(reduction=reduction, epsilon=1e-4)(recon, target), reduce(per_channel))
    metric_1d = WienerSimilarityMetric(filter_dim=1)
    assert_close(metric_1d(recon, target), metric_1d(recon.flatten(1), target.flatten(1)))
    assert metric_1d(recon[:0], target[:0]).shape == (0,)


def test_stored_filters_are_detached_and_normalized():
    recon, target = (x.requires_grad_() for x in make_signal_pair(2, 3, 4, 5))
    metric = WienerSimilarityMetric(store_filters="norm")
    metric(recon, target)
    assert metric.filters.shape == (2, 3, 7, 9)
    assert not metric.filters.requires_grad
    assert_close(metric.filters.norm(dim=(2, 3)), torch.ones(2, 3, dtype=torch.float64))


def test_epsilon_gamma_and_eta_apply_per_call():
    recon, target = (x.expand(4000, 8) for x in make_signal_pair(1, 8))
    metric = WienerSimilarityMetric(filter_dim=1, epsilon=1.0)
    noise_free = metric(recon, target)
    assert_close(metric(recon, target, 0.1)[0], oracle.compute_distance(recon[0], target[0], epsilon=0.1))
    noisy = metric(recon, target, gamma=0.05)
    assert noisy.std() > 1e-4
    assert_close(noisy.mean(), noise_free[0], rtol=2e-3, atol=0)
    assert 0 < (metric(recon, target, eta=0.2) / noise_free - 1).abs().max() < 0.21
    assert_close(metric(recon, target), noise_free)


def test_helper_methods_return_expected_values():
    metric, (x, y) = WienerSimilarityMetric(penalty_function="gaussian", std=0.5), make_signal_pair(3, 4)
    assert metric.get_filter_shape((9, 2, 3, 4)) == (5, 7)
    assert metric.pad_signal(torch.ones(1, 2), (5,), val=7).tolist() == [[7, 1, 1, 7, 7]]
    assert metric.make_delta((3,)).tolist() == [0, 1, 0]
    mesh = torch.linspace(-1, 1, 5)[:, None]
    assert metric.identity(mesh, 2).tolist() == [2] * 5
    assert_close(metric.make_penalty((5,)), torch.exp(-2 * mesh[:, 0] ** 2))
    assert_close(metric.multigauss(mesh, torch.zeros(1), torch.tensor([[0.25]])), metric.make_penalty((5,)))
    np.testing.assert_allclose(metric.make_toeplitz(x[0]), oracle.build_convolution_matrix(x[0], (7,)))
    np.testing.assert_allclose(metric.make_doubly_block(x), oracle.build_convolution_matrix(x, (5, 7)))
    assert metric.rms(torch.tensor([3.0, -3.0])) == 3
    assert_close(metric.wiener(x, y, (5, 7), 1e-3), oracle.compute_direct_filter(x, y, (5, 7), 1e-3))
    assert_close(metric.wienerfft(x, y, (5, 7), 1e-3), oracle.compute_fft_filter(x, y, (5, 7), 1e-3))


def test_trainable_penalty_reduces_loss_and_stays_bounded():
    criterion, signals = WienerLoss(filter_dim=1, penalty_function="trainable", epsilon=1.0), make_signal_pair(16, 12)
    initial_loss = criterion(*signals)
    assert_close(initial_loss, WienerLoss(filter_dim=1, epsilon=1.0)(*signals))
    optimizer = torch.optim.Adam(criterion.parameters(), 1.0)
    for _ in range(100):
        optimizer.zero_grad()
        criterion(*signals).backward()
        optimizer.step()
    assert initial_loss / 100 < criterion(*signals) < initial_loss
    weights = criterion.make_penalty((31,))
    assert weights.min() >= 0.1
    assert_close(weights.square().mean(), torch.tensor(1.0))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, "invalid") for name in similarity.OPTION_NAMES],
        ("filter_dim", 4),
        ("filter_scale", 0.5),
        ("epsilon", 0),
        ("std", float("nan")),
    ],
)
def test_invalid_option_error_names_option(name, value):
    with pytest.raises(ValueError, match=name):
        WienerSimilarityMetric(**{name: value})


@pytest.mark.parametrize(
    ("options", "shapes", "message"),
    [
        ({}, [(2, 8), (2, 8)], r"filter_dim=2.*\(batch, channels, height, width\)"),
        ({"filter_dim": 1}, [(8,), (8,)], r"\(batch, n\)"),
        ({"filter_dim": 1}, [(2, 8), (1, 8)], "same shape"),
        ({"filter_dim": 1}, [(2, 0), (2, 0)], "non-empty signals"),
        ({"filter_dim": 1, "penalty_function": torch.sum}, [(2, 8), (2, 8)], "one weight per lag"),
        ({"method": "direct"}, [(1, 1, 256, 256)] * 2, 'GiB.*method="fft"'),
        ({"method": "direct", "filter_dim": 1}, [(1, 10**5)] * 2, 'lags.*method="fft"'),
        ({"method": "direct", "filter_dim": 3}, [(1, 2, 2, 2)] * 2, "filter_dim"),
    ],
)
def test_metric_rejects_invalid_inputs(options, shapes, message):
    with pytest.raises(ValueError, match=message):
        WienerSimilarityMetric(**options)(*map(torch.ones, shapes))


@pytest.mark.parametrize("shape", [(8,), (4, 6)])
def test_plot_filter_title_contains_distance(shape):
    recon, target = make_signal_pair(*shape)
    assert f"{oracle.compute_distance(recon, target):.3g}" in plot_filter(recon, target).axes[2].get_title()


@pytest.mark.parametrize("module", [similarity, loss])
def test_docstring_examples_pass(module):
    result = doctest.testmod(module)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("scale", [1.0, 255.0])
def test_default_loss_has_relative_damping(scale):
    recon, target = torch.rand(2, 3, 1, 6, 5, dtype=torch.float64)
    pairs = zip(recon[:, 0], target[:, 0], strict=True)
    expected = torch.stack([oracle.compute_distance(*pair, epsilon=0.1, rel_epsilon=True) for pair in pairs]).mean()
    assert_close(WienerLoss()(scale * recon, scale * target), expected)


def test_denoiser_trained_with_default_loss_reduces_error():
    clean = torch.nn.functional.interpolate(torch.rand(64, 1, 4, 4), 16, mode="bicubic")
    noisy, denoiser = (
        clean + 0.1 * torch.randn_like(clean),
        torch.nn.Conv2d(1, 1, 3, padding=1, padding_mode="replicate"),
    )
    optimizer = torch.optim.Adam(denoiser.parameters(), 0.03)
    for _ in range(200):
        optimizer.zero_grad()
        WienerLoss()(denoiser(noisy[:32]), clean[:32]).backward()
        optimizer.step()
    assert (denoiser(noisy) - clean)[32:].square().mean() < 0.5 * (noisy - clean)[32:].square().mean()
