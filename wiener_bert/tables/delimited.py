"""Read CSV, TSV and whitespace-separated files."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import dropwhile, islice
from typing import TextIO

import pandas as pd

from .dates import is_date
from .layout import SAMPLE_ROWS, NumberedRows, Row, build_frame, get_modal_width, has_content
from .numbers import is_number
from .options import TableOptions

logger = logging.getLogger(__name__)

WHITESPACE, NO_SEPARATOR = " ", "\x1f"
_NAMED_SEPARATORS = {"tab": "\t", "whitespace": WHITESPACE, "none": NO_SEPARATOR}
_SAMPLE_LINE_LENGTH = 30_000  # characters from each end of a line


@contextmanager
def _disable_field_size_limit() -> Iterator[None]:
    """Lift the csv module's field size limit, and restore it afterwards because it is process-wide."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


@_disable_field_size_limit()
def read_delimited(file: TextIO, suffix: str, options: TableOptions) -> tuple[pd.DataFrame, str]:
    """Parse delimited text.

    Args:
        file: A seekable text stream.
        suffix: The file's suffix. A single-column `.txt` file has one row per line.
        options: `separator`, `quotes`, `header` and `skip_rows` apply.

    Returns:
        The cells as text, and the separator.

    Raises:
        ValueError: A row is malformed, or the table exceeds a limit.
    """
    skip_count = options.skip_rows or 0
    lines = dropwhile(str.isspace, islice(file, skip_count, None))
    sample = [
        line if len(line) < 2 * _SAMPLE_LINE_LENGTH else line[:_SAMPLE_LINE_LENGTH] + line[-_SAMPLE_LINE_LENGTH:]
        for line in islice(lines, SAMPLE_ROWS)
        if not line.startswith("# ")
    ]
    separator = _NAMED_SEPARATORS.get(options.separator or "", options.separator) or _detect_separator(sample)
    # Preserve spaces around a cell, unless the file pads its separators with them.
    unquoted_line = next((line for line in sample if separator in line and '"' not in line), "")
    is_padded = separator == WHITESPACE or unquoted_line.count(f"{separator} ") == unquoted_line.count(separator) > 0
    is_padded = is_padded or bool(re.search(rf'{re.escape(separator)} +"[^"\n{re.escape(separator)}]', "".join(sample)))
    is_line_per_row = suffix == ".txt" or (options.separator == "none" and suffix != ".csv")
    is_text_list = suffix == ".txt" and separator == NO_SEPARATOR
    if is_text_list and options.header is None and len("".join(sample[:1]).split()) > 3:
        options = replace(options, header=False)  # A first line of over three words is data.

    def parse_file(use_quotes: bool) -> pd.DataFrame:
        file.seek(0)
        multiline_rows: dict[int, Row] = {}
        rows = _parse_rows(islice(file, skip_count, None), separator, use_quotes, is_padded, skip_count, multiline_rows)
        frame = build_frame(rows, options, allow_short_rows=separator != WHITESPACE)
        if multiline_rows and options.quotes is None:
            if separator != NO_SEPARATOR or is_line_per_row:
                _check_multiline_rows(multiline_rows, frame, separator)
            logger.warning(
                "Quotes join line %d to the next (`quotes=False` reads each line as a row).", min(multiline_rows)
            )
        return frame

    try:
        return parse_file(use_quotes=options.quotes is not False), separator
    except csv.Error as error:
        if options.quotes or separator not in ("\t", NO_SEPARATOR):
            raise ValueError(
                f"{error} Pass `quotes=False` if quotation marks are literal, or `quotes=True` if they enclose cells."
            ) from error
        # TSV and single-column files are often written without quoting.
        logger.warning("Quotation marks are read as text (`quotes=True` disables this), since %s", error)
        return parse_file(use_quotes=False), separator


