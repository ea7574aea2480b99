"""Tests of the merging of label spellings into classes."""

import json

import pandas as pd
import pytest
from text_helpers import run_command

from wiener_bert.text.labels import encode_labels, find_classes


@pytest.mark.parametrize(
    "spellings",
    [("MW", "mW"), ("MB", "Mb"), ("A", "a"), ("MHz", "mHz"), ("Mm/s", "mm/s"), ("102", "10²"), ("1", "1,000")],
)
def test_ambiguous_spellings_remain_separate_classes(spellings, caplog):
    labels = pd.Series([*spellings, "other"])
    classes = find_classes(labels)
    assert [classes[index] for index in encode_labels(labels, classes)] == list(labels)
    assert "separate classes" in caplog.text
    assert "Merged" not in caplog.text


@pytest.mark.parametrize(("name", "variant"), [("pos", "POS."), ("No", "no"), ("1", "1.0"), ("very bad", "Very Bad")])
def test_unambiguous_spellings_are_merged_with_warning(name, variant, caplog):
    labels = pd.Series([name, name, variant, "z"])
    assert find_classes(labels) == [name, "z"]
    assert encode_labels(labels, [name, "z"]) == [0, 0, 0, 1]
    assert f"{variant!r} as {name!r}" in caplog.text


def test_declared_classes_are_never_merged(caplog):
    labels = pd.Series(pd.Categorical(["polish", "Polish"], ["polish", "Polish"]))
    assert encode_labels(labels, find_classes(labels)) == [0, 1]
    assert not caplog.text


def test_model_trained_on_merged_spellings_still_matches_them(caplog):
    assert encode_labels(pd.Series(["MW", "mW", "kW"]), ["kW", "MW"]) == [1, 1, 0]
    assert "'mW' as 'MW'" in caplog.text


def test_label_that_matches_several_classes_is_rejected():
    with pytest.raises(ValueError, match="row 2 has the label 'mw'"):
        encode_labels(pd.Series(["MW", "mw"]), ["MW", "mW"])


@pytest.mark.parametrize("task", ["classification", "multi-label", "tokens"])
def test_case_sensitive_classes_are_trained_and_evaluated(make_train_command, tmp_path, task):
    data, model = tmp_path / "rows.csv", tmp_path / "model"
    data.write_text("text,label\n" + "good,MW\nbad,mW\nbad,mW\nfilm,kW\n" * 5)
    run_command(*make_train_command(model, "--task", task, "--max_steps", 1, data=data))
    per_class = json.loads(run_command("evaluate", model, data))["per_class"]
    assert {name: scores["support"] for name, scores in per_class.items()} == {"kW": 5, "MW": 5, "mW": 10}
