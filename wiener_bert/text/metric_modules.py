"""The scores of each task as modules of the `evaluate` library. They need no network and no cache directory."""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import datasets
import evaluate
import numpy as np

from ..utils.checks import check_choice
from .data import IGNORE_INDEX
from .metrics import score_predictions

_INDEX, _INDICES = datasets.Value("int64"), datasets.List(datasets.Value("int64"))
# The Arrow type of one example. A multi-label row is stored as class indices, so that it stays sparse.
STORED_FEATURES = {
    "classification": _INDEX,
    "multi-label": _INDICES,
    "regression": datasets.Value("float64"),
    "tokens": _INDICES,
    "masked-lm": _INDICES,
}


def _select_classes(predictions: Any, references: np.ndarray) -> np.ndarray:
    """Return class indices in the shape of `references`, from such indices or from logits."""
    predictions = np.asarray(predictions)
    predictions = predictions.argmax(-1) if predictions.ndim == references.ndim + 1 else predictions
    if predictions.shape != references.shape or (predictions % 1).any():
        raise ValueError(
            f"`predictions` must be class indices of shape {references.shape}, or logits with one more dimension; "
            f"got {predictions.dtype} values of shape {predictions.shape}."
        )
    return predictions.astype(np.int64)


def _encode_indicators(rows: Any) -> list[list[int]]:
    return [np.flatnonzero(np.asarray(row) > 0).tolist() for row in rows]


class TaskMetric(evaluate.Metric):
    """The module that `load_metric` returns. With `is_sparse`, multi-label inputs are lists of class indices."""

    def __init__(self, task: str, label_names: Sequence[str] | None, is_sparse: bool = False) -> None:
        self.label_names, self.is_sparse = label_names, is_sparse
        with tempfile.TemporaryDirectory() as directory:  # The base class creates a directory that it never uses.
            super().__init__(config_name=task, keep_in_memory=True, cache_dir=directory)

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(dict.fromkeys(("predictions", "references"), STORED_FEATURES[self.config_name]))
        return evaluate.MetricInfo(f"The scores of wiener_bert's task {self.config_name}.", "", features)

    def add(self, *, prediction: Any = None, reference: Any = None) -> None:
        """Add one example."""
        self.add_batch(predictions=[prediction], references=[reference])

    def add_batch(self, *, predictions: Any = None, references: Any = None) -> None:
        """Add examples, in any form that `load_metric` lists."""
        if len(predictions) != len(references):
            raise ValueError(f"There are {len(predictions)} `predictions` for {len(references)} `references`.")
        if self.config_name == "classification":
            predictions = _select_classes(predictions, references := np.asarray(references))
        elif self.config_name == "regression":
            predictions, references = (
                np.asarray(values, float).reshape(len(references)) for values in (predictions, references)
            )
        elif self.config_name == "multi-label":
            if not self.is_sparse:
                predictions, references = _encode_indicators(predictions), _encode_indicators(references)
        else:
            rows = [np.asarray(row) for row in references]
            predictions = [
                _select_classes(values, row)[row != IGNORE_INDEX] for values, row in zip(predictions, rows, strict=True)
            ]
            references = [row[row != IGNORE_INDEX] for row in rows]
        super().add_batch(predictions=predictions, references=references)

    def _compute(self, predictions: list[Any], references: list[Any]) -> dict[str, Any]:
        task, names = self.config_name, self.label_names
        if names is None and task not in ("regression", "masked-lm"):
            max_index = int(np.hstack([*predictions, *references, 1]).max())
            names = [str(index) for index in range(max_index + 1)]
        inputs: list[Any] = [references, predictions]
        if task in ("multi-label", "tokens", "masked-lm"):
            inputs = [[np.array(row, np.int64) for row in values] for values in inputs]
        return score_predictions(task, inputs[0], inputs[1], names or ())


def load_metric(task: str, label_names: Sequence[str] | None = None) -> evaluate.EvaluationModule:
    """Return an `evaluate` module that computes the scores of `wiener-bert train`.

    It omits the loss and the perplexity, which predicted classes do not determine.

    Args:
        task: One of the following, each with the format of one example's prediction and reference:

            - "classification": a class index or logits `(classes,)`; a class index.
            - "multi-label": 0/1 indicators or logits `(classes,)`; 0/1 indicators.
            - "regression": a number each.
            - "tokens", "masked-lm": indices `(tokens,)` or logits `(tokens, classes)`; indices, with -100 to ignore.
        label_names: The name of each class. With BIO tags, "tokens" scores entities instead of single tokens.

    Returns:
        A module whose `compute(predictions=..., references=...)` returns a dict of scores.

    Raises:
        ValueError: `task` is unknown.
    """
    check_choice("task", task, tuple(STORED_FEATURES))
    return TaskMetric(task, label_names)


def make_compute_metrics(task: str, label_names: Sequence[str] | None = None) -> Callable[[Any], dict[str, float]]:
    """Wrap `load_metric` as a `compute_metrics` function for Trainer.

    Args:
        task: A task name that `load_metric` accepts.
        label_names: The name of each class.

    Returns:
        A function from an `EvalPrediction` to a dict of scores, without the per-class scores.

    Raises:
        ValueError: `task` is unknown.
    """
    metric = load_metric(task, label_names)

    def compute_metrics(result: Any) -> dict[str, float]:
        logits = result.predictions[0] if isinstance(result.predictions, tuple) else result.predictions
        scores = metric.compute(predictions=logits, references=result.label_ids)
        return {name: value for name, value in scores.items() if name != "per_class"}

    return compute_metrics


def load_external_metric(name: str) -> evaluate.EvaluationModule:
    """Load a module with `evaluate.load`, which executes the module's code.

    Args:
        name: A Hub name or a local path.

    Raises:
        ValueError: The module or one of its dependencies is missing.
    """
    try:
        return evaluate.load(name, keep_in_memory=True)
    except (OSError, ImportError) as error:
        raise ValueError(f"Cannot load the metric module {name!r}: {error}") from error
