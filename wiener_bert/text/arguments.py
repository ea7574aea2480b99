"""Build `TrainingArguments` from this package's defaults and the user's overrides."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from .evaluation import MAX_BATCH_SIZE
from .tasks import Task
from .tasks.base import LOWER_IS_BETTER


def make_training_arguments(
    directory: Path, task: type[Task], row_count: int, is_pretrained: bool, overrides: dict[str, Any]
) -> TrainingArguments:
    """Return the Trainer arguments of one run.

    Args:
        directory: The directory for checkpoints.
        task: The task, which determines the valid metrics.
        row_count: The number of training rows, which determines the default number of epochs.
        is_pretrained: Whether to use the defaults for fine-tuning.
        overrides: Fields of `TrainingArguments` that replace the defaults.

    Raises:
        ValueError: The task has no such `metric_for_best_model`, or the process group has the wrong size.
    """
    metric = task.check_metric(overrides.get("metric_for_best_model", task.metrics[0]).removeprefix("eval_"))
    # Best-checkpoint selection requires validation and saving at the same steps.
    eval_steps = overrides.get("save_steps") or overrides.get("eval_steps")
    strategy = overrides.get("eval_strategy") or ("steps" if eval_steps else "epoch")
    defaults = {
        "learning_rate": 5e-5 if is_pretrained else 1e-3,
        # A small dataset needs more epochs to reach a few hundred steps.
        "num_train_epochs": min(
            max(3, math.ceil((10_000 if is_pretrained else 20_000) / row_count)), 10 if is_pretrained else 30
        ),
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": MAX_BATCH_SIZE,
        "warmup_steps": 0.1,
        "weight_decay": 0.01,
        "eval_strategy": strategy,
        "save_strategy": "epoch" if strategy == "no" else strategy,
        "logging_strategy": "steps" if eval_steps or "logging_steps" in overrides else "epoch",
        "load_best_model_at_end": "no" not in (strategy, overrides.get("save_strategy")),
        "greater_is_better": metric not in LOWER_IS_BETTER,
        "save_total_limit": 2,
        "dataloader_pin_memory": torch.cuda.is_available(),
        "report_to": "none",
        # Without `use_cpu`, CPU processes do not form a process group, and each trains its own model.
        "use_cpu": not torch.accelerator.is_available(),
    }
    uses_cuda = torch.cuda.is_available() and not overrides.get("use_cpu")
    if uses_cuda and torch.cuda.is_bf16_supported(including_emulation=False) and "fp16" not in overrides:
        defaults["bf16"] = True
    if eval_steps:
        defaults |= dict.fromkeys(["eval_steps", "save_steps", "logging_steps"], eval_steps)
    # `push_to_hub` is off because `train_model` uploads the final model. The examples have no unused columns.
    fixed_fields = {"metric_for_best_model": metric, "push_to_hub": False, "remove_unused_columns": False}
    arguments = TrainingArguments(output_dir=str(directory), **defaults | overrides | fixed_fields)
    if arguments.world_size != int(os.environ.get("WORLD_SIZE", 1)):
        raise ValueError("The launched processes did not form one process group. On CPUs, set `use_cpu=True`.")
    return arguments
