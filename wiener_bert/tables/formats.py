"""Infer how the numbers, dates or durations of each column are written, and parse them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import pandas as pd
import pyarrow as pa

from .columns import TEXT_DTYPE, convert_to_text, match_pattern
from .dates import (
    DATE,
    DURATION,
    SERIAL_DATE,
    infer_date_order,
    may_be_year_first,
    parse_dates,
    parse_durations,
    parse_serial_dates,
)
from .numbers import (
    ANY_NUMBER,
    PATTERNS,
    cast_to_float,
    find_currencies,
    infer_decimal_mark,
    normalize_cell,
    parse_numbers,
    split_units,
)
from .options import TableOptions

MISSING_MARKERS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "–", "—"}
SAMPLE_ROWS = 1000
# Fewer distinct numbers with a suffix are labels, such as "1 star" to "4 stars".
MIN_DISTINCT_QUANTITIES = 5
# Five-digit integers are spreadsheet dates only in a column where at least this fraction is written as dates.
MIN_WRITTEN_DATE_FRACTION = 0.05


@dataclass(frozen=True)
class ValueFormat:
    """How the text cells of a column of numbers, dates or durations are parsed."""

    is_date: bool = False
    decimal: str = "."
    date_order: str = "day-first"
    is_duration: bool = False  # A time of day is the duration since midnight.
    unit: str = ""  # The most frequent suffix of the numbers, normalized, such as " kg".
    has_serial_dates: bool = False

    @property
    def is_number(self) -> bool:
        return not (self.is_date or self.is_duration)

    def parse_column(self, column: pd.Series) -> pd.Series:
        """Return the value of each text cell that is not missing, under its index. An invalid cell gives NaN or NaT."""
        if self.is_number and (numbers := cast_plain_numbers(column, self.decimal)) is not None:
            return numbers.dropna()
        cells = normalize_cells(column)
        if self.is_duration:
            return parse_durations(cells)
        if self.is_date:
            dates = parse_dates(cells, self.date_order)
            return dates.fillna(parse_serial_dates(cells, dates.dt.tz)) if self.has_serial_dates else dates
        cells = cells.str.removesuffix(self.unit) if self.unit else cells
        return parse_numbers(cells[match_pattern(cells, PATTERNS[self.decimal])], self.decimal).reindex(cells.index)


def normalize_cells(column: pd.Series) -> pd.Series:
    """Return the text cells that are not missing, stripped, in lower case and in Unicode normal form."""
    cells = column.dropna().str.strip().str.slice(0, 200)
    cells = cells.str.lower() if match_pattern(cells, "[[:ascii:]]*").all() else cells.map(normalize_cell)
    return cells[~cells.isin(MISSING_MARKERS)].astype(TEXT_DTYPE)


def cast_plain_numbers(column: pd.Series, decimal: str = ".") -> pd.Series | None:
    """Return the floats if every text cell is a number as a program writes it. This is the fast path."""
    try:
        cast_to_float(column.head(10))  # Arrow scans a whole column before it raises an error.
        numbers = cast_to_float(column)
    except pa.ArrowInvalid:
        return None
    return None if decimal != "." and column.str.contains(".", regex=False).any() else numbers


def _sample_cells(column: pd.Series) -> pd.Series:
    cells = column.dropna()
    return normalize_cells(convert_to_text(cells.iloc[:: len(cells) // SAMPLE_ROWS + 1]))


def _infer_kind(sample: pd.Series) -> ValueFormat | None:
    """Return a format with the kind and the unit of most cells, or None if they are text."""
    if sample.empty:
        return ValueFormat()
    is_number, is_date = match_pattern(sample, ANY_NUMBER), match_pattern(sample, DATE)
    if is_date.mean() >= MIN_WRITTEN_DATE_FRACTION and (is_date | match_pattern(sample, SERIAL_DATE)).mean() > 0.5:
        return ValueFormat(is_date=True, has_serial_dates=True)
    if is_number.mean() > 0.5:
        return ValueFormat()
    if match_pattern(sample, DURATION).mean() > 0.5:
        return ValueFormat(is_duration=True)
    numbers, units = split_units(sample[~is_number])
    # Street addresses also start with a number, but have many different suffixes.
    counts = units.value_counts().sort_index().nlargest(3)
    if counts.sum() + is_number.sum() <= len(sample) / 2 or numbers.nunique() < MIN_DISTINCT_QUANTITIES:
        return None
    return ValueFormat(unit=counts.index[0] if counts.iloc[0] > is_number.sum() else "")


def _select_numbers(cells: pd.Series, unit: str) -> pd.Series:
    cells = cells.str.removesuffix(unit) if unit else cells
    return cells[match_pattern(cells, ANY_NUMBER)]


def list_number_formats(column: pd.Series, decimal: str | None) -> list[ValueFormat]:
    """Return the number formats that fit `column` alone: one for each mark if `decimal` and its cells set none."""
    sample = _sample_cells(column)
    if not (kind := _infer_kind(sample)) or not kind.is_number:
        return []
    marks = "." if _has_stored_floats(column) else decimal or infer_decimal_mark(_select_numbers(sample, kind.unit))
    return [replace(kind, decimal=mark) for mark in marks or ".,"]


def _has_stored_floats(column: pd.Series) -> bool:
    """A float that a workbook or JSON stores is printed with a point, whatever mark the text cells have."""
    return column.dtype == object and any(isinstance(cell, float) for cell in column.dropna())


def _get_sole_value(values: Iterable[str | None]) -> str | None:
    distinct = set(values) - {None}
    return distinct.pop() if len(distinct) == 1 else None


def _check_ambiguity(column: pd.Series, is_ambiguous: pd.Series, tolerance: float, advice: str) -> None:
    if is_ambiguous.sum() > tolerance * column.count():
        row = is_ambiguous.idxmax()
        raise ValueError(f"column {column.name!r} is ambiguous: data row {row + 1} has {column[row]!r}, {advice}.")


def _resolve_decimal_mark(column: pd.Series, unit: str, default: str | None, tolerance: float) -> str:
    """Return the decimal mark of a column whose sample did not determine it."""
    if column.dtype == TEXT_DTYPE and not column.str.contains("[.,]").any():
        return default or "."
    cells = _select_numbers(normalize_cells(convert_to_text(column)), unit)
    if default == "." and find_currencies(cells) and cells.str.contains(".", regex=False).any():
        default = None  # Few prices have three decimals, so 1.200 € is ambiguous in any file.
    if not (decimal := infer_decimal_mark(cells) or default):
        advice = "whose decimal mark is unknown. Parse it, or read the file with `decimal='.'` or `decimal=','`"
        _check_ambiguity(column, cells.str.contains("[.,]"), tolerance, advice)
    return decimal or "."


def _resolve_date_order(column: pd.Series, default: str | None, tolerance: float) -> str:
    cells = normalize_cells(convert_to_text(column))
    if may_be_year_first(cells):
        advice = "which may start with the year. Parse it, or read the file with `dates=year-first` or another order"
        _check_ambiguity(column, cells.notna(), tolerance, advice)
    order = infer_date_order(cells) or default
    if not order and len(cells := cells[cells.str.contains(r"(?:^| )[0-9]{1,2}[-/][0-9]")]):
        dates = parse_dates(cells, "day-first")
        advice = "which may be day-first or month-first. Parse it, or read the file with the order in `dates`"
        _check_ambiguity(column, dates.notna() & (dates != parse_dates(cells, "month-first")), tolerance, advice)
    return order or "day-first"


def infer_formats(
    frame: pd.DataFrame,
    options: TableOptions,
    default_decimal: str | None = ".",
    known_formats: Mapping[str, ValueFormat] | None = None,
    tolerance: float = 0.0,
) -> dict[str, ValueFormat]:
    """Return the format of each column of numbers, dates or durations.

    The reading of 1,234 or 01/02/2024 follows from the first of these that determines it: `options`, the column's
    other cells, the other columns, `default_decimal` and `known_formats`.

    Args:
        frame: Cells of any dtype.
        options: Its `decimal` and `dates` override the inference.
        default_decimal: The mark that the file format implies, if any.
        known_formats: The formats that columns had in another file. They also fix the kind and the unit.
        tolerance: The fraction of a column's cells that may be ambiguous.

    Raises:
        ValueError: If more cells than that are ambiguous.
    """
    known_formats, formats, samples = known_formats or {}, {}, {}
    frame = frame.reset_index(drop=True)
    for name, column in frame.items():
        if column.dtype.kind in "iufcmM":
            formats[name] = ValueFormat(column.dtype.kind == "M", is_duration=column.dtype.kind == "m")
            continue
        sample = _sample_cells(column)
        if value_format := known_formats.get(name) or _infer_kind(sample):
            formats[name], samples[name] = value_format, sample
    marks = {
        name: infer_decimal_mark(_select_numbers(samples[name], formats[name].unit))
        for name in samples
        if formats[name].is_number
    }
    stored = {name for name in marks if _has_stored_floats(frame[name])}
    file_decimal = _get_sole_value(mark for name, mark in marks.items() if name not in stored) or default_decimal
    file_order = _get_sole_value(infer_date_order(samples[name]) for name in samples if formats[name].is_date)
    for name, sample in samples.items():
        column, value_format, known = frame[name], formats[name], known_formats.get(name)
        if value_format.is_number:
            decimal = "." if name in stored else options.decimal or marks[name]
            default = file_decimal or (known.decimal if known else None)
            decimal = decimal or _resolve_decimal_mark(column, value_format.unit, default, tolerance)
            formats[name] = replace(value_format, decimal=decimal)
        elif value_format.is_date:
            order = options.dates or _resolve_date_order(
                column, file_order or (known.date_order if known else None), tolerance
            )
            formats[name] = replace(value_format, date_order=order)
            if formats[name].parse_column(sample).isna().mean() > 0.5:  # Codes such as 40-47-84.
                del formats[name]
    return formats
