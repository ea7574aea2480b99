import io
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from transformers import AutoModelForSequenceClassification

from wiener_bert import AnomalyDetector
from wiener_bert.tables import read_table
from wiener_bert_cli.main import main

MARKUP = '=HYPERLINK("x")<script>alert(1)</script>'


def list_top_rows(output):
    return output.partition("Highest scores:\n")[2].splitlines()


@pytest.fixture
def orders(tmp_path):
    items = np.random.default_rng(0).integers(1, 9, 200)
    frame = pd.DataFrame({"id": range(200), "items": items, "price": items * 2.5, "<b>shop": "north"})
    frame.loc[41, "<b>shop"] = MARKUP
    frame.to_csv(tmp_path / "orders.csv", index=False)
    return tmp_path / "orders.csv"


def test_table_is_ranked_with_reasons_and_text_is_escaped(detect, orders, tmp_path):
    scores, report = tmp_path / "scores.csv", tmp_path / "report.html"
    printed = detect(orders, "--ignore", "ID", "--steps", 30, "--output", scores, "--report", report).out
    assert list_top_rows(printed)[0].startswith("row 42 ")
    written = pd.read_csv(scores)
    assert list(written) == ["row", "score", "is_anomaly", "reasons", "id", "items", "price", "<b>shop"]
    assert (written["score"].idxmax(), written.loc[41, "is_anomaly"]) == (41, 1)
    assert written.loc[41, "<b>shop"] == "'" + MARKUP
    assert f"<b>shop `{MARKUP}` occurs once" in written.loc[41, "reasons"]
    page = report.read_text()
    assert "&lt;script&gt;" in page
    assert "A similar normal row" in page
    assert "measurement: items, price" in page
    assert not [part for part in ("<script>alert", "<b>shop", "http") if part in page]


def test_saved_detector_gives_same_output_for_other_file_dialect(detect, orders, tmp_path):
    model = tmp_path / "model"
    first = detect(orders, "--model", model, "--steps", 5).out
    other = tmp_path / "other.csv"
    pd.read_csv(orders).iloc[:, ::-1].rename(columns=str.upper).to_csv(other, index=False, sep=";", decimal=",")
    assert detect(other, "--model", model).out == first
    assert int(detect(orders, "--model", model, "--contamination", 0.2).out.split()[0]) > 10
    assert "scoring=auto" in detect(orders, "--model", model, "--scoring", "rare_group", status=1).err


@pytest.mark.parametrize("flags", [[], ["--image-shape", 8, 8]])
def test_uci_digits_file_is_recognized(detect, flags, tmp_path):
    file = tmp_path / "optdigits.tes"
    np.savetxt(file, np.column_stack(load_digits(return_X_y=True))[:60], "%d", ",")
    printed = detect(
        file, *flags, "--steps", 3, "--top", 2, "--model", tmp_path / "model", "--report", tmp_path / "r.html"
    )
    assert "without column_65" in printed.err
    assert re.search(r"pixel \(|its shape", printed.out)
    assert AnomalyDetector.from_pretrained(tmp_path / "model").image_shape == (8, 8)
    assert (tmp_path / "r.html").read_text().count("data:image/png") == 1 + 2 * 5


def test_dates_are_parsed_in_every_file_format(detect, tmp_path):
    days = pd.Series(pd.date_range("2024-01-01", periods=80))
    days[41], days[7] = pd.Timestamp("2042-02-11"), pd.NaT
    frame = pd.DataFrame({"day": days, "items": np.arange(80) % 5})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    (printed,) = {detect(file, "--steps", 30).out for file in tmp_path.iterdir()}
    assert re.match(r"row 42 .*day is 2042-02-11, and most values lie between 2024-", list_top_rows(printed)[0])

    detect(tmp_path / "a.csv", "--steps", 1, "--output", tmp_path / "scores.csv")
    written, read = (pd.read_csv(tmp_path / name)["day"] for name in ("scores.csv", "a.csv"))
    assert written.equals(read)


def test_invalid_arguments_print_one_error_message(detect, orders):
    assert "is the input file" in detect(orders, "--output", orders, status=1).err
    assert "no column 'nme'" in detect(orders, "--ignore", "nme", status=1).err
    assert "--ignore" in detect(orders, "--image-shape", 1, 3, status=1).err


