"""The unit impulse `δ`, and the lag weights `T`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..utils.noise import add_noise
from .options import Penalty

Device = torch.device | str


def make_mesh(shape: Sequence[int], dtype: torch.dtype, device: Device) -> Tensor:
    """Return lag coordinates `(*shape, len(shape))`, from −1 to 1 along each axis and exactly 0 at the center."""
    axes = [(2 * torch.arange(n, dtype=dtype, device=device) - (n - 1)) / max(n - 1, 1) for n in shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)


def make_delta(shape: Sequence[int], dtype: torch.dtype | None = None, device: Device = "cpu") -> Tensor:
    """Build the unit impulse `δ`.

    Args:
        shape: The filter shape.
        dtype: The result's dtype. None selects the default dtype.
        device: The result's device.

    Returns:
        A tensor of `shape` that is 1 at the center index and 0 elsewhere.
    """
    delta = torch.zeros(tuple(shape), dtype=dtype, device=device)
    delta[tuple(n // 2 for n in shape)] = 1
    return delta


def make_constant_weights(mesh: Tensor, value: float = 1) -> Tensor:
    """Build constant lag weights.

    Args:
        mesh: Lag coordinates, `(*shape, axes)`.
        value: The weight of every lag.

    Returns:
        The weights, `(*shape,)`.
    """
    return torch.full_like(mesh[..., 0], value)


def compute_gaussian_weights(standardized: Tensor) -> Tensor:
    """Compute `exp(−|z|² / 2)`. The tail is flushed to 0: subnormals are slow, and lags of weight 0 are skipped.

    Args:
        standardized: Standardized lag coordinates `z`, `(*shape, axes)`.

    Returns:
        The weights, `(*shape,)`.
    """
    weights = torch.exp(-standardized.square().sum(-1) / 2)
    return weights.masked_fill(weights < torch.finfo(weights.dtype).eps ** 2, 0.0)


def make_penalty(
    shape: Sequence[int], function: Penalty, std: float, eta: float, dtype: torch.dtype, device: Device
) -> Tensor:
    """Build the lag weights `T`.

    Args:
        shape: The filter shape.
        function: None or `"identity"` for ones, `"gaussian"`, or a callable of the mesh `(*shape, axes)`.
        std: The standard deviation of the Gaussian.
        eta: The width of the uniform noise on the weights.
        dtype: The result's dtype.
        device: The result's device.

    Returns:
        `T`, `(*shape,)`.
    """
    mesh = make_mesh(shape, dtype, device)
    if callable(function):
        weights = torch.as_tensor(function(mesh)).to(mesh)
        if weights.numel() != math.prod(shape):
            raise ValueError(
                f"`penalty_function` must map the mesh {tuple(mesh.shape)} to one weight per lag, "
                f"{tuple(shape)}; got {tuple(weights.shape)}."
            )
    else:
        weights = compute_gaussian_weights(mesh / std) if function == "gaussian" else make_constant_weights(mesh)
    return add_noise(weights.reshape(tuple(shape)), eta)


class TrainablePenalty(nn.Module):
    """Learned lag weights, piecewise linear in the distance from zero lag, so that they apply to any filter shape.

    The weights are initialized to 1. Their mean square stays 1 and each is at least `min_weight`, so training cannot
    minimize the loss by driving them to 0.

    Args:
        knot_count: The number of knots of the piecewise linear function.
        min_weight: The lower bound on each weight.
    """

    def __init__(self, knot_count: int = 16, min_weight: float = 0.1) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(knot_count))
        self.min_weight = min_weight

    def forward(self, mesh: Tensor) -> Tensor:
        """Map lag coordinates `mesh`, `(*shape, axes)`, to weights `(*shape,)`."""
        knot_values = self.min_weight + (1 - self.min_weight) * self.logits.to(mesh).sigmoid()
        position = mesh.square().mean(-1).sqrt() * (len(knot_values) - 1)
        lower_index = position.long().clamp_max(len(knot_values) - 2)
        weights = torch.lerp(knot_values[lower_index], knot_values[lower_index + 1], position - lower_index)
        return weights / weights.square().mean().sqrt()
