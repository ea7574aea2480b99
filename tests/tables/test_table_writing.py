import csv
import datetime
import io
import json
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from wiener_bert.tables import check_table_output, open_table, read_table, write_csv, write_table

TEXTS = ["=1+1", "@user", "-5 stars", "{=A1}", "#N/A", "007", " é ", "https://example.com"]


def test_csv_output_escapes_formulas(tmp_path, capsys):
    frame = pd.DataFrame({"=name": ["=1+1", " @a", "-1", "é\r=b"], "score": [-1.5, 2, 3, 4]})
    write_table(frame, tmp_path / "out.csv")
    write_table(frame, None)
    text = capsys.readouterr().out
    assert (tmp_path / "out.csv").read_bytes() == text.encode("utf-8-sig")
    names, scores = zip(*csv.reader(io.StringIO(text)), strict=True)
    assert names == ("'=name", "'=1+1", "' @a", "-1", "é\n=b")
    assert scores[1] == "-1.5"


def test_tsv_output_serializes_lists_as_json(tmp_path):
    write_table(pd.DataFrame({"a": ["@b"], "tags": [["x"]]}), tmp_path / "out.TSV")
    assert (tmp_path / "out.TSV").read_text() == 'a\ttags\n\'@b\t"[""x""]"\n'


def test_xlsx_output_stores_text_as_string_cells(tmp_path):
    write_table(pd.DataFrame({"=text": TEXTS, "score": np.float32(0.1), "id": 2**60}), tmp_path / "out.xlsx")
    texts, scores, ids = openpyxl.load_workbook(tmp_path / "out.xlsx").active.columns
    assert [(cell.value, cell.data_type) for cell in texts] == [(text, "s") for text in ["=text", *TEXTS]]
    assert (scores[1].value, ids[1].value) == (0.1, str(2**60))


def test_jsonl_and_parquet_output_preserve_values(tmp_path):
    frame = pd.DataFrame({"text": [*TEXTS, None], "score": 1 / 3, "tags": [["a"]] * 9})
    write_table(frame, tmp_path / "out.jsonl")
    write_table(frame, tmp_path / "out.parquet")
    lines = (tmp_path / "out.jsonl").read_text("utf-8").splitlines()
    assert list(map(json.loads, lines)) == [{"text": text, "score": 1 / 3, "tags": ["a"]} for text in [*TEXTS, None]]
    assert pd.read_parquet(tmp_path / "out.parquet")["text"].equals(frame["text"])


def test_standard_output_is_utf8_for_any_stream_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\r\n"))
    write_table(pd.DataFrame({"text": ["好\n好"]}))
    sys.stdout.flush()
    assert sys.stdout.buffer.getvalue() == 'text\n"好\n好"\n'.encode()


def test_oversized_xlsx_cell_raises_and_preserves_the_existing_file(tmp_path):
    (tmp_path / "out.xlsx").write_text("old")
    with pytest.raises(ValueError, match="row 2 exceeds the xlsx limit"):
        write_table(pd.DataFrame({"text": ["a", "b" * 40_000]}), tmp_path / "out.xlsx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_unknown_extension_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match=r"out\.xls: its extension must be one of \.csv"):
        check_table_output(tmp_path / "out.xls")


def test_write_csv_ignores_the_extension(tmp_path):
    write_csv(pd.DataFrame({"price": [1.5]}), tmp_path / "prices.txt")
    assert (tmp_path / "prices.txt").read_text() == "price\n1.5\n"


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
@pytest.mark.parametrize("date", ["0900-05-01", "1850-05-01", "1899-12-31", "1900-01-01", "9999-12-31 23:59:59.999999"])
def test_dates_outside_the_excel_range_round_trip(tmp_path, suffix, date):
    write_table(pd.DataFrame({"date": np.array([date], "datetime64[us]")}), tmp_path / f"out.{suffix}")
    assert read_table(tmp_path / f"out.{suffix}", as_text=True)["date"][0].removesuffix(" 00:00:00") == date


def test_xlsx_output_stores_durations(tmp_path):
    write_table(pd.DataFrame({"duration": pd.to_timedelta([30, 2], "h")}), tmp_path / "out.xlsx")
    expected = [datetime.timedelta(hours=30), datetime.timedelta(hours=2)]
    assert open_table(tmp_path / "out.xlsx").cells["duration"].tolist() == expected


def test_csv_output_escapes_only_leading_formula_characters(tmp_path):
    write_table(pd.DataFrame({"text": ["well-known", "a=b", None, "-5 stars", "+1"]}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines() == ["text", "well-known", "a=b", '""', "'-5 stars", "+1"]
