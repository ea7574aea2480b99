"""The task interface, and functions that the tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from ..column_options import ColumnOptions
from ..data import Example, tokenize_texts

LOWER_IS_BETTER = ("loss", "rmse", "mae", "perplexity")

Batch = dict[str, Tensor]
Targets = Sequence[np.ndarray]  # The true labels of each example.


class Output(NamedTuple):
    """The model's output for one example, reduced so that its size does not depend on the number of classes.

    Attributes:
        labels: The prediction, in the form of the example's target.
        probabilities: The probability of each entry of `labels`. Regression has none.
        loss: The loss summed over the example's labeled tokens, or that of the whole example. Without labels, 0.
    """

    labels: np.ndarray
    probabilities: np.ndarray = np.empty(0)
    loss: float = 0.0


Outputs = Sequence[Output]


class NotFiniteError(ValueError):
    """The model's outputs contain NaN or infinity."""


def check_finite(values: Tensor) -> Tensor:
    """Return `values`, or raise `NotFiniteError` if one of them is NaN or infinite."""
    if not values.isfinite().all():
        raise NotFiniteError("The model's outputs are not finite: its weights are corrupted or its training diverged.")
    return values


def compute_logits(model: PreTrainedModel, batch: Batch) -> Tensor:
    """Return the float32 logits of `batch`."""
    return model(**drop_labels(batch)).logits.float()


def copy_to_numpy(values: Tensor) -> np.ndarray:
    """Copy `values` to NumPy, because small tensors that outlive their batch fragment the heap."""
    return values.cpu().numpy().copy()


def group_token_outputs(labels: Tensor, probabilities: Tensor, losses: Tensor, is_labeled: Tensor) -> Outputs:
    """Group the values of the labeled tokens of a batch by example.

    Args:
        labels: `(labeled tokens,)` predicted indices.
        probabilities: `(labeled tokens,)` probabilities of `labels`.
        losses: `(labeled tokens,)` losses.
        is_labeled: The `(batch, length)` mask that selected the tokens.
    """
    boundaries = is_labeled.sum(1).cumsum(0)[:-1].tolist()
    groups = (np.split(copy_to_numpy(values), boundaries) for values in (labels, probabilities, losses))
    return [
        Output(row_labels, row_probabilities, float(row_losses.sum(dtype=float)))
        for row_labels, row_probabilities, row_losses in zip(*groups, strict=True)
    ]


def compute_token_loss(outputs: Outputs) -> float:
    """Return the mean loss per labeled token."""
    return sum(output.loss for output in outputs) / sum(len(output.labels) for output in outputs)


