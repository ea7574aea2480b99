import datetime
import io
import re
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from wiener_bert.tables import TableOptions, open_table, read_table

ROWS = [["item", "price"], ["tea", 1.234], ["jam", 2]]
EXPECTED = {"item": ["tea", "jam"], "price": [1.234, 2]}


@pytest.fixture
def write_workbook(tmp_path):
    def write_sheets(**sheets):
        workbook = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
            for row in rows:
                sheet.append(row)
        workbook.save(tmp_path / "data.xlsx")
        return tmp_path / "data.xlsx"

    return write_sheets


@pytest.mark.parametrize("name", ["prices.xls", "prices.ods"])
def test_xls_and_ods_are_read(name):
    table = read_table(Path(__file__).with_name(name)).to_dict("list")
    assert table == EXPECTED | {"day": list(pd.to_datetime(["2024-03-15", "2024-03-16"]))}


@pytest.mark.parametrize(
    "other_sheets",
    [
        {"Notes": [["by", "Ann"], ["on", "Monday"]] * 3},
        {"Blatt2": [["Prices of March"], ["Ask Ann"]]},
        {"Hidden": ROWS},
    ],
)
def test_notes_and_hidden_sheets_are_skipped(write_workbook, other_sheets):
    assert read_table(write_workbook(**other_sheets, Data=ROWS)).to_dict("list") == EXPECTED


@pytest.mark.parametrize("old_rows", [ROWS * 2, [["text"]] * 20])
def test_multiple_data_sheets_require_the_sheet_option(write_workbook, old_rows):
    path = write_workbook(Old=old_rows, New=ROWS)
    with pytest.raises(ValueError, match=r"\['Old', 'New'\] with `sheet`"):
        read_table(path)
    assert read_table(path, TableOptions(sheet="new")).to_dict("list") == EXPECTED


def test_error_cells_and_uncached_formulas_are_logged(write_workbook, caplog):
    frame = read_table(write_workbook(Data=[[], *ROWS, ["rum", "#DIV/0!"], ["gin", "=B3*2"]]))
    assert frame["price"].isna().tolist() == [False, False, True, True]
    assert "B5 (#DIV/0!), B6 (=B3*2)" in caplog.text


def test_decimal_comma_in_text_cells_does_not_affect_numeric_cells(write_workbook):
    path = write_workbook(Data=[["stored", "typed"], [1.234, "1,5"], [2, "2,5"]])
    assert read_table(path).to_dict("list") == {"stored": [1.234, 2], "typed": [1.5, 2.5]}


def test_numeric_cells_in_a_mixed_column_keep_their_value(write_workbook):
    rows = [["mixed", "typed"], [1.234, "1,5"], [2.345, "2,5"], ["n/a", "3,5"]]
    assert read_table(write_workbook(Data=rows))["mixed"].tolist()[:2] == [1.234, 2.345]
    with pytest.raises(ValueError, match="row 4 has '4,5'"):
        read_table(write_workbook(Data=[*rows, ["4,5", "4,5"]]))


def test_header_is_found_below_a_numeric_title(write_workbook):
    titles = [[None, None, "2017"], [None, "SURVEY TITLE"], ["U.S.", "U.S."]]
    rows = [[f"4{index}.5", f"13{index}.0", "south"] for index in range(6)]
    frame = read_table(write_workbook(Data=[*titles, ["weight", "length", "depot"], *rows]))
    assert (list(frame), len(frame)) == (["weight", "length", "depot"], 6)


def replace_in_archive(path, pattern, replacement):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(pattern, replacement, source.read(name)))


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (
            rb"schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006/(main|relationships)",
            rb"purl.oclc.org/ooxml/\1/\2",
        ),
        (rb"<fill>.*?</fill>", b"<fill/>"),
        (rb'<c (r="\w+") (t="\w+")', rb"<c \2 \1"),
    ],
    ids=["strict_namespaces", "empty_fill", "attribute_order"],
)
def test_xlsx_variants_with_missing_cells_are_read(write_workbook, caplog, pattern, replacement):
    path = write_workbook(Data=[*ROWS, ["rum", None], ["gin", "=B2*2"]])
    replace_in_archive(path, pattern, replacement)
    assert read_table(path)["price"].isna().tolist() == [False, False, True, True]
    assert "B5 (=B2*2)" in caplog.text


def test_formula_with_a_saved_value_is_not_logged(write_workbook, caplog):
    path = write_workbook(Data=[*ROWS, ["gin", "=B3*2"], ["rum", "=T(B3)"]])
    replace_in_archive(path, rb"(B3\*2</f>)<v ?(?:/>|></v>)", rb"\1<v>4</v>")
    replace_in_archive(path, rb'r="B5"', b'r="B5" t="str"')
    assert read_table(path)["price"].fillna(0).tolist() == [1.234, 2, 4, 0]
    assert not caplog.messages


def test_last_row_of_errors_is_preserved(write_workbook):
    assert len(read_table(write_workbook(Data=[*ROWS, ["#N/A", "#N/A"]]))) == 3


@pytest.mark.parametrize(
    "values",
    [
        [datetime.timedelta(hours=30), datetime.timedelta(hours=-2)],
        [datetime.date(1850, 5, 1), datetime.datetime(1066, 10, 14, 9, 30), datetime.date(1950, 5, 1)],
    ],
)
def test_durations_and_dates_before_1900_are_preserved(write_workbook, values):
    path = write_workbook(Data=[["value", "count"], *([value, -1] for value in values)])
    assert open_table(path).cells["value"].tolist() == values


@pytest.mark.parametrize("reference", ["XFD2000", "B1048576", "XFD1048576"])
def test_distant_cell_raises_before_the_sheet_is_loaded(write_workbook, reference):
    path = write_workbook(Data=ROWS, Other=ROWS)
    workbook = openpyxl.load_workbook(path)
    workbook["Data"][reference] = "x"
    workbook.save(path)
    with pytest.raises(ValueError, match=f"too sparse.*'Data' extends to {reference}"):
        read_table(path)
    assert read_table(path, TableOptions(sheet="Other")).to_dict("list") == EXPECTED


def test_distant_cell_in_ods_raises(tmp_path):
    path = tmp_path / "prices.ods"
    path.write_bytes(Path(__file__).with_name("prices.ods").read_bytes())
    last_row = rb"(<table:table-row>(?:(?!<table:table-row>).)*</table:table>)"
    empty_rows = b'<table:table-row table:number-rows-repeated="500000"><table:table-cell/></table:table-row>'
    replace_in_archive(path, last_row, empty_rows + rb"\1")
    with pytest.raises(ValueError, match=r"too sparse.*extends to C500003"):
        read_table(path)
