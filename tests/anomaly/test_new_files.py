"""Tests of a saved detector on new files: column findings, the quality gate, corrections and accepted findings."""

import copy
import datetime

import numpy as np
import pandas as pd
import pytest
from test_findings import TABLES_DIRECTORY, make_orders

from wiener_bert import AnomalyDetector
from wiener_bert.anomaly.findings import FINDING_COLUMNS
from wiener_bert.tables import read_table, write_table


@pytest.fixture(scope="module")
def detector():
    return AnomalyDetector(steps=20).fit(make_orders(1000))


@pytest.mark.parametrize(
    ("column", "change", "issue_type"),
    [
        ("weight", lambda _: "", "blank_column"),
        ("email", lambda cells: cells.mask(cells.index % 2 == 0), "blank_column"),
        ("weight", lambda _: "2.5", "constant_column"),
        ("channel", lambda _: "Telephone", "constant_column"),
        ("weight", lambda cells: cells.astype(float) * 2.2, "shifted_distribution"),
        ("channel", lambda cells: cells.replace({"Web shop": "App", "Telephone": "Chat"}), "shifted_distribution"),
        ("start", lambda cells: pd.to_datetime(cells).dt.strftime("%d %b %Y"), "new_format"),
        ("invoice", lambda cells: cells.str[4:], "new_format"),
        ("weight", lambda cells: cells + " lb", "new_format"),
    ],
)
def test_changed_column_is_one_finding_and_fails_gate(detector, column, change, issue_type):
    new = make_orders(120, seed=1)
    result = detector.analyze(new.assign(**{column: change(new[column])}))
    assert result.issues.loc[result.issues["row"].isna(), ["column", "issue_type"]].to_numpy().tolist() == [
        [column, issue_type]
    ]
    assert repr(column) in result.gate_failure
    assert result.issues["suggested_value"].isna().sum() <= 15


def test_normal_files_pass_gate(detector):
    assert sum(bool(detector.analyze(make_orders(150, seed)).gate_failure) for seed in range(1, 21)) <= 1


def test_excess_of_cell_findings_fails_gate(detector):
    new = make_orders(200, seed=1)
    new.loc[::10, "channel"] = new["channel"].str.upper()
    assert "rows have findings" in detector.analyze(new).gate_failure


def test_drift_within_training_period_is_tolerated():
    days, generator = pd.date_range("2022", periods=1460, freq="12h"), np.random.default_rng(0)
    frame = pd.DataFrame({"day": days, "month": days.month_name(), "year": days.year})
    frame["temperature"] = 12 + 10 * np.sin(days.day_of_year / 58) + generator.normal(0, 4, 1460)
    detector, new = AnomalyDetector(steps=2).fit(frame[:1000]), frame[frame["day"].dt.to_period("M") == "2023-10"]
    assert not detector.analyze(new).gate_failure
    assert detector.analyze(new.assign(temperature=new["temperature"] * 1.8 + 32)).gate_failure


@pytest.mark.parametrize(
    ("name", "expected"), [("blank", "length is missing in all rows"), ("constant", "length has one value")]
)
def test_command_exits_with_3_on_column_finding(detect, tmp_path, name, expected):
    model = ["--model", tmp_path / "model"]
    detect(TABLES_DIRECTORY / "blank_column_fit.csv", *model, "--steps", 2)
    new, issues = TABLES_DIRECTORY / f"{name}_column_next.csv", tmp_path / "issues.csv"
    assert expected in detect(new, *model).out
    assert "'length'" in detect(new, *model, "--fail-on-issues", "--issues", issues, status=3).err
    assert read_table(issues)["row"].isna().sum() == 1


def test_accepted_column_finding_passes_gate(detect, tmp_path):
    model, issues = ["--model", tmp_path / "model", "--fail-on-issues"], tmp_path / "issues.csv"
    detect(TABLES_DIRECTORY / "french_month_fit.csv", *model, "--steps", 2)
    new = TABLES_DIRECTORY / "french_month_next.csv"
    detect(new, *model, "--issues", issues, status=3)
    assert read_table(issues).query("column == 'Mois'")["issue_type"].tolist() == ["shifted_distribution"]
    detect(new, *model, "--accept", issues)
    assert "Mois" not in detect(new, *model).out.partition("Highest scores")[0]


@pytest.fixture
def dirty_file(tmp_path):
    orders = make_orders(300)
    orders.loc[::10, "channel"] = orders["channel"].str.upper()
    orders.loc[5, "weight"], orders.loc[7, "price"], orders.loc[9, "quantity"] = (
        "45.50",
        "$" + orders["price"][7],
        "=1+1",
    )
    write_table(orders, tmp_path / "orders.parquet")
    return tmp_path / "orders.parquet"


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl", ".parquet"])
@pytest.mark.slow(step=3)
def test_accepted_issues_are_saved_and_others_are_still_reported(detect, dirty_file, tmp_path, suffix):
    model, issues, accepted = ["--model", tmp_path / "model"], tmp_path / f"issues{suffix}", tmp_path / f"fine{suffix}"
    detect(dirty_file, *model, "--steps", 2, "--issues", issues)
    before = read_table(issues, as_text=True)
    assert list(before) == FINDING_COLUMNS
    assert before.query("column == 'weight'")[["row", "value"]].to_numpy().tolist()[0] == ["6", "45.50"]
    write_table(before[before["column"] != "price"], accepted)
    detect(dirty_file, *model, "--accept", accepted)
    detect(dirty_file, *model, "--issues", issues, "--output", tmp_path / "scores.csv")
    assert read_table(issues, as_text=True)[["row", "column"]].to_numpy().tolist() == [["8", "price"]]
    assert np.flatnonzero(pd.read_csv(tmp_path / "scores.csv")["is_anomaly"]).tolist() == [7]


