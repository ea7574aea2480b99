"""Tokenize texts into examples, and collate examples into padded batches.

An example is a dict of arrays: `input_ids`, and optionally `token_type_ids` and `labels`.
"""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from .cells import fill_missing_cells, parse_list_cells, split_cells
from .truncation import truncate_texts

logger = logging.getLogger(__name__)

Example = dict[str, np.ndarray]
IGNORE_INDEX = -100  # Transformers excludes tokens with this label from the loss.
# Tokenize _CHUNK_ROWS rows at a time, because `Encoding` objects are much larger than the token ids.
_CHUNK_ROWS = 1000


class OverflowExample(Example):
    """The continuation of the previous example, whose row exceeded the maximum sequence length."""


def get_row_indices(examples: Sequence[Example]) -> np.ndarray:
    """Return the index of the row that each of `examples` belongs to."""
    return np.cumsum([not isinstance(example, OverflowExample) for example in examples]) - 1


def count_rows(examples: Sequence[Example]) -> int:
    """Return the number of rows in `examples`, excluding overflow examples."""
    return sum(not isinstance(example, OverflowExample) for example in examples)


def encode_batch(
    tokenizer: PreTrainedTokenizerBase, *texts: Sequence[Any], **options: Any
) -> tuple[list[Example], Any]:
    """Tokenize a batch without padding, truncated to the tokenizer's `model_max_length`.

    Args:
        tokenizer: The tokenizer.
        *texts: One sequence of texts, or two for text pairs.
        **options: Further arguments of the tokenizer.

    Returns:
        The examples and the tokenizer's `BatchEncoding`.
    """
    encoded = tokenizer(*map(list, texts), truncation=True, return_attention_mask=False, **options)
    # Without special tokens an empty text has no tokens, but a model requires at least one.
    placeholders = {"input_ids": [tokenizer.unk_token_id or tokenizer.pad_token_id or 0], "token_type_ids": [0]}
    columns = {name: [np.array(row or placeholders[name], np.int32) for row in rows] for name, rows in encoded.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)], encoded


def iter_chunks(rows: Sequence[Any]) -> Iterable[Sequence[Any]]:
    """Yield consecutive slices of `rows`, with a progress bar."""
    for start in tqdm(range(0, len(rows), _CHUNK_ROWS), desc="Tokenizing", disable=None, leave=False, delay=1):
        yield rows[start : start + _CHUNK_ROWS]


def tokenize_texts(texts: pd.DataFrame, tokenizer: PreTrainedTokenizerBase) -> list[Example]:
    """Return one unlabeled example per row, and log the number of truncated rows.

    Args:
        texts: One text column, or two for text pairs.
        tokenizer: The tokenizer.
    """
    rows = [
        truncate_texts(row, tokenizer)
        for row in zip(*(_convert_to_strings(texts[name]) for name in texts), strict=True)
    ]
    examples = [
        example for chunk in iter_chunks(rows) for example in encode_batch(tokenizer, *zip(*chunk, strict=True))[0]
    ]
    max_length = tokenizer.model_max_length
    if truncated_count := sum(len(example["input_ids"]) == max_length for example in examples):
        logger.warning(
            "%d of %d rows reach the maximum length of %d tokens and are truncated there.",
            truncated_count,
            len(examples),
            max_length,
        )
    return examples


def _convert_to_strings(column: pd.Series) -> list[str]:
    # Strings that resemble a serialized list are left unchanged.
    if (
        column.dtype == object
        and not any(isinstance(cell, str) for cell in column)
        and (words := parse_list_cells(column))
    ):
        return [" ".join(row) for row in words]
    return [str(cell) for cell in fill_missing_cells(column)]


def set_token_types(examples: Sequence[Example], column: pd.Series) -> None:
    """Set the `token_type_ids` of each example in place.

    Args:
        examples: The examples.
        column: One list of integers per example, indexed by data row.

    Raises:
        ValueError: A list does not have one integer per token.
    """
    for row_index, example, token_types in zip(column.index, examples, split_cells(column, r"\s+"), strict=True):
        token_count = len(example["input_ids"])
        if len(token_types) != token_count or not all(map(str.isdecimal, token_types)):
            raise ValueError(
                f"Data row {row_index + 1} needs {token_count} integers in {column.name!r}, one for each token."
            )
        example["token_type_ids"] = np.array(token_types, np.int32)


def make_indicator_matrix(rows: Sequence[np.ndarray], class_count: int) -> np.ndarray:
    """Return a boolean `(rows, class_count)` matrix that is True at the class indices of each row."""
    matrix = np.zeros((len(rows), class_count), bool)
    matrix[np.repeat(np.arange(len(rows)), [len(row) for row in rows]), np.concatenate(rows)] = True
    return matrix


@dataclass(frozen=True)
class Collator:
    """Pads examples on the right, so that a token's position does not depend on its batch."""

    config: PreTrainedConfig
    labels_per_token: bool

    def __call__(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        lengths = np.array([len(example["input_ids"]) for example in examples])
        is_token = np.arange(lengths.max()) < lengths[:, None]
        padding_values = {"input_ids": self.config.pad_token_id or 0, "token_type_ids": 0, "labels": IGNORE_INDEX}
        batch = {"attention_mask": is_token.astype(np.int64)}
        is_multi_label = not self.labels_per_token and self.config.problem_type == "multi_label_classification"
        for name in examples[0]:
            rows = [example[name] for example in examples]
            if name == "labels" and is_multi_label:
                batch[name] = make_indicator_matrix(rows, self.config.num_labels).astype(np.float32)
            elif name == "labels" and not self.labels_per_token:
                batch[name] = np.stack(rows)
            else:
                batch[name] = np.full(is_token.shape, padding_values[name], np.int64)
                batch[name][is_token] = np.concatenate(rows)
        type_vocab_size = getattr(self.config, "type_vocab_size", 0)
        if type_vocab_size and (max_type := np.max(batch.get("token_type_ids", 0))) >= type_vocab_size:
            raise ValueError(
                f"The data have the token type {max_type}, but the model's type_vocab_size is {type_vocab_size}."
            )
        return {name: torch.from_numpy(values) for name, values in batch.items()}


def make_holdout_mask(strata: Sequence[int] | np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Select a stratified random sample with at least one row, but never all rows, of each stratum.

    Args:
        strata: The stratum of each row.
        fraction: The fraction of each stratum to select.
        seed: The random seed.

    Returns:
        A boolean mask that is True for the selected rows.
    """
    shuffled = pd.Series(strata).sample(frac=1, random_state=seed)
    grouped = shuffled.groupby(shuffled)
    sizes = grouped.transform("size")
    holdout_sizes = np.minimum((sizes * fraction).round().clip(lower=1), sizes - 1)
    return (grouped.cumcount() < holdout_sizes).sort_index().to_numpy()


def hash_examples(examples: Iterable[Example]) -> str:
    """Return the SHA-256 digest of the token ids and labels of `examples`, in order."""
    hasher = hashlib.sha256()
    for example in examples:
        hasher.update(b"|".join(values.tobytes() for values in example.values()) + b"\n")
    return hasher.hexdigest()
