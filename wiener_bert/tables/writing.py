"""Write tables as CSV, TSV, JSON Lines, Parquet or xlsx, without turning text into spreadsheet formulas."""

import datetime
import math
import re
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from ..saving.atomic import StrPath, atomic_file, check_output_file
from .columns import TEXT_DTYPE, convert_to_text, match_pattern, to_json
from .delimited import NO_SEPARATOR, WHITESPACE
from .numbers import is_number
from .table import Table

OUTPUT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")
EXCEL_MAX_ROWS, EXCEL_MAX_COLUMNS, EXCEL_MAX_CELL_LENGTH = 1_048_576, 16_384, 32_767
_CHUNK_ROWS = 10_000
# Text that a spreadsheet evaluates, and the subset that starts with "=" or calls a function or a program.
_FORMULA, _CALL = r"(?s)(?:[=@]|[+-].).*", r"(?s)=.+|[@+-].*(?:[A-Za-z] *\(|\|).*"
_LETTER = re.compile("(?i)[a-df-z]")
# xlsx escapes control characters as _x000B_, so literal text of that form must be escaped too.
_EXCEL_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def check_table_output(path: StrPath, source: StrPath | None = None) -> None:
    """Validate an output path before the work that produces the table.

    Args:
        path: The output file.
        source: The input file or directory, which `path` must not overwrite.

    Raises:
        OSError: `path` is not writable, or is an input file.
        ValueError: The suffix of `path` is not supported.
    """
    check_output_file(path, source)
    # A path without a suffix, such as /dev/stdout or a named pipe, is written as CSV.
    if Path(path).suffix.lower() not in ("", *OUTPUT_SUFFIXES):
        raise ValueError(f"Cannot write {path}: its extension must be one of {', '.join(OUTPUT_SUFFIXES)}.")


def write_table(frame: pd.DataFrame, path: StrPath | None = None, *, source: Table | None = None) -> None:
    """Write a table atomically, in the format that the suffix of `path` selects.

    In CSV and TSV, text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.

    Args:
        frame: The table. Its index is not written.
        path: A `.csv`, `.tsv`, `.jsonl`, `.parquet` or `.xlsx` file. `None` writes CSV to standard output.
        source: The table of which `frame` is an edited copy. If it is delimited text, CSV output keeps its separator,
            and only text that starts with `=` or calls a function or a program is prefixed.

    Raises:
        OSError: `path` is not writable.
        ValueError: The suffix is not supported, or the table exceeds the limits of an xlsx sheet.
    """
    if path is not None:
        check_table_output(path)
    _write_format(frame, path, Path(path or "").suffix.lower(), source.separator if source else None)


def write_csv(frame: pd.DataFrame, path: StrPath | None = None) -> None:
    """Write a table as `write_table` does, but as CSV for any suffix.

    Args:
        frame: The table. Its index is not written.
        path: The output file, or `None` for standard output.

    Raises:
        OSError: `path` is not writable.
    """
    _write_format(frame, path, ".csv", None)


def _write_format(frame: pd.DataFrame, path: StrPath | None, suffix: str, source_separator: str | None) -> None:
    if path is None:
        text = _format_delimited(frame, suffix, source_separator)
        # Write UTF-8 bytes, because the stream's encoding (cp1252 on Windows) may not cover all characters.
        if hasattr(sys.stdout, "buffer"):
            sys.stdout.flush()
            sys.stdout.buffer.write(text.encode())
            sys.stdout.buffer.flush()
        else:
            sys.stdout.write(text)
        return
    with atomic_file(path) as temporary, temporary.open("wb") as file:
        if suffix == ".parquet":
            frame.apply(_coerce_mixed_types).to_parquet(file, index=False)
        elif suffix == ".xlsx":
            _write_workbook(frame, file)
        elif suffix == ".jsonl":
            file.writelines(f"{to_json(dict(zip(frame, row, strict=True)))}\n".encode() for row in _iterate_rows(frame))
        else:
            text = _format_delimited(frame, suffix, source_separator)
            # Excel needs the byte-order mark to read anything beyond ASCII as UTF-8.
            file.write(text.encode("ascii" if text.isascii() else "utf-8-sig"))


