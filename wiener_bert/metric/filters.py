"""Wiener filters by FFT. Zero lag is at the center index, and a delay moves the peak to a higher index."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .spectra import (
    Shape,
    compute_damping,
    compute_real_spectrum,
    compute_spectral_power,
    compute_spectrum_mean,
    convert_to_complex,
    get_signal_axes,
)


def pad_signal(x: Tensor, shape: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last axes of `x` on both sides, so that it is centered in `shape`.

    Args:
        x: Signals, `(..., *signal)`.
        shape: The padded size of each signal axis.
        value: The fill value.

    Returns:
        The padded signals, `(..., *shape)`.
    """
    pad_widths = [size - x.shape[axis] for size, axis in zip(shape, get_signal_axes(shape), strict=True)]
    if min(pad_widths) < 0:
        raise ValueError(f"`shape` must be at least the signal's {tuple(x.shape)}; got {tuple(shape)}.")
    return functional.pad(
        x, [side for width in pad_widths[::-1] for side in (width // 2, width - width // 2)], value=value
    )


def _compute_safe_sqrt(mean_square: Tensor) -> Tensor:
    # A near-zero `mean_square` gives 1, so that an all-zero spectrum is not rescaled.
    return mean_square.masked_fill(mean_square < torch.finfo(mean_square.dtype).tiny ** 0.5, 1.0).sqrt()


def _normalize_spectrum(spectrum: Tensor, cross: Tensor, shape: Shape, corr_norm: str) -> Tensor:
    if corr_norm == "rms":
        return spectrum / _compute_safe_sqrt(compute_spectrum_mean(compute_spectral_power(cross), shape))
    spectral_power = compute_spectral_power(spectrum)
    if corr_norm == "minmax":
        return spectrum / _compute_safe_sqrt(spectral_power.amax(get_signal_axes(shape), keepdim=True))
    centered = spectrum - compute_spectrum_mean(spectrum.real, shape)
    variance = compute_spectrum_mean(compute_spectral_power(centered), shape)
    # The variance of a flat spectrum is rounding error, which must not be amplified.
    is_flat = variance < (16 * torch.finfo(spectral_power.dtype).eps) ** 2 * compute_spectrum_mean(
        spectral_power, shape
    )
    return (centered if corr_norm == "zncc" else spectrum) / _compute_safe_sqrt(variance.masked_fill(is_flat, 0.0))


def compute_residual_spectrum(
    x: Tensor, y: Tensor, shape: Shape, epsilon: float, rel_epsilon: bool, corr_norm: str | None
) -> Tensor:
    """Compute `V − 1`, where `V = (conj(X)·Y + λ) / (|X|² + λ)`.

    Args:
        x: Source signals, `(..., *signal)`.
        y: Desired signals, `(..., *signal)`. The leading axes broadcast with those of `x`.
        shape: The filter shape.
        epsilon: The damping `λ`.
        rel_epsilon: Whether to multiply `epsilon` by `‖x‖²`.
        corr_norm: The normalization of each pair's spectra, or None.

    Returns:
        Complex values on the bins of the real FFT, `(..., *shape[:-1], bins)`.
    """
    source, desired = (
        convert_to_complex(compute_real_spectrum(x, shape)),
        convert_to_complex(compute_real_spectrum(y, shape)),
    )
    cross, auto = source.conj() * desired, source.conj() * source
    if corr_norm is not None:
        cross, auto = (
            _normalize_spectrum(cross, cross, shape, corr_norm),
            _normalize_spectrum(auto, cross, shape, corr_norm),
        )
    denominator = auto.real + compute_damping(x, shape, epsilon, rel_epsilon)
    if corr_norm == "zncc":  # Only "zncc" can make the denominator negative.
        denominator = denominator.masked_fill(denominator == 0, torch.finfo(x.dtype).eps)
    return (cross - auto) * denominator.reciprocal()


def convert_to_lag_domain(spectrum: Tensor, shape: Shape) -> Tensor:
    """Invert a real FFT, and shift zero lag to the center index.

    Args:
        spectrum: Complex values, `(..., *shape[:-1], bins)`.
        shape: The filter shape.

    Returns:
        Real filters, `(..., *shape)`.
    """
    axes = get_signal_axes(shape)
    return torch.fft.fftshift(torch.fft.irfftn(spectrum, shape, axes), axes)


def build_residual_operator(x: Tensor, length: int, lags: Tensor, epsilon: float, rel_epsilon: bool) -> Tensor:
    """Build the matrices `G` with `(v − δ)[lags] = G (y − x)` for every 1-D signal `y`.

    Args:
        x: Source signals, `(..., n)`.
        length: The filter length.
        lags: Indices into the filter, `(lag_count,)`.
        epsilon: The damping `λ`.
        rel_epsilon: Whether to multiply `epsilon` by `‖x‖²`.

    Returns:
        `G`, `(..., lag_count, n)`.
    """
    spectrum = compute_real_spectrum(x, (length,))
    denominator = compute_spectral_power(spectrum) + compute_damping(x, (length,), epsilon, rel_epsilon)
    response = convert_to_lag_domain(convert_to_complex(spectrum).conj() / denominator, (length,))
    index = (lags[:, None] - torch.arange(x.shape[-1], device=x.device)) % length
    return response.gather(-1, index.flatten().expand(*x.shape[:-1], -1)).unflatten(-1, index.shape)