def test_demo_trains_classifier_and_detector(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo-output").mkdir()
    assert main(["demo", "--steps", "150", "--traceback"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert float(lines[0].split()[-1].rstrip("%")) > 50
    assert sum(line.startswith("Anomalous digit") for line in lines) == 8
    output = tmp_path / "demo-output-2"
    assert {"attention.png", "oddest_digits.png"} < {file.name for file in output.iterdir()}
    assert AutoModelForSequenceClassification.from_pretrained(output / "classifier").num_labels == 10


def test_formatted_and_unformatted_values_give_same_output(detect, tmp_path):
    items = np.random.default_rng(0).integers(1, 9, 60)
    days = pd.date_range("2024-01-01", periods=60)
    clean = pd.DataFrame({"day": days, "total": items * 250.5, "off": items / 100})
    clean.to_csv(tmp_path / "clean.csv", index=False)
    typed = {"day": days.strftime("%d/%m/%Y"), "total": clean["total"].map("${:,.2f}".format)}
    clean.assign(**typed, off=[f"{each}%" for each in items]).to_csv(tmp_path / "typed.csv", index=False)
    with (tmp_path / "typed.csv").open("a") as file:
        file.write(f"Total,{clean['total'].sum()},\n")
    assert detect(tmp_path / "typed.csv", "--steps", 3).out == detect(tmp_path / "clean.csv", "--steps", 3).out


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.jsonl", "out.parquet"])
def test_output_preserves_cells_and_ignored_columns_are_not_parsed(detect, tmp_path, name):
    cells = {"id": [*map(str, range(29)), "A17"], "sku": [f"{row}E1" for row in range(30)], "phone": "+4915100"}
    frame = pd.DataFrame(cells | {"version": "1.10", "at": "2024-03-15T23:30:00-05:00", "note": " a "})
    frame.to_csv(tmp_path / "in.csv", index=False)
    detect(tmp_path / "in.csv", "--ignore", "id", "--steps", 1, "--output", tmp_path / name)
    assert read_table(tmp_path / name, as_text=True)[list(frame)].to_dict() == frame.to_dict()


def test_workbook_numbers_keep_their_type(detect, tmp_path):
    frame = pd.DataFrame({"price": np.arange(30) / 4, "code": "007", "day": pd.date_range("2024-01-01", periods=30)})
    frame.to_excel(tmp_path / "in.xlsx", index=False)
    detect(tmp_path / "in.xlsx", "--steps", 1, "--output", tmp_path / "out.xlsx")
    written = pd.read_excel(tmp_path / "out.xlsx", dtype=object)
    assert written[list(frame)].to_dict("list") == frame.to_dict("list")


def test_category_role_is_preserved_for_numeric_values(detect, tmp_path):
    (tmp_path / "old.csv").write_text("size,price\n" + "S,1\nM,2\n5%,3\n" * 10)
    (tmp_path / "new.csv").write_text("size,price,id\n5%,3,1\n5%,3,2\nS,1,x\n")
    for name in ("old", "new"):
        detect(
            tmp_path / f"{name}.csv", "--model", tmp_path / "model", "--steps", 1, "--output", tmp_path / f"{name}.tsv"
        )
    old, new = (read_table(tmp_path / f"{name}.tsv", as_text=True)["score"].astype(float) for name in ("old", "new"))
    assert new[0] == pytest.approx(old[2], rel=1e-3)


@pytest.mark.parametrize(
    ("column", "invalid_cell"), [("amount", "12.5O"), ("amount", "inf"), ("day", "2024-02-31"), ("day", "soon")]
)
def test_invalid_cell_is_reported(detect, tmp_path, column, invalid_cell):
    frame = pd.DataFrame(
        {"day": pd.date_range("2024", periods=60).astype(str), "amount": np.arange(60) % 7 + 0.5}
    ).astype(str)
    frame.loc[20, column] = invalid_cell
    frame.to_csv(tmp_path / "in.csv", index=False)
    for _ in ("fitted", "reopened"):
        top_line = list_top_rows(detect(tmp_path / "in.csv", "--steps", 1, "--model", tmp_path / "model").out)[0]
        assert re.fullmatch(
            rf"row 21 .* {column} `{invalid_cell}` (is not a (number|date)|has the format `9O`, .*)", top_line
        )


def test_roles_are_printed_and_flag_overrides_them(detect, orders, tmp_path):
    assert "running: id\n  measurement: items, price\n  category: <b>shop" in detect(orders, "--steps", 1).err
    model = ["--model", tmp_path / "model"]
    assert "category: items, <b>shop" in detect(orders, "--steps", 1, "--role", "Items=category", *model).err
    assert "as a category" in detect(orders, "--role", "items=measurement", *model, status=1).err
    assert "category: items" in detect(orders, "--steps", 1, "--keep-text", "items").err


def test_saved_detector_finds_duplicates_in_new_file(detect, orders, tmp_path):
    detect(orders, "--steps", 1, "--model", tmp_path / "model")
    new = pd.read_csv(orders)[50:].assign(id=lambda frame: frame["id"] + 1000)
    pd.concat([new, new[:1]]).to_csv(tmp_path / "new.csv", index=False)
    lines = detect(tmp_path / "new.csv", "--model", tmp_path / "model").out.splitlines()
    assert lines[0].startswith("2 of 151")
    assert re.fullmatch(r"row 1 .* this record occurs twice", lines[lines.index("Highest scores:") + 1])


@pytest.mark.parametrize("rows", ["a,1\n" * 30, "".join(f"n{row}x,{row}\n" for row in range(30))], ids=["same", "ids"])
def test_file_without_scorable_columns_is_rejected(detect, tmp_path, rows):
    (tmp_path / "in.csv").write_text("name,id\n" + rows)
    assert "nothing to score" in detect(tmp_path / "in.csv", status=1).err


def test_image_array_determines_shape(detect, tmp_path):
    np.save(tmp_path / "digits.npy", load_digits().images[:30])
    assert "30 images of (8, 8)" in detect(tmp_path / "digits.npy", "--steps", 1).err


def test_standard_streams_use_utf8_on_any_console(monkeypatch):
    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO(("x,好\n" + "1,2\n" * 30 + "1,9\n").encode()), "cp1252")
    )
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["detect", "-", "--steps", "1"]) == 0
    assert "好 is 9" in output.buffer.getvalue().decode()


def test_output_cannot_replace_input_or_other_output(detect, orders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = orders.read_bytes()
    assert "different files" in detect(orders, "--output", "a.csv", "--report", tmp_path / "a.csv", status=1).err
    assert "input file" in detect(orders, "--report", orders.name, status=1).err
    assert "extension" in detect(orders, "--output", "a.xls", status=1).err
    assert "input file" in detect(tmp_path, "--output", orders, status=1).err
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]
