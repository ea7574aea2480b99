"""The tasks, and their inference from a table or a model config."""

import pandas as pd
from transformers import PreTrainedConfig

from ...tables.columns import TEXT_DTYPE
from ..cells import contains_lists, parse_list_cells, parse_numeric_cells
from ..column_options import ColumnOptions
from .base import Task
from .classification import Classification
from .masked_lm import MaskedLM
from .multi_label import MultiLabel
from .regression import Regression
from .tagging import Tagging

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, MultiLabel, Regression, Tagging, MaskedLM)}


def infer_task_from_table(frame: pd.DataFrame, columns: ColumnOptions) -> type[Task]:
    """Infer the task from the labels.

    Args:
        frame: The training rows.
        columns: The columns that the user specified.

    Returns:
        `Tagging` if texts and labels are lists, `MultiLabel` if only the labels are, `Regression` for non-integer
        numbers, and otherwise `Classification`.
    """
    if columns.class_columns:
        return MultiLabel
    label_column = columns.find_label_column(frame)
    if contains_lists(frame[label_column]):
        words = frame[columns.find_word_columns(frame, label_column)[0]]
        return MultiLabel if parse_list_cells(words) is None else Tagging
    if frame[label_column].dtype == "category" or columns.label_names:
        return Classification
    # 10% and 20% are written as integers, so they may be classes.
    numbers = parse_numeric_cells(frame[label_column].dropna().astype(TEXT_DTYPE).str.rstrip("% "))
    # Tolerate up to 10% non-numeric cells, which `Regression` then reports as errors.
    return Regression if numbers.notna().mean() > 0.9 and (numbers.dropna() % 1).any() else Classification


def infer_task_from_config(config: PreTrainedConfig) -> type[Task]:
    """Infer the task from the architecture and the `problem_type` in `config`."""
    architecture = "".join(config.architectures or [])
    if architecture.endswith(Tagging.head):
        return Tagging
    if architecture.endswith((MaskedLM.head, "ForPreTraining")):
        return MaskedLM
    if config.problem_type == MultiLabel.problem_type:
        return MultiLabel
    return Regression if config.problem_type == Regression.problem_type or config.num_labels == 1 else Classification
