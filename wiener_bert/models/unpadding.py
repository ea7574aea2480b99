"""Run an allowlisted text encoder on packed tokens: without trailing padding, and with a pruned last layer.

The indices are computed on the host from one copy of the masks, so a GPU synchronizes at most once per batch.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions
from transformers.utils import ModelOutput

from ..attention.fused.dispatch import has_fused_kernels
from ..attention.packing import PackedBatch
from ..utils.internals import assume_condition, get_children, is_functorch_active
from ..utils.tensors import has_readable_values
from .allowlist import is_allowlisted
from .calls import TOKEN_ARGUMENTS, Arguments, ModelProxy, get_option, get_tokens
from .families import get_position_offset
from .post_norm import TokenSelection, run_post_norm_layers

# CPU inference encodes chunks of about CHUNK_TOKENS tokens, so that the activations fit in the cache.
CHUNK_TOKENS = 1024
# Each of these options exposes intermediate results, or changes how tokens interact.
BLOCKING_OPTIONS = ("output_hidden_states", "output_attentions", "is_causal", "debug_io")
SUPPORTED_TENSOR_ARGUMENTS = {*TOKEN_ARGUMENTS, *PackedBatch._fields, "attention_mask", "num_items_in_batch"}


def _can_compile_unpadding(model: Any, tokens: Tensor) -> bool:
    """Return whether unpadding can be compiled, which requires the Triton kernels: other paths loop over lengths."""
    if not torch.compiler.is_compiling() or torch.compiler.is_exporting() or is_functorch_active():
        return False
    return has_fused_kernels(tokens.device) and model.config_class.family.model_type != "mpnet"


def can_skip_work(model: Any, arguments: Arguments) -> bool:
    """Return whether unpadding and pruning are safe for the text encoder `model` and these `arguments`."""
    tokens, mask = get_tokens(arguments), arguments.get("attention_mask")
    if (
        not model.config.wiener_skip_work
        or tokens is None
        or not (has_readable_values(tokens) or _can_compile_unpadding(model, tokens))
    ):
        return False
    if not tokens.numel():
        return False
    if tokens.ndim != (3 if arguments.get("input_ids") is None else 2) or not isinstance(mask, Tensor | None):
        return False
    if mask is not None and mask.shape != tokens.shape[:2]:
        return False
    # `output_hidden_states` can be the layer index 0, so each option must be None or False.
    options = [get_option(model, arguments, name) for name in BLOCKING_OPTIONS]
    if any(option is not None and option is not False for option in options) or model.config.chunk_size_feed_forward:
        return False
    # Any other tensor or object, such as a cache or a head mask, may be indexed by row.
    for name, value in arguments.items():
        if name not in SUPPORTED_TENSOR_ARGUMENTS and not isinstance(value, bool | int | str | None):
            return False
    return is_allowlisted(model)


def has_implicit_sequences(arguments: Arguments) -> bool:
    """Return whether `position_ids` come without a mask, so that Transformers may split rows where they restart."""
    return arguments.get("attention_mask") is None and arguments.get("position_ids") is not None


def compute_position_ids(config: Any, arguments: Arguments, tokens: Tensor) -> Tensor:
    """Return the position ids `(1 or batch, length)` that the stock embeddings use for the padded batch."""
    if arguments.get("position_ids") is not None:
        return arguments["position_ids"]
    offset, input_ids = get_position_offset(config), arguments.get("input_ids")
    if offset and input_ids is not None:
        is_token = input_ids != offset - 1
        return is_token.cumsum(1) * is_token + offset - 1
    return torch.arange(offset, offset + tokens.shape[1], device=tokens.device)[None]


def run_direct_layers(
    model: Any, arguments: Arguments, packed: PackedBatch | None = None, selection: TokenSelection | None = None
) -> ModelOutput:
    """Run the stock `forward` of a base model without its pooler, with `run_post_norm_layers` as its encoder."""
    family, key_mask = model.config_class.family, arguments.get("attention_mask")
    # DistilBERT returns the output of its encoder. The other families read a cache from it.
    output_class = BaseModelOutput if family.model_type == "distilbert" else BaseModelOutputWithPastAndCrossAttentions
    run_layers = model.layer_runner or run_post_norm_layers
    positions = None
    if model.config.wiener_relative_positions:
        tokens: Any = get_tokens(arguments)
        # MPNet's stock modules do not forward `position_ids`, so the default positions are used.
        positions = compute_position_ids(model.config, {} if family.model_type == "mpnet" else arguments, tokens)

    def run_encoder(hidden_states: Tensor, attention_mask: Tensor | None, **_: Any) -> ModelOutput:
        mask = attention_mask if packed is None else key_mask
        return output_class(last_hidden_state=run_layers(model, hidden_states, mask, packed, selection, positions))

    proxy = ModelProxy(model, pooler=None, **{family.encoder_name: run_encoder})
    return model.stock_class.forward(proxy, **(arguments if packed is None else add_key_mask(arguments)))


def add_key_mask(arguments: Arguments) -> Arguments:
    """Add a `(1, 1, 1, tokens)` `attention_mask` to `arguments`, or Transformers would build a quadratic one."""
    if arguments.get("attention_mask") is not None:
        return arguments
    positions = arguments["position_ids"]
    return arguments | {"attention_mask": positions.new_ones((1, 1, 1, positions.shape[1]), dtype=torch.bool)}


def encode_packed_batch(
    model: Any, arguments: Arguments, packed: PackedBatch, selection: TokenSelection | None = None
) -> ModelOutput:
    """Encode one packed row, without the pooler.

    Args:
        model: An allowlisted base model.
        arguments: Token inputs and `position_ids` of shape `(1, tokens, ...)`, and an optional `attention_mask` of
            shape `(1, 1, 1, tokens)`.
        packed: The sequence boundaries.
        selection: The tokens to return. None returns all.
    """
    if model.config_class.family.layout is not None:
        return run_direct_layers(model, arguments, packed, selection)
    output = model.stock_class.forward(model, **add_key_mask(arguments) | packed._asdict())
    if selection is not None:
        output.last_hidden_state = output.last_hidden_state.index_select(1, selection.indices)
    return output


def apply_pooler(model: Any, output: ModelOutput, last_hidden_state: Tensor) -> ModelOutput:
    """Set `last_hidden_state` `(batch, length, hidden_size)` in `output`, and add the result of the model's pooler."""
    output.last_hidden_state = last_hidden_state
    if (pooler := get_children(model).get("pooler")) is not None:
        output.pooler_output = pooler(last_hidden_state)
    return output


