"""Multi-label data with one indicator column per class."""

from collections.abc import Sequence

import pandas as pd

from ..tables import find_column
from ..tables.columns import TEXT_DTYPE
from .labels import normalize_label

_INDICATOR_VALUES = dict.fromkeys(["1", "true", "yes", "x"], 1) | dict.fromkeys(["0", "false", "no", ""], 0)


def _parse_indicator_column(column: pd.Series) -> pd.Series:
    cells = column.astype(TEXT_DTYPE).fillna("")
    indicators = cells.map({cell: _INDICATOR_VALUES.get(normalize_label(cell)) for cell in cells.unique()})
    if indicators.isna().any():
        row_index = indicators.isna().idxmax()
        raise ValueError(
            f"Data row {row_index + 1} has {cells[row_index]!r} in the class column {column.name!r}. "
            "Expected 1 or 0, true or false, yes or no, x, or an empty cell."
        )
    return indicators.astype(int)


def find_class_columns(frame: pd.DataFrame, names: Sequence[str]) -> list[str]:
    """Return the columns of `frame` that match `names`.

    Raises:
        ValueError: A column is missing or repeated, or there are fewer than two.
    """
    column_names = [find_column(frame, name) for name in names]
    if len(set(column_names)) < max(len(column_names), 2):
        raise ValueError(f"`class_columns` takes two or more different columns; got {column_names}.")
    return column_names


def join_class_columns(frame: pd.DataFrame, names: Sequence[str]) -> tuple[pd.DataFrame, str]:
    """Replace the indicator columns with one column of lists such as `[0, 1, 1]`.

    Args:
        frame: The table.
        names: The indicator columns, in the order of the list entries.

    Returns:
        The new table and the name of the new column.

    Raises:
        ValueError: A cell is not an indicator, or all cells are missing.
    """
    column_names = find_class_columns(frame, names)
    if frame[column_names].isna().all(axis=None):
        raise ValueError(f"The columns {column_names} have no labels. If they are withheld, use another split.")
    label_column, rows = ", ".join(column_names), frame[column_names].apply(_parse_indicator_column).to_numpy().tolist()
    return frame.drop(columns=column_names).assign(**{label_column: rows}), label_column
