"""Parse table cells that contain a list or a number."""

import ast
import json
import re

import numpy as np
import pandas as pd

from ..tables.columns import TEXT_DTYPE, match_pattern
from ..tables.numbers import PATTERNS, find_currencies, infer_decimal_mark, normalize_cell, parse_numbers

# One item of a list as Python or NumPy prints it: a quoted string or a number.
_LIST_ITEM = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|-?[0-9]+\.?[0-9]*""")
# A list without quotation marks, such as [sport, politics].
_UNQUOTED_LIST = re.compile(r"\s*\[([^\[\]]*)\]\s*")


def _parse_list(cell: object) -> list[str] | None:
    if isinstance(cell, list | tuple | np.ndarray):
        return [str(item) for item in cell]
    if not isinstance(cell, str) or not cell.lstrip().startswith("["):
        return None
    try:
        return [str(item) for item in json.loads(cell)]
    except ValueError:
        if not re.fullmatch(r"\s*\[[\s,]*\]\s*", _LIST_ITEM.sub("", cell)):
            return None
        return [ast.literal_eval(item) if item[0] in "'\"" else item for item in _LIST_ITEM.findall(cell)]


def parse_list_cells(column: pd.Series) -> list[list[str]] | None:
    """Return each cell of `column` as a list of strings, or None unless every cell is a list or a serialized list.

    A missing value becomes an empty list.
    """
    rows = []
    for cell, is_missing in zip(column, column.isna(), strict=True):
        items = [] if is_missing else _parse_list(cell)
        if items is None:
            return None
        rows.append(items)
    return rows if column.notna().any() else None


def contains_lists(column: pd.Series) -> bool:
    """Return whether any cell of `column` is a list or a serialized list. `[word]` counts as a class name."""
    return any(
        _parse_list(cell) is not None or ("," in str(cell) and _UNQUOTED_LIST.fullmatch(str(cell))) for cell in column
    )


def strip_brackets(cell: object) -> object:
    """Remove the brackets of an unquoted list such as `[a, b]`, and return any other `cell` unchanged."""
    match = _UNQUOTED_LIST.fullmatch(cell) if isinstance(cell, str) and _parse_list(cell) is None else None
    return match[1] if match else cell


def fill_missing_cells(column: pd.Series) -> list[object]:
    """Return the cells of `column`, with an empty string for each missing value."""
    return ["" if is_missing else cell for cell, is_missing in zip(column, column.isna(), strict=True)]


def split_cells(column: pd.Series, separator: str) -> list[list[str]]:
    """Return each cell as a list of strings.

    Args:
        column: Lists, serialized lists or plain text.
        separator: The regular expression at which plain text is split.
    """
    rows = []
    for cell in fill_missing_cells(column):
        items = _parse_list(cell)
        if items is None:
            items = [item.strip() for item in re.split(separator, str(cell)) if item.strip()]
        rows.append(items)
    return rows


def parse_numeric_cells(column: pd.Series) -> pd.Series:
    """Return `column` as floats, with NaN for non-numeric, infinite and ambiguous cells."""
    cells = column.dropna().astype(TEXT_DTYPE).map(normalize_cell).astype(TEXT_DTYPE)
    inferred_mark = infer_decimal_mark(cells)
    decimal = inferred_mark or "."
    # 1,500 is ambiguous unless another cell determines the decimal mark.
    cells = cells[match_pattern(cells, PATTERNS[decimal]) & (bool(inferred_mark) | ~cells.str.contains(","))]
    if len(find_currencies(cells)) > 1:
        cells = cells[:0]  # Amounts in different currencies are not comparable.
    numbers = parse_numbers(cells, decimal).reindex(column.index)
    return numbers.where(np.isfinite(numbers))
