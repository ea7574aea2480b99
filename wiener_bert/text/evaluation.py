"""Run a model over examples, and score it against the labels and a baseline."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from .data import Collator, Example, make_indicator_matrix
from .labels import format_items
from .tasks import Task
from .tasks.base import LOWER_IS_BETTER, Output, Outputs, Targets

logger = logging.getLogger(__name__)

MAX_BATCH_SIZE = 512
# Small batches fit in the CPU cache, whereas an accelerator needs large ones for full utilization.
_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 2048, 32768
# _MAX_BATCH_LOGITS bounds the float64 temporaries of the loss when there are thousands of classes.
_MAX_BATCH_LOGITS = 2**20


def iter_batch_indices(
    examples: Sequence[Example], device: torch.device, max_batch_size: int = MAX_BATCH_SIZE
) -> Iterator[list[int]]:
    """Yield batches of example indices, sorted by length to minimize padding.

    Args:
        examples: The examples.
        device: The device, which determines the maximum number of tokens per batch.
        max_batch_size: The maximum number of examples per batch.
    """
    max_tokens = _CPU_BATCH_TOKENS if device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
    lengths = np.array([len(example["input_ids"]) for example in examples])
    indices = np.argsort(-lengths, kind="stable")
    while len(indices):
        batch, indices = np.split(indices, [np.clip(max_tokens // lengths[indices[0]], 1, max_batch_size)])
        yield batch.tolist()


@torch.no_grad()
def run_model(
    model: PreTrainedModel, task: Task, examples: Sequence[Example], max_batch_size: int = MAX_BATCH_SIZE
) -> Outputs:
    """Run inference in length-sorted batches.

    Args:
        model: The model, which is put in evaluation mode.
        task: The task, which reduces the logits.
        examples: Labeled or unlabeled examples.
        max_batch_size: The maximum number of examples per batch.

    Returns:
        One output per example, in the order of `examples`.

    Raises:
        NotFiniteError: The logits contain NaN or infinity.
    """
    model.eval()
    collate = Collator(model.config, task.labels_per_token)
    outputs: dict[int, Output] = {}
    max_batch_size = min(max_batch_size, math.ceil(_MAX_BATCH_LOGITS / max(len(task.classes), 1)))
    batches = list(iter_batch_indices(examples, model.device, max_batch_size))
    for indices in tqdm(batches, desc="Predicting", disable=None, leave=False, delay=1):
        batch = {
            name: values.to(model.device) for name, values in collate([examples[index] for index in indices]).items()
        }
        outputs.update(zip(indices, task.compute_outputs(model, batch), strict=True))
    return [outputs[index] for index in range(len(examples))]


def compute_baseline_scores(task: Task, targets: Targets) -> dict[str, Any]:
    """Return the best constant prediction for `targets` under the key "always", with its scores."""
    prediction, outputs = task.compute_baseline(targets)
    scores = task.compute_scores(outputs, targets)
    return {"always": prediction} | {name: scores[name] for name in task.baseline_metrics}


def describe_baseline_failures(task: Task, scores: dict[str, Any], baseline: dict[str, Any]) -> str:
    """Return a list, as text, of the metrics in which `scores` do not beat `baseline`. It may be empty."""
    return " or ".join(
        f"{name} ({scores[name]:.4g} against {baseline[name]:.4g})"
        for name in task.baseline_metrics
        if (scores[name] - baseline[name]) * (-1 if name in LOWER_IS_BETTER else 1) <= 1e-12
    )


def compute_report(task: Task, outputs: Outputs, targets: Targets) -> dict[str, Any]:
    """Score the outputs, and log a warning if they do not beat the baseline or a class has zero recall.

    Args:
        task: The task.
        outputs: The model's output for each example.
        targets: The true labels of each example.

    Returns:
        The content of `metrics.json`: the task's metrics, `baseline`, `beats_baseline` and any `per_class` scores.
    """
    # Imported lazily, because `evaluate` is slow to import and `predict` does not need it.
    from .metric_modules import TaskMetric

    metric = TaskMetric(task.name, task.classes, is_sparse=True)
    scores = metric.compute(predictions=[output.labels for output in outputs], references=targets)
    scores, baseline = scores | task.compute_loss_metrics(outputs), compute_baseline_scores(task, targets)
    per_class = scores.pop("per_class", {})
    if failures := describe_baseline_failures(task, scores, baseline):
        logger.warning(
            "The model does not beat the baseline, which always predicts %r, in %s.", baseline["always"], failures
        )
    if zero_recall_classes := [
        name for name, class_scores in per_class.items() if class_scores["support"] and not class_scores["recall"]
    ]:
        logger.warning("Recall is 0 for %s.", format_items([repr(name) for name in zero_recall_classes]))
    report = scores | {"baseline": baseline, "beats_baseline": not failures}
    return report | {"per_class": per_class} if per_class else report


def _format_for_module(task: Task, rows: Targets) -> list[Any]:
    """Convert labels to the form that the `evaluate` modules for `task` accept."""
    if task.name == "tokens":  # Tagging modules, such as seqeval, take tag names.
        return [[task.classes[tag] for tag in row] for row in rows]
    if task.name == "masked-lm":
        return np.concatenate(rows).tolist()
    if task.name == "multi-label":
        return make_indicator_matrix(rows, len(task.classes)).astype(np.int8).tolist()
    return [row.tolist() for row in rows]


def add_module_scores(report: dict[str, Any], module: Any, task: Task, outputs: Outputs, targets: Targets) -> None:
    """Add the scores of an `evaluate` module to a report.

    Args:
        report: The report to update. A duplicate key is prefixed with the module's name.
        module: The `evaluate` module.
        task: The task.
        outputs: The model's output for each example.
        targets: The true labels of each example.
    """
    predictions = _format_for_module(task, [output.labels for output in outputs])
    references = _format_for_module(task, targets)
    for name, value in module.compute(predictions=predictions, references=references).items():
        report[f"{module.name}_{name}" if name in report else name] = value
