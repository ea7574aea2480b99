"""Single-label classification."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, TrainingArguments

from ..cells import contains_lists
from ..data import Example
from ..labels import LABEL_SEPARATORS, check_labels_present, encode_labels, find_classes, rename_labels
from .base import (
    Batch,
    Output,
    Outputs,
    Targets,
    Task,
    check_finite,
    compute_logits,
    copy_to_numpy,
    initialize_head_bias,
    round_probabilities,
)

logger = logging.getLogger(__name__)


def reduce_logits(logits: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Reduce each row of logits to its most probable class.

    Args:
        logits: `(rows, classes)`.
        labels: `(rows,)` true class indices, or None.

    Returns:
        The class indices, their probabilities and the cross-entropy losses, which are 0 without `labels`.
    """
    logits = check_finite(logits).cpu()
    probabilities, class_indices = logits.softmax(-1).max(-1)
    if labels is None:
        return class_indices, probabilities, torch.zeros(len(logits))
    return class_indices, probabilities, functional.cross_entropy(logits.double(), labels.cpu(), reduction="none")


def _parse_labels(labels: pd.Series, label_names: Sequence[str]) -> pd.Series:
    check_labels_present(labels)
    if contains_lists(labels):
        raise ValueError(f"The column {labels.name!r} contains lists, but classification takes one label for each row.")
    return rename_labels(labels, label_names)


class Classification(Task):
    """Predicts one class per text."""

    name = "classification"
    problem_type = "single_label_classification"
    metrics = ("f1", "accuracy", "precision", "recall", "loss")
    baseline_metrics = ("accuracy", "f1")

    @classmethod
    def find_classes(cls, labels: pd.Series, label_names: Sequence[str]) -> list[str]:
        labels = _parse_labels(labels, label_names)
        classes = find_classes(labels)
        if labels.dtype != "category" and 2 * len(classes) > len(labels):
            raise ValueError(
                f"The column {labels.name!r} has {len(classes)} different values in {len(labels)} rows, so it does not "
                "look like classes. Pass `task='regression'` or another `label_column`, or add rows."
            )
        class_set = set(classes)
        for name in classes:
            parts = {part.strip() for part in re.split(LABEL_SEPARATORS, name)}
            if len(parts) > 1 and parts <= class_set:
                logger.warning("The label %r is one class. If it lists several, pass `task='multi-label'`.", name)
                break
        return classes

    def encode_labeled_rows(self, texts: pd.DataFrame, labels: pd.Series, label_names: Sequence[str]) -> list[Example]:
        return self._make_examples(
            texts, np.array(encode_labels(_parse_labels(labels, label_names), self.classes), np.int64)
        )

    def compute_strata(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array(self.get_targets(examples))

    @contextmanager
    def prepare_training(
        self, model: PreTrainedModel, examples: Sequence[Example], balance: float, is_head_trained: bool
    ) -> Iterator[None]:
        # A row's weight is (class size) ** -balance, normalized to a mean of 1.
        labels = np.array(self.get_targets(examples))
        class_counts = np.bincount(labels, minlength=len(self.classes)).clip(1).astype(float)
        class_weights = class_counts**-balance
        self.class_weights = torch.tensor(class_weights / class_weights[labels].mean(), dtype=torch.float32)
        if not is_head_trained:
            initialize_head_bias(model, (1 - balance) * np.log(class_counts / class_counts.max()))
        yield

    def compute_loss(self, model: Any, batch: Batch, arguments: TrainingArguments, step: int) -> Tensor:
        logits, labels = compute_logits(model, batch), batch["labels"]
        smoothing = arguments.label_smoothing_factor
        losses = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        return (losses * self.class_weights.to(labels.device)[labels]).mean()

    def compute_outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        class_indices, probabilities, losses = reduce_logits(compute_logits(model, batch), batch.get("labels"))
        return list(map(Output, copy_to_numpy(class_indices), copy_to_numpy(probabilities), losses.tolist()))

    def compute_baseline(self, targets: Targets) -> tuple[Any, Outputs]:
        mode = int(np.bincount(np.array(targets)).argmax())
        return self.classes[mode], [Output(np.array(mode))] * len(targets)

    def format_predictions(self, outputs: Outputs, texts: pd.DataFrame) -> dict[str, Any]:
        return {
            "prediction": [self.classes[output.labels] for output in outputs],
            "probability": round_probabilities(np.array([output.probabilities for output in outputs])),
        }
