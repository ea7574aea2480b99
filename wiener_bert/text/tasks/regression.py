"""Regression on texts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel, TrainingArguments

from ..cells import parse_numeric_cells
from ..data import Example
from ..labels import check_labels_present
from .base import (
    Batch,
    Output,
    Outputs,
    Targets,
    Task,
    check_finite,
    compute_logits,
    drop_labels,
    get_output_layer,
)


def _parse_labels(labels: pd.Series) -> np.ndarray:
    check_labels_present(labels)
    numbers = parse_numeric_cells(labels)
    if numbers.isna().any():
        row_index = numbers.isna().idxmax()
        raise ValueError(
            f"Data row {row_index + 1} has the label {labels[row_index]!r}, but regression needs a plain number."
        )
    return numbers.to_numpy()


@torch.no_grad()
def _transform_output(layer: nn.Linear, scale: float, shift: float) -> None:
    layer.weight.mul_(scale)
    if layer.bias is not None:
        layer.bias.mul_(scale).add_(shift)


class Regression(Task):
    """Predicts one number per text."""

    name = "regression"
    problem_type = "regression"
    metrics = ("rmse", "mae", "r2", "pearson", "spearman", "loss")
    baseline_metrics = ("rmse",)

    @classmethod
    def find_classes(cls, labels: pd.Series, label_names: Sequence[str]) -> list[str]:
        if np.ptp(_parse_labels(labels)) == 0:
            raise ValueError(
                f"The column {labels.name!r} has a constant value. Regression requires two different values."
            )
        return [str(labels.name)]

    def encode_labeled_rows(self, texts: pd.DataFrame, labels: pd.Series, label_names: Sequence[str]) -> list[Example]:
        return self._make_examples(texts, _parse_labels(labels).astype(np.float32))

    @contextmanager
    def prepare_training(
        self, model: PreTrainedModel, examples: Sequence[Example], balance: float, is_head_trained: bool
    ) -> Iterator[None]:
        """Train on standardized labels, then fold their mean and scale into the output layer."""
        layer = get_output_layer(model)
        labels = np.array(self.get_targets(examples), float)
        # A decoder's head has no bias that could store the mean.
        mean = float(labels.mean()) if layer.bias is not None else 0.0
        self.scale = scale = float(np.sqrt(np.mean((labels - mean) ** 2))) or 1.0
        if is_head_trained:
            _transform_output(layer, 1 / scale, -mean / scale)

        def rescale_logits(_model: Any, _inputs: Any, output: Any) -> None:
            output.logits = output.logits.float() * scale + mean

        with model.register_forward_hook(rescale_logits):  # A hook on `layer` would disable unpadding.
            yield
        _transform_output(layer, scale, mean)

    def compute_loss(self, model: Any, batch: Batch, arguments: TrainingArguments, step: int) -> Tensor:
        y_pred = model(**drop_labels(batch)).logits[:, 0]
        return functional.mse_loss(y_pred / self.scale, batch["labels"] / self.scale)

    def compute_outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        scores = check_finite(compute_logits(model, batch))[:, 0].cpu().double()
        losses = (scores - batch.get("labels", scores).cpu()) ** 2
        return [Output(score, loss=loss) for score, loss in zip(scores.numpy(), losses.tolist(), strict=True)]

    def compute_baseline(self, targets: Targets) -> tuple[Any, Outputs]:
        mean = float(np.array(targets, float).mean())
        return float(f"{mean:.7g}"), [Output(np.array(mean))] * len(targets)

    def format_predictions(self, outputs: Outputs, texts: pd.DataFrame) -> dict[str, Any]:
        return {"prediction": [float(f"{output.labels:.7g}") for output in outputs]}
