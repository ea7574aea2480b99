"""Packed batches: the tokens of all sequences in one row, described by Transformers' `cu_seq_lens_q` keywords.

PyTorch's attention operators take rectangular batches, so sequences attend in length buckets. Consecutive sequences
of equal length form a bucket that is a view of the row. Other sequences are gathered, and padded to their bucket.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..utils.tensors import is_eager_cpu
from .masks import AttentionPattern, combine_masks, mask_outputs

# BUCKET_COST is the fixed overhead of one bucket, in query-key pairs times the hidden size.
BUCKET_COST = 2**20
# Gathering copies every token, so it is used only above MAX_VIEW_BUCKETS buckets that average fewer than
# MIN_VIEW_TOKENS tokens.
MAX_VIEW_BUCKETS, MIN_VIEW_TOKENS = 3, 64
# The cost of gathering one padding token, in query-key pairs.
PADDING_TOKEN_COST = 16


class PackedBatch(NamedTuple):
    """Sequence `s` has the queries `cu_seq_lens_q[s]:cu_seq_lens_q[s + 1]`, and its keys likewise.

    The field names are Transformers' keywords. The maximum lengths are upper bounds.
    """

    cu_seq_lens_q: Tensor
    cu_seq_lens_k: Tensor
    max_length_q: int
    max_length_k: int

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self | None:
        """Return the batch that `keywords` describe, or None if they have no `cu_seq_lens_q`."""
        if keywords.get("cu_seq_lens_q") is None:
            return None
        if missing := [name for name in cls._fields if keywords.get(name) is None]:
            raise ValueError(f"A packed batch needs `{missing[0]}` as well as `cu_seq_lens_q`.")
        return cls(*(keywords[name] for name in cls._fields))


class LengthBucket(NamedTuple):
    sequence_count: int
    query_length: int
    key_length: int
    key_mask: Tensor | None = None
    """`(sequence_count, 1, 1, key_length)`, False at padding."""


class BucketPlan(NamedTuple):
    """The length buckets of a packed batch, and its gather indices, which are None if all buckets are views."""

    buckets: list[LengthBucket]
    query_indices: Tensor | None = None
    """The packed token at each query position of the concatenated buckets."""
    key_indices: Tensor | None = None
    output_indices: Tensor | None = None
    """The inverse of `query_indices`."""

    def split_queries(self, x: Tensor) -> list[Tensor]:
        """Split `(query tokens, ...)` into `(sequence_count, query_length, ...)` for each bucket."""
        return _split_tokens(x, self.query_indices, [(b.sequence_count, b.query_length) for b in self.buckets])

    def split_keys(self, x: Tensor) -> list[Tensor]:
        """Split `(key tokens, ...)` into `(sequence_count, key_length, ...)` for each bucket."""
        return _split_tokens(x, self.key_indices, [(b.sequence_count, b.key_length) for b in self.buckets])

    def join_queries(self, parts: Sequence[Tensor]) -> Tensor:
        """Invert `split_queries`."""
        x = parts[0].flatten(0, 1) if len(parts) == 1 else torch.cat([part.flatten(0, 1) for part in parts])
        return x if self.output_indices is None else x.index_select(0, self.output_indices)


def _split_tokens(x: Tensor, indices: Tensor | None, shapes: list[tuple[int, int]]) -> list[Tensor]:
    x = x if indices is None else x.index_select(0, indices)
    parts = [x] if len(shapes) == 1 else x.split([count * length for count, length in shapes])
    return [part.view(*shape, *x.shape[1:]) for part, shape in zip(parts, shapes, strict=True)]


def build_padding_indices(cu_seq_lens: Tensor, max_length: int) -> tuple[Tensor, Tensor]:
    """Return the packed token at each position of the padded batch, and its mask: `(sequences, max_length)` each.

    Padding repeats the last token of its own sequence, so that a NaN cannot reach another sequence.
    """
    starts, ends = cu_seq_lens[:-1, None].long(), cu_seq_lens[1:, None].long()
    indices = starts + torch.arange(max_length, device=cu_seq_lens.device)
    return indices.minimum(ends - 1).clamp_min(0), indices < ends


def locate_tokens(cu_seq_lens: Tensor, token_count: int) -> tuple[Tensor, Tensor]:
    """Return the sequence index of each packed token, and its position in that sequence: `(token_count,)` each."""
    tokens = torch.arange(token_count, device=cu_seq_lens.device)
    sequences = torch.bucketize(tokens, cu_seq_lens[1:].long(), right=True)
    return sequences, tokens - cu_seq_lens[sequences]


def build_block_diagonal_mask(cu_seq_lens: Tensor, token_count: int) -> Tensor:
    """Return the boolean `(1, 1, token_count, token_count)` mask of the pairs within one sequence."""
    sequences, _ = locate_tokens(cu_seq_lens, token_count)
    return (sequences[:, None] == sequences)[None, None]


def _plan_buckets(packed: PackedBatch, query_count: int, hidden_size: int) -> BucketPlan:
    """Group the sequences by length on a CPU. Other devices get one bucket, which needs no host synchronization."""
    if is_eager_cpu(packed.cu_seq_lens_q):
        offsets = tuple(packed.cu_seq_lens_q.tolist()), tuple(packed.cu_seq_lens_k.tolist())
        return _plan_cpu_buckets(*offsets, BUCKET_COST // hidden_size)
    query_indices, _ = build_padding_indices(packed.cu_seq_lens_q, packed.max_length_q)
    key_indices, key_mask = build_padding_indices(packed.cu_seq_lens_k, packed.max_length_k)
    sequences, positions = locate_tokens(packed.cu_seq_lens_q, query_count)
    bucket = LengthBucket(key_mask.shape[0], packed.max_length_q, packed.max_length_k, key_mask[:, None, None])
    output_indices = sequences * packed.max_length_q + positions
    return BucketPlan([bucket], query_indices.flatten(), key_indices.flatten(), output_indices)


def _group_by_length(query_lengths: np.ndarray, key_lengths: np.ndarray, bucket_cost: int) -> list[np.ndarray]:
    """Group the sequences that have queries, longest first, until padding costs more than another bucket."""
    order = np.argsort(-key_lengths, kind="stable")
    order = order[query_lengths[order] > 0]
    starts, bucket_length, padding_cost = [], 0, bucket_cost + 1
    lengths = zip(query_lengths[order].tolist(), key_lengths[order].tolist(), strict=True)
    for index, (query_length, key_length) in enumerate(lengths):
        padding_cost += max(bucket_length - key_length, 0) * (2 * query_length + PADDING_TOKEN_COST)
        if padding_cost > bucket_cost:
            starts.append(index)
            bucket_length, padding_cost = key_length, 0
    return np.split(order, starts[1:])


# All layers of a forward pass use the same plan, apart from a pruned last layer.
@functools.lru_cache(maxsize=4)
def _plan_cpu_buckets(query_offsets: tuple[int, ...], key_offsets: tuple[int, ...], bucket_cost: int) -> BucketPlan:
    query_lengths, key_lengths = np.diff(query_offsets), np.diff(key_offsets)
    runs = itertools.groupby(zip(query_lengths.tolist(), key_lengths.tolist(), strict=True))
    views = [LengthBucket(len(list(run)), *lengths) for lengths, run in runs]
    if len(views) <= max(MAX_VIEW_BUCKETS, key_offsets[-1] // MIN_VIEW_TOKENS) and query_lengths.all():
        return BucketPlan(views)

    def pad_group(offsets: tuple[int, ...], lengths: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positions, group_lengths = np.arange(lengths[group].max()), lengths[group, None]
        return np.array(offsets)[group, None] + np.minimum(positions, group_lengths - 1), positions < group_lengths

    groups = _group_by_length(query_lengths, key_lengths, bucket_cost)
    queries = [pad_group(query_offsets, query_lengths, group) for group in groups]
    keys = [pad_group(key_offsets, key_lengths, group) for group in groups]
    query_indices, key_indices = (np.concatenate([x.ravel() for x, _ in side]) for side in (queries, keys))
    # Select the first occurrence of each token index, because later occurrences are padding.
    output_indices = np.unique(query_indices, return_index=True)[1]
    with torch.inference_mode(False):  # A cached inference tensor could not be saved for a later backward pass.
        buckets = [
            LengthBucket(
                len(x), x.shape[1], mask.shape[1], None if mask.all() else torch.from_numpy(mask[:, None, None])
            )
            for (x, _), (_, mask) in zip(queries, keys, strict=True)
        ]
        return BucketPlan(buckets, *map(torch.from_numpy, (query_indices, key_indices, output_indices)))


def attend_in_buckets(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_mask: Tensor | None,
    packed: PackedBatch,
    pattern: AttentionPattern,
) -> Tensor:
    """Apply a function for rectangular batches to a packed batch.

    Args:
        attend: Called as `(query, key, value, bias, is_causal=...)` for each bucket.
        query, key, value: `(1, heads, tokens, width)`.
        key_mask: None, or boolean `(1, 1, 1, key tokens)`.
        packed: The sequence boundaries.
        pattern: Applies within each sequence.

    Returns:
        The context `(1, query tokens, heads, value width)`.
    """
    plan = _plan_buckets(packed, query.shape[2], query.shape[1] * value.shape[3])
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    key_masks: list[Any] = [None] * len(plan.buckets)
    if key_mask is not None and not (is_eager_cpu(key_mask) and key_mask.all()):
        key_masks = [part[:, None, None] for part in plan.split_keys(key_mask.flatten())]
    parts = plan.split_queries(query), plan.split_keys(key), plan.split_keys(value)
    contexts = []
    for bucket, mask, *tensors in zip(plan.buckets, key_masks, *parts, strict=True):
        query, key, value = (x.transpose(1, 2) for x in tensors)
        bias, is_fully_masked, is_causal = pattern.build_bias(combine_masks(mask, bucket.key_mask), query, key)
        context = attend(query, key, value, bias, is_causal=is_causal)
        contexts.append(mask_outputs(context, is_fully_masked).transpose(1, 2))
    return plan.join_queries(contexts).unsqueeze(0)
