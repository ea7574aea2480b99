"""Wiener attention as a function of Transformers' attention interface."""

import zlib
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..utils.internals import is_collecting_attentions
from .heads import WienerHeadsMixin, get_heads
from .masks import build_model_mask
from .packing import PackedBatch
from .paths import compute_attention
from .positions import Phases, compute_default_phases

# The package and each checkpoint's bundled code share Transformers' registries, so names include a module hash.
_MODULE_HASH = f"{zlib.crc32(__name__.encode()):08x}"
# The key under which the attention modules of a Wiener model look up their function.
FUNCTION_NAME = f"wiener-{_MODULE_HASH}"
# The attention implementation name of a Wiener config, which selects the mask function.
ATTENTION_NAME = f"{FUNCTION_NAME}-config"


def wiener_attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    wiener_head_mask: Tensor | None = None,
    wiener_output_attentions: bool | None = None,
    wiener_phases: Phases | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attend with the heads of `module`. See `compute_attention` for the arguments and the results.

    Args:
        query, key, value: `(batch, heads, length, head_size)`.
        scaling: The factor on dot products. It has no effect here: conversion puts it in a gain.
        position_bias: An additive bias that broadcasts to the logits.
        s_aux: The logits of attention sinks, `(heads,)`.
        wiener_output_attentions: None means that the weights are returned if Transformers is collecting them.
        wiener_phases: The phases of the `position_ids`. Without one for each key, positions are consecutive.
        kwargs: The keywords of a packed batch, and those that the model passes through from its caller.
    """
    heads = get_heads(module)
    if not isinstance(heads, WienerHeadsMixin):
        raise ValueError("Only a Wiener model can use Wiener attention. See `convert_bert` and `make_bert_model`.")
    for name in heads.unsupported_keywords.intersection(kwargs):
        if kwargs[name] is not None:
            raise ValueError(f"{type(module).__name__} passes `{name}`, which Wiener attention does not implement.")
    if heads.observer is not None:
        heads.dot_product_scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    if wiener_output_attentions is None:
        wiener_output_attentions = bool(kwargs.get("output_attentions")) or is_collecting_attentions()
    phases = wiener_phases if heads.shifts_phases else None
    if heads.shifts_phases and (phases is None or (phases.key is not None and phases.key.shape[1] != key.shape[2])):
        phases = compute_default_phases(query, key)
    context, probs = compute_attention(
        heads,
        query,
        key,
        value,
        attention_mask,
        dropout,
        is_causal=getattr(module, "is_causal", False) if is_causal is None else is_causal,
        packed=PackedBatch.from_keywords(kwargs),
        phases=phases,
        sliding_window=sliding_window,
        position_bias=position_bias,
        softcap=softcap,
        sinks=s_aux,
        head_mask=wiener_head_mask,
        output_attentions=wiener_output_attentions,
    )
    # Some attention modules call `view` on the context, which requires it to be contiguous.
    return context.contiguous(), probs


def run_stock_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    """Compute dot-product attention for a stock model that was loaded with the implementation of a Wiener config.

    TRL loads its reference model in that way.
    """
    if hasattr(module.config, "wiener_format") or kwargs.get("s_aux") is not None:
        raise ValueError(
            f"{type(module).__name__} is a stock module, and cannot use the attention of a Wiener config. "
            "Build it from a stock config, and in TRL pass `ref_model`."
        )
    return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)


AttentionInterface.register(FUNCTION_NAME, wiener_attention_forward)
AttentionInterface.register(ATTENTION_NAME, run_stock_attention)
AttentionMaskInterface.register(FUNCTION_NAME, build_model_mask)
AttentionMaskInterface.register(ATTENTION_NAME, build_model_mask)
