"""Convert columns of text to numbers or dates, and recognize a last row of totals."""

import re

import numpy as np
import pandas as pd

from .columns import convert_to_text, match_pattern
from .formats import ValueFormat, cast_plain_numbers, list_number_formats, normalize_cells
from .numbers import find_currencies

_TOTALS_LABEL = re.compile(r"(?i)\s*(grand )?(total|totals|totale|totaal|sum|summe|gesamt|gesamtergebnis)\W*")


def convert_column(column: pd.Series, value_format: ValueFormat | None) -> pd.Series:
    """Return the numbers or dates of a column, or else its stripped text.

    Raises:
        ValueError: If a cell is invalid in `value_format`, or the column has several currencies.
    """
    if pd.api.types.infer_dtype(column) == "timedelta":
        return pd.to_timedelta(column)
    texts = convert_to_text(column)
    # A conversion would lose the unit, and could not tell a time of day from a duration.
    if value_format is None or value_format.unit or value_format.is_duration:
        return texts.str.strip()
    values, advice = value_format.parse_column(texts), f"or pass `keep_text=[{column.name!r}]`."
    if values.hasnans:
        row, kind = values.isna().idxmax(), "dates" if value_format.is_date else "numbers"
        raise ValueError(
            f"column {column.name!r} holds {kind}, but data row {row + 1} has {texts[row][:80]!r}. Correct it, {advice}"
        )
    if value_format.is_date:
        return values.reindex(column.index)
    if cast_plain_numbers(texts) is None and len(currencies := find_currencies(normalize_cells(texts))) > 1:
        raise ValueError(f"column {column.name!r} mixes the currencies {currencies}. Convert it, {advice}")
    return _downcast_numbers(values.reindex(column.index), texts)


def _downcast_numbers(numbers: pd.Series, texts: pd.Series) -> pd.Series:
    """Return integers if all `numbers` are. Zero-padded codes, and integers that a float would round, stay text."""
    if not np.array_equal(numbers, np.floor(numbers), equal_nan=True):
        return numbers
    is_long = numbers.abs().max() >= 2**53
    is_padded = match_pattern(texts, " *0[0-9]+ *").any()
    if is_padded or (is_long and match_pattern(texts.dropna(), " *-?[0-9]+ *").all()):
        return texts.str.strip()
    return numbers if numbers.hasnans or is_long else numbers.astype("int64")


def has_totals_row(cells: pd.DataFrame, decimal: str | None) -> bool:
    """Return whether the last row holds the sums of the others. `decimal` is the mark in the options, if any."""
    last_row = cells.iloc[-1].dropna()
    # The generator is lazy, so an ordinary table is ruled out by its first column.
    is_sum = (_ends_with_sum(cells[name], decimal) for name in last_row.index)
    if any(isinstance(cell, str) and _TOTALS_LABEL.fullmatch(cell) for cell in last_row):
        return any(is_sum)
    # Without a label, a sum in a very small table could be a coincidence.
    return len(cells) > 3 and cells.shape[1] > 1 and all(is_sum)


def _ends_with_sum(column: pd.Series, decimal: str | None) -> bool:
    for value_format in list_number_formats(column.iloc[:-1], decimal):
        parsed = (
            column
            if column.dtype == float
            else value_format.parse_column(convert_to_text(column)).reindex(column.index)
        )
        numbers = parsed.to_numpy(float)
        summands = np.nan_to_num(numbers[:-1], posinf=0, neginf=0)
        if np.isclose(summands.sum(), numbers[-1]) and np.count_nonzero(summands) > 1:
            return True
    return False
