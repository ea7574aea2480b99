"""The `forward` of a base model. By default it computes all positions, because the caller may read any of them."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..attention.caching import CACHE_KEYWORDS
from ..attention.heads import get_head_size
from ..attention.masks import combine_masks
from ..attention.packing import PackedBatch, build_block_diagonal_mask
from ..attention.positions import Phases, compute_phases
from ..utils.tensors import has_readable_values, is_eager_cpu, is_tracing
from .allowlist import is_allowlisted
from .calls import Arguments, StockForward, get_option, get_tokens
from .families import get_max_sequence_length, is_text_encoder
from .flattened import get_key_mask, resolve_packed_batch
from .unpadding import (
    CHUNK_TOKENS,
    add_key_mask,
    apply_pooler,
    can_skip_work,
    compute_position_ids,
    encode_packed_batch,
    encode_without_padding,
    has_implicit_sequences,
    run_direct_layers,
)


def check_sequence_length(config: Any, arguments: Arguments) -> None:
    """Raise a ValueError if an input exceeds the position embeddings, which would crash a CUDA context."""
    tokens, max_length = get_tokens(arguments), get_max_sequence_length(config)
    if tokens is None or tokens.ndim < 2 or not has_readable_values(tokens) or tokens.shape[1] <= max_length:
        return
    if config.family.positions == "rotary" or arguments.get("position_ids") is not None or not tokens.numel():
        return
    if compute_position_ids(config, arguments, tokens).max() >= config.max_position_embeddings:
        raise ValueError(
            f"This model takes up to {max_length} tokens; got {tokens.shape[1]}. Pass `truncation=True` to the "
            "tokenizer, or a larger `max_position_embeddings` to `make_bert_model`."
        )


def _run_with_phases(forward: StockForward, model: Any, **arguments: Any) -> ModelOutput:
    """Compute the phases of the position ids once, and pass them to every attention module."""
    if (tokens := get_tokens(arguments)) is not None:
        tokens = tokens.flatten(0, -3 if tokens.is_floating_point() else -2)  # GPT-2 accepts more batch dimensions.
        positions = compute_position_ids(model.config, arguments, tokens).reshape(-1, tokens.shape[1])
        caches = [arguments[name] for name in CACHE_KEYWORDS if arguments.get(name) is not None]
        if caches and arguments.get("position_ids") is None:
            positions = positions + caches[0].get_seq_length()
        dtype = next(model.parameters(), tokens).dtype  # A `DataParallel` replica has no parameters.
        phases = compute_phases(positions, get_head_size(model.config), dtype)
        arguments["wiener_phases"] = Phases(phases, phases)
    return forward(model, **arguments)


def _run_flattened_batch(model: Any, forward: StockForward, arguments: Arguments, packed: PackedBatch) -> ModelOutput:
    family, is_encoder = model.config_class.family, is_text_encoder(model.config)
    packed_arguments = arguments | packed._asdict() | {"attention_mask": get_key_mask(arguments)}
    if is_encoder and can_skip_work(model, arguments):
        output = encode_packed_batch(model, packed_arguments, packed)
        return apply_pooler(model, output, output.last_hidden_state)
    # Modules outside the allowlist, and MPNet's, may drop the packed-batch keywords, so they need a block-diagonal
    # mask.
    if family.model_type != "mpnet" and not is_tracing() and is_allowlisted(model):
        return forward(model, **add_key_mask(packed_arguments))
    if not is_encoder:  # For a decoder, Transformers builds the block-diagonal mask from `position_ids`.
        return forward(model, **arguments | packed._asdict())
    mask = build_block_diagonal_mask(packed.cu_seq_lens_q, arguments["position_ids"].shape[1])
    return forward(
        model, **packed_arguments | {"attention_mask": combine_masks(packed_arguments["attention_mask"], mask)}
    )


def _run_text_encoder(model: Any, forward: StockForward, arguments: Arguments, skips_padding: bool) -> ModelOutput:
    check_sequence_length(model.config, arguments)
    if not can_skip_work(model, arguments):
        return forward(model, **arguments)
    tokens: Any = get_tokens(arguments)
    can_pack = not has_implicit_sequences(arguments)
    if skips_padding and not (is_eager_cpu(tokens) and arguments["attention_mask"].all()):
        return encode_without_padding(model, arguments)
    if can_pack and is_eager_cpu(tokens) and not torch.is_grad_enabled() and tokens.shape[:2].numel() > CHUNK_TOKENS:
        # All tokens are computed, in chunks that fit in the CPU cache.
        return encode_without_padding(model, arguments, tokens.new_ones(tokens.shape[:2], dtype=torch.bool))
    if model.config_class.family.layout is None:
        return forward(model, **arguments)
    output = run_direct_layers(model, arguments)
    return apply_pooler(model, output, output.last_hidden_state)


def run_base_model_forward(model: Any, forward: StockForward, arguments: Arguments) -> ModelOutput:
    """Return `forward(model, **arguments)`, with zeros at padded positions if `wiener_skip_work` is "padding"."""
    config = model.config
    # A task model passes `wiener_keep_padding` if its head may read padded positions.
    keeps_padding = arguments.pop("wiener_keep_padding", False)
    if get_option(model, arguments, "output_attentions"):
        # Some families do not pass `output_attentions` to their attention.
        arguments["wiener_output_attentions"] = True
    if config.family.kind == "vision":
        return forward(model, **arguments)
    if config.wiener_relative_positions and config.family.positions != "rotary":
        forward = functools.partial(_run_with_phases, forward)
    if (packed := resolve_packed_batch(config, arguments)) is not None:
        return _run_flattened_batch(model, forward, arguments, packed)
    if not is_text_encoder(config):
        return forward(model, **arguments)

    mask = arguments.get("attention_mask")
    has_padding_mask = isinstance(mask, Tensor) and mask.ndim == 2
    skips_padding = config.wiener_skip_work == "padding" and has_padding_mask and not keeps_padding
    output = _run_text_encoder(model, forward, arguments, skips_padding)
    if skips_padding and not (is_eager_cpu(mask) and mask.all()):  # type: ignore[arg-type, union-attr]
        states = output.last_hidden_state
        # With a cached prefix, `mask` is longer than `states`.
        is_padding = mask[:, -states.shape[1] :, None] == 0  # type: ignore[index]
        output.last_hidden_state = states.masked_fill(is_padding.to(states.device), 0.0)
    return output
