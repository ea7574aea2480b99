import oracle
import pytest
import torch
from torch.testing import assert_close

from wiener_bert import WienerSimilarityMetric
from wiener_bert.metric import pairwise, spectra

parametrize_options = pytest.mark.parametrize("options", oracle.OPTIONS, ids=oracle.get_test_id)


def build_signals(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@parametrize_options
@pytest.mark.parametrize("block_size", [1, 2000, 10**6])
def test_pairwise_matches_reference(options, block_size, monkeypatch):
    monkeypatch.setattr(pairwise, "BLOCK_SIZE", block_size)
    recon, target = build_signals((3, 2, 6), (4, 6))
    compute_pairwise = WienerSimilarityMetric(filter_dim=1, **options).pairwise
    expected = oracle.compute_pairwise_distances(recon.detach(), target.detach().expand(3, 4, 6), **options)
    assert_close(compute_pairwise(recon, target), expected, rtol=1e-9, atol=1e-9)
    assert torch.autograd.gradcheck(compute_pairwise, (recon, target), fast_mode=True)


def test_pairwise_fft_path_matches_reference(monkeypatch):
    monkeypatch.setattr(spectra, "MATRIX_MAX_LENGTH", 0)
    recon, target = build_signals((2, 7), (3, 7))
    assert_close(
        WienerSimilarityMetric(filter_dim=1).pairwise(recon, target), oracle.compute_pairwise_distances(recon, target)
    )


@parametrize_options
def test_nearest_matches_pairwise_topk(options, monkeypatch):
    monkeypatch.setattr(pairwise, "BLOCK_SIZE", 24)
    monkeypatch.setattr(pairwise, "SEARCH_BLOCK_ROWS", 2)
    queries, corpus = build_signals((3, 6), (21, 6))
    metric = WienerSimilarityMetric(filter_dim=1, **options)
    all_distances = metric.pairwise(queries, corpus)
    distances, indices = metric.nearest(queries, corpus, 4)
    assert_close(distances, all_distances.topk(4, largest=False).values)
    assert_close(distances, all_distances.gather(1, indices))


def test_nearest_is_accurate_for_near_duplicates():
    queries = torch.randn(20, 64) + 100
    corpus, metric = queries + 0.01 * torch.randn(20, 64), WienerSimilarityMetric(filter_dim=1)
    assert_close(metric.nearest(queries, corpus, 2)[0][:, 0], metric(queries, corpus), rtol=1e-2, atol=0)


def test_pairwise_stores_filter_for_every_pair():
    recon, target = build_signals((2, 5), (3, 5))
    metric = WienerSimilarityMetric(filter_dim=1, store_filters="unorm")
    metric.pairwise(recon, target)
    assert_close(metric.filters[1, 2], oracle.compute_fft_filter(target[2], recon[1], (9,), 1e-4))


def test_pairwise_saves_no_per_pair_filters_for_backward(monkeypatch):
    monkeypatch.setattr(pairwise, "BLOCK_SIZE", 10**4)
    recon, target = build_signals((64, 32), (64, 32))
    metric = WienerSimilarityMetric(filter_dim=1, penalty_function="gaussian", std=0.4)
    saved_tensors = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_tensors.setdefault(id(x), x), lambda x: x):
        metric.pairwise(recon, target)
    sizes = {x.untyped_storage().data_ptr(): x.numel() for x in saved_tensors.values()}
    assert 0 < sum(sizes.values()) < 4 * 64 * 64


@pytest.mark.parametrize("shapes", [[(4,), (2, 4)], [(2, 4), (2, 5)], [(2, 1, 4), (3, 1, 4)]])
def test_pairwise_rejects_invalid_shapes(shapes):
    with pytest.raises(ValueError, match=r"\(\.\.\., m, d\)"):
        WienerSimilarityMetric(filter_dim=1).pairwise(*build_signals(*shapes))


def test_pairwise_and_nearest_reject_invalid_options():
    recon, target = build_signals((2, 4), (3, 4))
    with pytest.raises(ValueError, match="filter_dim=1"):
        WienerSimilarityMetric().pairwise(recon, target)
    with pytest.raises(ValueError, match="`k` = 4"):
        WienerSimilarityMetric(filter_dim=1).nearest(recon, target, 4)
