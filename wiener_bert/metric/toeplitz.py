"""Wiener filters by solving the normal equations, whose matrix is (doubly block) Toeplitz."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .spectra import Shape, compute_damping, get_signal_axes

MAX_MATRIX_BYTES = 4 * 2**30
MAX_RECURSION_LENGTH = 2**15
# Durbin's recursion takes one Python step per lag, so Cholesky is faster below RECURSION_MIN_ENTRIES matrix entries.
RECURSION_MIN_ENTRIES = 2**19


def _build_toeplitz_matrix(diagonals: Tensor, shape: Sequence[int]) -> Tensor:
    """Build the matrix whose rows are the reversed windows of `shape` over the last axes of `diagonals`."""
    windows = diagonals
    for size in shape:
        windows = windows.unfold(-len(shape), size, 1)
    return windows.flip(get_signal_axes(shape)).reshape(*diagonals.shape[: -len(shape)], -1, math.prod(shape))


def build_convolution_matrix(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Build `Z`, such that `Z @ v.flatten()` is the full convolution of `x` with a filter `v`.

    Args:
        x: Signals, `(..., *signal)`.
        shape: The shape of `v`.

    Returns:
        `Z`, `(..., output_size, prod(shape))`, where `output_size` is the element count of the full convolution.
    """
    return _build_toeplitz_matrix(functional.pad(x, [size - 1 for size in shape[::-1] for _ in range(2)]), shape)


def _correlate_signals(x: Tensor, y: Tensor, max_lags: Sequence[int]) -> Tensor:
    """Compute `Σ_t x[t − τ] y[t]` for `τ` from `−max_lags` to `max_lags` along each of the last axes."""
    axes = get_signal_axes(max_lags)
    # The FFT sizes are powers of two, large enough to avoid circular wrap-around at the requested lags.
    sizes = [1 << (lag + max(lag, x.shape[axis] - 1)).bit_length() for axis, lag in zip(axes, max_lags, strict=True)]
    spectrum = torch.fft.rfftn(x, sizes, axes).conj() * torch.fft.rfftn(y, sizes, axes)
    lags = torch.fft.irfftn(spectrum, sizes, axes).roll(tuple(max_lags), axes)
    return lags[(..., *(slice(2 * lag + 1) for lag in max_lags))]


