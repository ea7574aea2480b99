"""Select the text and label columns of a table."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from ..tables import find_column, normalize_name
from ..tables.columns import get_default_column_name
from .cells import parse_list_cells

_LABEL_COLUMNS = (
    "label",
    "labels",
    "class",
    "target",
    "sentiment",
    "category",
    "ner_tags",
    "tags",
    "pos_tags",
    "score",
)
_MISSING_LABEL_HINT = (
    "With a column for each class, pass `class_columns`. For unlabeled texts, pass `task='masked-lm'`. "
)
_WORD_COLUMNS = [("tokens",), ("words",)]
_TEXT_COLUMNS = [
    ("text", "text_pair"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text",),
    ("sentence",),
    ("review",),
    ("content",),
    *_WORD_COLUMNS,
]


@dataclass(frozen=True)
class ColumnOptions:
    """The columns that the user specified. Unspecified columns are detected by their conventional names.

    Attributes:
        text_column: The text, or the first text of a pair.
        text_pair_column: The second text of a pair.
        label_column: The labels.
        label_names: The class names of the labels 0, 1, ...
        token_type_column: Lists of integers that replace the tokenizer's `token_type_ids`.
        class_columns: One indicator column per class, as an alternative to `label_column`.
    """

    text_column: str | None = None
    text_pair_column: str | None = None
    label_column: str | None = None
    label_names: tuple[str, ...] = ()
    token_type_column: str | None = None
    class_columns: tuple[str, ...] = ()

    def find_label_column(self, frame: pd.DataFrame, training_column: str | None = None) -> str:
        """Return the name of the label column.

        Args:
            frame: The table.
            training_column: The label column that the model was trained on, if known.

        Raises:
            ValueError: No column matches.
        """
        if self.label_column:
            return find_column(frame, self.label_column)
        if matches := _find_first_match(frame, [(name,) for name in (training_column, *_LABEL_COLUMNS) if name]):
            return matches[0]
        if _has_no_header(frame) and frame.shape[1] == 2:
            unique_counts = frame.map(str).nunique()
            if unique_counts.min() < unique_counts.max():
                return unique_counts.idxmin()
        raise _make_missing_column_error(frame, "label", _MISSING_LABEL_HINT)

    def find_text_columns(
        self, frame: pd.DataFrame, label_column: str | None, training_columns: Sequence[str] = ()
    ) -> list[str]:
        """Return the name of the text column, or both names of a text pair.

        Args:
            frame: The table.
            label_column: The label column, which cannot also be a text column.
            training_columns: The text columns that the model was trained on, if known.

        Raises:
            ValueError: No column matches, or the number of columns differs from that of `training_columns`.
        """
        if self.text_column:
            matches = [find_column(frame, name) for name in (self.text_column, self.text_pair_column) if name]
        else:
            # Generated column names do not identify a column's content.
            preferred = [training_columns] if training_columns and not _has_no_header(frame) else []
            matches = _find_first_match(frame, [*preferred, *_TEXT_COLUMNS])
        other_columns = [name for name in frame if name != label_column]
        # An unrecognized header may be the first data row, which must not be dropped.
        if not matches and len(other_columns) == 1 and (label_column or _has_no_header(frame)):
            matches = other_columns
        if not matches:
            raise _make_missing_column_error(frame, "text")
        if label_column in matches:
            raise ValueError(f"The column {label_column!r} cannot be both the text and the label.")
        if training_columns and len(matches) != len(training_columns):
            raise ValueError(
                f"The model was trained on the columns {list(training_columns)}, but the texts here are {matches}. "
                "Specify the same number of columns with `text_column` and, for a pair, `text_pair_column`."
            )
        return matches

    def find_word_columns(
        self, frame: pd.DataFrame, label_column: str | None, training_columns: Sequence[str] = ()
    ) -> list[str]:
        """Like `find_text_columns`, but prefer a column of word lists, because tagging data often has both."""
        word_columns = [] if self.text_column or training_columns else _find_first_match(frame, _WORD_COLUMNS)
        if word_columns and parse_list_cells(frame[word_columns[0]]) is not None:
            return word_columns
        return self.find_text_columns(frame, label_column, training_columns)


def _has_no_header(frame: pd.DataFrame) -> bool:
    return all(name == get_default_column_name(index) for index, name in enumerate(frame))


def _find_first_match(frame: pd.DataFrame, candidates: Sequence[Sequence[str]]) -> list[str]:
    available_names = set(map(normalize_name, frame))
    names = next((names for names in candidates if available_names.issuperset(map(normalize_name, names))), ())
    return [find_column(frame, name) for name in names]


def _make_missing_column_error(frame: pd.DataFrame, role: str, hint: str = "") -> ValueError:
    return ValueError(
        f"There is no {role} column among {list(frame.columns)}. Specify it with `{role}_column`. {hint}"
        "If those are not the column names, see `header=False`, `skip_rows` and `separator`."
    )
