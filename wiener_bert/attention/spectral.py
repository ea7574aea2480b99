"""Attention for short sequences in CPU inference, computed directly on the spectra.

For few keys, the inverse transform in `features.py` costs more than its narrower features save, and the latency is
mostly per-operator overhead. With the gains folded into per-head constants, a logit is

    scale · Σ_f w_f (Re(conj(X_f) · Y_f) − |Y_f|² / 2)

in one batched product per term, on tensors that are contiguous in `(heads, tokens, 2 · bins)`.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from .features import FeatureSpec, build_fourier_terms

MAX_SPECTRAL_LENGTH = 64


# The cache key includes the values of `gains`, so an in-place update cannot leave a stale entry.
@functools.lru_cache(maxsize=64)
def _get_head_constants(
    spec: FeatureSpec, dtype: torch.dtype, scaling: float, *gains: tuple[float, ...]
) -> list[Tensor]:
    matrix, carrier, bin_weights = build_fourier_terms(spec)
    query_gain, key_gain, scale_gain = np.array(gains)[..., None, None]
    weights = scaling * scale_gain * bin_weights.T
    # Multiplying by `pair_sum` adds the squared real and imaginary parts of each bin, and writes the sum to both.
    pair_sum = np.tile(np.eye(spec.bin_count), (len(weights), 2, 2))
    carrier_offset = weights * carrier / (-4 * spec.epsilon)  # See `carrier_offset` in `features.py`.
    arrays = query_gain * matrix.T, key_gain * matrix.T, carrier, pair_sum, [spec.epsilon], weights, carrier_offset
    return [torch.tensor(array, dtype=dtype, device="cpu").contiguous() for array in arrays]


def compute_spectral_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    spec: FeatureSpec,
    scaling: float,
    gains: list[Tensor],
) -> Tensor:
    """Compute attention without gradients, dropout or noise.

    Args:
        query, key, value: `(batch, heads, length, head_size)`, in float32 or float64.
        bias: None, or 4-D and broadcastable to the logits.
        spec: The transform settings.
        scaling: The factor on `scale_gain`.
        gains: `query_gain`, `key_gain` and `scale_gain`, `(heads,)` each.

    Returns:
        The context `(batch, heads, queries, head_size)`.
    """
    constants = _get_head_constants(spec, query.dtype, scaling, *[tuple(gain.tolist()) for gain in gains])
    query_matrix, key_matrix, carrier, pair_sum, epsilon, weights, carrier_offset = constants
    batch_size, head_count, query_length, head_size = query.shape
    if batch_size == 1:
        query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)
    else:
        query, key, value = [x.transpose(0, 1).reshape(head_count, -1, head_size) for x in (query, key, value)]
    source, target = torch.baddbmm(carrier, query, query_matrix), torch.bmm(key, key_matrix)
    power = torch.bmm(source * source, pair_sum)
    damped = power + epsilon
    w = power.mul_(weights).div_(damped.mul_(damped))
    source = torch.addcmul(carrier_offset, source, w)
    if batch_size > 1:
        source, w, target, value = [
            x.reshape(head_count * batch_size, -1, x.shape[2]) for x in (source, w, target, value)
        ]
    target = target.mT
    logits = torch.bmm(source, target).baddbmm_(w, target * target, alpha=-0.5)
    if bias is not None:
        logits.view(head_count, batch_size, query_length, -1).add_(bias.transpose(0, 1))
    context = torch.bmm(logits.softmax(-1), value)
    if batch_size == 1:
        return context.unsqueeze(0)
    return context.view(head_count, batch_size, query_length, head_size).transpose(0, 1)
