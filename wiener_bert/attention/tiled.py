"""Softmax attention on the CPU, in cache-sized tiles, with dropout and in memory linear in the length.

PyTorch's fused CPU kernel has no dropout and needs values as wide as the keys. This one has neither limit, and
skips trailing padding. Backward recomputes each tile and redraws its dropout mask from the same seed.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..utils.noise import DropoutMasks, draw_seed
from ..utils.tensors import disable_autocast

TILE_PAIRS = 2**20
TILE_MIN_QUERIES = 128
# From SINGLE_HEAD_PAIRS pairs per head, one matrix product per head is faster than a batched product.
SINGLE_HEAD_PAIRS = 2**19

TileIndex = tuple[int | slice, ...]


class TileGroup(NamedTuple):
    """The index of heads that are computed together, their key range, and their query blocks."""

    heads: TileIndex
    keys: slice
    blocks: list[slice]


def _count_unpadded_keys(bias: Tensor | None, batch_size: int, key_count: int) -> list[int]:
    """Return the key count of each row without its trailing padding."""
    if bias is None or (bias[..., -1].flatten(1).amax(1) > -torch.inf).all():
        return [key_count] * batch_size
    is_unmasked = (bias.amax((1, 2)) > -torch.inf).expand(batch_size, key_count)
    return (is_unmasked * torch.arange(1, key_count + 1, device=is_unmasked.device)).amax(1).tolist()


def _plan_tiles(query: Tensor, key: Tensor, bias: Tensor | None) -> Iterator[TileGroup]:
    batch_size, head_count, query_count, _ = query.shape
    key_count = key.shape[2]
    row_key_counts = _count_unpadded_keys(bias, batch_size, key_count)
    if query_count * key_count < SINGLE_HEAD_PAIRS:
        step = max(TILE_PAIRS // (head_count * query_count * key_count), 1)
        for row in range(0, batch_size, step):
            yield TileGroup(
                (slice(row, row + step), slice(None)), slice(max(row_key_counts[row : row + step])), [slice(None)]
            )
        return
    for row in range(batch_size):
        count = row_key_counts[row]
        step = max(TILE_PAIRS // count, TILE_MIN_QUERIES)
        blocks = [slice(start, start + step) for start in range(0, query_count, step)]
        for head in range(head_count):
            yield TileGroup((row, head), slice(count), blocks)


def _gather_keys(x: Tensor, group: TileGroup) -> Tensor:
    """Return a contiguous copy of the group's keys or values, which all of its tiles share."""
    return x[(*group.heads, group.keys)].contiguous()


def _compute_tile_probabilities(
    queries: Tensor, keys: Tensor, bias: Tensor | None, group: TileGroup, block: slice
) -> Tensor:
    logits = queries @ keys.mT
    if bias is not None:
        logits += bias[(*group.heads, block, group.keys)]
    return torch.softmax(logits, -1, out=logits)


def _accumulate_tile(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.add_(term)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_p: float) -> Tensor:
        ctx.dropout_p, ctx.seed, ctx.groups = (
            dropout_p,
            draw_seed() if dropout_p else 0,
            list(_plan_tiles(query, key, bias)),
        )
        masks = DropoutMasks(dropout_p, ctx.seed)
        batch, heads, length, _ = query.shape
        bias = bias if bias is None else bias.expand(batch, heads, length, key.shape[2])
        context = value.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
        for group in ctx.groups:
            keys, values = _gather_keys(key, group), _gather_keys(value, group)
            for block in group.blocks:
                rows = (*group.heads, block)
                probs = _compute_tile_probabilities(query[rows], keys, bias, group, block)
                if dropout_p:
                    probs *= masks.draw_mask(probs)
                torch.mul(probs @ values, masks.scale, out=context[rows])
        ctx.save_for_backward(query, key, value, bias, context)
        return context

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_context: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, bias, context = ctx.saved_tensors
        masks = DropoutMasks(ctx.dropout_p, ctx.seed)
        grad_query, grad_key, grad_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        # The softmax gradient needs Σ_j p_j ∂p_j, which equals this sum over the value width.
        delta = (grad_context * context).sum(-1, keepdim=True)
        with disable_autocast(query):
            for group in ctx.groups:
                keys, values = _gather_keys(key, group), _gather_keys(value, group)
                group_grad_key: Any = None
                group_grad_value: Any = None
                for block in group.blocks:
                    rows = (*group.heads, block)
                    queries, grad_rows = query[rows].contiguous(), grad_context[rows] * masks.scale
                    probs = _compute_tile_probabilities(queries, keys, bias, group, block)
                    dropped_probs = masks.draw_mask(probs).to(probs.dtype).mul_(probs) if ctx.dropout_p else probs
                    group_grad_value = _accumulate_tile(group_grad_value, dropped_probs.mT @ grad_rows)
                    grad_logits = (grad_rows @ values.mT).mul_(dropped_probs)
                    grad_logits.addcmul_(probs, delta[rows], value=-1)
                    grad_query[rows] = grad_logits @ keys
                    group_grad_key = _accumulate_tile(group_grad_key, grad_logits.mT @ queries)
                grad_key[(*group.heads, group.keys)], grad_value[(*group.heads, group.keys)] = (
                    group_grad_key,
                    group_grad_value,
                )
        return grad_query, grad_key, grad_value, None, None


def compute_tiled_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_p: float) -> Tensor:
    """Return `dropout(softmax(query @ key.mT + bias)) @ value` for `(batch, heads, length, width)` tensors."""
    return _TiledAttention.apply(query, key, value, bias, dropout_p)
