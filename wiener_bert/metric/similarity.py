"""The Wiener distance as an `nn.Module`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.checks import check_choice, check_count, check_number
from ..utils.noise import add_noise
from ..utils.tensors import disable_autocast, upcast
from .distance import (
    compute_filter_residual,
    compute_squared_norm,
    convert_norm_to_distance,
    infer_filter_shape,
    make_lag_weights,
)
from .filters import pad_signal
from .options import Penalty, WienerOptions
from .pairwise import compute_pairwise_distances, find_nearest_neighbors
from .penalties import Device, compute_gaussian_weights, make_constant_weights, make_delta, make_penalty
from .spectra import Shape, compute_filter_shape, get_signal_axes
from .toeplitz import build_convolution_matrix

OPTION_NAMES = tuple(field.name for field in dataclasses.fields(WienerOptions))
INPUT_LAYOUTS = {1: "(batch, n)", 2: "(batch, channels, height, width)", 3: "(batch, depth, height, width)"}
MAX_STORED_FILTER_ELEMENTS = 2**27


def _promote_to_common_float(recon: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    for name, signals in (("recon", recon), ("target", target)):
        if not isinstance(signals, Tensor) or signals.is_complex():
            type_name = signals.dtype if isinstance(signals, Tensor) else type(signals).__name__
            raise ValueError(f"`{name}` must be a tensor of real numbers; got {type_name}.")
    dtype = torch.promote_types(recon.dtype, target.dtype)
    return upcast(recon.to(dtype)), upcast(target.to(dtype))


class WienerSimilarityMetric(nn.Module):
    """The distance between the unit impulse `δ` and the Wiener filter `v` that maps one signal to the other.

        distance = ½‖T ⊙ (v − δ)‖²

    Each distance depends only on its own pair, and is computed and returned in at least float32.

    Args:
        method: `"fft"`, or `"direct"` for the least-squares filter without wrap-around (1-D and 2-D).
        filter_dim: 1, 2 or 3: the number of axes that a filter spans.
        filter_scale: The ratio of filter length to signal length, at least 1.
        reduction: `"mean"`, `"sum"` or `"none"`, over the channels of images.
        mode: `"reverse"` filters `target` into `recon`, and `"forward"` filters `recon` into `target`.
        penalty_function: `T`: None or `"identity"` for ones, `"gaussian"`, or a callable of the mesh of lags.
        store_filters: `"unorm"` stores the last call's filters in `.filters`, and `"norm"` also scales them to
            unit norm.
        epsilon: The damping `λ`.
        std: The standard deviation of the Gaussian penalty, in lag coordinates from −1 to 1.
        clamp_min: A lower bound on `v`.
        corr_norm: None, `"rms"`, `"minmax"`, `"ncc"` or `"zncc"`: how each pair's spectra are rescaled.
        rel_epsilon: Multiply `epsilon` by the source's energy, as `"direct"` always does.
        squared: False gives `½‖T ⊙ (v − δ)‖`.

    >>> signals = torch.tensor([[1.0, 2.0, 3.0]])
    >>> WienerSimilarityMetric(filter_dim=1)(signals, signals)
    tensor([0.])
    """

    def __init__(
        self,
        method: str = "fft",
        filter_dim: int = 2,
        filter_scale: float = 2,
        reduction: str = "mean",
        mode: str = "reverse",
        penalty_function: Penalty = None,
        store_filters: str | bool = False,
        epsilon: float = 1e-4,
        std: float = 1e-4,
        clamp_min: float | None = None,
        corr_norm: str | None = None,
        rel_epsilon: bool = False,
        *,
        squared: bool = True,
    ) -> None:
        super().__init__()
        self.method = method
        self.filter_dim = filter_dim
        self.filter_scale = filter_scale
        self.reduction = reduction
        self.mode = mode
        self.penalty_function = penalty_function
        self.store_filters = store_filters
        self.epsilon = epsilon
        self.std = std
        self.clamp_min = clamp_min
        self.corr_norm = corr_norm
        self.rel_epsilon = rel_epsilon
        self.squared = squared
        self.filters: Tensor | None = None
        self.get_options()

    def get_options(self, **overrides: Any) -> WienerOptions:
        """Validate and return the current options.

        Args:
            **overrides: Values that replace the metric's own in the result.

        Returns:
            An immutable copy of the options.
        """
        return WienerOptions(**{name: getattr(self, name) for name in OPTION_NAMES} | overrides)

    def extra_repr(self) -> str:
        """Return the options that `repr` shows."""
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in OPTION_NAMES)

    def forward(
        self,
        recon: Tensor,
        target: Tensor,
        epsilon: float | None = None,
        gamma: float = 0.0,
        eta: float = 0.0,
    ) -> Tensor:
        """Compute the distance between paired signals.

        Args:
            recon: By `filter_dim`: `(batch, n)`, with further axes flattened; `(batch, channels, height, width)`; or
                `(batch, depth, height, width)`.
            target: Signals in the shape of `recon`.
            epsilon: Overrides the damping for this call.
            gamma: The width of the uniform noise on both signals.
            eta: The width of the uniform noise on `T`.

        Returns:
            One distance per pair, `(batch,)`, or `(batch, channels)` with `filter_dim=2` and `reduction="none"`.
        """
        options = self.get_options() if epsilon is None else self.get_options(epsilon=epsilon)
        check_number("gamma", gamma, at_least=0)
        check_number("eta", eta, at_least=0)
        recon, target = _promote_to_common_float(recon, target)
        if recon.shape != target.shape:
            raise ValueError(
                f"`recon` and `target` must have the same shape; got {tuple(recon.shape)} and {tuple(target.shape)}."
            )
        self._check_layout(recon.shape)
        if self.filter_dim == 1:
            recon, target = recon.flatten(1), target.flatten(1)

        x, y = options.order_source_first(add_noise(recon, gamma), add_noise(target, gamma))
        if len(x) == 0:
            distances = x.sum(get_signal_axes(infer_filter_shape(x, options)))
        else:
            with disable_autocast(x):
                distances = convert_norm_to_distance(
                    compute_squared_norm(x, y, make_lag_weights(x, options, eta), options), self.squared
                )
                self._store_filters(x, y, options)
        if self.filter_dim != 2 or self.reduction == "none":
            return distances
        return distances.mean(1) if self.reduction == "mean" else distances.sum(1)

    def pairwise(self, recon: Tensor, target: Tensor) -> Tensor:
        """Compute the distances between all pairs of 1-D signals. Requires `filter_dim=1`.

        Args:
            recon: Signals, `(..., m, d)`.
            target: Signals, `(..., n, d)`. The leading axes broadcast with those of `recon`.

        Returns:
            The distances, `(..., m, n)`.
        """
        recon, target = _promote_to_common_float(recon, target)
        options = self._get_pairwise_options(recon, target)
        if recon.numel() == 0 or target.numel() == 0:
            return recon @ target.mT
        with disable_autocast(recon):
            self._store_filters(*options.order_source_first(recon.unsqueeze(-2), target.unsqueeze(-3)), options)
            return compute_pairwise_distances(recon, target, options)

    @torch.no_grad()
    def nearest(self, recon: Tensor, target: Tensor, k: int = 10) -> tuple[Tensor, Tensor]:
        """Compute `pairwise(recon, target).topk(k, largest=False)` without materializing the distance matrix.

        Args:
            recon: Queries, `(m, d)`.
            target: The corpus, `(n, d)`.
            k: The number of neighbors, at most `n`.

        Returns:
            The distances in ascending order and the indices into `target`, both `(m, k)`.
        """
        recon, _ = _promote_to_common_float(recon, target[:0])
        options = self._get_pairwise_options(recon, target)
        check_count("k", k)
        if recon.ndim != 2 or target.ndim != 2 or k > len(target):
            raise ValueError(
                f"`recon` must be (m, d) and `target` (n, d), with n at least `k` = {k}; "
                f"got {tuple(recon.shape)} and {tuple(target.shape)}."
            )
        with disable_autocast(recon):
            return find_nearest_neighbors(recon, target, k, options)

    def _check_layout(self, shape: Sequence[int]) -> None:
        if (len(shape) < 2 if self.filter_dim == 1 else len(shape) != 4) or 0 in shape[1:]:
            raise ValueError(
                f"With `filter_dim={self.filter_dim}`, `recon` and `target` must be "
                f"{INPUT_LAYOUTS[self.filter_dim]} with non-empty signals; got {tuple(shape)}."
            )

    def _get_pairwise_options(self, recon: Tensor, target: Tensor) -> WienerOptions:
        if self.filter_dim != 1:
            raise ValueError(f"All-pairs distances require `filter_dim=1`; got {self.filter_dim}.")
        batch_size_pairs = zip(recon.shape[-3::-1], target.shape[-3::-1], strict=False)
        if (
            min(recon.ndim, target.ndim) < 2
            or not 0 < recon.shape[-1] == target.shape[-1]
            or any(a != b and 1 not in (a, b) for a, b in batch_size_pairs)
        ):
            raise ValueError(
                "`recon` must be (..., m, d) and `target` (..., n, d), with leading axes that broadcast; "
                f"got {tuple(recon.shape)} and {tuple(target.shape)}."
            )
        return self.get_options()

    def _store_filters(self, x: Tensor, y: Tensor, options: WienerOptions) -> None:
        if not self.store_filters:
            return
        shape = infer_filter_shape(x, options)
        pair_shape = torch.broadcast_shapes(x.shape, y.shape)[: -len(shape)]
        if x.shape != y.shape and math.prod((*pair_shape, *shape)) > MAX_STORED_FILTER_ELEMENTS:
            raise ValueError(
                f"`store_filters` is limited to {MAX_STORED_FILTER_ELEMENTS:,} elements for all pairs; got "
                f"{math.prod((*pair_shape, *shape)):,}. Pass fewer signals, or `store_filters=False`."
            )
        with torch.no_grad():
            filters = compute_filter_residual(x, y, shape, options) + make_delta(shape, x.dtype, x.device)
        if self.store_filters == "norm":
            norms = torch.linalg.vector_norm(filters, dim=get_signal_axes(shape), keepdim=True)
            filters = filters / norms.clamp_min(torch.finfo(x.dtype).tiny)
        self.filters = filters

    def get_filter_shape(self, input_shape: Sequence[int]) -> Shape:
        """Compute the shape of one filter.

        Args:
            input_shape: The shape of a batch that `forward` takes.

        Returns:
            The odd number of lags along each of the `filter_dim` axes.
        """
        self._check_layout(input_shape)
        signal_shape = [math.prod(input_shape[1:])] if self.filter_dim == 1 else input_shape[-self.filter_dim :]
        return compute_filter_shape(signal_shape, self.filter_scale)

    def pad_signal(self, x: Tensor, shape: Sequence[int], val: float = 0) -> Tensor:
        """Pad the last axes of `x` on both sides, so that it is centered in `shape`.

        Args:
            x: Signals, `(..., *signal)`.
            shape: The padded size of each signal axis.
            val: The fill value.

        Returns:
            The padded signals, `(..., *shape)`.
        """
        return pad_signal(x, shape, val)

    def make_delta(self, shape: Sequence[int]) -> Tensor:
        """Build the unit impulse `δ`.

        Args:
            shape: The filter shape.

        Returns:
            A tensor of `shape` that is 1 at the center index and 0 elsewhere.
        """
        return make_delta(shape)

    def identity(self, mesh: Tensor, val: float = 1) -> Tensor:
        """Evaluate a constant penalty on a mesh.

        Args:
            mesh: Lag coordinates, `(*shape, axes)`.
            val: The value at every point.

        Returns:
            The weights, `(*shape,)`.
        """
        return make_constant_weights(mesh, val)

    def multigauss(self, mesh: Tensor, mean: Tensor, covmatrix: Tensor) -> Tensor:
        """Evaluate a multivariate Gaussian with a peak value of 1 on a mesh.

        Args:
            mesh: Lag coordinates, `(*shape, axes)`.
            mean: The mean, `(axes,)`.
            covmatrix: The covariance matrix, `(axes, axes)`.

        Returns:
            The weights, `(*shape,)`.
        """
        whitening = torch.linalg.cholesky(torch.as_tensor(covmatrix).to(mesh)).inverse()
        return compute_gaussian_weights((mesh - torch.as_tensor(mean).to(mesh)) @ whitening.T)

    def make_penalty(
        self,
        shape: Sequence[int],
        eta: float = 0.0,
        penalty_function: Penalty = None,
        std: float | None = None,
        device: Device = "cpu",
    ) -> Tensor:
        """Build the lag weights `T`.

        Args:
            shape: The filter shape.
            eta: The width of the uniform noise on the weights.
            penalty_function: Overrides the metric's `penalty_function` unless None.
            std: Overrides the metric's `std` unless None.
            device: The result's device.

        Returns:
            `T`, `(*shape,)`, in the default dtype.
        """
        overrides = {"penalty_function": penalty_function, "std": std}
        options = self.get_options(**{name: value for name, value in overrides.items() if value is not None})
        return make_penalty(shape, options.penalty_function, options.std, eta, torch.get_default_dtype(), device)

    def make_toeplitz(self, a: Tensor) -> Tensor:
        """Build the full-convolution matrix of 1-D signals.

        Args:
            a: Signals, `(..., n)`.

        Returns:
            Toeplitz matrices, `(..., 3n − 2, 2n − 1)`.
        """
        return build_convolution_matrix(a, compute_filter_shape(a.shape[-1:], 2))

    def make_doubly_block(self, X: Tensor) -> Tensor:
        """Build the full-convolution matrix of images.

        Args:
            X: Images, `(..., h, w)`.

        Returns:
            Doubly block Toeplitz matrices, `(..., (3h − 2)(3w − 2), (2h − 1)(2w − 1))`.
        """
        return build_convolution_matrix(X, compute_filter_shape(X.shape[-2:], 2))

    def rms(self, x: Tensor) -> Tensor:
        """Compute the root mean square of `|x|`.

        Args:
            x: A real or complex tensor of any shape.

        Returns:
            A scalar tensor.
        """
        return x.abs().square().mean().sqrt()

    def wiener(self, x: Tensor, y: Tensor, fs: Sequence[int], epsilon: float = 1e-9) -> Tensor:
        """Compute the filters that map `x` to `y` with the direct solver.

        Args:
            x: Source signals, `(..., *signal)`.
            y: Desired signals, in the shape of `x`.
            fs: The filter shape: one odd length per signal axis.
            epsilon: The damping, relative to `‖x‖²`.

        Returns:
            The filters, `(..., *fs)`.
        """
        return self._solve_filters(x, y, fs, method="direct", epsilon=epsilon, corr_norm=None)

    def wienerfft(self, x: Tensor, y: Tensor, fs: Sequence[int], prwh: float = 1e-9) -> Tensor:
        """Compute the filters that map `x` to `y` by FFT.

        Args:
            x: Source signals, `(..., *signal)`.
            y: Desired signals, in the shape of `x`.
            fs: The filter shape: one odd length per signal axis, at least that of the signal.
            prwh: The pre-whitening term, which replaces `epsilon`.

        Returns:
            The filters, `(..., *fs)`.
        """
        return self._solve_filters(x, y, fs, method="fft", epsilon=prwh)

    def _solve_filters(self, x: Tensor, y: Tensor, fs: Sequence[int], **overrides: Any) -> Tensor:
        x, y = _promote_to_common_float(x, y)
        shape = tuple(fs)
        check_choice("len(fs)", len(shape), (1, 2, 3))
        if x.shape != y.shape or x.ndim < len(shape):
            raise ValueError(f"`x` and `y` must have the same shape; got {tuple(x.shape)} and {tuple(y.shape)}.")
        signal_shape = x.shape[-len(shape) :] if overrides["method"] == "fft" else [1] * len(shape)
        if any(size % 2 == 0 or size < n for size, n in zip(shape, signal_shape, strict=True)):
            raise ValueError(f"`fs` must be odd lengths of at least {tuple(signal_shape)}; got {shape}.")
        options = self.get_options(filter_dim=len(shape), clamp_min=None, **overrides)
        with disable_autocast(x):
            return compute_filter_residual(x, y, shape, options) + make_delta(shape, x.dtype, x.device)
