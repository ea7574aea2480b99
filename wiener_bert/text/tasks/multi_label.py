"""Multi-label classification."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, TrainingArguments

from ..cells import split_cells, strip_brackets
from ..data import Example
from ..labels import (
    LABEL_SEPARATORS,
    check_labels_present,
    encode_labels,
    find_classes,
    flatten_labels,
    normalize_label,
    rename_labels,
)
from .base import (
    Batch,
    Output,
    Outputs,
    Targets,
    Task,
    check_finite,
    compute_logits,
    initialize_head_bias,
    round_probabilities,
)

_INDICATOR_VALUES = {"0": 0, "1": 1, "false": 0, "true": 1}


def _parse_label_lists(labels: pd.Series) -> list[list[str]]:
    check_labels_present(labels, allow_missing=True)
    return split_cells(labels.map(strip_brackets), LABEL_SEPARATORS)


def _parse_indicator_matrix(rows: list[list[str]]) -> np.ndarray | None:
    """Return `rows` as a boolean matrix if all are indicator vectors such as `[0, 1, 1]`, and otherwise None."""
    keys = {label: normalize_label(label) for label in {label for row in rows for label in row}}
    if len({len(row) for row in rows}) > 1 or len(rows[0]) < 2 or not set(keys.values()) <= _INDICATOR_VALUES.keys():
        return None
    return np.array([[_INDICATOR_VALUES[keys[label]] for label in row] for row in rows], bool)


def _compute_binary_cross_entropy(logits: np.ndarray, indicators: np.ndarray) -> float:
    margins = logits * (1 - 2 * indicators)
    return float(np.mean(margins.clip(0) + np.log1p(np.exp(-np.abs(margins))), dtype=float))


class MultiLabel(Task):
    """Predicts any number of classes per text."""

    name = "multi-label"
    problem_type = "multi_label_classification"
    metrics = ("f1", "micro_f1", "accuracy", "precision", "recall", "loss")
    # The most frequent label set is often empty, in which case random predictions have a higher F1.
    baseline_metrics = ("accuracy", "f1", "micro_f1")

    @classmethod
    def find_classes(cls, labels: pd.Series, label_names: Sequence[str]) -> list[str]:
        rows = _parse_label_lists(labels)
        if (matrix := _parse_indicator_matrix(rows)) is not None:
            if label_names and len(label_names) != matrix.shape[1]:
                raise ValueError(f"There are {len(label_names)} label names for lists of {matrix.shape[1]} indicators.")
            return list(label_names) or [str(index) for index in range(matrix.shape[1])]
        if 2 * sum(len(set(row)) < len(row) for row in rows) > len(rows):
            raise ValueError(f"Most lists in {labels.name!r} repeat a label. If they tag words, pass `task='tokens'`.")
        if any("." in normalize_label(label) and label.replace(".", "").lstrip("-").isdigit() for label in rows[0]):
            raise ValueError(
                f"The lists in {labels.name!r} contain non-integer numbers. Regression takes one number for each row."
            )
        return find_classes(rename_labels(flatten_labels(rows, labels), label_names))

    def encode_labeled_rows(self, texts: pd.DataFrame, labels: pd.Series, label_names: Sequence[str]) -> list[Example]:
        """Return examples whose `labels` are sorted class indices. `Collator` expands them one batch at a time."""
        rows = _parse_label_lists(labels)
        matrix = _parse_indicator_matrix(rows)
        if matrix is not None and matrix.shape[1] == len(self.classes):
            # The columns of `matrix` are in the order of `names`, which may differ from that of the model's classes.
            column_classes = np.array(
                encode_labels(pd.Series(label_names), self.classes) if label_names else range(len(self.classes))
            )
            if sorted(column_classes) != list(range(len(self.classes))):
                raise ValueError(
                    f"The names {list(label_names)} must match each of the {len(self.classes)} classes once."
                )
            return self._make_examples(texts, [np.sort(column_classes[row]) for row in matrix])
        # [0, 1] may list two class names, but a list with repeated values must be an indicator vector.
        if matrix is not None and any(len(set(row)) < len(row) for row in rows):
            raise ValueError(f"The lists have {matrix.shape[1]} indicators, for {len(self.classes)} classes.")
        class_indices = np.array(
            encode_labels(rename_labels(flatten_labels(rows, labels), label_names), self.classes), np.int64
        )
        boundaries = np.cumsum([len(row) for row in rows])[:-1]
        return self._make_examples(texts, map(np.unique, np.split(class_indices, boundaries)))

    def _count_classes(self, examples: Sequence[Example]) -> np.ndarray:
        return np.bincount(np.concatenate(self.get_targets(examples)), minlength=len(self.classes))

    def compute_strata(self, examples: Sequence[Example]) -> np.ndarray:
        """Return each row's rarest class, so that rare classes occur in both training and validation."""
        counts = self._count_classes(examples)
        return np.array([row[counts[row].argmin()] if len(row) else -1 for row in self.get_targets(examples)])

    @contextmanager
    def prepare_training(
        self, model: PreTrainedModel, examples: Sequence[Example], balance: float, is_head_trained: bool
    ) -> Iterator[None]:
        positive_counts = self._count_classes(examples).astype(np.float32)
        negative_odds = (len(examples) - positive_counts).clip(1) / positive_counts.clip(1)
        self.positive_weights = torch.from_numpy(negative_odds**balance)
        if not is_head_trained:
            initialize_head_bias(model, (balance - 1) * np.log(negative_odds))
        yield

    def compute_loss(self, model: Any, batch: Batch, arguments: TrainingArguments, step: int) -> Tensor:
        logits = compute_logits(model, batch)
        return functional.binary_cross_entropy_with_logits(
            logits, batch["labels"], pos_weight=self.positive_weights.to(logits)
        )

    def compute_outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        # The reduction uses NumPy, because tensors that outlive their batch fragment the heap.
        logits = check_finite(compute_logits(model, batch)).cpu().numpy()
        labels = batch["labels"].cpu().numpy() if "labels" in batch else None
        outputs = []
        for index, row in enumerate(logits):
            class_indices = np.flatnonzero(row > 0)
            loss = 0.0 if labels is None else _compute_binary_cross_entropy(row, labels[index])
            outputs.append(Output(class_indices, 1 / (1 + np.exp(-row[class_indices])), loss))
        return outputs

    def compute_baseline(self, targets: Targets) -> tuple[Any, Outputs]:
        counts = Counter(tuple(row.tolist()) for row in targets)
        # Ties go to the lexicographically smallest indicator vector, so that the row order has no effect.
        mode = min(counts, key=lambda indices: (-counts[indices], [-index for index in indices]))
        return [self.classes[index] for index in mode], [Output(np.array(mode, np.int64))] * len(targets)

    def format_predictions(self, outputs: Outputs, texts: pd.DataFrame) -> dict[str, Any]:
        return {
            "prediction": [[self.classes[index] for index in output.labels] for output in outputs],
            "probability": [round_probabilities(output.probabilities) for output in outputs],
        }
