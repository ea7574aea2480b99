"""Naive reference implementations, which share no code with the package."""

import itertools
import math

import numpy as np
import scipy.signal
import torch

INITIAL_NORM, INITIAL_SCALE_GAIN = float(np.float32(0.3**0.5)), 18.0


def compute_filter_shape(shape, scale=2):
    odd_lengths = [int(scale * n) - (int(scale * n) % 2 == 0) for n in shape]
    return [length + 2 * (length < n) for length, n in zip(odd_lengths, shape, strict=True)]


def compute_fft_filter(x, y, shape, epsilon, rel_epsilon=False, corr_norm=None):
    X, Y = torch.fft.fftn(x, shape), torch.fft.fftn(y, shape)
    cross, auto = X.conj() * Y, X.conj() * X
    if corr_norm == "rms":
        rms = cross.abs().square().mean().sqrt()
        cross, auto = cross / rms, auto / rms
    elif corr_norm == "minmax":
        cross, auto = (s / s.abs().max() for s in (cross, auto))
    elif corr_norm is not None:
        cross, auto = ((s - s.mean() * (corr_norm == "zncc")) / s.std(correction=0) for s in (cross, auto))
    damping = epsilon * x.square().sum() if rel_epsilon else epsilon
    return torch.fft.fftshift(torch.fft.ifftn((cross + damping) / (auto + damping)).real)


def build_convolution_matrix(x, shape):
    """Build the matrix whose column j is the full convolution of `x` with the j-th unit impulse."""
    impulses = np.eye(math.prod(shape)).reshape(-1, *shape)
    return np.stack([scipy.signal.convolve(x, impulse, method="direct").ravel() for impulse in impulses], 1)


