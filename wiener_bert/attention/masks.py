"""Build attention masks, and convert every accepted form to an additive bias."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, sdpa_mask

from ..utils.tensors import is_eager_cpu, is_tracing


def build_model_mask(attention_mask: Tensor | None = None, **arguments: Any) -> Tensor | None:
    """Build the mask for `AttentionMaskInterface`. A padding mask keeps the shape `(batch, 1, 1, keys)`."""
    if arguments["mask_function"] is not bidirectional_mask_function:
        # Without a mask, causal attention aligns the last query with the last key, which is wrong for a static cache.
        is_aligned = not is_tracing() and arguments["q_length"] in (1, arguments["kv_length"])
        arguments["allow_is_causal_skip"] = arguments.get("allow_is_causal_skip", True) and is_aligned
        return sdpa_mask(attention_mask=attention_mask, **arguments)
    if attention_mask is None:
        return None
    if attention_mask.ndim not in (2, 3):
        raise ValueError(f"`attention_mask` must have 2, 3 or 4 dimensions; got {tuple(attention_mask.shape)}.")
    mask = attention_mask.bool()
    if is_eager_cpu(mask) and mask.all():
        return None
    return mask[:, None, None] if mask.ndim == 2 else mask[:, None]


def build_causal_mask(query_length: int, key_length: int, device: torch.device) -> Tensor:
    """Return a boolean `(1, 1, query_length, key_length)` mask that aligns the last query with the last key."""
    return torch.ones(1, 1, query_length, key_length, dtype=torch.bool, device=device).tril(key_length - query_length)


def build_window_mask(length: int, sliding_window: int, device: torch.device) -> Tensor:
    """Return a boolean `(1, 1, length, length)` mask of the pairs whose offset is below `sliding_window`."""
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=device)
    return mask.tril(sliding_window - 1).triu(1 - sliding_window)


def combine_masks(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Return the mask that applies both 4-D masks. Each is additive if it has a floating-point dtype."""
    if first is None or second is None:
        return second if first is None else first
    if first.is_floating_point():
        return first + second if second.is_floating_point() else first.where(second.bool(), -torch.inf)
    return combine_masks(second, first) if second.is_floating_point() else first.bool() & second.bool()


def convert_mask_to_bias(
    mask: Tensor | None, logits_shape: tuple[int, ...], dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    """Convert a mask to an additive bias with `-inf` at masked keys.

    Args:
        mask: `(batch, keys)`, `(batch, queries, keys)`, or 4-D and broadcastable to `logits_shape`.
        logits_shape: `(batch, heads, queries, keys)`.
        dtype: The dtype of the bias.

    Returns:
        The 4-D bias, and `is_fully_masked` `(..., queries, 1)`. Either is None if it would have no effect. A fully
        masked query has a bias of 0, which keeps its softmax finite, and the caller must zero its output.
    """
    if mask is None:
        return None, None
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 3, 4):
        actual = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"`attention_mask` must be a tensor with 2, 3 or 4 dimensions; got {actual}.")
    if mask.ndim < 4 and mask.is_floating_point():
        # A tokenizer's mask of ones and zeros is not additive, even after a cast to float.
        dims = tuple(range(1, mask.ndim))
        is_binary = (mask == 1).any(dims, keepdim=True) & ((mask == 0) | (mask == 1)).all(dims, keepdim=True)
        mask = torch.where(is_binary, mask.log(), mask)
    if mask.ndim < 4:
        mask = mask[:, None, None] if mask.ndim == 2 else mask[:, None]
    if any(size != expected and size != 1 for size, expected in zip(mask.shape, logits_shape, strict=True)):
        raise ValueError(
            f"`attention_mask` must broadcast to (batch, heads, queries, keys) = {logits_shape}; "
            f"got {tuple(mask.shape)}."
        )

    # Fast path for a boolean mask without fully masked queries.
    if mask.dtype == torch.bool and is_eager_cpu(mask) and mask.any(-1).all():
        return (None if mask.all() else torch.where(mask, 0.0, -torch.inf).to(dtype)), None
    if mask.is_floating_point():
        is_masked, bias = mask <= torch.finfo(mask.dtype).min / 2, mask.to(dtype)
    else:
        is_masked, bias = mask == 0, torch.zeros_like(mask, dtype=dtype)
    is_fully_masked = is_masked.all(-1, keepdim=True)
    bias = bias.masked_fill(is_masked, -torch.inf).masked_fill(is_fully_masked, 0.0)
    if is_eager_cpu(bias) and not is_fully_masked.any():
        return (bias if bias.requires_grad or bias.any() else None), None
    return bias, is_fully_masked


class AttentionPattern(NamedTuple):
    """The causal and sliding-window constraints on query-key offsets. See `compute_attention`."""

    is_causal: bool = False
    sliding_window: int | None = None
    position_bias: Callable[[int], Tensor] | Tensor | None = None

    def build_bias(
        self, mask: Tensor | None, query: Tensor, key: Tensor, needs_causal_bias: bool = False
    ) -> tuple[Tensor | None, Tensor | None, bool]:
        """Combine the pattern with `mask`, for `(batch, heads, length, width)` queries and keys.

        Returns:
            The results of `convert_mask_to_bias`, and whether the caller must still apply causal masking. That is
            left to the caller only if there is no bias, and `needs_causal_bias` is False.
        """
        is_causal, query_length, key_length = self.is_causal, query.shape[2], key.shape[2]
        if self.sliding_window is not None:
            mask = combine_masks(mask, build_window_mask(key_length, self.sliding_window, query.device))
        position_bias = self.position_bias(key_length) if callable(self.position_bias) else self.position_bias
        needs_causal_bias |= position_bias is not None
        if is_causal and (mask is not None or needs_causal_bias or is_tracing() or query_length != key_length):
            mask, is_causal = combine_masks(mask, build_causal_mask(query_length, key_length, query.device)), False
        if mask is None and position_bias is None:
            return None, None, is_causal
        dtype = torch.promote_types(query.dtype, torch.float32)
        bias, is_fully_masked = convert_mask_to_bias(mask, (*query.shape[:3], key_length), dtype)
        if position_bias is not None:
            bias = position_bias.to(dtype) if bias is None else bias + position_bias
        return bias, is_fully_masked, is_causal


def mask_outputs(outputs: Tensor, is_fully_masked: Tensor | None, head_mask: Tensor | None = None) -> Tensor:
    """Zero the fully masked queries of `(batch, heads, queries, ...)` outputs, and multiply by `head_mask`."""
    outputs = outputs if is_fully_masked is None else outputs.masked_fill(is_fully_masked, 0.0)
    return outputs if head_mask is None else outputs * head_mask.to(outputs)
