"""Choose the code path of an attention call: Triton kernels, length buckets, chunks of rows, or explicit weights."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..utils.internals import get_children
from ..utils.tensors import disable_autocast, is_eager_cpu, is_tracing
from .fused.dispatch import can_use_fused_attention, compute_fused_attention, has_fused_kernels
from .heads import WienerHeadsMixin
from .kernels import (
    attend_in_chunks,
    compute_blocked_attention,
    compute_feature_attention,
    compute_probabilities,
    repeat_heads,
)
from .masks import AttentionPattern, combine_masks, mask_outputs
from .packing import PackedBatch, attend_in_buckets, build_block_diagonal_mask
from .positions import Phases, shift_phases
from .spectral import MAX_SPECTRAL_LENGTH, compute_spectral_attention


def compute_attention(
    heads: WienerHeadsMixin,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *,
    is_causal: bool = False,
    packed: PackedBatch | None = None,
    phases: Phases | None = None,
    sliding_window: int | None = None,
    position_bias: Callable[[int], Tensor] | Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    head_mask: Tensor | None = None,
    output_attentions: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Compute Wiener attention. This is the only attention path, for every family.

    Args:
        heads: The metric and the gains.
        query, key, value: `(batch, heads, length, head_size)`.
        mask: Any form that `convert_mask_to_bias` accepts.
        dropout_p: The dropout probability of the attention weights.
        is_causal: Whether a query attends only to keys up to its own position, counted from the end. As in
            Transformers, a `mask` overrides it unless the batch is packed.
        packed: The sequence boundaries, if `batch` is 1 and holds several sequences.
        phases: The phase shifts of relative positions.
        sliding_window: In a packed batch, the exclusive limit on the offset between a query and a key. For
            other batches Transformers puts the window in `mask`.
        position_bias: A finite additive bias that broadcasts to the logits, or a function that maps a sequence
            length to one of shape `(1, heads, length, length)`.
        softcap: If set, the logits become `softcap · tanh(logits / softcap)`, before any bias.
        sinks: The logits `(heads,)` of one more key, whose value is zero.
        head_mask: Factors that broadcast to the attention weights.
        output_attentions: Whether to return the attention weights.

    Returns:
        The context `(batch, queries, heads, head_size)`, and the weights `(batch, heads, queries, keys)` or None.
    """
    if packed is None:
        is_causal, sliding_window = is_causal and mask is None and (is_tracing() or query.shape[2] > 1), None
    pattern = AttentionPattern(is_causal, sliding_window, position_bias)
    if heads.observer is not None:
        query, key, phases = *_apply_phases(query, key, phases), None
        bias = pattern.build_bias(mask, query, key, needs_causal_bias=True)[0]
        heads.observer(heads, query, key, 0.0 if bias is None else bias)
    needs_logits = softcap is not None or sinks is not None
    needs_weights = (
        output_attentions
        or getattr(get_children(heads).get("similarity_function"), "store_filters", False)
        or (head_mask is not None and head_mask.shape[-1] != 1)
        or (not is_tracing() and 0 in (query.numel(), key.numel()))
    )
    is_plain = not needs_weights and not needs_logits and head_mask is None
    if is_plain and has_fused_kernels(query.device) and (spec := heads.get_feature_spec()):
        arguments = value, mask, packed, pattern, spec, heads.get_gains(), heads.log_gains
        if can_use_fused_attention(query, key, *arguments):
            query, key = heads.add_training_noise(query), heads.add_training_noise(key)
            return compute_fused_attention(query, key, *arguments, phases, heads.scaling, dropout_p), None
    query, key = _apply_phases(query, key, phases)
    with disable_autocast(query):
        if packed is not None:
            if is_plain and _is_key_mask(mask) and not isinstance(position_bias, Tensor):
                return _attend_packed(heads, query, key, value, mask, dropout_p, packed, pattern), None
            mask = combine_masks(mask, build_block_diagonal_mask(packed.cu_seq_lens_k, key.shape[2]))
        bias, is_fully_masked, is_causal = pattern.build_bias(mask, query, key, needs_causal_bias=needs_weights)
        if needs_weights or needs_logits:
            query, key, are_features = heads.compute_features(query, key)
            compute_logits = functools.partial(_compute_capped_logits, heads, key, are_features, softcap)
        if needs_weights:
            probs = compute_probabilities(compute_logits(query), bias, dropout_p, sinks)
            probs = mask_outputs(probs, is_fully_masked, head_mask).to(value.dtype)
            return (probs @ repeat_heads(value, query)).transpose(1, 2), probs if output_attentions else None
        if needs_logits:
            values = repeat_heads(value, query)
            context = compute_blocked_attention(compute_logits, query, values, bias, dropout_p, is_causal, sinks)
        else:
            spectral = None if is_causal else _get_spectral_attention(heads, query, key, value, key.shape[2], dropout_p)
            attend_chunk = spectral or functools.partial(
                _attend_queries_and_keys, heads, dropout_p=dropout_p, is_causal=is_causal
            )
            context = attend_in_chunks(attend_chunk, query, key, value, bias)
    context = mask_outputs(context, is_fully_masked, head_mask).transpose(1, 2)
    return context if context.dtype == value.dtype else context.to(value.dtype), None


