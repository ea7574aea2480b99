"""Scan an xlsx sheet's XML for what calamine does not report.

The scan never rejects a file: it skips what it cannot parse, and calamine decides whether the file is valid.
"""

import datetime
import html
import re
from contextlib import suppress
from dataclasses import dataclass, field
from xml.etree import ElementTree
from zipfile import ZipFile

from openpyxl.utils import column_index_from_string
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

# A regular expression is several times faster than an XML parser here, and accepts control characters.
_CELL = re.compile(
    rb"""
    <(?:\w+:)?c(?=\s)(?=[^<>]*?\sr=["']([A-Z]{1,3})([0-9]+))([^<>]*)(?<!/)>\s*  # column, row, attributes
    (<(?:\w+:)?f\b[^<>]*?(?:/>|>([^<]*)</[^<>]*>)\s*)?                         # formula element, formula text
    (?:<(?:\w+:)?(?:v\b[^<>]*>([^<]*)|(is)>))?                                 # value, inline string
    """,
    re.VERBOSE,
)
CellIndex = tuple[int, int]


@dataclass
class SheetScan:
    """The result of `scan_sheet`. Cell indices are zero-based (row, column) pairs.

    Attributes:
        row_count: The number of rows up to the last cell with a value or a formula.
        column_count: The number of columns up to the last cell with a value or a formula.
        value_count: The number of cells with a value or a formula.
        uncached_formulas: The formulas that have no saved value.
        negative_numbers: The negative values, some of which may be the serial numbers of dates.
        epoch: The date of serial number 0.
    """

    row_count: int = 0
    column_count: int = 0
    value_count: int = 0
    uncached_formulas: dict[CellIndex, str] = field(default_factory=dict)
    negative_numbers: dict[CellIndex, bytes] = field(default_factory=dict)
    epoch: datetime.datetime = WINDOWS_EPOCH


def scan_sheet(archive: ZipFile, sheet_name: str) -> SheetScan:
    """Scan one sheet without allocating its empty cells.

    Args:
        archive: A zip-based workbook.
        sheet_name: The name of the sheet.

    Returns:
        The scan, which is empty if the workbook is not xlsx or xlsm.
    """
    scan, xml = SheetScan(), b""
    with suppress(KeyError, ElementTree.ParseError):
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        if any(element.get("date1904") in ("1", "true") for element in workbook):
            scan.epoch = MAC_EPOCH
        xml = archive.read(_get_sheet_paths(archive, workbook)[sheet_name])
    for match in _CELL.finditer(xml):
        letters, row_number, attributes, formula_element, formula, value, inline_string = match.groups(b"")
        row, column = int(row_number) - 1, column_index_from_string(letters.decode()) - 1
        if value or inline_string or formula_element:
            scan.row_count, scan.column_count = max(scan.row_count, row + 1), max(scan.column_count, column + 1)
            scan.value_count += 1
        if value.startswith(b"-"):
            scan.negative_numbers[row, column] = value
        # With t="str", an empty value is the saved result "".
        elif formula_element and not (value or inline_string or b't="str"' in attributes):
            scan.uncached_formulas[row, column] = "=" + html.unescape(formula.decode(errors="replace"))
    return scan


def _get_sheet_paths(archive: ZipFile, workbook: ElementTree.Element) -> dict[str, str]:
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.get("Id"): element.get("Target", "") for element in relationships}
    # Strict and transitional files use different namespaces.
    return {
        sheet.attrib["name"]: "xl/" + targets[value].removeprefix("/").removeprefix("xl/")
        for sheet in workbook.iterfind(".//{*}sheet")
        for key, value in sheet.attrib.items()
        if key.endswith("}id") and value in targets
    }
