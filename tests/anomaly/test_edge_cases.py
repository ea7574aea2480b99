"""Tests of valid edge cases in columns and batches."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from wiener_bert import AnomalyDetector


def make_table(count=60, **columns):
    return pd.DataFrame({"size": np.random.default_rng(0).normal(50, 5, count), **columns})


def fit_detector(rows, **settings):
    return AnomalyDetector(steps=1, **settings).fit(rows)


@pytest.mark.parametrize("missing_value", ["", " ", "n/a"])
def test_column_of_missing_values_has_identifier_role(missing_value):
    assert fit_detector(make_table(note=missing_value)).roles_["note"] == "identifier"


def test_negative_zero_is_category_zero():
    detector = fit_detector(make_table(code=[0.0, 1.0] * 30))
    new = pd.DataFrame({"size": 50.0, "code": [-0.0, 0.0]})
    assert (detector.decision_function(new) == detector.decision_function(new[1:])).all()


def test_sparse_and_dense_columns_have_equal_scores():
    rows = make_table(count=60, items=np.arange(60) % 7)
    assert (
        fit_detector(rows.astype({"items": "Sparse[int]"})).decision_scores_ == fit_detector(rows).decision_scores_
    ).all()


def test_reasons_format_durations_and_times():
    minutes = pd.to_timedelta(np.arange(60) * 7 % 60, "min")
    rows = make_table(wait=minutes + pd.Timedelta(hours=3), seen=pd.Timestamp("2024-03-01 09:00") + minutes)
    rows.loc[0, "wait"], rows.loc[1, "seen"] = pd.Timedelta(days=9), pd.Timestamp("2024-03-01 23:00")
    wait, seen = (reasons[0] for reasons in fit_detector(rows).reasons(rows[:2]))
    assert wait.startswith("wait is 9 days")
    assert wait.endswith(" hours")
    assert "between 2024-03-01 09:0" in seen


def test_rare_group_scoring_requires_features():
    with pytest.raises(ValueError, match="needs a measurement"):
        fit_detector(pd.DataFrame({"kind": list("aabbccddeeff")}), scoring="rare_group")


def test_positional_roles_are_saved(tmp_path):
    fit_detector(make_table(kind=[1, 2] * 30).to_numpy(), roles={np.int64(1): "category"}).save_pretrained(tmp_path)
    assert AnomalyDetector.from_pretrained(tmp_path).roles == {"1": "category"}


def test_column_options_are_rejected_for_directory(detect, tmp_path):
    for option in (["--ignore", "drafts"], ["--role", "size=category"]):
        assert "images have none" in detect(tmp_path, *option, status=1).err


def test_format_1_reason_names_pixel_position():
    detector = AnomalyDetector.from_pretrained(Path(__file__).parents[1] / "fixtures" / "detector-images-v1")
    assert detector.reasons(np.eye(4)[None] * 16)[0][0].startswith("pixel (")


def test_sign_error_is_attributed_to_its_factor():
    rows = make_table(200, items=np.arange(200) % 7 + 1)[["items", "size"]]
    rows["total"] = rows["items"] * rows["size"]
    detector = fit_detector(rows)
    assert (detector.explain(rows[:5].assign(size=-rows["size"][:5])).idxmax(axis=1) == "size").all()


def test_frequent_category_has_no_reason():
    rows = pd.DataFrame({"kind": ["bolt", "nut"] * 30, "maker": "Acme"})
    assert fit_detector(rows).reasons(rows[:1]) == [[]]