def select_first_tokens(packed: PackedBatch, token_count: int) -> TokenSelection:
    """Select the first token of each sequence. An empty sequence selects a placeholder, which is fully masked."""
    cu_seq_lens = packed.cu_seq_lens_k
    query_offsets = torch.arange(cu_seq_lens.shape[0], device=cu_seq_lens.device)
    indices = cu_seq_lens[:-1].clamp_max(token_count - 1)
    return TokenSelection(indices, PackedBatch(query_offsets, cu_seq_lens, 1, packed.max_length_k))


def copy_masks_to_host(arguments: Arguments, is_labeled: Tensor | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return `attention_mask` (default True) and `is_labeled` (default False) as boolean `(batch, length)` arrays."""
    mask, tokens = arguments.get("attention_mask"), get_tokens(arguments)
    assert tokens is not None
    if mask is not None and is_labeled is not None:
        return tuple(torch.stack([mask.bool(), is_labeled.to(mask.device)]).cpu().numpy())  # type: ignore[return-value]
    key_mask = np.ones(tokens.shape[:2], bool) if mask is None else mask.bool().cpu().numpy()
    return key_mask, np.zeros_like(key_mask) if is_labeled is None else is_labeled.cpu().numpy()


def copy_indices_to_device(arrays: list[np.ndarray], device: torch.device) -> tuple[Tensor, ...]:
    """Convert 1-D integer arrays to int64 tensors on `device`, in one transfer that does not synchronize."""
    indices = torch.from_numpy(np.concatenate(arrays, dtype=np.int64)).to(device, non_blocking=True)
    return indices.split([len(array) for array in arrays])


def find_computed_tokens(is_required: np.ndarray) -> np.ndarray:
    """Return a `(batch, length)` mask of each row's tokens up to the last required one, and at least the first.

    Masked tokens before that stay in the packed batch as masked keys, so the offsets between tokens are unchanged.
    """
    is_computed = np.logical_or.accumulate(is_required[:, ::-1], 1)[:, ::-1].copy()
    is_computed[:, 0] = True
    return is_computed


def _split_rows(lengths: np.ndarray, device: torch.device) -> Iterator[slice]:
    if torch.is_grad_enabled() or device.type != "cpu":
        yield slice(None)
        return
    starts = np.unique((lengths.cumsum() - lengths) // CHUNK_TOKENS, return_index=True)[1].tolist()
    yield from map(slice, starts, [*starts[1:], None])


def _compute_offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()])


def flatten_token_inputs(config: Any, arguments: Arguments, tokens: Tensor) -> dict[str, Tensor]:
    """Return the token inputs, with explicit `position_ids`, as `(batch · length, ...)`."""
    inputs = arguments | {"position_ids": compute_position_ids(config, arguments, tokens)}
    inputs = {name: inputs[name] for name in TOKEN_ARGUMENTS if inputs.get(name) is not None}
    return {name: x.expand(*tokens.shape[:2], *x.shape[2:]).flatten(0, 1) for name, x in inputs.items()}


def encode_unpadded_batch(
    model: Any, arguments: Arguments, key_mask: np.ndarray, is_computed: np.ndarray, is_selected: np.ndarray | None
) -> ModelOutput:
    """Pack a padded batch and encode it, without the pooler.

    Args:
        model: An allowlisted base model.
        arguments: Its arguments for the padded batch.
        key_mask: The attention mask `(batch, length)`.
        is_computed: The tokens to pack, from `find_computed_tokens`.
        is_selected: The subset of those tokens to return. None returns all.

    Returns:
        The output, whose `last_hidden_state` is `(1, returned tokens, hidden_size)` in row-major order.
    """
    tokens = get_tokens(arguments)
    assert tokens is not None
    inputs, lengths, outputs = flatten_token_inputs(model.config, arguments, tokens), is_computed.sum(1), []
    for rows in _split_rows(lengths, tokens.device):
        is_packed, max_length = is_computed[rows], int(lengths[rows].max())
        packed_mask = key_mask[rows][is_packed]
        arrays = [np.flatnonzero(is_packed) + (rows.start or 0) * key_mask.shape[1], _compute_offsets(lengths[rows])]
        if is_selected is not None and is_selected[rows].any():
            query_lengths = is_selected[rows].sum(1)
            arrays += [np.flatnonzero(is_selected[rows][is_packed]), _compute_offsets(query_lengths)]
        token_indices, cu_seq_lens, *query_indices = copy_indices_to_device(arrays, tokens.device)
        packed_inputs: Arguments = {name: x.index_select(0, token_indices)[None] for name, x in inputs.items()}
        packed_inputs["attention_mask"] = None
        if not packed_mask.all():
            mask = torch.from_numpy(packed_mask[None, None, None])
            packed_inputs["attention_mask"] = mask.to(tokens.device, non_blocking=True)
        packed, selection = PackedBatch(cu_seq_lens, cu_seq_lens, max_length, max_length), None
        if query_indices:
            pruned = PackedBatch(query_indices[1], cu_seq_lens, int(query_lengths.max()), max_length)
            selection = TokenSelection(query_indices[0], pruned)
        outputs.append(encode_packed_batch(model, arguments | packed_inputs, packed, selection))
        if is_selected is not None and selection is None:  # A layer cannot run on zero tokens.
            outputs[-1].last_hidden_state = outputs[-1].last_hidden_state[:, :0]
    if len(outputs) > 1:
        outputs[0].last_hidden_state = torch.cat([output.last_hidden_state for output in outputs], 1)
    return outputs[0]


def scatter_tokens(values: Tensor, is_present: np.ndarray) -> Tensor:
    """Invert packing: `(1, tokens, width)` to `(batch, length, width)`, with zeros where `is_present` is False."""
    if is_present.all():
        return values.view(*is_present.shape, -1)
    (indices,) = copy_indices_to_device([np.flatnonzero(is_present)], values.device)
    padded = values.new_zeros(is_present.size, values.shape[-1]).index_copy_(0, indices, values.squeeze(0))
    return padded.view(*is_present.shape, -1)


def _encode_in_graph(
    model: Any, arguments: Arguments, is_labeled: Tensor | None, first_token_only: bool
) -> ModelOutput:
    """Unpad with tensor operators, which `torch.compile` can trace. The padded length bounds each sequence."""
    tokens: Any = get_tokens(arguments)
    (batch_size, length), mask = tokens.shape[:2], arguments.get("attention_mask")
    key_mask = tokens.new_ones(batch_size, length, dtype=torch.bool) if mask is None else mask.bool()
    is_required, columns = (
        key_mask if is_labeled is None else key_mask | is_labeled,
        torch.arange(length, device=tokens.device),
    )
    lengths = (is_required * columns).amax(1) + 1
    cu_seq_lens = functional.pad(lengths.cumsum(0), (1, 0))
    indices = (columns < lengths[:, None]).flatten().nonzero()[:, 0]
    assume_condition(indices.shape[0] >= batch_size)
    inputs = {
        name: x.index_select(0, indices)[None]
        for name, x in flatten_token_inputs(model.config, arguments, tokens).items()
    }
    inputs["attention_mask"] = key_mask.flatten().index_select(0, indices)[None, None, None]
    packed = PackedBatch(cu_seq_lens, cu_seq_lens, length, length)
    selection = select_first_tokens(packed, indices.shape[0]) if first_token_only else None
    output = encode_packed_batch(model, arguments | inputs, packed, selection)
    states = output.last_hidden_state
    if first_token_only:
        return apply_pooler(model, output, states.transpose(0, 1))
    padded = states.new_zeros(batch_size * length, states.shape[2]).index_copy(0, indices, states.squeeze(0))
    return apply_pooler(model, output, padded.view(batch_size, length, -1))


def encode_without_padding(model: Any, arguments: Arguments, is_labeled: Tensor | None = None) -> ModelOutput:
    """Return the output of a base model, with zeros after the last unmasked or labeled token of each row."""
    if torch.compiler.is_compiling():
        return _encode_in_graph(model, arguments, is_labeled, first_token_only=False)
    key_mask, labeled_mask = copy_masks_to_host(arguments, is_labeled)
    is_computed = find_computed_tokens(key_mask | labeled_mask)
    output = encode_unpadded_batch(model, arguments, key_mask, is_computed, None)
    return apply_pooler(model, output, scatter_tokens(output.last_hidden_state, is_computed))


def encode_first_tokens(model: Any, arguments: Arguments) -> ModelOutput:
    """Return the output of a base model, with a `last_hidden_state` of `(batch, 1, hidden_size)`."""
    if torch.compiler.is_compiling():
        return _encode_in_graph(model, arguments, None, first_token_only=True)
    key_mask, is_first = copy_masks_to_host(arguments)
    is_first[:, 0] = True
    output = encode_unpadded_batch(model, arguments, key_mask, find_computed_tokens(key_mask), is_first)
    return apply_pooler(model, output, output.last_hidden_state.transpose(0, 1))
