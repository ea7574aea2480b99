"""The Wiener distance `½‖T ⊙ (v − δ)‖²` between paired signals, where `x * v ≈ y`."""

import torch
from torch import Tensor

from .filters import compute_residual_spectrum, convert_to_lag_domain
from .options import WienerOptions
from .penalties import make_delta, make_penalty
from .spectra import (
    Shape,
    compute_filter_shape,
    compute_frequency_weights,
    compute_real_spectrum,
    compute_spectral_power,
    compute_spectrum_mean,
    get_signal_axes,
)
from .toeplitz import solve_direct_filters


def infer_filter_shape(x: Tensor, options: WienerOptions) -> Shape:
    """Compute the filter shape for the signals `x`.

    Args:
        x: Signals, `(..., *signal)`.
        options: The metric options, which give `filter_dim` and `filter_scale`.

    Returns:
        The number of lags along each of the last `filter_dim` axes.
    """
    return compute_filter_shape(x.shape[-options.filter_dim :], options.filter_scale)


def make_lag_weights(x: Tensor, options: WienerOptions, eta: float = 0.0) -> Tensor | None:
    """Build the lag weights `T` for the signals `x`.

    Args:
        x: Signals, `(..., *signal)`. They determine the filter shape, dtype and device.
        options: The metric options.
        eta: The width of the uniform noise on `T`.

    Returns:
        `T` in the filter shape, or None if the distance needs neither `T` nor the filter.
    """
    if options.is_spectral and not eta:
        return None
    shape = infer_filter_shape(x, options)
    return make_penalty(shape, options.penalty_function, options.std, eta, x.dtype, x.device)


def compute_filter_residual(x: Tensor, y: Tensor, shape: Shape, options: WienerOptions) -> Tensor:
    """Compute `v − δ` for the filter `v` that maps `x` to `y`.

    Args:
        x: Source signals, `(..., *signal)`.
        y: Desired signals, `(..., *signal)`. The leading axes broadcast with those of `x`.
        shape: The filter shape.
        options: The metric options.

    Returns:
        The residuals, `(..., *shape)`.
    """
    delta = make_delta(shape, x.dtype, x.device)
    if options.method == "direct":
        x, y = torch.broadcast_tensors(x, y)
        axis = -len(shape) - 1
        residual = solve_direct_filters(x, y.unsqueeze(axis), shape, options.epsilon).squeeze(axis) - delta
    else:
        spectrum = compute_residual_spectrum(x, y, shape, options.epsilon, options.rel_epsilon, options.corr_norm)
        residual = convert_to_lag_domain(spectrum, shape)
    return residual if options.clamp_min is None else residual.clamp_min(options.clamp_min - delta)


def compute_squared_norm(x: Tensor, y: Tensor, weights: Tensor | None, options: WienerOptions) -> Tensor:
    """Compute `‖T ⊙ (v − δ)‖²` for the filter `v` that maps `x` to `y`.

    Args:
        x: Source signals, `(..., *signal)`.
        y: Desired signals, `(..., *signal)`. The leading axes broadcast with those of `x`.
        weights: `T`, from `make_lag_weights`.
        options: The metric options.

    Returns:
        One squared norm per pair, `(...)`.
    """
    shape = infer_filter_shape(x, options)
    if weights is not None:
        return (weights * compute_filter_residual(x, y, shape, options)).square().sum(get_signal_axes(shape))
    if options.corr_norm is None:
        _, frequency_weights = compute_frequency_weights(x, shape, options.epsilon, options.rel_epsilon)
        residual_power = frequency_weights * compute_spectral_power(compute_real_spectrum(y - x, shape))
    else:
        residual_power = compute_spectral_power(
            compute_residual_spectrum(x, y, shape, options.epsilon, options.rel_epsilon, options.corr_norm)
        )
    return compute_spectrum_mean(residual_power, shape).squeeze(get_signal_axes(shape))


def convert_norm_to_distance(norm_squared: Tensor, squared: bool) -> Tensor:
    """Convert squared norms to distances. Negative rounding error is clamped, and the gradient at 0 is finite.

    Args:
        norm_squared: Squared norms, of any shape.
        squared: If False, take the square root first.

    Returns:
        Half of `norm_squared` or of its square root, in the same shape.
    """
    if squared:
        return norm_squared.clamp_min(0) / 2
    tiny = torch.finfo(norm_squared.dtype).tiny
    return (norm_squared.clamp_min(tiny).sqrt() - tiny**0.5) / 2
