"""Rows in which every cell is missing."""

import json

import pandas as pd
import pytest
from text_helpers import make_reviews, run_command

# Maps each task to a text and two labels.
TASK_ROWS = {
    "classification": ("good film", ["a", "b"]),
    "multi-label": ("good film", [["a"], ["a", "b"]]),
    "regression": ("good film", ["0.5", "1.5"]),
    "tokens": (["good", "film"], [["A", "B"], ["B", "B"]]),
    "masked-lm": ("good [MASK]", ["a", "b"]),
}


def write_with_blank_rows(frame, path, blank_indices):
    records = frame.to_dict("records")
    for index in blank_indices:
        records.insert(index, dict.fromkeys(frame))
    pd.DataFrame(records).to_parquet(path)
    return path


def predict_records(model, data):
    run_command("predict", model, data, "--output", data.with_suffix(".jsonl"))
    return [json.loads(line) for line in data.with_suffix(".jsonl").read_text().splitlines()]


@pytest.mark.parametrize("task", TASK_ROWS)
@pytest.mark.slow(step=2)
def test_blank_rows_are_predicted_but_not_trained_on_or_scored(make_train_command, tmp_path, capsys, task):
    text, labels = TASK_ROWS[task]
    frame, model = pd.DataFrame({"text": [text] * 20, "label": labels * 10}), tmp_path / "model"
    data = write_with_blank_rows(frame, tmp_path / "blank.parquet", [0, 5, 22])
    filled_data = write_with_blank_rows(frame, tmp_path / "filled.parquet", [])
    flags = ["--max_steps", 1, *(["--task", task] if task == "masked-lm" else [])]
    assert run_command(*make_train_command(model, *flags, data=data)) == run_command(
        *make_train_command(tmp_path / "filled", *flags, data=filled_data)
    )
    assert capsys.readouterr().err.count("Note: Skipped blank data rows 1, 6, 23 of the training split") == 1
    assert run_command("evaluate", model, data) == run_command("evaluate", model, filled_data)
    assert "blank data rows 1, 6, 23" in capsys.readouterr().err

    # There are enough blank rows to fill a batch.
    records = predict_records(model, write_with_blank_rows(frame, data, [0, *range(5, 1200)]))
    assert [index for index, record in enumerate(records) if record["text"] is None] == [0, *range(5, 1200)]
    predictions = [record["prediction"] for record in records if record["text"] is not None]
    expected = [record["prediction"] for record in predict_records(model, filled_data)]
    assert predictions == (pytest.approx(expected, abs=1e-5) if task == "regression" else expected)


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        ({"label": ["a", "b", None]}, []),
        ({"label": ["0.5", "1.5", "high"]}, ["--task", "regression"]),
        ({"label": ["A", "B", "A B"]}, ["--task", "tokens"]),
        ({"label": [["0"], ["1"], ["2"]]}, ["--label-names", "a", "b"]),
        ({"a": ["0", "1", "2"], "b": "1"}, ["--class-columns", "a", "b"]),
        ({"label": [["a"], ["b"], []], "types": ["0 0 0", "0 0 0", "0"]}, ["--token-type-column", "types"]),
    ],
)
def test_row_numbers_in_errors_count_blank_rows(make_train_command, tmp_path, run_failing_command, columns, flags):
    data = write_with_blank_rows(pd.DataFrame({"text": "film", **columns}), tmp_path / "rows.parquet", [0, 2])
    assert "Data row 5 " in run_failing_command(*make_train_command(tmp_path / "model", *flags, data=data))


def test_blank_row_requires_no_token_types(trained_model, tmp_path):
    data = write_with_blank_rows(pd.DataFrame({"text": ["good"], "types": "0 1 0"}), tmp_path / "rows.parquet", [0])
    assert len(run_command("predict", trained_model, data, "--token-type-column", "types").splitlines()) == 3


def test_compare_skips_blank_rows_in_every_split(make_compare_command, tmp_path, capsys):
    for split, row_count in {"train": 40, "validation": 12, "test": 14, "extra": 16}.items():
        write_with_blank_rows(make_reviews(row_count, seed=row_count), tmp_path / f"{split}.parquet", [3])
    flags = ["--seeds", 1, "--attention", "none", "--max_steps", 1, "--test", tmp_path / "extra.parquet"]
    run_command(*make_compare_command(tmp_path / "out", *flags, data=tmp_path))
    summary = json.loads((tmp_path / "out/comparison.json").read_text())
    assert (summary["settings"]["training_rows"], summary["settings"]["validation_rows"]) == (40, 12)
    assert [test["rows"] for test in summary["tests"].values()] == [14, 16]
    assert capsys.readouterr().err.count("Skipped blank data row 4 ") == 4


def test_table_of_only_blank_rows_cannot_be_evaluated(trained_model, tmp_path, run_failing_command):
    data = write_with_blank_rows(make_reviews(0), tmp_path / "rows.parquet", [0, 1])
    assert "blank" in run_failing_command("evaluate", trained_model, data)
