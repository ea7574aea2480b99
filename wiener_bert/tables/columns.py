"""Normalize and look up column names, and convert columns to text."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# Arrow strings with NaN for a missing value. pandas 3 calls this dtype "str", which in pandas 2 turns NaN into "nan".
TEXT_DTYPE = "string[pyarrow_numpy]" if pd.__version__.startswith("2.2.") else pd.StringDtype("pyarrow", np.nan)


def normalize_name(name: object) -> str:
    """Normalize a name for comparison.

    Args:
        name: A column name, sheet name or other value. It is converted with `str`.

    Returns:
        The name in NFKC form, case-folded, stripped, and with each run of whitespace replaced by one space.
    """
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def get_default_column_name(index: int) -> str:
    """Return the name of an unnamed column at the zero-based `index`."""
    return f"column_{index + 1}"


def clean_names(cells: Iterable[object]) -> list[str]:
    """Strip the header `cells` and name the blank ones. Raise a `ValueError` for a duplicate name."""
    names = [str(cell).strip() or get_default_column_name(index) for index, cell in enumerate(cells)]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"several columns are named {duplicates[0]!r}. Rename them or, if that row is not the header, "
            "pass `skip_rows=N` or `header=False`."
        )
    return names


def find_column(frame: pd.DataFrame, name: str) -> str:
    """Look up a column, ignoring case and extra whitespace. An exact match takes precedence.

    Args:
        frame: The table to search.
        name: The requested column name.

    Returns:
        The name as it is spelled in `frame.columns`.

    Raises:
        ValueError: No column matches, or several do.
    """
    if name in frame.columns:
        return name
    candidates = [column for column in frame.columns if normalize_name(column) == normalize_name(name)]
    if len(candidates) != 1:
        problem = "Several columns match" if candidates else "There is no column"
        raise ValueError(f"{problem} {name!r}. The columns are {list(frame.columns)}.")
    return candidates[0]


def match_pattern(cells: pd.Series, pattern: str) -> pd.Series:
    """Return a mask of the `cells` that fully match `pattern`, which is False for missing cells.

    `Series.str.fullmatch` also compiles the pattern in Python on each call, which is slow for a wide table.
    """
    matches = pc.match_substring_regex(pa.array(cells), f"^(?:{pattern})$").fill_null(False)
    return pd.Series(np.asarray(matches), cells.index)


def replace_patterns(cells: pd.Series, *replacements: tuple[str, str]) -> pd.Series:
    """Apply each pair of a pattern and its replacement to `cells` in turn, with the regex syntax of `match_pattern`."""
    array = pa.array(cells, pa.large_string())
    for pattern, replacement in replacements:
        array = pc.replace_substring_regex(array, pattern, replacement)
    return pd.Series(pd.array(array, TEXT_DTYPE), cells.index)


def to_json(value: object) -> str:
    """Serialize `value` as JSON, with NumPy values as Python values and unsupported types as strings."""
    return json.dumps(value, ensure_ascii=False, default=lambda other: getattr(other, "tolist", other.__str__)())


def convert_to_text(column: pd.Series, keep_lists: bool = False) -> pd.Series:
    """Convert `column` to `TEXT_DTYPE`, with blank objects as missing. `keep_lists` leaves list cells unchanged."""

    def convert_cell(cell: object) -> object:
        cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
        if isinstance(cell, list) and keep_lists:
            return cell
        text = to_json(cell) if isinstance(cell, list | dict | bool) else str(cell)
        return text if text.strip() else None

    if column.dtype.kind == "M":  # pandas 2 does not pad a year to four digits.
        return column.astype(TEXT_DTYPE).radd("000").str.replace(r"^0*([0-9]{4}|-)", r"\1", regex=True)
    if column.dtype != object:
        return column.astype(TEXT_DTYPE)
    cells = column.map(convert_cell, na_action="ignore")
    return cells if any(isinstance(cell, list) for cell in cells) else cells.astype(TEXT_DTYPE)
