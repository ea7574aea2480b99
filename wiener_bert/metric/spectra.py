"""Fourier transforms of zero-padded real signals. Every transform length is odd."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..utils.tensors import cache_constants

Shape = tuple[int, ...]

# Up to MATRIX_MAX_LENGTH, a matmul is faster than the FFT, which is slow at odd lengths and transforms the padding.
MATRIX_MAX_LENGTH = 1024


def get_signal_axes(shape: Sequence[int]) -> Shape:
    """Return the axes that a filter spans.

    Args:
        shape: The filter shape.

    Returns:
        The negative indices of the last `len(shape)` axes.
    """
    return tuple(range(-len(shape), 0))


def compute_filter_shape(signal_shape: Sequence[int], filter_scale: float) -> Shape:
    """Compute the odd filter length for each signal axis.

    Args:
        signal_shape: The signal length `n` along each axis.
        filter_scale: The ratio of filter length to signal length.

    Returns:
        `int(filter_scale · n)` per axis, minus 1 if even, but at least `n` rounded up to an odd number.
    """
    return tuple(max((int(filter_scale * int(n)) - 1) | 1, int(n) | 1) for n in signal_shape)


def build_real_fourier_matrix(n: int, length: int) -> np.ndarray:
    """Build the matrix that maps a real signal to the real parts, then the imaginary parts, of its real FFT.

    Args:
        n: The signal length.
        length: The odd transform length.

    Returns:
        A float64 array, `(2 · bins, n)`, with `bins = (length + 1) // 2`.
    """
    angle = _compute_fourier_angles((length + 1) // 2, n, length)
    return np.concatenate([np.cos(angle), -np.sin(angle)])


def _compute_fourier_angles(bin_count: int, n: int, length: int) -> np.ndarray:
    phase_indices = np.arange(bin_count)[:, None] * np.arange(n) % length
    return phase_indices.astype(np.float64) * (2 * math.pi / length)


@cache_constants
def _get_fourier_matrices(n: int, length: int, is_real: bool) -> list[np.ndarray]:
    if is_real:
        return [build_real_fourier_matrix(n, length)]
    angle = _compute_fourier_angles(length, n, length)
    cos, sin = np.cos(angle), np.sin(angle)
    return [np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)], 1).reshape(2 * length, 2 * n)]


def get_fourier_basis(n: int, length: int, like: Tensor, is_real: bool = True) -> Tensor:
    """Return a cached DFT matrix with the dtype and device of `like`.

    If `is_real`, it is `build_real_fourier_matrix(n, length)`. Otherwise it maps a complex signal to its FFT, both
    with interleaved real and imaginary parts.
    """
    return _get_fourier_matrices(like, int(n), length, is_real)[0]


def compute_real_spectrum(x: Tensor, shape: Shape) -> Tensor:
    """Compute `rfftn(x, shape)` in a real dtype.

    Args:
        x: Signals, `(..., *signal)`.
        shape: The transform length along each signal axis.

    Returns:
        `(..., *shape[:-1], 2, bins)`: the real parts, then the imaginary parts.
    """
    if max(shape) > MATRIX_MAX_LENGTH:
        return convert_from_complex(torch.fft.rfftn(x, shape, get_signal_axes(shape)))
    spectrum = (x @ get_fourier_basis(x.shape[-1], shape[-1], x).T).unflatten(-1, (2, -1))
    for axis in get_signal_axes(shape)[:-1]:
        basis = get_fourier_basis(x.shape[axis], shape[axis], x, is_real=False)
        stacked_parts = spectrum.movedim(axis - 1, -3).flatten(-3, -2)
        spectrum = (basis @ stacked_parts).unflatten(-2, (-1, 2)).movedim(-3, axis - 1)
    return spectrum


def invert_real_spectrum(spectrum: Tensor, n: int, length: int) -> Tensor:
    """Compute `Σ_f Re(S_f e^{2πift/length})` for `t < n`, over the bins of a 1-D real FFT.

    Args:
        spectrum: `S`, `(..., 2, bins)`, in the layout of `compute_real_spectrum`.
        n: The number of output samples.
        length: The transform length.

    Returns:
        Real signals, `(..., n)`.
    """
    if length > MATRIX_MAX_LENGTH:
        return torch.fft.irfft(convert_to_complex(spectrum / compute_bin_weights((length,), spectrum)), length)[..., :n]
    return spectrum.flatten(-2) @ get_fourier_basis(n, length, spectrum)


def convert_from_complex(spectrum: Tensor) -> Tensor:
    """Convert a complex `spectrum`, `(..., bins)`, to real and imaginary parts, `(..., 2, bins)`."""
    return torch.view_as_real(spectrum.resolve_conj()).mT


def convert_to_complex(spectrum: Tensor) -> Tensor:
    """Convert a spectrum to a complex dtype.

    Args:
        spectrum: Real and imaginary parts, `(..., 2, bins)`.

    Returns:
        Complex values, `(..., bins)`.
    """
    return torch.complex(*spectrum.unbind(-2))


def compute_spectral_power(spectrum: Tensor) -> Tensor:
    """Compute the power `|S|²` of each bin.

    Args:
        spectrum: `S`, either complex, `(..., bins)`, or as real and imaginary parts, `(..., 2, bins)`.

    Returns:
        The power, `(..., bins)`.
    """
    spectrum = convert_from_complex(spectrum) if spectrum.is_complex() else spectrum
    if spectrum.requires_grad:  # `unbind` is faster in the forward pass, but slower in the backward pass.
        return spectrum.square().sum(-2)
    real, imaginary = spectrum.unbind(-2)
    return (real * real).addcmul_(imaginary, imaginary)


def compute_bin_weights(shape: Shape, like: Tensor) -> Tensor:
    """Compute `c_f`, the fraction of the full spectrum that each bin on the last axis of a real FFT represents.

    Args:
        shape: The transform length along each signal axis.
        like: A tensor with the result's dtype and device.

    Returns:
        `c_f`, `(bins,)`.
    """
    counts = torch.arange(1, (shape[-1] + 3) // 2, dtype=like.dtype, device=like.device).clamp_max(2)
    return counts / math.prod(shape)


def compute_spectrum_mean(bins: Tensor, shape: Shape) -> Tensor:
    """Compute the mean over the full spectrum of a symmetric quantity.

    Args:
        bins: The quantity on the bins of a real FFT, `(..., *shape[:-1], bins)`.
        shape: The transform length along each signal axis.

    Returns:
        The means, with the signal axes kept at size 1.
    """
    return (bins * compute_bin_weights(shape, bins)).sum(get_signal_axes(shape), keepdim=True)


def compute_damping(x: Tensor, shape: Shape, epsilon: float, relative: bool) -> Tensor | float:
    """Compute the damping `λ`.

    Args:
        x: Source signals, `(..., *signal)`.
        shape: The filter shape.
        epsilon: The absolute or relative damping.
        relative: Whether to multiply `epsilon` by `‖x‖²`. An all-zero signal then gets 1, so its filter is finite.

    Returns:
        `epsilon`, or if `relative`, one value per signal, with the signal axes kept at size 1.
    """
    if not relative:
        return epsilon
    scaled = epsilon * x.square().sum(get_signal_axes(shape), keepdim=True)
    return scaled.masked_fill(scaled < torch.finfo(x.dtype).tiny ** 0.4, 1.0)


def compute_frequency_weights(x: Tensor, shape: Shape, epsilon: float, relative: bool) -> tuple[Tensor, Tensor]:
    """Compute `|X|² / (|X|² + λ)²`, the sensitivity of the filter to a mismatch at each frequency.

    Args:
        x: Source signals, `(..., *signal)`.
        shape: The filter shape.
        epsilon: The damping `λ`.
        relative: Whether to multiply `epsilon` by `‖x‖²`.

    Returns:
        The spectrum of `x`, `(..., *shape[:-1], 2, bins)`, and the weights, `(..., *shape[:-1], bins)`.
    """
    spectrum = compute_real_spectrum(x, shape)
    spectral_power = compute_spectral_power(spectrum)
    damped = spectral_power + compute_damping(x, shape, epsilon, relative)
    return spectrum, spectral_power / (damped * damped)  # `damped * damped` has a faster backward pass than `square`.
