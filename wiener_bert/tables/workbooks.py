"""Read xlsx, xlsm, xlsb, xls and ods workbooks."""

import datetime
import io
import logging
import re
from typing import Any
from zipfile import ZipFile

import pandas as pd
from openpyxl.utils import get_column_letter
from openpyxl.utils.datetime import from_excel
from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

from .columns import normalize_name
from .layout import split_header
from .limits import MAX_SPARSE_CELLS, check_decompressed_size, check_table_size
from .options import TableOptions
from .sheet_xml import CellIndex, SheetScan, scan_sheet

logger = logging.getLogger(__name__)

_NOTES_SHEET_NAME = re.compile(
    r"(notes?|read ?me|info|information|about|cover|legend|instructions|metadata|(data )?dictionary)"
)
_MAX_LOGGED_CELLS = 5
_ZIP_SIGNATURE = b"PK\x03\x04"

SheetRows = list[list[Any]]


def read_workbook(data: bytes, options: TableOptions, max_bytes: int) -> pd.DataFrame:
    """Read one sheet of a workbook.

    Args:
        data: The content of the file.
        options: `sheet`, `header` and `skip_rows` apply.
        max_bytes: The limit on the decompressed size.

    Returns:
        The cells with their workbook types, including `datetime.timedelta` for a duration. Missing cells are None.

    Raises:
        ValueError: The sheet is unknown, ambiguous or malformed, or the workbook exceeds a limit.
    """
    rows, scan = _load_data_sheet(data, options.sheet, max_bytes)
    missing_cells = scan.uncached_formulas | _convert_cells(rows, scan)
    _log_missing_cells(missing_cells)
    # Formulas that return "" are often filled down past the data. A last row of errors is data.
    min_row_count = max((row + 1 for row, _ in missing_cells), default=0)
    while len(rows) > min_row_count and not any(str(cell).strip() for cell in rows[-1]):
        rows.pop()
    skip_count = options.skip_rows or 0
    text_rows = (list(map(str, row)) for row in rows[skip_count:])
    names, data_rows = split_header(enumerate(text_rows, skip_count + 1), options)
    cells = [[cell if str(cell).strip() else None for cell in rows[line - 1]] for line, _ in data_rows]
    return pd.DataFrame(cells, columns=names, dtype=object)


def _load_data_sheet(data: bytes, requested_name: str | None, max_bytes: int) -> tuple[SheetRows, SheetScan]:
    archive = ZipFile(io.BytesIO(data)) if data.startswith(_ZIP_SIGNATURE) else None
    if archive:
        check_decompressed_size(sum(info.file_size for info in archive.infolist()), max_bytes)
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    if requested_name:
        names = [name for name in workbook.sheet_names if normalize_name(name) == normalize_name(requested_name)]
    else:
        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    if not names:
        raise ValueError(f"select one of the sheets {workbook.sheet_names} with `sheet`.")
    scans = {name: scan_sheet(archive, name) if archive else SheetScan() for name in names}
    sheets = {name: _load_rows(workbook, name, scan) for name, scan in scans.items()}
    name = _select_sheet(sheets)
    return sheets[name], scans[name]


def _load_rows(workbook: CalamineWorkbook, name: str, scan: SheetScan) -> SheetRows:
    # Calamine allocates the bounding box of the cells, so check before loading where the format has a scan.
    _check_sheet_size(name, scan.row_count, scan.column_count, scan.value_count)
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    row_count, column_count = (index + 1 for index in sheet.end or (0, 0))
    if row_count * column_count > max(MAX_SPARSE_CELLS, scan.row_count * scan.column_count):
        _check_sheet_size(name, row_count, column_count, sum(len(row) - row.count("") for row in sheet.iter_rows()))
    return sheet.to_python(skip_empty_area=False, preserve_errors=True)


def _check_sheet_size(name: str, row_count: int, column_count: int, value_count: int) -> None:
    last_cell = f"{get_column_letter(column_count or 1)}{row_count}"
    advice = f"Sheet {name!r} extends to {last_cell}. Delete the cells outside the table, or pass another `sheet`."
    check_table_size(row_count, column_count, value_count, advice)


def _select_sheet(sheets: dict[str, SheetRows]) -> str:
    """Return the name of the only data sheet.

    A sheet is notes if its name says so, or if it is smaller than another and at most one row has several cells.
    """
    widths = {name: [len(row) - row.count("") for row in rows] for name, rows in sheets.items()}
    nonempty_names = [name for name in sheets if any(widths[name])]
    if len(nonempty_names) < 2:
        return (nonempty_names or list(sheets))[0]
    sizes = {
        name: sum(widths[name]) for name in nonempty_names if not _NOTES_SHEET_NAME.fullmatch(normalize_name(name))
    }
    max_size = max(sizes.values(), default=0)
    is_table = {name: sum(width > 1 for width in widths[name]) > 1 for name in sizes}
    # If every sheet has a single column, size does not distinguish data from notes.
    candidates = [name for name in sizes if is_table[name] or sizes[name] == max_size or not any(is_table.values())]
    if len(candidates) != 1:
        raise ValueError(f"select one of the sheets {nonempty_names} with `sheet`.")
    logger.warning("The sheet %r is read (`sheet` selects another).", candidates[0])
    return candidates[0]


def _convert_cells(rows: SheetRows, scan: SheetScan) -> dict[CellIndex, str]:
    """Restore integers and early dates in place. Clear errors such as #DIV/0!, and return them."""
    errors = {}
    for row_index, row in enumerate(rows):
        for column_index, cell in enumerate(row):
            if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
                row[column_index] = int(cell)  # Workbooks store every number as a float.
            elif isinstance(cell, CellError):
                errors[row_index, column_index], row[column_index] = cell.value, ""
            elif isinstance(cell, datetime.time) and (days := scan.negative_numbers.get((row_index, column_index))):
                # Calamine reads a date before the epoch, which has a negative serial number, as a time of day.
                row[column_index] = _convert_serial_number(float(days), scan.epoch)
    return errors


def _convert_serial_number(days: float, epoch: datetime.datetime) -> datetime.date | float:
    try:
        timestamp = from_excel(days, epoch)
    except OverflowError:
        return days
    return timestamp.date() if days.is_integer() else timestamp


def _log_missing_cells(cells: dict[CellIndex, str]) -> None:
    if not cells:
        return
    examples = sorted(cells.items())[:_MAX_LOGGED_CELLS]
    logger.warning(
        "Errors, and formulas with no saved value, are read as missing: %s%s. "
        "Saving the file in a spreadsheet program calculates its formulas.",
        ", ".join(f"{get_column_letter(column + 1)}{row + 1} ({text})" for (row, column), text in examples),
        f" and {len(cells) - len(examples)} more" if len(cells) > len(examples) else "",
    )
