"""Query and key features for the default metric, computed in few passes over memory.

With the source `x = query_gain · q` and the target `y = key_gain · k`, `metric/features.py` derives

    −scale · distance(x, y) = scale · (⟨u, y⟩ − ½⟨w, |Y|²⟩) + a term that depends on the query only.

This module applies all gains to the query features. The key features `[|K|², k]` then depend on the key only, so
grouped query heads can share them, a cache can store them, and their magnitude is that of the key.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..metric.spectra import build_real_fourier_matrix
from ..utils.tensors import cache_constants, is_tracing

# A learned gain is `exp(LOG_GAIN_FACTOR · parameter)`, so that it adapts faster than a weight under Adam.
LOG_GAIN_FACTOR = 5.0
# NORM_EPSILON is added to the squared norm to avoid division by zero.
NORM_EPSILON = 1e-12


class FeatureSpec(NamedTuple):
    """The settings that determine the features of a head, apart from its gains."""

    head_size: int
    filter_length: int
    epsilon: float
    has_carrier: bool
    """Whether one sample is appended to each signal: √epsilon to a query, and 0 to a key."""
    is_normalized: bool = False
    """Whether queries and keys are scaled to unit norm before the gains."""
    has_coefficients: bool = False
    """Whether queries and keys are Fourier coefficients, as in `positions.py`, and not samples."""

    @property
    def bin_count(self) -> int:
        return self.head_size // 2 if self.has_coefficients else (self.filter_length + 1) // 2


def build_fourier_terms(spec: FeatureSpec) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the constants of the real Fourier transform, with the real parts before the imaginary parts.

    Returns:
        The transform `(2 · bins, head_size)`, the spectrum of the carrier `(2 · bins,)`, and the bin weights `c_f`
        of Parseval's theorem `(2 · bins, 1)`.
    """
    matrix = build_real_fourier_matrix(spec.head_size + 1, spec.filter_length)
    bin_weights = np.minimum(np.arange(1, spec.bin_count + 1), 2) / spec.filter_length
    carrier = matrix[:, -1] * math.sqrt(spec.epsilon) * spec.has_carrier
    return matrix[:, :-1], carrier, np.concatenate([bin_weights, bin_weights])[:, None]


@cache_constants
def _get_query_constants(spec: FeatureSpec) -> list[np.ndarray]:
    matrix, carrier, bin_weights = build_fourier_terms(spec)
    # The carrier's contribution to `u` is zero on the key's samples. Subtracting `carrier_offset` before the inverse
    # transform avoids catastrophic cancellation in TensorFloat-32 and float16.
    carrier_offset = carrier.reshape(2, -1) / (-4 * spec.epsilon)
    epsilon = np.array([spec.epsilon])
    return [matrix.T.copy(), carrier, epsilon, carrier_offset, matrix * bin_weights]


@cache_constants
def _get_part_masks(bin_count: int, head_size: int) -> list[np.ndarray]:
    is_power = (np.arange(bin_count + head_size) < bin_count).astype(np.float64)
    return [1 - is_power, is_power / -2]


@cache_constants
def _get_key_constants(spec: FeatureSpec) -> list[np.ndarray]:
    matrix, _, bin_weights = build_fourier_terms(spec)
    return [(matrix * np.sqrt(bin_weights)).T.copy()]


def _multiply_by_constant(x: Tensor, matrix: Tensor) -> Tensor:
    """Return `x @ matrix` with `matrix` as the left operand, which ONNX Runtime does not quantize to 8 bits."""
    if is_tracing():
        return (matrix.T @ x.reshape(-1, x.shape[-1]).T).T.reshape(*x.shape[:-1], matrix.shape[1])
    return x @ matrix


def _compute_bin_power(spectrum: Tensor) -> Tensor:
    real, imaginary = spectrum.chunk(2, -1)
    return torch.addcmul(real * real, imaginary, imaginary)


def _compute_inverse_squared_norm(squares: Tensor) -> Tensor:
    return (squares.sum(-1, keepdim=True) + NORM_EPSILON).reciprocal()


def normalize_vectors(x: Tensor) -> Tensor:
    """Scale `x` to unit norm in its last dimension. Zeros stay zeros."""
    return x * _compute_inverse_squared_norm(x * x).sqrt()


def compute_head_factors(spec: FeatureSpec, gains: list[Tensor], scaling: float) -> tuple[Tensor, Tensor]:
    """Combine the three `gains` `(heads,)` into the arguments of `compute_query_features`.

    Returns:
        The query gain `(heads, 1)`, and the factors `(heads, bins + head_size)` on `[w, u]`: `−scale · key_gain² / 2`
        and `scale · key_gain`.
    """
    query_gain, key_gain, scale_gain = (gain.view(-1, 1) for gain in gains)
    linear_part, power_part = _get_part_masks(key_gain, spec.bin_count, spec.head_size)
    return query_gain, torch.addcmul(linear_part, power_part, key_gain) * (scale_gain * scaling * key_gain)


def _compute_coefficient_terms(query: Tensor, spec: FeatureSpec, query_gain: Tensor) -> tuple[Tensor, Tensor]:
    """Return `w` and `u` for heads that hold Fourier coefficients.

    The spectrum is `√(filter_length / 2)` times the coefficients, and that factor cancels against `c_f`.
    """
    power = _compute_bin_power(query)
    gain = query_gain * _compute_inverse_squared_norm(power).sqrt() if spec.is_normalized else query_gain
    power = power * (gain * gain * (spec.filter_length / 2))
    damped = power + spec.epsilon
    w = power / (damped * damped)
    u = query.unflatten(-1, (2, spec.bin_count)) * (w * gain).unsqueeze(-2)
    return w, u.flatten(-2)


def compute_query_features(query: Tensor, spec: FeatureSpec, query_gain: Tensor, factors: Tensor) -> Tensor:
    """Compute `[−scale · key_gain² · w / 2, scale · key_gain · u]`.

    Args:
        query: `(..., heads, head_size)`.
        spec: The transform settings.
        query_gain, factors: The results of `compute_head_factors`.

    Returns:
        `(..., heads, bins + head_size)`.
    """
    if spec.has_coefficients:
        return torch.cat(_compute_coefficient_terms(query, spec, query_gain), -1).mul_(factors)
    query = normalize_vectors(query) if spec.is_normalized else query
    forward, carrier, epsilon, carrier_offset, inverse = _get_query_constants(query, spec)
    spectrum = torch.addcmul(carrier, _multiply_by_constant(query, forward), query_gain)
    power = _compute_bin_power(spectrum)
    damped = power + epsilon
    w = power / (damped * damped)
    weighted = torch.addcmul(carrier_offset, spectrum.view(*w.shape[:-1], 2, w.shape[-1]), w.unsqueeze(-2))
    u = _multiply_by_constant(weighted.flatten(-2), inverse)
    return torch.cat([w, u], -1).mul_(factors)


def compute_key_features(key: Tensor, spec: FeatureSpec) -> Tensor:
    """Compute `[c_f · |K|², k]`. The first part sums to `‖k‖²`.

    Args:
        key: `(..., head_size)`.
        spec: The transform settings.

    Returns:
        `(..., bins + head_size)`.
    """
    key = normalize_vectors(key) if spec.is_normalized else key
    spectrum = key if spec.has_coefficients else _multiply_by_constant(key, *_get_key_constants(key, spec))
    return torch.cat([_compute_bin_power(spectrum), key], -1)
