"""Detect the title rows and the header of a table, and validate its data rows."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice, tee

import pandas as pd

from .columns import TEXT_DTYPE, clean_names, get_default_column_name, normalize_name
from .dates import is_date
from .formats import MISSING_MARKERS
from .limits import check_column_count, check_table_size
from .numbers import is_number
from .options import TableOptions

logger = logging.getLogger(__name__)

Row = list[str]
NumberedRows = Iterable[tuple[int, Row]]
SAMPLE_ROWS = 200
_SAMPLE_CELL_LENGTH, _ROWS_PER_CHUNK = 200, 10_000


def get_modal_width(rows: Iterable[Row]) -> int:
    """Return the most frequent field count of the non-comment `rows`, and the largest in a tie."""
    counts = Counter(len(row) for row in rows if row and not _is_comment(row))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def has_content(row: Row) -> bool:
    """Return whether `row` has a field that is not blank."""
    return any(map(str.strip, row))


def build_frame(rows: NumberedRows, options: TableOptions, allow_short_rows: bool = True) -> pd.DataFrame:
    """Return the table in `rows` as a frame of text. The arguments are those of `split_header`."""
    names, data_rows = split_header(rows, options, allow_short_rows)
    cells = ([cell if cell.strip() else None for cell in row] for _, row in data_rows)
    # Python strings take about ten times the memory of Arrow strings, so convert in chunks.
    chunks = []
    while chunk := list(islice(cells, _ROWS_PER_CHUNK)):
        chunks.append(pd.DataFrame(chunk, columns=names, dtype=TEXT_DTYPE))
    return pd.concat(chunks, ignore_index=True) if chunks else pd.DataFrame(columns=names)


def split_header(
    rows: NumberedRows, options: TableOptions, allow_short_rows: bool = True
) -> tuple[list[str], NumberedRows]:
    """Skip the title rows, and separate the header from the data rows.

    Args:
        rows: Pairs of a line number and that line's fields. An empty line has no fields.
        options: `header` and `skip_rows` override the detection. `rows` must already start after `skip_rows`.
        allow_short_rows: Whether a row may omit its last fields.

    Returns:
        The column names, and the numbered data rows with one field per column.

    Raises:
        ValueError: A column name is repeated, or there are too many columns.
            Iterating over the data rows raises it for a malformed row.
    """
    rows, probe = tee(rows)
    head = list(islice(((line, row) for line, row in probe if has_content(row)), SAMPLE_ROWS))
    if not head:
        return [], []
    check_column_count(max(len(row) for _, row in head))
    # Cells can be very long, and detection needs only a prefix.
    sample = [[cell.strip()[:_SAMPLE_CELL_LENGTH] for cell in row] for _, row in head]
    title_count = _count_title_rows(sample, options.header) if options.skip_rows is None else 0
    for line, row in head[:title_count]:
        logger.warning("Line %d is above the table (`skip_rows=0` keeps it): %s", line, " ".join(row).strip())
    (first_line, first_row), sample = head[title_count], sample[title_count:]
    if _has_header(sample) if options.header is None else options.header:
        header, first_line = first_row, first_line + 1
        # NumPy prefixes its header with "# ", but "# of items" is a column name.
        names = clean_names([re.sub("(?i)^# (?!of )", "", first_row[0]), *first_row[1:]])
    else:
        # Without a header or a title, leading blank rows are data.
        header, first_line = None, first_line if title_count else 0
        names = [get_default_column_name(index) for index in range(max(len(first_row), get_modal_width(sample)))]
        if options.header is None:
            logger.warning("The first row is read as data (`header=True` reads it as column names).")
    data_rows = _resolve_empty_lines(((line, row) for line, row in rows if line >= first_line), len(names))
    return names, _normalize_rows(data_rows, len(names), header, allow_short_rows)


def _is_comment(row: Row) -> bool:
    return row[0].startswith("#") and not (row[0] == "#" and len(row) > 1)


def _get_used_width(row: Row) -> int:
    return max(index for index, cell in enumerate(row, 1) if cell.strip())


def _count_title_rows(rows: list[Row], header: bool | None) -> int:
    """Count the leading rows that are `#` comments or titles. Most titles end before the last column."""
    width = get_modal_width(rows)
    used_width = get_modal_width(row[: _get_used_width(row)] for row in rows)
    start = 0
    for row in rows[:-2]:
        is_title = header is not False and (len(row) < width or _get_used_width(row) < used_width)
        if not (_is_comment(row) or (is_title and not is_number(row[0]))):
            break
        start += 1
    # A row that fills most columns is a title only if a header follows it.
    while start and 2 * sum(map(bool, previous_row := rows[start - 1])) > width:
        # Any row of an all-text table could be a header, so prefer one that lacks only its last name.
        lacks_one_name = len(previous_row) == width and all(previous_row[:-1])
        has_header = header is not False and _has_header(rows[start:], require_type_evidence=lacks_one_name)
        if (_is_comment(previous_row) and len(previous_row) != width) or has_header:
            break
        start -= 1
    return start if header is False else start + _count_partial_title_rows(rows[start:])


def _count_partial_title_rows(rows: list[Row]) -> int:
    """Count the partly filled rows above a full row of names that heads a numeric or date column.

    This finds titles that are numbers, or that are in the last column.
    """
    filled_counts = [sum(map(bool, row)) for row in rows]
    full_count = get_modal_width(list(filter(None, row)) for row in rows)
    index = next((index for index, count in enumerate(filled_counts) if count >= full_count), 0)
    if not index or (2 * filled_counts[0] >= full_count and _has_header(rows)):
        return 0
    names = [normalize_name(cell) for cell in rows[index] if cell]
    has_values = any(name in MISSING_MARKERS or is_number(name) or is_date(name) for name in names)
    return index if not has_values and _has_header(rows[index:], require_type_evidence=True) else 0


def _has_header(rows: list[Row], require_type_evidence: bool = False) -> bool:
    """Return whether `rows[0]` is a header. `require_type_evidence` requires a name above numbers or dates."""
    first = [normalize_name(cell) for cell in rows[0]]
    body = [[normalize_name(cell) for cell in row] for row in rows[1:] if len(row) <= len(first) and row != rows[0]]
    body = [row + [""] * (len(first) - len(row)) for row in body]
    column_cells = [[row[index] for row in body if row[index] not in MISSING_MARKERS] for index in range(len(first))]
    columns = [(cell, cells) for cell, cells in zip(first, column_cells, strict=True) if cell not in MISSING_MARKERS]
    for is_type in (is_number, is_date):
        if any(not is_type(cell) and 2 * len(list(filter(is_type, cells))) > len(cells) for cell, cells in columns):
            return True
    # pandas writes the default column names 0, 1, 2, ...
    if len(columns) > 3 and [cell for cell, _ in columns] == [str(index) for index in range(len(columns))]:
        return True
    # A column name is not a number, a date, or a value of its own categorical column.
    return not require_type_evidence and not any(
        is_number(cell) or is_date(cell) or (cell in cells and len(set(cells)) < 0.7 * len(cells))
        for cell, cells in columns
    )


def _resolve_empty_lines(rows: NumberedRows, width: int) -> NumberedRows:
    """Yield an empty line as a row only if `width` is 1 and a row follows. Wider rows have separators."""
    empty_count, has_logged = 0, False
    for line, row in rows:
        if not row:
            empty_count += 1
            continue
        if width == 1:
            yield from ((empty_line, [""]) for empty_line in range(line - empty_count, line))
        elif empty_count and not has_logged:
            logger.warning("Empty lines do not count as rows. The first is line %d.", line - empty_count)
            has_logged = True
        empty_count = 0
        yield line, row
    if width == 1 and empty_count:
        logger.warning('Empty lines at the end of the file (%d) are ignored. Write "" for an empty row.', empty_count)


def _normalize_rows(rows: NumberedRows, width: int, header: Row | None, allow_short_rows: bool) -> NumberedRows:
    """Validate `rows`, and pad or trim each to `width` fields."""
    first_short_line, field_count = None, 0
    for row_count, (line, row) in enumerate(rows, 1):
        field_count += len(row)
        if len(row) > width and has_content(row[width:]):
            raise ValueError(
                f"line {line} has {len(row)} fields where the table has {width}. Correct or quote it, "
                "or pass `separator` or `skip_rows=N`."
            )
        if row == header and width > 1:
            raise ValueError(f"line {line} repeats the header. Remove it, or pass `header=False`.")
        if len(row) < width:
            if not allow_short_rows and has_content(row):
                raise ValueError(f"line {line} has fewer than {width} fields. Write NA for a missing value.")
            check_table_size(row_count, width, field_count, "Check the header, or pass `separator`.")
            first_short_line = first_short_line or line
            row = row + [""] * (width - len(row))
        yield line, row[:width]
    if first_short_line:
        logger.warning("Fields omitted at the end of a row are read as missing, first on line %d.", first_short_line)
