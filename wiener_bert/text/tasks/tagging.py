"""Token classification."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, TrainingArguments

from ..cells import split_cells
from ..column_options import ColumnOptions
from ..data import IGNORE_INDEX, Example, OverflowExample, encode_batch, get_row_indices, iter_chunks
from ..labels import check_labels_present, encode_labels, find_classes, flatten_labels, rename_labels
from ..truncation import truncate_texts
from .base import (
    Batch,
    Output,
    Outputs,
    Targets,
    Task,
    compute_logits,
    compute_token_loss,
    group_token_outputs,
    round_probabilities,
)
from .classification import reduce_logits


def _split_words(column: pd.Series) -> list[list[str]]:
    return split_cells(column, r"\s+")


class Tagging(Task):
    """Predicts one tag per word, at the word's first token."""

    name = "tokens"
    head = "TokenClassification"
    labels_per_token = True
    metrics = ("f1", "accuracy", "precision", "recall", "loss")
    baseline_metrics = ("accuracy", "f1")

    @staticmethod
    def find_text_columns(
        columns: ColumnOptions, frame: pd.DataFrame, label_column: str | None, training_columns: Sequence[str]
    ) -> list[str]:
        column_names = columns.find_word_columns(frame, label_column, training_columns)
        if len(column_names) > 1:
            raise ValueError(f"Tagging takes one column of words, not the pair {column_names}.")
        return column_names

    @classmethod
    def find_classes(cls, labels: pd.Series, label_names: Sequence[str]) -> list[str]:
        check_labels_present(labels, allow_missing=True)
        return find_classes(rename_labels(flatten_labels(_split_words(labels), labels), label_names))

    def encode_labeled_rows(self, texts: pd.DataFrame, labels: pd.Series, label_names: Sequence[str]) -> list[Example]:
        check_labels_present(labels, allow_missing=True)
        rows, tags = _split_words(texts.iloc[:, 0]), _split_words(labels)
        for row_index, row, row_tags in zip(labels.index, rows, tags, strict=True):
            if len(row) != len(row_tags):
                raise ValueError(f"Data row {row_index + 1} has {len(row)} words but {len(row_tags)} tags.")
        return self._encode_words(
            rows, encode_labels(rename_labels(flatten_labels(tags, labels), label_names), self.classes)
        )

    def encode_unlabeled_rows(self, texts: pd.DataFrame) -> list[Example]:
        rows = _split_words(texts.iloc[:, 0])
        # These labels only select the positions to predict.
        return self._encode_words(rows, [0] * sum(map(len, rows)))

    def _encode_words(self, rows: list[list[str]], tags: list[int]) -> list[Example]:
        """Return the examples of `rows`. `tags` has one class index per word, across all rows."""
        if not tags:
            raise ValueError("The rows contain no words.")
        examples, word_offset, row_starts = [], 0, set(accumulate(map(len, rows), initial=0))
        for chunk in iter_chunks(list(self._iter_windows(rows))):
            windows, encoded = encode_batch(self.tokenizer, chunk, is_split_into_words=True)
            for window_index, (example, words) in enumerate(zip(windows, chunk, strict=True)):
                word_ids = encoded.word_ids(window_index)
                labels = np.full(len(word_ids), IGNORE_INDEX, np.int32)
                first_token_indices = [word_ids.index(word) for word in range(len(words))]
                labels[first_token_indices] = tags[word_offset : word_offset + len(words)]
                example["labels"] = labels
                examples.append(example if word_offset in row_starts else OverflowExample(example))
                word_offset += len(words)
        return examples

    def _iter_windows(self, rows: list[list[str]]) -> Iterator[list[str]]:
        """Split `rows` at word boundaries into windows within the maximum sequence length."""
        tokenizer = self.tokenizer
        max_tokens = tokenizer.model_max_length - tokenizer.num_special_tokens_to_add()
        unique_words = list({word for row in rows for word in row})
        # Byte-level tokenizers, such as RoBERTa's, encode a word together with its leading space.
        word_inputs = [truncate_texts([f" {word}"], tokenizer) for word in unique_words]
        encoded = tokenizer(word_inputs, is_split_into_words=True, add_special_tokens=False, verbose=False)
        # A word that the tokenizer drops entirely still needs one token for its tag.
        placeholder = tokenizer.unk_token or tokenizer.pad_token
        word_info = {
            word: (prefix, len(tokens)) if tokens else (placeholder, 1)
            for word, (prefix,), tokens in zip(unique_words, word_inputs, encoded["input_ids"], strict=True)
        }
        for row in rows:
            window: list[str] = []
            window_tokens = 0
            for word, token_count in map(word_info.__getitem__, row):
                if window and window_tokens + token_count > max_tokens:
                    yield window
                    window, window_tokens = [], 0
                window.append(word)
                window_tokens += token_count
            if window:
                yield window

    def compute_strata(self, examples: Sequence[Example]) -> np.ndarray:
        """Return each row's rarest tag, so that rare tags occur in both training and validation."""
        targets = self.get_targets(examples)
        tags = pd.Series(np.concatenate(targets))
        counts = tags.map(tags.value_counts())
        return tags[counts.groupby(get_row_indices(examples).repeat([*map(len, targets)])).idxmin()].to_numpy()

    def compute_loss(self, model: Any, batch: Batch, arguments: TrainingArguments, step: int) -> Tensor:
        logits = compute_logits(model, batch).flatten(0, 1)
        smoothing = arguments.label_smoothing_factor
        return functional.cross_entropy(logits, batch["labels"].flatten(), label_smoothing=smoothing)

    def compute_outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        is_labeled = batch["labels"] != IGNORE_INDEX
        logits = compute_logits(model, batch)[is_labeled]
        return group_token_outputs(*reduce_logits(logits, batch["labels"][is_labeled]), is_labeled)

    def get_targets(self, examples: Sequence[Example]) -> Targets:
        return [labels[labels != IGNORE_INDEX] for labels in super().get_targets(examples)]

    def compute_loss_metrics(self, outputs: Outputs) -> dict[str, float]:
        return {"loss": compute_token_loss(outputs)}

    def compute_baseline(self, targets: Targets) -> tuple[Any, Outputs]:
        mode = int(np.bincount(np.concatenate(targets)).argmax())
        return self.classes[mode], [Output(np.full(len(row), mode)) for row in targets]

    def format_predictions(self, outputs: Outputs, texts: pd.DataFrame) -> dict[str, Any]:
        ends = np.cumsum([len(row) for row in _split_words(texts.iloc[:, 0])]).tolist()
        spans = list(zip([0, *ends[:-1]], ends, strict=True))
        columns = {
            "prediction": [self.classes[index] for output in outputs for index in output.labels],
            "probability": round_probabilities(np.concatenate([output.probabilities for output in outputs])),
        }
        return {name: [values[start:end] for start, end in spans] for name, values in columns.items()}