def _run_durbin_recursion(autocorrelation: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return the prediction-error filters `(systems, 1, length)` and their errors: O(length²) time, linear memory."""
    # The lag axis comes first, so that every step operates on contiguous rows.
    lags = autocorrelation[..., :length].movedim(-1, 0).contiguous()
    error, predictor = lags[-1].clone(), torch.zeros_like(lags)
    predictor[0] = 1
    for k in range(1, length):
        correlation = torch.linalg.vecdot(lags[length - 1 - k : length - 1], predictor[:k], dim=0)
        reflection, active_coefficients = correlation / error, predictor[: k + 1]
        active_coefficients.addcmul_(active_coefficients.flip(0), reflection, value=-1)
        error.addcmul_(correlation, reflection, value=-1)
    return predictor.movedim(0, -1), error[..., None]


def _make_recursive_solver(autocorrelation: Tensor, length: int) -> Callable[[Tensor], Tensor]:
    """Return a Gohberg-Semencul solver: two correlations and two convolutions with the prediction-error filter."""
    predictor, error = _run_durbin_recursion(autocorrelation, length)
    fft_size = 1 << (2 * length - 2).bit_length()
    mirrored = functional.pad(predictor[..., 1:].flip(-1), (1, 0))
    filters = torch.fft.rfft(torch.cat([predictor, mirrored], 1), fft_size)

    def solve_system(right_hand_side: Tensor) -> Tensor:
        correlations = torch.fft.irfft(filters.conj() * torch.fft.rfft(right_hand_side, fft_size), fft_size)[
            ..., :length
        ]
        positive_term, negative_term = (filters * torch.fft.rfft(correlations, fft_size)).split(1, 1)
        return torch.fft.irfft(positive_term - negative_term, fft_size)[..., :length] / error

    return solve_system


def _make_cholesky_solver(autocorrelation: Tensor, shape: Shape) -> Callable[[Tensor], Tensor]:
    factor, error_codes = torch.linalg.cholesky_ex(_build_toeplitz_matrix(autocorrelation[:, 0], shape))
    if error_codes.any() and autocorrelation.isfinite().all():
        raise ValueError("The direct solve is singular for these signals; use a larger `epsilon`.")

    def solve_system(right_hand_side: Tensor) -> Tensor:
        intermediate = torch.linalg.solve_triangular(factor, right_hand_side.flatten(2).mT, upper=False)
        return torch.linalg.solve_triangular(factor.mT, intermediate, upper=True).mT.reshape(right_hand_side.shape)

    return solve_system


class _ToeplitzSolve(torch.autograd.Function):
    """Solves `v = R⁻¹ b`. The backward pass is another solve and a correlation, with no matrix gradient."""

    @staticmethod
    def forward(ctx: Any, autocorrelation: Tensor, b: Tensor, solve: Callable[[Tensor], Tensor]) -> Tensor:
        v = solve(b).contiguous()
        ctx.solve = solve
        ctx.save_for_backward(autocorrelation, v)
        return v

    @staticmethod
    def backward(ctx: Any, grad_v: Tensor) -> tuple[Tensor | None, Tensor, None]:
        autocorrelation, v = ctx.saved_tensors
        grad_b = _ToeplitzSolve.apply(autocorrelation, grad_v, ctx.solve)
        if not ctx.needs_input_grad[0]:
            return None, grad_b, None
        return -_correlate_signals(v, grad_b, [size - 1 for size in v.shape[2:]]).sum(1, keepdim=True), grad_b, None


def solve_direct_filters(x: Tensor, ys: Tensor, shape: Shape, epsilon: float) -> Tensor:
    """Compute `(ZᵀZ + epsilon·‖x‖²·I)⁻¹ Zᵀ y` for each `y` in `ys`, where `Z` is the convolution matrix of `x`.

    The normal equations square the condition number, so they are solved in float64.

    Args:
        x: Source signals, `(..., *signal)`.
        ys: Desired signals, `(..., count, *signal)`.
        shape: The filter shape.
        epsilon: The relative damping.

    Returns:
        The filters, `(..., count, *shape)`, in the dtype of `x`.
    """
    batch_shape, signal_shape = x.shape[: -len(shape)], x.shape[-len(shape) :]
    count = ys.shape[-len(shape) - 1]
    entry_count = math.prod(batch_shape) * math.prod(shape) ** 2
    use_recursion = len(shape) == 1 and count == 1 and entry_count >= RECURSION_MIN_ENTRIES
    if use_recursion and shape[0] > MAX_RECURSION_LENGTH:
        raise ValueError(
            f'`method="direct"` supports filters of up to {MAX_RECURSION_LENGTH:,} lags; got '
            f'{shape[0]:,}. Use `method="fft"`.'
        )
    if not use_recursion and (required_bytes := 16 * entry_count) > MAX_MATRIX_BYTES:
        raise ValueError(
            f'`method="direct"` would need {required_bytes / 2**30:,.1f} GiB for signals of shape {tuple(x.shape)}; '
            f'the limit is {MAX_MATRIX_BYTES // 2**30} GiB. Use `method="fft"`, or a smaller batch.'
        )

    sources = x.double().reshape(-1, 1, *signal_shape)
    desired = ys.double().reshape(-1, count, *signal_shape)
    autocorrelation = _correlate_signals(sources, sources, [size - 1 for size in shape])
    zero_lag = torch.zeros_like(autocorrelation[0, 0])
    zero_lag[tuple(size - 1 for size in shape)] = 1
    autocorrelation = autocorrelation + compute_damping(sources, shape, epsilon, relative=True) * zero_lag
    detached = autocorrelation.detach()
    solve = _make_recursive_solver(detached, shape[0]) if use_recursion else _make_cholesky_solver(detached, shape)
    filters = _ToeplitzSolve.apply(
        autocorrelation, _correlate_signals(sources, desired, [size // 2 for size in shape]), solve
    )
    return filters.reshape(*batch_shape, count, *shape).to(x.dtype)
