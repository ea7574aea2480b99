"""Accept batches that the caller has packed into one row, as `DataCollatorWithFlattening` does."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..attention.caching import CACHE_KEYWORDS
from ..attention.packing import PackedBatch, build_padding_indices, locate_tokens
from ..utils.tensors import has_readable_values
from .calls import TOKEN_ARGUMENTS, Arguments, get_tokens
from .families import get_position_offset


def _infer_packed_batch(position_ids: Tensor) -> PackedBatch | None:
    """Find two or more sequences whose `position_ids` `(1, tokens)` count up from the same first position."""
    positions = position_ids[0].cpu().numpy()
    is_start = positions == positions[0]
    if is_start.sum() < 2 or not (is_start[1:] | (np.diff(positions) == 1)).all():
        return None
    offsets = np.append(np.flatnonzero(is_start), len(positions))
    cu_seq_lens, max_length = torch.from_numpy(offsets).to(position_ids.device), int(np.diff(offsets).max())
    return PackedBatch(cu_seq_lens, cu_seq_lens, max_length, max_length)


def _check_packed_batch(packed: PackedBatch, tokens: Tensor) -> None:
    offsets, key_offsets = torch.stack([packed.cu_seq_lens_q, packed.cu_seq_lens_k]).cpu().numpy()
    lengths = np.diff(offsets)
    if tokens.shape[0] != 1 or offsets[0] != 0 or offsets[-1] != tokens.shape[1] or lengths.min() < 0:
        raise ValueError(
            f"A packed batch has one row, and `cu_seq_lens_q` rises from 0 to its length; got inputs of shape "
            f"{tuple(tokens.shape)} and `cu_seq_lens_q` from {offsets[0]} to {offsets[-1]}."
        )
    if (offsets != key_offsets).any() or min(packed.max_length_q, packed.max_length_k) < lengths.max():
        raise ValueError(
            "`cu_seq_lens_k` must equal `cu_seq_lens_q`, and `max_length_q` and `max_length_k` must be at least "
            f"{lengths.max()}; got {packed.max_length_q} and {packed.max_length_k}."
        )


def resolve_packed_batch(config: Any, arguments: Arguments) -> PackedBatch | None:
    """Return the sequence boundaries of a flattened batch, or None for an ordinary batch.

    They come from the `cu_seq_lens_q` keywords, or else from `position_ids` that restart. In `arguments`,
    `position_ids` are added if they are missing, and moved to the family's first position if they start at 0.
    """
    tokens, position_ids = get_tokens(arguments), arguments.get("position_ids")
    if tokens is None:
        return None
    if (packed := PackedBatch.from_keywords(arguments)) is not None:
        if has_readable_values(tokens):
            _check_packed_batch(packed, tokens)
        if position_ids is None:
            position_ids = locate_tokens(packed.cu_seq_lens_q, tokens.shape[1])[1][None]
    elif position_ids is None or any(arguments.get(name) is not None for name in ("attention_mask", *CACHE_KEYWORDS)):
        return None
    elif has_readable_values(position_ids) and position_ids.shape == tokens.shape[:2] and tokens.shape[0] == 1:
        packed = _infer_packed_batch(position_ids)
        if packed is None and (offset := get_position_offset(config)) and position_ids[0, 0] == 0:
            raise ValueError(
                f"`position_ids` start at 0, but {config.model_type} numbers positions from {offset}. For a flattened "
                f"batch of one text, give the collator `position_ids_start={offset}`. To use these positions as they "
                "are, also pass `attention_mask`."
            )
    if packed is not None:
        offset = get_position_offset(config)
        arguments["position_ids"] = position_ids + offset * (position_ids[:, :1] == 0) if offset else position_ids
    return packed


def get_key_mask(arguments: Arguments) -> Tensor | None:
    """Return the `attention_mask` `(1, tokens)` of a flattened batch as a boolean `(1, 1, 1, tokens)` mask."""
    mask = arguments.get("attention_mask")
    if mask is not None and mask.ndim != 2:
        raise ValueError(f"With `cu_seq_lens_q`, `attention_mask` must be None or 2-D; got {tuple(mask.shape)}.")
    return mask if mask is None else mask.bool()[:, None, None]


def pad_flattened_batch(config: Any, arguments: Arguments, packed: PackedBatch) -> Arguments:
    """Return the arguments of the same texts as an ordinary batch `(sequences, max_length)`."""
    indices, mask = build_padding_indices(packed.cu_seq_lens_q, packed.max_length_q)
    if (key_mask := get_key_mask(arguments)) is not None:
        mask = mask & key_mask.flatten()[indices]
    padded = {name: x[0, indices] for name in TOKEN_ARGUMENTS if (x := arguments.get(name)) is not None}
    # A decoder's head locates the last token by `pad_token_id`.
    if "input_ids" in padded and config.pad_token_id is not None:
        padded["input_ids"] = padded["input_ids"].where(mask, config.pad_token_id)
    others = {name: value for name, value in arguments.items() if name not in PackedBatch._fields}
    return others | padded | {"attention_mask": mask.long()}
