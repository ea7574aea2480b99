"""Histograms of oriented gradients for small grayscale images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

DIRECTION_COUNT = 8


def compute_edge_histograms(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """Return histograms of gradients in eight directions and 5x5 overlapping cells, which tolerate small shifts.

    `(rows, pixels) -> (rows, 200)`. Each image is padded and resized to 20x20. At each pixel the Sobel gradient g
    gives direction d the vote |g| · max(cos(angle between g and d), 0)⁸. A cell's mean vote is raised to the power 0.4.
    """
    images = functional.pad(rows.view(-1, 1, *shape), [math.ceil(side / 8) for side in shape[::-1] for _ in range(2)])
    images = functional.interpolate(images, (20, 20), mode="bicubic", antialias=max(shape) > 16)[:, 0]
    x_differences, y_differences = images[:, :, 2:] - images[:, :, :-2], images[:, 2:] - images[:, :-2]
    dx = (x_differences[:, 2:] + 2 * x_differences[:, 1:-1] + x_differences[:, :-2])[:, None]
    dy = (y_differences[:, :, 2:] + 2 * y_differences[:, :, 1:-1] + y_differences[:, :, :-2])[:, None]
    magnitude = (dx * dx).addcmul_(dy, dy).sqrt_().add_(1e-6)
    angles = torch.arange(DIRECTION_COUNT // 2)[:, None, None] * (2 * math.pi / DIRECTION_COUNT)
    cosine = (dx / magnitude * angles.cos()).addcmul_(dy / magnitude, angles.sin())
    votes = cosine.square().square_().square_().mul_(magnitude).copysign_(cosine)
    votes = torch.cat([votes.clamp_min(0), votes.clamp_max_(0).neg_()], 1)
    cells = functional.avg_pool1d(torch.eye(18), 6, 3)
    return (votes.flatten(2) @ torch.kron(cells, cells)).flatten(1).pow_(0.4)
