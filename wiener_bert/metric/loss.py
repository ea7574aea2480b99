"""The Wiener distance as a training loss."""

from typing import Any

from torch import Tensor

from .penalties import TrainablePenalty
from .similarity import OPTION_NAMES, WienerSimilarityMetric

DEFAULT_LOSS_EPSILON = 0.1


class WienerLoss(WienerSimilarityMetric):
    """`WienerSimilarityMetric`, with `reduction` applied to the batch as well, as `torch.nn` losses do.

    Unless `epsilon` is given, the damping is a tenth of each source's energy: `epsilon=0.1, rel_epsilon=True`. The
    metric's small default would put nearly all the weight on the frequencies with the least power.

    `penalty_function="trainable"` learns the lag weights: pass `loss.parameters()` to the optimizer.

    Args:
        *args: The positional arguments of `WienerSimilarityMetric`.
        **kwargs: Its keyword arguments.

    >>> import torch
    >>> images = torch.rand(4, 1, 8, 8)
    >>> WienerLoss()(images, images)
    tensor(0.)
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        penalty_index = OPTION_NAMES.index("penalty_function")
        if args[penalty_index : penalty_index + 1] == ("trainable",):
            args = (*args[:penalty_index], TrainablePenalty(), *args[penalty_index + 1 :])
        if kwargs.get("penalty_function") == "trainable":
            kwargs["penalty_function"] = TrainablePenalty()
        if len(args) <= OPTION_NAMES.index("epsilon") and "epsilon" not in kwargs:
            kwargs = {"epsilon": DEFAULT_LOSS_EPSILON, "rel_epsilon": True} | kwargs
        super().__init__(*args, **kwargs)

    def forward(
        self, recon: Tensor, target: Tensor, epsilon: float | None = None, gamma: float = 0.0, eta: float = 0.0
    ) -> Tensor:
        """Compute the loss between paired signals.

        Args:
            recon: Reconstructions, `(batch, ...)`, in the layout that `WienerSimilarityMetric.forward` takes.
            target: Targets, in the shape of `recon`.
            epsilon: Overrides the damping for this call.
            gamma: The width of the uniform noise on both signals.
            eta: The width of the uniform noise on the lag weights.

        Returns:
            A scalar. With `reduction="none"`, `(batch,)`, or `(batch, channels)` if `filter_dim` is 2.
        """
        distances = super().forward(recon, target, epsilon, gamma, eta)
        if self.reduction == "none":
            return distances
        return distances.mean() if self.reduction == "mean" else distances.sum()
