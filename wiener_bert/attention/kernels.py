"""Softmax attention in PyTorch operators, and the choice between its implementations.

Queries, keys and values are `(batch, heads, length, width)`. A bias is None or broadcasts to the logits.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..utils.internals import is_functorch_active
from ..utils.noise import dropout
from ..utils.tensors import is_eager_cpu, is_tracing, run_checkpointed, upcast
from .masks import build_causal_mask, convert_mask_to_bias
from .tiled import TILE_PAIRS, compute_tiled_attention

# cuDNN is excluded: it builds a plan for each new shape, and the shapes of length buckets rarely repeat.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
CUDA_ALIGNMENT = 8
BFLOAT16_MIN_CAPABILITY = (8, 0)
# Up to MAX_SAVED_PAIRS pairs per head, saving the probabilities for backward is faster and needs little memory.
MAX_SAVED_PAIRS = 2**12
MAX_TILED_INFERENCE_KEYS = 1024
BLOCK_PAIRS = 2**22
BLOCK_MIN_QUERIES = 128
CPU_CACHE_ELEMENTS = 2**19


def _split_bias(bias: Tensor | None, split_size: int, dim: int, part_count: int) -> Sequence[Tensor | None]:
    return [bias] * part_count if bias is None or bias.shape[dim] == 1 else bias.split(split_size, dim)


def attend_in_chunks(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> Tensor:
    """Return `attend(query, key, value, bias)`, computed in chunks of rows whose features fit in the CPU cache."""
    if not is_eager_cpu(query) or query.shape[0] == 1:
        return attend(query, key, value, bias)
    if (row_count := max(CPU_CACHE_ELEMENTS // query.shape[1:].numel(), 1)) >= query.shape[0]:
        return attend(query, key, value, bias)
    # Splitting and concatenating in the memory layout `(batch, length, heads, width)` avoids two copies.
    chunks = [[rows.transpose(1, 2) for rows in x.transpose(1, 2).split(row_count)] for x in (query, key, value)]
    biases = _split_bias(bias, row_count, 0, len(chunks[0]))
    return torch.cat([attend(*chunk).transpose(1, 2) for chunk in zip(*chunks, biases, strict=True)]).transpose(1, 2)


def repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    """Repeat the heads of grouped keys or values `x` to match the head count of `query`."""
    if x.shape[1] == query.shape[1]:
        return x
    return x[:, :, None].expand(-1, -1, query.shape[1] // x.shape[1], -1, -1).flatten(1, 2)


def compute_probabilities(logits: Tensor, bias: Tensor | None, dropout_p: float, sinks: Tensor | None = None) -> Tensor:
    """Return `dropout(softmax(logits + bias))`. `sinks` `(heads,)` are the logits of an extra key with a zero value."""
    logits = logits if bias is None else logits + bias
    if sinks is None:
        return dropout(logits.softmax(-1), dropout_p)
    sink_logits = sinks.to(logits.dtype).view(-1, 1, 1).expand(*logits.shape[:-1], 1)
    return dropout(torch.cat([logits, sink_logits], -1).softmax(-1)[..., :-1], dropout_p)


def _build_causal_bias(query: Tensor) -> Tensor | None:
    length = query.shape[2]
    mask = build_causal_mask(length, length, query.device)
    return convert_mask_to_bias(mask, (1, 1, length, length), query.dtype)[0]


def compute_blocked_attention(
    compute_logits: Callable[[Tensor], Tensor],
    query: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    is_causal: bool = False,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend one block of queries at a time. `compute_logits` maps a block to `(batch, heads, queries, keys)`."""

    # The union is quoted because PyTorch 2.9 cannot compile it.
    def attend_block(block: Tensor, block_bias: "Tensor | None") -> Tensor:
        probs = compute_probabilities(compute_logits(block), block_bias, dropout_p, sinks)
        return probs @ value.to(probs.dtype)

    bias = _build_causal_bias(query) if is_causal else bias
    if is_tracing():
        return attend_block(query, bias)
    block_size = max(BLOCK_PAIRS // value.shape[:3].numel(), BLOCK_MIN_QUERIES)
    if block_size >= query.shape[2]:
        return attend_block(query, bias)
    blocks = query.split(block_size, 2)
    biases = _split_bias(bias, block_size, 2, len(blocks))
    return torch.cat([run_checkpointed(attend_block, *block) for block in zip(blocks, biases, strict=True)], 2)


def _select_sdpa_dtype(query: Tensor, value: Tensor) -> torch.dtype:
    """Return the dtype for SDPA, which is never float16 because features can exceed its range."""
    if value.dtype != torch.bfloat16:
        return query.dtype
    if query.is_cuda and torch.cuda.get_device_capability(query.device) < BFLOAT16_MIN_CAPABILITY:
        return query.dtype
    return torch.bfloat16


def _compute_sdpa(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_p: float, is_causal: bool
) -> Tensor:
    dtype, value_width = _select_sdpa_dtype(query, value), value.shape[-1]
    width = max(query.shape[-1], value_width)
    # Only NVIDIA's memory-efficient kernel accepts narrower values. FlashAttention takes bfloat16 without a bias.
    needs_equal_widths = not query.is_cuda or bool(torch.version.hip) or (bias is None and dtype == torch.bfloat16)

    def pad_to_width(x: Tensor, width: int) -> Tensor:
        x, width = x.to(dtype), width + (-width % CUDA_ALIGNMENT if x.is_cuda else 0)
        return x if x.shape[-1] == width else functional.pad(x, (0, width - x.shape[-1]))

    query, key = pad_to_width(query, width), pad_to_width(key, width)
    value = pad_to_width(value, width if needs_equal_widths else value_width)
    bias = bias if bias is None else bias.to(dtype)
    with sdpa_kernel(SDPA_BACKENDS) if query.is_cuda else nullcontext():
        context = functional.scaled_dot_product_attention(query, key, value, bias, dropout_p, is_causal, scale=1.0)
    return context[..., :value_width]


def _attend_single_query(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_p: float) -> Tensor:
    """Attend with one query per head. Heads that share a key head are batched, so that the cache is not copied."""
    batch_size, head_count = query.shape[:2]
    logits = query.reshape(batch_size, key.shape[1], -1, query.shape[-1]) @ key.mT
    probs = compute_probabilities(logits.view(batch_size, head_count, 1, -1), bias, dropout_p).to(value.dtype)
    return (probs.view(batch_size, key.shape[1], -1, key.shape[2]) @ value).view(batch_size, head_count, 1, -1)


def _needs_unfused_operators(query: Tensor, bias: Tensor | None) -> bool:
    """Return whether to use unfused operators instead of SDPA.

    Fused kernels support neither bias gradients, `torch.func` nor float64 on a GPU. An exported graph would decompose
    them and keep the padded values.
    """
    return (
        (bias is not None and bias.requires_grad)
        or (query.is_cuda and query.dtype == torch.float64)
        or (is_tracing() and query.is_cpu and (torch.compiler.is_exporting() or not torch.compiler.is_compiling()))
        or is_functorch_active()
    )


def compute_feature_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_p: float, is_causal: bool = False
) -> Tensor:
    """Attend with the logits `query @ key.mT`, in memory linear in the length. `is_causal` replaces `bias`.

    Returns:
        The context `(batch, heads, queries, value width)`.
    """
    if not is_tracing() and query.shape[2] == 1:
        return _attend_single_query(query, key, value, bias, dropout_p)
    key, value = repeat_heads(key, query), repeat_heads(value, query)
    if _needs_unfused_operators(query, bias):
        return compute_blocked_attention(lambda block: block @ key.mT, query, value, bias, dropout_p, is_causal)
    # On a CPU, SDPA needs padded values. It is faster only in bfloat16, if it can skip half of the pairs, or in
    # inference on more keys than the tiles of `tiled.py` keep in the cache.
    is_long_inference = not query.requires_grad and not is_tracing() and key.shape[2] > MAX_TILED_INFERENCE_KEYS
    if is_eager_cpu(query) and (dropout_p or not (is_causal or value.dtype == torch.bfloat16 or is_long_inference)):
        bias, value = _build_causal_bias(query) if is_causal else bias, upcast(value)
        pair_count = query.shape[2] * key.shape[2]
        is_too_large_to_save = query.requires_grad and pair_count > MAX_SAVED_PAIRS
        if is_too_large_to_save or pair_count * query.shape[0] * query.shape[1] > TILE_PAIRS:
            return compute_tiled_attention(query, key, value, bias, dropout_p)
        # Without `contiguous`, the product would make a transposing copy of the keys, which is slower.
        return compute_probabilities(query @ key.contiguous().mT, bias, dropout_p) @ value
    return _compute_sdpa(query, key, value, bias, dropout_p, is_causal)