def _coerce_mixed_types(column: pd.Series) -> pd.Series:
    """Convert a column of mixed types to text, because Parquet requires one type per column."""
    try:
        pa.array(column)
    except (pa.ArrowException, OverflowError):
        return convert_to_text(column)
    return column


def _iterate_rows(frame: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    """Yield rows of Python values, with None for missing values."""
    for start in range(0, len(frame), _CHUNK_ROWS):
        chunk = frame.iloc[start : start + _CHUNK_ROWS]
        # Convert float32 through text, so that 0.1 does not become 0.10000000149.
        float32_columns = [name for name in chunk if chunk[name].dtype == "float32"]
        chunk = (
            chunk.astype(dict.fromkeys(float32_columns, TEXT_DTYPE))
            .astype(dict.fromkeys(float32_columns, float))
            .astype(object)
        )
        yield from chunk.where(chunk.notna(), None).itertuples(index=False, name=None)


def _format_delimited(frame: pd.DataFrame, suffix: str, source_separator: str | None) -> str:
    separator = "," if source_separator in (None, "\t", WHITESPACE, NO_SEPARATOR) else source_separator
    pattern = _CALL if source_separator else _FORMULA
    escaped = frame.apply(lambda column: column if column.dtype.kind in "biufm" else _escape_formulas(column, pattern))
    header = list(_escape_formulas(pd.Series(frame.columns), pattern))
    return escaped.to_csv(index=False, header=header, sep="\t" if suffix == ".tsv" else separator, lineterminator="\n")


def _escape_formulas(column: pd.Series, pattern: str) -> pd.Series:
    """Prefix an apostrophe to text that matches `pattern`, other than numbers."""
    # A bare carriage return is not always quoted, and would then start a row.
    texts = convert_to_text(column).str.replace("\r\n?", "\n", regex=True)
    is_formula = match_pattern(texts.str.lstrip(), pattern)
    is_formula &= ~match_pattern(texts, r"[+-][0-9]+(?:\.[0-9]+)?")
    # An amount with letters, such as -EUR5, is a cell reference.
    is_formula[is_formula] = np.array(
        [not is_number(cell) or bool(_LETTER.search(cell)) for cell in texts[is_formula]], dtype=bool
    )
    return texts.mask(is_formula, "'" + texts)


def _write_workbook(frame: pd.DataFrame, file: BinaryIO) -> None:
    if len(frame) >= EXCEL_MAX_ROWS or frame.shape[1] > EXCEL_MAX_COLUMNS:
        raise ValueError(
            f"{len(frame):,} rows by {frame.shape[1]:,} columns exceed the size of an xlsx sheet. Write CSV or Parquet."
        )
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()
    try:
        for row_number, row in enumerate(chain([frame.columns], _iterate_rows(frame))):
            sheet.append([_create_excel_cell(sheet, value, row_number) for value in row])
    finally:
        workbook.save(file)  # Also removes openpyxl's temporary file.


def _is_excel_value(value: object) -> bool:
    """Return whether Excel can store `value` as a number, a date, a time or a duration."""
    if getattr(value, "tzinfo", None):
        return False
    if isinstance(value, datetime.date):
        # Milliseconds can round the last second of 9999 up, out of Excel's range.
        return 1900 <= value.year < 9999 or (value.year == 9999 and getattr(value, "microsecond", 0) == 0)
    if isinstance(value, int):
        return abs(value) < 1e15  # Excel keeps 15 significant digits.
    return isinstance(value, datetime.time | datetime.timedelta) or (isinstance(value, float) and math.isfinite(value))


def _create_excel_cell(sheet: Any, value: Any, row_number: int) -> Any:
    if value is None or _is_excel_value(value):
        return value
    text = to_json(value) if isinstance(value, list | dict | np.ndarray) else str(value)
    text = _EXCEL_ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    if len(text) > EXCEL_MAX_CELL_LENGTH:
        raise ValueError(
            f"Data row {row_number} exceeds the xlsx limit of {EXCEL_MAX_CELL_LENGTH:,} characters per cell. "
            "Write CSV or Parquet."
        )
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # openpyxl would store =A1 as a formula, and #N/A as an error.
    return cell
