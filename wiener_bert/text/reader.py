"""Encode the tables of one task, identically for training, validation and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import pandas as pd
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..tables import find_column, normalize_name
from .class_columns import find_class_columns, join_class_columns
from .column_options import ColumnOptions
from .data import Example, set_token_types
from .labels import are_placeholder_labels, get_class_names
from .models import ModelOptions
from .tasks import TASKS, MultiLabel, Task, infer_task_from_config, infer_task_from_table


def _check_multi_label_task(task: type[Task]) -> None:
    if task is not MultiLabel:
        raise ValueError(f"`class_columns` is for the task multi-label, not for {task.name}.")


@dataclass(frozen=True)
class ExampleReader:
    """Converts tables to examples.

    Attributes:
        task: The task, with its classes and tokenizer.
        columns: The columns that the user specified.
        text_columns: The text columns of the training data. Other tables may use any conventional names.
        label_column: The label column of the training data. None for masked LM and for indicator columns.
    """

    task: Task
    columns: ColumnOptions
    text_columns: list[str]
    label_column: str | None

    @classmethod
    def from_training_data(
        cls, frame: pd.DataFrame, columns: ColumnOptions, task_name: str | None, model: ModelOptions
    ) -> Self:
        """Infer the task, the columns and the classes from the training data.

        Args:
            frame: The training rows.
            columns: The columns that the user specified.
            task_name: A key of `TASKS`, or None to infer the task.
            model: The model options, which supply the tokenizer and any pretrained class order.
        """
        task = TASKS[task_name] if task_name else infer_task_from_table(frame, columns)
        if columns.class_columns:
            _check_multi_label_task(task)
            label_column, classes = None, find_class_columns(frame, columns.class_columns)
            frame, joined_column = join_class_columns(frame, classes)
            text_columns = task.find_text_columns(columns, frame, joined_column, ())
        else:
            label_column = columns.find_label_column(frame) if task.has_labels else None
            text_columns = task.find_text_columns(columns, frame, label_column, ())
            classes = task.find_classes(frame.get(label_column), columns.label_names)
        return cls(
            task(model.sort_classes_by_pretrained_head(classes), model.load_tokenizer(task)),
            columns,
            text_columns,
            label_column,
        )

    @classmethod
    def from_config(cls, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, columns: ColumnOptions) -> Self:
        """Restore the task, the classes and the training columns from the `config` of a trained model."""
        task = infer_task_from_config(config)(get_class_names(config), tokenizer)
        if columns.class_columns:
            _check_multi_label_task(type(task))
        columns = replace(
            columns, token_type_column=columns.token_type_column or getattr(config, "token_type_column", None)
        )
        return cls(task, columns, getattr(config, "text_columns", []), getattr(config, "label_column", None))

    def save_columns_to_config(self, config: PreTrainedConfig) -> None:
        """Store the names of the training columns in `config`."""
        config.update({"text_columns": self.text_columns, "label_column": self.label_column})
        if self.columns.token_type_column or hasattr(config, "token_type_column"):
            config.token_type_column = self.columns.token_type_column

    def select_texts(self, frame: pd.DataFrame, label_column: str | None = None) -> pd.DataFrame:
        """Return the text column of `frame`, or both columns of a text pair."""
        return frame[self.task.find_text_columns(self.columns, frame, label_column, self.text_columns)]

    def _get_class_columns(self, frame: pd.DataFrame) -> Sequence[str]:
        """Return the user's `class_columns`, or else the indicator columns that the model was trained on."""
        if (
            self.columns.class_columns
            or self.columns.label_column
            or self.label_column
            or not isinstance(self.task, MultiLabel)
        ):
            return self.columns.class_columns
        return (
            self.task.classes
            if set(map(normalize_name, frame)).issuperset(map(normalize_name, self.task.classes))
            else ()
        )

    def has_valid_labels(self, frame: pd.DataFrame) -> bool:
        """Return False if the task requires labels and those of `frame` are missing or placeholders."""
        if not self.task.has_labels:
            return True
        try:
            if class_columns := self._get_class_columns(frame):
                labels = pd.Series(frame[find_class_columns(frame, class_columns)].to_numpy().ravel())
            else:
                labels = frame[self.columns.find_label_column(frame, self.label_column)]
        except ValueError:
            return False
        labels = labels.dropna()
        return not labels.empty and not are_placeholder_labels(labels, self.task.classes)

    def encode_labeled_rows(self, frame: pd.DataFrame, description: str | None = None) -> list[Example]:
        """Return labeled examples.

        Args:
            frame: The rows, indexed by data row.
            description: The name of the data in error messages.

        Raises:
            ValueError: A column or a label is missing or invalid.
        """
        try:
            label_column = None
            if class_columns := self._get_class_columns(frame):
                if len(class_columns) != len(self.task.classes):
                    raise ValueError(f"`class_columns` must name all of the model's classes: {self.task.classes}.")
                frame, label_column = join_class_columns(frame, class_columns)
            elif self.task.has_labels:
                label_column = self.columns.find_label_column(frame, self.label_column)
            if label_column and are_placeholder_labels(frame[label_column], self.task.classes):
                raise ValueError(
                    f"The column {label_column!r} has only -1, which marks withheld labels. Use another split."
                )
            examples = self.task.encode_labeled_rows(
                self.select_texts(frame, label_column),
                frame.get(label_column),
                class_columns or self.columns.label_names,
            )
            return self._add_token_types(examples, frame)
        except ValueError as error:
            if description is None:
                raise
            raise ValueError(f"In {description}: {error}") from error

    def encode_unlabeled_rows(self, frame: pd.DataFrame) -> list[Example]:
        """Return the examples of `frame` for prediction."""
        return self._add_token_types(self.task.encode_unlabeled_rows(self.select_texts(frame)), frame)

    def _add_token_types(self, examples: list[Example], frame: pd.DataFrame) -> list[Example]:
        if self.columns.token_type_column:
            if self.task.labels_per_token:
                raise ValueError(f"The task {self.task.name} takes no column of token types.")
            is_filled = frame.notna().any(axis="columns")  # A blank row keeps the token types of the tokenizer.
            column = frame[find_column(frame, self.columns.token_type_column)]
            set_token_types(list(compress(examples, is_filled)), column[is_filled])
        return examples

    def __str__(self) -> str:
        classes = self.task.classes
        class_summary = (
            "" if len(classes) < 2 else f" {classes}" if len(classes) <= 20 else f" ({len(classes)} classes)"
        )
        label = f" {self.label_column!r}" if self.label_column else ""
        return f"{self.task.name}, {self.text_columns}" + (f" ->{label}{class_summary}" if classes else "")