def drop_labels(batch: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `batch`, or of an example, without `labels`."""
    return {name: values for name, values in batch.items() if name != "labels"}


def get_output_layer(model: PreTrainedModel) -> nn.Linear:
    """Return the final linear layer of the head of `model`."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return [layer for layer in layers if layer.out_features == model.config.num_labels][-1]


@torch.no_grad()
def initialize_head_bias(model: PreTrainedModel, logits: np.ndarray) -> None:
    """Set the output bias of `model` to `logits`, the log prior of the classes.

    Otherwise the whole network first fits the prior, and on small datasets often never learns a rare class.
    """
    if (bias := get_output_layer(model).bias) is not None:
        bias.copy_(torch.from_numpy(logits))


class Task(ABC):
    """Encodes, trains on, scores and predicts one type of label. The defaults assume one label per text."""

    name: ClassVar[str]
    head: ClassVar[str] = "SequenceClassification"
    problem_type: ClassVar[str | None] = None
    has_labels: ClassVar[bool] = True
    labels_per_token: ClassVar[bool] = False
    # The first metric is the default for checkpoint selection and for comparisons.
    metrics: ClassVar[tuple[str, ...]]
    # A model must outperform the best constant prediction in all `baseline_metrics`.
    baseline_metrics: ClassVar[tuple[str, ...]]

    def __init__(self, classes: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> None:
        self.classes = list(classes)
        self.tokenizer = tokenizer

    @classmethod
    def check_metric(cls, name: str) -> str:
        """Return `name`, or raise `ValueError` if it is not one of `metrics`."""
        if name not in cls.metrics:
            raise ValueError(f"The metrics of the task {cls.name} are {', '.join(cls.metrics)}, not {name!r}.")
        return name

    # Encoding

    @staticmethod
    def find_text_columns(
        columns: ColumnOptions, frame: pd.DataFrame, label_column: str | None, training_columns: Sequence[str]
    ) -> list[str]:
        """Return the names of the input columns. See `ColumnOptions.find_text_columns`."""
        return columns.find_text_columns(frame, label_column, training_columns)

    @classmethod
    @abstractmethod
    def find_classes(cls, labels: pd.Series, label_names: Sequence[str]) -> list[str]:
        """Return the name of each output of the head.

        Args:
            labels: The training labels.
            label_names: The class names of the labels 0, 1, ..., if any.
        """

    @abstractmethod
    def encode_labeled_rows(self, texts: pd.DataFrame, labels: pd.Series, label_names: Sequence[str]) -> list[Example]:
        """Return labeled examples.

        Args:
            texts: The input columns.
            labels: The label column, indexed by data row.
            label_names: The class names of the labels 0, 1, ..., if any.
        """

    def encode_unlabeled_rows(self, texts: pd.DataFrame) -> list[Example]:
        """Return the examples of `texts` for prediction."""
        return tokenize_texts(texts, self.tokenizer)

    def _make_examples(self, texts: pd.DataFrame, labels: Iterable[np.ndarray]) -> list[Example]:
        examples = tokenize_texts(texts, self.tokenizer)
        return [example | {"labels": label} for example, label in zip(examples, labels, strict=True)]

    # Training

    def compute_strata(self, examples: Sequence[Example]) -> np.ndarray:
        """Return the stratum of each row, for a stratified held-out split."""
        return np.zeros(len(examples), int)

    @contextmanager
    def prepare_training(
        self, model: PreTrainedModel, examples: Sequence[Example], balance: float, is_head_trained: bool
    ) -> Iterator[None]:
        """Set up the loss and the head for the duration of training.

        Args:
            model: The model to train.
            examples: The training examples, whose labels determine any class weights or label scaling.
            balance: The exponent of the class weights.
            is_head_trained: Whether the head comes from a checkpoint trained on this task.
        """
        yield

    @abstractmethod
    def compute_loss(self, model: Any, batch: Batch, arguments: TrainingArguments, step: int) -> Tensor:
        """Return the mean training loss of `batch`."""

    # Scoring and predicting

    def prepare_evaluation(self, examples: list[Example]) -> list[Example]:
        """Return `examples` in the form in which they are scored."""
        return examples

    @abstractmethod
    def compute_outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        """Run `model` on `batch` and return the output of each example.

        Raises:
            NotFiniteError: The logits contain NaN or infinity.
        """

    def get_targets(self, examples: Sequence[Example]) -> Targets:
        """Return the true labels of each example, without ignored tokens."""
        return [example["labels"] for example in examples]

    def compute_loss_metrics(self, outputs: Outputs) -> dict[str, float]:
        """Return the `metrics` that the predicted labels do not determine."""
        return {"loss": sum(output.loss for output in outputs) / len(outputs)}

    def compute_scores(self, outputs: Outputs, targets: Targets) -> dict[str, Any]:
        """Return a number for each of `metrics`, and `per_class` scores where there are classes.

        This skips the Arrow conversion of `load_metric`, because bootstrap intervals call it hundreds of times.
        """
        from ..metrics import score_predictions

        scores = score_predictions(self.name, targets, [output.labels for output in outputs], self.classes)
        return scores | self.compute_loss_metrics(outputs)

    @abstractmethod
    def compute_baseline(self, targets: Targets) -> tuple[Any, Outputs]:
        """Return the best constant prediction for `targets`, and the outputs of a model that always predicts it."""

    @abstractmethod
    def format_predictions(self, outputs: Outputs, texts: pd.DataFrame) -> dict[str, Any]:
        """Return the columns that `predict` adds."""


def round_probabilities(probabilities: np.ndarray) -> Any:
    """Return `probabilities` as Python floats with six decimal places."""
    return probabilities.astype(float).round(6).tolist()
