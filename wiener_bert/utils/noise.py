"""Dropout and uniform noise from 16 random bits per element.

On a CPU, drawing a dropout mask with PyTorch's generator takes longer than the attention that the mask applies to.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .tensors import is_eager_cpu

INT16_LEVEL_COUNT = 2**16
# Below NUMPY_RNG_MIN_ELEMENTS, seeding a NumPy generator takes longer than sampling with PyTorch's.
NUMPY_RNG_MIN_ELEMENTS = 2**12


def draw_seed() -> int:
    """Draw a seed from torch's generator, so that `manual_seed` and gradient checkpointing reproduce the samples.

    Returns:
        An integer in `[0, 2**62)`.
    """
    return int(torch.randint(2**62, (), device="cpu"))


def _draw_int16(bit_generator: np.random.BitGenerator, count: int) -> np.ndarray:
    return bit_generator.random_raw((count + 3) // 4).view(np.int16)[:count]


class DropoutMasks:
    """A reproducible stream of independent dropout masks.

    Args:
        dropout_p: The drop probability. It is rounded to a multiple of 1/65,536, and `scale` compensates for the
            rounded value, so the result is unbiased.
        seed: The seed of the stream.
    """

    def __init__(self, dropout_p: float, seed: int) -> None:
        dropped_level_count = round(dropout_p * INT16_LEVEL_COUNT)
        self.keep_threshold = dropped_level_count - INT16_LEVEL_COUNT // 2
        self.scale = (
            INT16_LEVEL_COUNT / (INT16_LEVEL_COUNT - dropped_level_count)
            if dropped_level_count < INT16_LEVEL_COUNT
            else 0.0
        )
        self.bit_generator = np.random.SFC64(seed)

    def draw_mask(self, like: Tensor) -> Tensor:
        """Draw the next mask.

        Args:
            like: A tensor with the mask's shape.

        Returns:
            A uint8 CPU tensor that is 1 for kept elements and 0 for dropped ones.
        """
        keep_mask = (_draw_int16(self.bit_generator, like.numel()) >= self.keep_threshold).view(np.uint8)
        return torch.from_numpy(keep_mask).view(like.shape)


def _should_use_numpy_rng(x: Tensor) -> bool:
    return is_eager_cpu(x) and x.element_size() >= 4 and x.numel() >= NUMPY_RNG_MIN_ELEMENTS


def dropout(x: Tensor, dropout_p: float) -> Tensor:
    """Apply training-mode dropout, with NumPy's generator for large CPU tensors.

    Args:
        x: A tensor of any shape.
        dropout_p: The drop probability.

    Returns:
        `x` with dropped elements zeroed and the others rescaled to preserve the mean.
    """
    if not dropout_p:
        return x
    if not _should_use_numpy_rng(x):
        return functional.dropout(x, dropout_p)
    masks = DropoutMasks(dropout_p, draw_seed())
    # The mask is saved for the backward pass, so it stays uint8: one byte per element.
    return (x * masks.draw_mask(x)).mul_(masks.scale)


class Dropout(nn.Dropout):
    """`nn.Dropout`, implemented with this module's `dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p if self.training else 0.0)


def add_noise(x: Tensor, width: float) -> Tensor:
    """Add uniform noise on (−width/2, width/2).

    Args:
        x: A tensor of any shape.
        width: The width of the noise interval.

    Returns:
        The sum in the shape of `x`, or `x` itself if `width` is 0.
    """
    if not width:
        return x
    if not _should_use_numpy_rng(x):
        return torch.add(x, torch.rand_like(x) - 0.5, alpha=width)
    # `noise` has the strides of `x`, so that the addition is one sequential pass over memory.
    noise = torch.empty_like(x)
    noise.as_strided((x.numel(),), (1,)).copy_(torch.from_numpy(_draw_int16(np.random.SFC64(draw_seed()), x.numel())))
    return torch.add(x, noise.add_(0.5), alpha=width / INT16_LEVEL_COUNT)