def compute_direct_filter(x, y, shape, epsilon):
    """Solve for the filter by damped dense least squares."""
    Z = build_convolution_matrix(x.numpy(), shape)
    target = np.pad(y.numpy(), [(n // 2, n // 2) for n in shape]).ravel()
    damping = math.sqrt(epsilon * x.square().sum()) * np.eye(Z.shape[1])
    v = np.linalg.lstsq(np.vstack([Z, damping]), np.pad(target, (0, Z.shape[1])))[0]
    return torch.tensor(v).reshape(shape)


def compute_distance(
    recon,
    target,
    *,
    method="fft",
    filter_scale=2,
    mode="reverse",
    penalty_function=None,
    epsilon=1e-4,
    std=1e-4,
    clamp_min=None,
    squared=True,
    **fft_options,
):
    """Compute the Wiener distance between one pair of signals of any rank."""
    x, y = (recon, target) if mode == "forward" else (target, recon)
    shape = compute_filter_shape(x.shape, filter_scale)
    v = (
        compute_fft_filter(x, y, shape, epsilon, **fft_options)
        if method == "fft"
        else compute_direct_filter(x, y, shape, epsilon)
    )
    v = v if clamp_min is None else v.clamp_min(clamp_min)
    delta = torch.zeros_like(v)
    delta[tuple(n // 2 for n in shape)] = 1
    axes = [torch.linspace(-1, 1, n, dtype=v.dtype) for n in shape]
    mesh = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
    weights = penalty_function(mesh) if callable(penalty_function) else 1
    if penalty_function == "gaussian":
        weights = torch.exp(-mesh.square().sum(-1) / (2 * std**2))
    norm_squared = (weights * (v - delta)).square().sum()
    return (norm_squared if squared else norm_squared.sqrt()) / 2


def compute_pairwise_distances(recon, target, **options):
    """Compute all distances, one pair at a time: `(..., m, d), (..., n, d) -> (..., m, n)`."""
    groups = zip(recon.reshape(-1, *recon.shape[-2:]), target.reshape(-1, *target.shape[-2:]), strict=True)
    values = [
        compute_distance(a, b, **options) for rows, columns in groups for a, b in itertools.product(rows, columns)
    ]
    return torch.stack(values).reshape(*recon.shape[:-1], -1)


def compute_attention(module, states, attention_mask=None, memory=None, **options):
    """Compute a `WienerSelfAttention`'s context and probabilities. The mask broadcasts to the query-key pairs."""
    memory = states if memory is None else memory

    def split_heads(x):
        return x.reshape(*x.shape[:2], module.num_attention_heads, -1).transpose(1, 2)

    query = split_heads(module.query(states)) * module.query_gain[:, None, None]
    key = split_heads(module.key(memory)) * module.key_gain[:, None, None]
    distances = compute_pairwise_distances(query, key, **{"mode": "forward", "epsilon": 1.0} | options)
    logits = -math.sqrt(query.shape[-1]) * module.scale_gain[:, None, None] * distances
    probs = (logits if attention_mask is None else logits.masked_fill(~attention_mask, -math.inf)).softmax(-1)
    return (probs @ split_heads(module.value(memory))).transpose(1, 2).flatten(2), probs


def compute_asymmetric_penalty(mesh):
    """Return custom lag weights that differ between negative and positive lags."""
    return 1.2 + mesh[..., 0]


OPTIONS = [
    {},
    {"mode": "forward", "epsilon": 1.0},
    {"mode": "reverse", "epsilon": 0.5},
    {"rel_epsilon": True, "epsilon": 0.1},
    {"squared": False, "epsilon": 0.5},
    {"filter_scale": 1},
    {"filter_scale": 3.5},
    {"penalty_function": "gaussian"},
    {"penalty_function": "gaussian", "std": 0.4, "mode": "reverse", "rel_epsilon": True},
    {"penalty_function": compute_asymmetric_penalty, "mode": "forward"},
    {"clamp_min": 0.0},
    *({"corr_norm": name, "epsilon": 0.1} for name in ("rms", "minmax", "ncc", "zncc")),
    {"corr_norm": "rms", "penalty_function": compute_asymmetric_penalty, "clamp_min": -0.1},
    {"method": "direct"},
    {
        "method": "direct",
        "filter_scale": 1.5,
        "mode": "forward",
        "penalty_function": compute_asymmetric_penalty,
        "clamp_min": 0.0,
    },
]


def get_test_id(options):
    return ",".join(f"{key}={getattr(value, '__name__', value)}" for key, value in options.items()) or "defaults"


def build_positional_signals(coefficients, positions):
    """Return the zero-mean signals of `(..., length, head_size)` Fourier coefficients, after the all-pass filter."""
    real, imaginary = coefficients.chunk(2, -1)
    bin_count = real.shape[-1]
    frequencies = 1e-4 ** (torch.arange(bin_count, dtype=real.dtype, device=real.device) / bin_count)
    spectrum = torch.complex(real, imaginary) * torch.exp(1j * positions[..., None] * frequencies)
    return torch.fft.irfft(torch.nn.functional.pad(spectrum, (1, 0)), 2 * bin_count + 1, norm="ortho") / math.sqrt(2)


def compute_fft_distances(source, target, length, epsilon):
    """Return the distances of all pairs of `(batch, heads, tokens, samples)` signals, with one filter per pair."""
    X, Y = torch.fft.fft(source, length)[:, :, :, None], torch.fft.fft(target, length)[:, :, None]
    filters = torch.fft.ifft((X.conj() * Y + epsilon) / (X.conj() * X + epsilon)).real
    return (filters - torch.eye(length, device=source.device)[0]).square().sum(-1) / 2


def record_position_ids(model):
    """Make `compute_interface_attention` use the ids that the position table of `model` is called with."""

    def record_ids(_, args):
        model.config.recorded_positions = args[0].reshape(-1, 1, args[0].shape[-1])

    model.base_model.embeddings.position_embeddings.register_forward_pre_hook(record_ids)


def compute_interface_attention(module, query, key, value, mask, **_):
    """Implement Transformers' attention interface: a new model's default attention, with its initial gains."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    positions = getattr(module.config, "recorded_positions", torch.arange(key.shape[2]))
    # In these families, the rotary embeddings have already applied the phase shifts.
    if module.config.model_type in ("llama", "modernbert"):
        positions = torch.zeros(1)
    source, target = (
        build_positional_signals(x * (INITIAL_NORM**2 / (x.square().sum(-1, keepdim=True) + 1e-12)).sqrt(), positions)
        for x in (query, key)
    )
    logits = (
        -math.sqrt(query.shape[-1]) * INITIAL_SCALE_GAIN * compute_fft_distances(source, target, source.shape[-1], 1.0)
    )
    # As in SDPA, a fully masked query has zero probabilities.
    probs = logits.softmax(-1) if mask is None else (logits + mask).softmax(-1) * (mask == 0).any(-1, keepdim=True)
    return (probs @ value).transpose(1, 2), probs
