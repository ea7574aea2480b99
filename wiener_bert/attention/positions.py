"""Relative positions as phase shifts.

A head of size `d` then holds Fourier coefficients: the real parts of bins 1 to `d / 2` of a zero-mean signal of
`d + 1` samples, followed by their imaginary parts. Multiplying bin `f` by `exp(i · θ_f · position)` changes no power
spectrum, so the Wiener filter between a query and a key depends only on the offset between their positions.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..metric.spectra import build_real_fourier_matrix
from ..utils.tensors import cache_constants, upcast

# `θ_f` decreases geometrically from 1 radian per token towards MIN_FREQUENCY. Saved models depend on this value.
MIN_FREQUENCY = 1e-4
# Angles are integers modulo UNITS_PER_TURN, so that their rounding error is independent of the position.
UNITS_PER_TURN = 2**40


class Phases(NamedTuple):
    """Results of `compute_phases` for the queries and the keys of one call. None leaves that side unchanged."""

    query: Tensor | None = None
    key: Tensor | None = None


@cache_constants
def _get_frequencies(bin_count: int) -> list[np.ndarray]:
    radians = MIN_FREQUENCY ** (np.arange(bin_count) / bin_count)
    return [np.round(radians * (UNITS_PER_TURN / (2 * math.pi))).astype(np.int64)]


def compute_phases(positions: Tensor, head_size: int, dtype: torch.dtype) -> Tensor:
    """Return the cosine, negative sine and sine of `θ_f · position`.

    Args:
        positions: Integers, `(batch or 1, length)`.
        head_size: An even head size.
        dtype: The dtype of the model. The result has at least float32.

    Returns:
        `(batch or 1, length, 3, head_size / 2)`.
    """
    positions = positions.long()
    units = positions[..., None] * _get_frequencies(positions, head_size // 2)[0] % UNITS_PER_TURN
    angles = units.to(torch.promote_types(dtype, torch.float32)) * (2 * math.pi / UNITS_PER_TURN)
    sine = angles.sin()
    return torch.stack([angles.cos(), -sine, sine], 2)


def compute_default_phases(query: Tensor, key: Tensor) -> Phases:
    """Return the phases of consecutive `(batch, heads, length, head_size)` keys, with the queries at their end."""
    query_length, key_length = query.shape[2], key.shape[2]
    positions = torch.arange(key_length, device=key.device)[None]
    phases = compute_phases(positions, query.shape[3], query.dtype)
    return Phases(phases[:, key_length - query_length :], phases)


def shift_phases(x: Tensor, phases: Tensor | None) -> Tensor:
    """Multiply the Fourier coefficients `x` `(batch, heads, length, head_size)` by `phases`, in at least float32."""
    if phases is None:
        return x
    parts = upcast(x).transpose(1, 2).unflatten(-1, (2, x.shape[3] // 2))
    phases = phases.to(parts.device)[:, :, None]
    return torch.addcmul(parts * phases[..., :1, :], parts.flip(-2), phases[..., 1:, :]).flatten(-2).transpose(1, 2)


@cache_constants
def _get_synthesis_matrix(head_size: int) -> list[np.ndarray]:
    length = head_size + 1
    waves = build_real_fourier_matrix(length, length).reshape(2, -1, length)[:, 1:]
    return [waves.reshape(head_size, length) * math.sqrt(2 / length)]


def synthesize_signals(coefficients: Tensor) -> Tensor:
    """Return the signals `(..., head_size + 1)` of Fourier coefficients `(..., head_size)`. The norm is unchanged."""
    return coefficients @ _get_synthesis_matrix(coefficients, coefficients.shape[-1])[0]