def test_issue_without_row_and_value_accepts_issue_type_for_column(detector):
    new = make_orders(100, seed=1)
    new.loc[::5, "invoice"], new.loc[3, "invoice"] = new["invoice"] + "b", None
    line = detector.find_issues(new).query("issue_type == 'invalid_value'")[:1].assign(row=None, value=None)
    issues = copy.deepcopy(detector).accept_issues(line).find_issues(new)
    assert issues.query("column == 'invoice'")["issue_type"].tolist() == ["missing_value"]


def test_accepting_unknown_column_or_issue_type_raises_error(detector):
    line = {"row": [1], "column": ["price"], "issue_type": ["outlier"], "value": [1], "suggested_value": [None]}
    for change, message in [
        ({"column": ["prize"]}, "no column 'prize'"),
        ({"issue_type": ["odd"]}, "issue type 'odd'"),
    ]:
        with pytest.raises(ValueError, match=message):
            detector.accept_issues(pd.DataFrame(line | change))


def test_corrected_copy_differs_only_in_suggested_cells(detect, dirty_file, tmp_path):
    before = dirty_file.read_bytes()
    printed = detect(dirty_file, "--steps", 2, "--ignore", "email", "--corrected", tmp_path / "corrected.parquet").out
    expected = make_orders(300)
    expected.loc[5, "weight"], expected.loc[9, "quantity"] = "45.50", "=1+1"
    assert pd.read_parquet(tmp_path / "corrected.parquet").to_dict() == expected.to_dict()
    assert printed.splitlines()[2] == "  channel: spelling_variant, 30 cells"
    assert printed.partition("Highest scores")[2].count("is a variant of") == 3
    assert "input file" in detect(dirty_file, "--corrected", dirty_file, status=1).err
    assert "different files" in detect(dirty_file, "--corrected", "a.csv", "--issues", "a.csv", status=1).err
    assert dirty_file.read_bytes() == before


@pytest.mark.parametrize(("separator", "expected_separator"), [(";", ";"), ("\t", ",")])
def test_corrected_csv_keeps_separator_and_decimal_mark(detect, tmp_path, separator, expected_separator):
    weights = np.random.default_rng(0).uniform(2, 9, 200).round(2)
    clean = pd.DataFrame({"weight": weights, "balance": np.arange(200) % 7 - 3.5})
    dirty = clean.assign(weight=(weights * np.where(np.arange(200) % 10, 1, 1000)).round(2))
    options = {"index": False, "decimal": ",", "float_format": "%g"}
    dirty.to_csv(tmp_path / "in.csv", sep=separator, **options)
    detect(tmp_path / "in.csv", "--steps", 1, "--corrected", tmp_path / "out.csv", "--issues", tmp_path / "issues.csv")
    assert (tmp_path / "out.csv").read_text() == clean.to_csv(sep=expected_separator, lineterminator="\n", **options)
    assert (tmp_path / "issues.csv").read_text("utf-8-sig").startswith("row,column,")


def test_corrected_copy_keeps_column_types(detect, tmp_path):
    weights = np.random.default_rng(0).uniform(2, 9, 200).round(2)
    clean = pd.DataFrame(
        {"weight": weights, "count": np.arange(200) % 7, "shop": pd.Categorical(list("ABCDEFGHIJ") * 20)}
    )
    clean["opened"] = [datetime.date(2020, 1 + row % 10, 1) for row in range(200)]
    dirty = clean.assign(opened=clean["opened"].mask(clean.index == 3, clean["opened"][4]))
    dirty.assign(weight=weights * np.where(np.arange(200) % 11, 1, 1000)).to_parquet(tmp_path / "in.parquet")
    detect(tmp_path / "in.parquet", "--steps", 1, "--corrected", tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), clean)


def test_corrected_csv_escapes_only_calls(detect, tmp_path):
    notes = ["+49 (30) 1234567", "- urgent", "@ann", "=A1", "+SUM(A1)", "-cmd|x"]
    table = pd.DataFrame({"note": notes * 10, "weight": np.random.default_rng(0).uniform(2, 9, 60)})
    table.to_csv(tmp_path / "in.csv", index=False)
    detect(tmp_path / "in.csv", "--steps", 1, "--corrected", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["note"].tolist() == [*notes[:3], *(f"'{x}" for x in notes[3:])] * 10


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_corrected_integers_stay_integers(detect, tmp_path, suffix):
    counts = [-999 if row % 20 == 3 else 10 + row % 30 for row in range(80)]
    pd.DataFrame({"count": counts}).to_json(tmp_path / "in.jsonl", orient="records", lines=True)
    detect(tmp_path / "in.jsonl", "--steps", 1, "--corrected", tmp_path / f"out{suffix}")
    actual = read_table(tmp_path / f"out{suffix}", as_text=True)["count"].fillna("-999")
    assert actual.tolist() == list(map(str, counts))


def test_two_unknown_categories_are_a_shift_and_not_a_constant():
    table = pd.DataFrame({"paid": ["ja", "nein"] * 40, "weight": np.random.default_rng(0).uniform(2, 9, 80)})
    issues = AnomalyDetector(steps=1).fit(table).find_issues(table.assign(paid=["yes", "no"] * 40))
    assert issues.loc[issues["row"].isna(), "issue_type"].tolist() == ["shifted_distribution"]


def test_column_profile_contains_no_cell_value():
    salaries = np.random.default_rng(0).normal(50_000, 9000, (24, 2))
    quantiles = AnomalyDetector(steps=1, scoring="reconstruction").fit(salaries).scorer_.profiles[0].quantiles
    assert len(quantiles) == 4
    assert not np.isin(quantiles, salaries).any()