def _get_spectral_attention(
    heads: WienerHeadsMixin, query: Tensor, key: Tensor, value: Tensor, key_length: int, dropout_p: float
) -> Callable[..., Tensor] | None:
    """Return `compute_spectral_attention` for these heads, if it supports the call."""
    if not is_eager_cpu(query) or key_length > MAX_SPECTRAL_LENGTH or torch.is_grad_enabled():
        return None
    if heads.training or dropout_p or query.element_size() < 4 or not query.dtype == key.dtype == value.dtype:
        return None
    # The spectral path requires equal shapes, which excludes shared keys and cached features.
    if query.shape[:2] != key.shape[:2] or not query.shape[3] == key.shape[3] == value.shape[3]:
        return None
    if (spec := heads.get_feature_spec()) is None or spec.is_normalized or spec.has_coefficients:
        return None
    return functools.partial(compute_spectral_attention, spec=spec, scaling=heads.scaling, gains=heads.get_gains())


def _attend_queries_and_keys(
    heads: WienerHeadsMixin,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
) -> Tensor:
    query, key, are_features = heads.compute_features(query, key)
    return _attend_features(heads, query, key, value, bias, is_causal, dropout_p, are_features)


def _attend_features(
    heads: WienerHeadsMixin,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    dropout_p: float,
    are_features: bool,
) -> Tensor:
    if are_features:
        return compute_feature_attention(query, key, value, bias, dropout_p, is_causal)
    compute_logits = functools.partial(heads.compute_logits, key=key, are_features=False)
    return compute_blocked_attention(compute_logits, query, repeat_heads(value, query), bias, dropout_p, is_causal)


def _attend_packed(
    heads: WienerHeadsMixin,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_mask: Tensor | None,
    dropout_p: float,
    packed: PackedBatch,
    pattern: AttentionPattern,
) -> Tensor:
    spectral = (
        None if pattern.is_causal else _get_spectral_attention(heads, query, key, value, packed.max_length_k, dropout_p)
    )
    if spectral is not None:
        return attend_in_buckets(lambda *x, is_causal: spectral(*x), query, key, value, key_mask, packed, pattern)
    query, key, are_features = heads.compute_features(query, key)  # Compute the features once for all buckets.
    attend_bucket = functools.partial(_attend_features, heads, dropout_p=dropout_p, are_features=are_features)
    return attend_in_buckets(attend_bucket, query, key, value, key_mask, packed, pattern).to(value.dtype)


def _compute_capped_logits(
    heads: WienerHeadsMixin, key: Tensor, are_features: bool, softcap: float | None, query: Tensor
) -> Tensor:
    logits = heads.compute_logits(query, key, are_features)
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def _apply_phases(query: Tensor, key: Tensor, phases: Phases | None) -> tuple[Tensor, Tensor]:
    return (query, key) if phases is None else (shift_phases(query, phases.query), shift_phases(key, phases.key))


def _is_key_mask(mask: Tensor | None) -> bool:
    return mask is None or (mask.dtype == torch.bool and mask.shape[:-1] == (1, 1, 1))
