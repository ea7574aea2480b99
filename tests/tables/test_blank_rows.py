import io

import openpyxl
import pandas as pd
import pytest

from wiener_bert.tables import read_table, write_table


def get_first_column(table):
    return [None if pd.isna(cell) else cell for cell in next(iter(table.values()))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.csv", "a,b,c\nx,1,2\n,,\ny,3,4\n"),
        ("data.csv", 'a,b,c\nx,1,2\n""\ny,3,4\n'),
        ("data.csv", "a, b\nx, 1\n , \n  \ny, 3\n"),
        ("data.csv", "\n,\na,b\nx,1\n,\ny,3\n\n\n"),
        ("data.tsv", "a\tb\nx\t1\n\t\ny\t3\n"),
        ("data.csv", 'a\nx\n""\ny\n'),
        ("data.csv", "a\nx\n\ny\n"),
        ("data.csv", "a\nx\n  \ny\n"),
        ("data.csv", "a\r\r\nx\r\r\n\r\r\ny\r\r\n"),
        ("data.csv", "\n" * 300 + "a,b\nx,1\n,\ny,3\n"),
        ("data.jsonl", '{"a": "x"}\n{}\n\n{"a": "y"}\n'),
        ("data.json", '[{"a": "x"}, {}, {"a": "y"}]'),
    ],
)
@pytest.mark.parametrize("as_text", [False, True])
def test_blank_row_between_data_rows_is_preserved(read, name, content, as_text):
    assert get_first_column(read(content, name, as_text)) == ["x", None, "y"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_blank_rows_round_trip(tmp_path, suffix, columns):
    frame = pd.DataFrame({name: [None, "x", None, None, "y"] for name in columns})
    write_table(frame, tmp_path / f"data.{suffix}")
    assert read_table(tmp_path / f"data.{suffix}", as_text=True).isna().equals(frame.isna())


@pytest.mark.parametrize("content", ['a\nx\n""\n', "a,b\nx,1\n,\n"])
def test_trailing_row_of_empty_fields_is_preserved(read, content):
    assert get_first_column(read(content)) == ["x", None]


def test_trailing_empty_lines_in_a_single_column_log_a_warning(read, caplog):
    assert read("a\nx\n\n\n") == {"a": ["x"]}
    assert "end of the file (2)" in caplog.text


def test_empty_lines_between_multicolumn_rows_log_one_warning(read, caplog):
    assert read("a,b\nx,1\n\n\ny,2\n\nz,3\n")["a"] == ["x", "y", "z"]
    assert caplog.messages == ["Empty lines do not count as rows. The first is line 3."]


def test_doubled_carriage_return_is_one_line_ending(read, caplog):
    assert read("a,b\r\r\nx,1\r\r\ny,2\r\r\n") == {"a": ["x", "y"], "b": [1, 2]}
    assert not caplog.messages


def test_leading_blank_rows_are_data_without_a_header_or_title(read):
    assert get_first_column(read("\nx\ny\n", "data.txt", header=False)) == [None, "x", "y"]
    assert get_first_column(read(",\n1,2\n3,4\n")) == [None, 1, 3]
    assert get_first_column(read("# Run 3\n,\n1,2\n3,4\n")) == [1, 3]


def test_standard_input_may_start_with_an_empty_json_object(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b'{}\n{"a": "x"}\n')))
    assert get_first_column(read_table("-").to_dict("list")) == [None, "x"]


@pytest.mark.parametrize("skip_rows", [None, 1])
def test_workbook_preserves_only_the_blank_rows_inside_the_data(read, skip_rows):
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    for row in ([], [], ["a", "b"], ["x", 1], [], ["y", 2], [], [" "]):
        workbook.active.append(row)
    workbook.save(buffer)
    assert get_first_column(read(buffer.getvalue(), "data.xlsx", skip_rows=skip_rows)) == ["x", None, "y"]