def _parse_rows(
    lines: Iterable[str],
    separator: str,
    use_quotes: bool,
    is_padded: bool,
    skip_count: int,
    multiline_rows: dict[int, Row],
) -> NumberedRows:
    """Yield numbered rows, and add each row that spans lines to `multiline_rows` under its first line number."""
    if separator == WHITESPACE:
        # NumPy's header line starts with "# ", which is not a field.
        lines = (re.sub("^# +", "#", line.replace("\t", " ").strip()) + "\n" for line in lines)
    last_line = ""
    reader = csv.reader(
        ((last_line := text) for text in lines),
        delimiter=separator,
        quotechar='"' if use_quotes else None,
        skipinitialspace=is_padded,
        strict=True,
    )
    line = skip_count + 1
    try:
        for row in reader:
            if len(row) == 1 and last_line.isspace():  # Unlike "", unquoted whitespace is an empty line.
                row = []
            yield line, [cell.strip() for cell in row] if is_padded else row
            if skip_count + reader.line_num > line:
                multiline_rows[line] = row
            line = skip_count + reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f'line {line} has an unmatched quotation mark. Inside quotes, write " as "".') from error


def _check_multiline_rows(multiline_rows: dict[int, Row], frame: pd.DataFrame, separator: str) -> None:
    """Raise `csv.Error` if a pair of unescaped quotation marks appears to merge several rows into one cell."""
    column_patterns = [set(column.head(SAMPLE_ROWS).dropna().map(_mask_numbers)) for _, column in frame.items()]
    for line, cells in multiline_rows.items():
        rows = [part.split(separator) for part in separator.join(cells).split("\n") if part]
        if len(rows) < 2 or any(len(row) != len(cells) for row in rows):
            continue
        # Prose also contains commas, so require a column of known values, or separators without spaces.
        columns = zip(*rows, strict=True)
        matches_column = any(
            patterns.issuperset(map(_mask_numbers, values))
            for patterns, values in zip(column_patterns, columns, strict=False)
        )
        has_no_spaces = len(rows) > 2 and not any(cell.startswith(" ") for row in rows for cell in row)
        if matches_column or has_no_spaces or separator in ("\t", NO_SEPARATOR):
            raise csv.Error(f"a quotation mark on line {line} joins {len(rows)} lines that look like rows.")


def _mask_numbers(cell: str) -> str:
    return re.sub(r"[-0-9.]+", "0", cell[:100].strip())


def _detect_separator(lines: list[str]) -> str:
    """Return the separator that splits the largest fraction of `lines`.

    The comma has the lowest priority in a tie, because it also occurs in numbers and prose.
    """

    def get_split_fraction(separator: str) -> float:
        widths = [len(row) for row in csv.reader(lines, delimiter=separator) if has_content(row)]
        return sum(width > 1 for width in widths) / max(len(widths), 1)

    nonblank_lines = [line for line in lines if line.strip()]
    words = [line.split() for line in nonblank_lines]
    width = get_modal_width(words)
    # Numeric columns may be aligned with any mixture of spaces and tabs.
    if width > 1 and all(len(row) == width and all(map(is_number, row)) for row in words):
        return WHITESPACE
    separator = max("\t;|,", key=get_split_fraction)
    split_fraction = get_split_fraction(separator)
    first_line = nonblank_lines[0] if nonblank_lines else ""
    if split_fraction and separator in first_line and (split_fraction > 0.5 or f"{separator} " not in first_line):
        return separator
    # A first line without the separator is a title, or else the header of a single column.
    if split_fraction > 0.5 and not _is_single_column(lines, separator):
        return separator
    aligned_count = sum(len(row) == width and any(map(is_number, row)) and not _is_single_value(row) for row in words)
    if width > 1 and 2 * aligned_count >= len(words) and (len(words[0]) > 1 or not any(map(is_number, words[1]))):
        logger.warning("Columns are split at whitespace (`separator='none'` reads a single column).")
        return WHITESPACE
    return NO_SEPARATOR


def _is_single_value(words: list[str]) -> bool:
    """Return whether `words` form one date or amount, such as 15 March 2024 or 12 €."""
    line = " ".join(words)
    return is_date(line) or (is_number(line) and not all(map(is_number, words)))


def _is_single_column(lines: list[str], separator: str) -> bool:
    """Return whether `separator` occurs mostly inside prose or numbers, and not between fields."""
    separated_lines = [line for line in lines if separator in line]
    in_value_count = sum(
        is_number(line) or (f"{separator} " in line and not any(map(is_number, line.split(separator))))
        for line in separated_lines
    )
    return separator in ",;" and bool(lines[1].strip()) and 2 * in_value_count > len(separated_lines)
