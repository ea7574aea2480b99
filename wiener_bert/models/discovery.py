"""Infer the head shape and the attention keywords of a derived family from its stock attention module."""

import inspect
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn

# The attribute names of the head count and head size in attention modules. The first match is used.
HEAD_COUNT_NAMES = ("num_heads", "n_heads", "num_attention_heads", "n_head", "heads")
HEAD_SIZE_NAMES = ("qk_head_dim", "head_dim", "attention_head_size", "key_value_proj_dim", "head_size")
# The keywords that `wiener_attention_forward` implements, and those that affect no attention function's result.
KNOWN_KEYWORDS = {
    *("module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "kwargs"),
    *("sliding_window", "position_bias", "softcap", "s_aux", "output_attentions"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("position_ids", "cache_position", "deterministic", "cache", "past_key_values", "use_cache"),
}


def _get_forward_code(module_class: Any) -> CodeType | None:
    return getattr(inspect.unwrap(module_class.forward), "__code__", None)


def calls_attention_interface(module: nn.Module) -> bool:
    """Return whether the `forward` of `module` looks up its function in Transformers' attention interface."""
    code = _get_forward_code(type(module))
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def computes_shared_loss(model_class: type) -> bool:
    """Return whether `forward` can pass `num_items_in_batch` to one of Transformers' shared loss functions."""
    code = _get_forward_code(model_class)
    return code is not None and "loss_function" in code.co_names and bool(code.co_flags & inspect.CO_VARKEYWORDS)


def _iter_strings(constants: tuple[Any, ...]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple):
            yield from _iter_strings(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def find_unsupported_keywords(module: nn.Module) -> frozenset[str]:
    """Return the string constants of `forward` and the eager function's parameters, except `KNOWN_KEYWORDS`.

    Any other keyword comes from the model's caller, and the stock attention functions ignore it too.
    """
    forward = inspect.unwrap(type(module).forward)
    eager = forward.__globals__.get("eager_attention_forward")
    names = {*_iter_strings(forward.__code__.co_consts), *(inspect.signature(eager).parameters if eager else ())}
    return frozenset(names - KNOWN_KEYWORDS)


def _find_size(sources: list[Any], names: tuple[str, ...]) -> int | None:
    sizes = (getattr(source, name, None) for source in sources for name in names)
    return next((size for size in sizes if isinstance(size, int)), None)


def infer_head_shape(attention: nn.Module) -> tuple[int, int]:
    """Return the count and the size of the query heads of `attention`, from its attributes or its config."""
    sources = [attention, getattr(attention, "config", None)]
    head_count, head_size = _find_size(sources, HEAD_COUNT_NAMES), _find_size(sources, HEAD_SIZE_NAMES)
    if head_count and not head_size and (hidden_size := _find_size(sources, ("hidden_size",))):
        head_size = hidden_size // head_count
    if not head_count or not head_size:
        raise ValueError(
            f"The head count and size of {type(attention).__name__} are unknown. Pass `get_head_shape` to "
            "`register_family`."
        )
    return head_count, head_size


def has_phase_shift_layout(module: ModuleType, config: Any) -> bool:
    """Return whether rotary embeddings rotate all of a head, with its first half as the real parts."""
    rope = getattr(config, "rope_parameters", None) or {}
    groups = [group for group in (rope, *rope.values()) if isinstance(group, dict)]
    is_partial = hasattr(config, "qk_rope_head_dim") or any(x.get("partial_rotary_factor", 1) != 1 for x in groups)
    if not rope or is_partial or config.sub_configs or config.is_encoder_decoder or not hasattr(module, "rotate_half"):
        return False
    return bool(module.rotate_half(torch.arange(4, device="cpu")).tolist() == [-2, -3, 0, 1])
