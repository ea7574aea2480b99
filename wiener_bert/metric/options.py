"""The options that define a Wiener distance."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..utils.checks import check_choice, check_number

Penalty = str | Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class WienerOptions:
    """The validated arguments of `WienerSimilarityMetric`, which documents them."""

    method: str
    filter_dim: int
    filter_scale: float
    reduction: str
    mode: str
    penalty_function: Penalty
    store_filters: str | bool
    epsilon: float
    std: float
    clamp_min: float | None
    corr_norm: str | None
    rel_epsilon: bool
    squared: bool

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("fft", "direct"))
        check_choice("filter_dim", self.filter_dim, (1, 2, 3))
        check_number("filter_scale", self.filter_scale, at_least=1)
        check_choice("reduction", self.reduction, ("mean", "sum", "none"))
        check_choice("mode", self.mode, ("forward", "reverse"))
        check_choice("store_filters", self.store_filters, (False, "unorm", "norm"))
        check_number("epsilon", self.epsilon, above=0)
        check_number("std", self.std, above=0)
        check_choice("corr_norm", self.corr_norm, (None, "rms", "minmax", "ncc", "zncc"))
        check_choice("rel_epsilon", self.rel_epsilon, (False, True))
        check_choice("squared", self.squared, (False, True))
        if self.clamp_min is not None:
            check_number("clamp_min", self.clamp_min)
        if not callable(self.penalty_function) and self.penalty_function not in (None, "identity", "gaussian"):
            raise ValueError(
                "`penalty_function` must be None, 'identity', 'gaussian' or a callable of the mesh; "
                f"got {self.penalty_function!r}."
            )
        if self.method == "direct" and self.filter_dim == 3:
            raise ValueError('`method="direct"` requires `filter_dim` 1 or 2; use `method="fft"` for 3-D signals.')
        if self.method == "direct" and self.corr_norm is not None:
            raise ValueError('`corr_norm` rescales spectra, so it requires `method="fft"`.')

    @property
    def is_spectral(self) -> bool:
        """Whether Parseval's theorem gives the distance without computing the filter."""
        return self.method == "fft" and self.penalty_function in (None, "identity") and self.clamp_min is None

    @property
    def is_factorizable(self) -> bool:
        """Whether the squared norm is an inner product of per-signal features."""
        return self.is_spectral and self.corr_norm is None

    def order_source_first(self, recon: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Order a pair by `mode`. The swap is its own inverse.

        Args:
            recon: A tensor of any shape that corresponds to the reconstruction.
            target: A tensor of any shape that corresponds to the target.

        Returns:
            The source signal, which is filtered, then the desired signal.
        """
        return (recon, target) if self.mode == "forward" else (target, recon)
