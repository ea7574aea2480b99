"""Parse the numbers, dates or categories of a column of any dtype, independently for each cell."""

import datetime
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd

from ...tables import normalize_name
from ...tables.columns import TEXT_DTYPE
from ...tables.formats import ValueFormat

# Values are clipped to MAX_MAGNITUDE, so that their squares and products do not overflow.
MAX_MAGNITUDE = 1e100
BOOLEAN_KEYS = {"false": "0", "true": "1"}


def sample_cells(column: pd.Series, max_count: int = 100_000) -> pd.Series:
    """Return evenly spaced cells."""
    return column.iloc[:: len(column) // max_count + 1]


def factorize_cells(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each row's index into the distinct cells, or −1 if it is missing, and those cells."""
    try:
        codes, cells = pd.factorize(column)
    except TypeError as error:
        raise TypeError(f"Column {column.name!r}: each argument must be a string or a number, one per cell.") from error
    return codes, pd.Series(cells) if column.dtype == TEXT_DTYPE else pd.Series(np.asarray(cells, object), dtype=object)


def _select_instances(cells: pd.Series, kind: type | tuple[type, ...]) -> pd.Series:
    is_instance = [isinstance(cell, kind) for cell in cells] if cells.dtype == object else [False] * len(cells)
    return cells[np.array(is_instance, dtype=bool)].astype(object)


def select_texts(cells: pd.Series) -> pd.Series:
    return cells if cells.dtype == TEXT_DTYPE else _select_instances(cells, str).astype(TEXT_DTYPE)


def compute_keys(cells: pd.Series) -> list[str]:
    """Return the normalized category key of each cell. 1, 1.0, "1" and True have the same key."""
    cells = cells.astype(object)
    numbers = pd.to_numeric(cells, errors="coerce").astype(float) + 0.0  # The addition turns −0 into 0.
    pairs = zip(cells, numbers, strict=True)
    keys = [f"{number:.17g}" if abs(number) < 2**53 else normalize_name(cell) for cell, number in pairs]
    return [BOOLEAN_KEYS.get(key, key) for key in keys]


def _convert_to_floats(values: pd.Series) -> np.ndarray:
    """Convert numbers, durations to seconds, and dates to seconds since 1970."""
    if values.dtype.kind == "M":
        values = pd.to_datetime(values, utc=True).dt.as_unit("us") - pd.Timestamp(0, tz="UTC").as_unit("us")
    return (values.dt.total_seconds() if values.dtype.kind == "m" else values).to_numpy(np.float64, na_value=np.nan)


def parse_quantities(column: pd.Series, value_format: ValueFormat) -> tuple[np.ndarray, np.ndarray]:
    """Return the floats, with NaN for missing and invalid cells, and a mask of the invalid ones."""
    if column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: see the column {column.name!r}.")
    if column.dtype.kind in ("M" if value_format.is_date else "biufm"):
        values, is_invalid = _convert_to_floats(column), np.zeros(len(column), bool)
    else:
        codes, cells = factorize_cells(column)
        values, is_invalid = _parse_distinct_cells(cells, value_format)
        values, is_invalid = np.append(values, np.nan)[codes], np.append(is_invalid, False)[codes]
    if np.isinf(values).any():
        raise ValueError(f"The column {column.name!r} contains an infinity. Replace it with a number or with NaN.")
    return values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), is_invalid


def _parse_distinct_cells(cells: pd.Series, value_format: ValueFormat) -> tuple[np.ndarray, np.ndarray]:
    if cells.dtype == TEXT_DTYPE:
        typed = []
    elif value_format.is_date:
        typed = [pd.to_datetime(_select_instances(cells, datetime.date), utc=True)]
    else:
        durations = pd.to_timedelta(_select_instances(cells, datetime.timedelta))
        times = pd.to_timedelta(_select_instances(cells, datetime.time).map(lambda time: f"{time:%H:%M:%S.%f}"))
        typed = [_select_instances(cells, (Real, Decimal, np.bool_)).astype(float), durations, times]
    texts = select_texts(cells)
    parsed, values = value_format.parse_column(texts), np.full(len(cells), np.nan)
    values[parsed.index] = _convert_to_floats(parsed)
    values[np.isinf(values)] = np.nan  # The text "inf" is an invalid cell.
    for part in typed:
        values[part.index] = _convert_to_floats(part)
    is_invalid = np.isnan(values)
    is_invalid[texts.index.difference(parsed.index)] = False  # Missing-value markers, such as "n/a", are not invalid.
    return values, is_invalid
