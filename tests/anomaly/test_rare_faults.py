"""Rare faults are flagged, attributed to the right column, and explained."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wiener_bert import AnomalyDetector
from wiener_bert.anomaly.columns.roles import infer_roles
from wiener_bert.anomaly.formatting import format_rounded
from wiener_bert.anomaly.inputs import infer_value_formats
from wiener_bert.anomaly.threshold import calibrate_threshold, compute_max_threshold


def make_orders(count=600, seed=0):
    generator = np.random.default_rng(seed)
    quantity, price = generator.integers(1, 20, count), generator.uniform(10, 60, count).round(2)
    start = pd.Timestamp("2024") + pd.to_timedelta(generator.integers(0, 8000, count), "h")
    shop, shipping = generator.integers(0, 8, count), generator.uniform(3, 30, count).round(2)
    columns = {
        "order_id": np.arange(count),
        "customer": [f"firm {generator.integers(5000)}" for _ in range(count)],
        "region": generator.choice(["north", "south", "east", "west"], count),
        "shop": np.array(list("ABCDEFGH"))[shop],
        "manager": np.array(["Ada", "Bo", "Cy", "Di"])[shop // 2],
        "quantity": quantity,
        "price": price,
        "total": (quantity * price).round(2),
        "shipping": shipping,
        "due": (quantity * price + shipping).round(2),
        "start": start,
        "end": start + pd.to_timedelta(generator.integers(1, 100, count), "h"),
    }
    return pd.DataFrame(columns).astype({"quantity": float})


def change_manager(row):
    return {"manager": "Ada" if row["manager"] != "Ada" else "Di"}


def reduce_total(row):
    return {"total": round(0.7 * row["total"], 2), "due": round(0.7 * row["total"] + row["shipping"], 2)}


# Each fault is injected into a separate row. Each value is (row update function, valid attributed columns, regex of the
# first reason).
FAULTS = {
    "product": (reduce_total, {"total"}, "total is 70% of quantity x price"),
    "sum": (lambda row: {"due": row["due"] + 40}, {"due"}, r"due is [\d.]+, but total \+ shipping is [\d.,]+"),
    "unit": (lambda row: {"price": 100 * row["price"]}, {"price"}, r"price is \d+.*"),
    "zero": (lambda row: {"price": 0}, {"price"}, "price is 0, .*"),
    "typo": (
        lambda row: {"region": "nroth"},
        {"region"},
        r"region `nroth` is a variant of `north`, which occurs \d+ times",
    ),
    "the same typo": (lambda row: {"region": "NROTH "}, {"region"}, r"region `NROTH ` is a variant of `north`, .*"),
    "missing": (lambda row: {"shop": None}, {"shop"}, "shop is missing, but present in 99.8% of rows"),
    "order": (lambda row: {"end": row["start"] - pd.Timedelta(days=3)}, {"end"}, "end is 3 days before start, .*"),
    "year": (
        lambda row: {"start": row["start"].replace(year=2021)},
        {"start"},
        "end is 3 years after start, and usually within .*",
    ),
    "mismatch": (
        change_manager,
        {"manager"},
        r"manager is `\w+`, but `\w+` in \d+ of the \d+ non-missing rows whose shop is `\w`",
    ),
}
ROWS = {name: 20 + 50 * index for index, name in enumerate(FAULTS)}
DUPLICATE_ROWS = [3, 4]


@pytest.fixture(scope="module")
def dirty():
    frame = make_orders()
    for name, (change, _, _) in FAULTS.items():
        for column, value in change(frame.loc[ROWS[name]]).items():
            frame.loc[ROWS[name], column] = value
    frame.iloc[DUPLICATE_ROWS[1]] = frame.iloc[DUPLICATE_ROWS[0]]
    return frame


@pytest.fixture(scope="module")
def detector(dirty):
    return AnomalyDetector().fit(dirty)


@pytest.mark.parametrize("name", FAULTS)
def test_fault_ranks_high_with_its_column_and_reason(name, dirty, detector):
    (_, columns, reason), row = FAULTS[name], dirty.iloc[[ROWS[name]]]
    assert (detector.decision_scores_ >= detector.decision_scores_[ROWS[name]]).sum() <= 15
    assert detector.explain(row).iloc[0].idxmax() in columns
    assert re.fullmatch(reason, detector.reasons(row)[0][0])


def test_every_seed_flags_rule_violations_with_few_false_positives(dirty, detector):
    certain = {*ROWS.values(), *DUPLICATE_ROWS}
    for labels in (detector.labels_, AnomalyDetector(random_state=3).fit_predict(dirty)):
        flagged = set(np.flatnonzero(labels))
        assert certain <= flagged
        assert len(flagged - certain) <= 2


def test_autoencoder_finds_violation_of_nonlinear_relation():
    rows = np.random.default_rng(0).normal(size=(2000, 6))
    curve = np.sin(2 * rows[:, 0])
    is_broken = (np.arange(2000) % 100 == 0) & (np.abs(curve) > 0.7)
    rows[:, 1] = np.where(is_broken, -curve, curve) + 0.05 * rows[:, 1]
    detector = AnomalyDetector().fit(rows)
    assert detector.labels_[is_broken].mean() > 0.7
    assert all("the rest of the row suggests" in reasons[0] for reasons in detector.reasons(rows[is_broken]))


@pytest.mark.parametrize("fraction", [0.04, 0.08])
def test_infrequent_discount_is_not_flagged(fraction):
    rows = make_orders(1000)[["quantity", "price"]].assign(
        discount=5.0 * (np.random.default_rng(1).random(1000) < fraction)
    )
    assert AnomalyDetector(steps=2).fit_predict(rows).mean() <= 0.02


def test_clean_file_has_no_high_score():
    assert AnomalyDetector().fit(make_orders(seed=1)).decision_scores_.max() < 1.5


def test_duplicates_of_training_file_are_saved(dirty, detector, tmp_path):
    detector.save_pretrained(tmp_path)
    loaded = AnomalyDetector.from_pretrained(tmp_path)
    assert loaded.reasons(dirty[3:4]) == [["this record occurs twice"]]
    assert [loaded.decision_function(dirty[row : row + 1])[0] for row in ROWS.values()] == detector.decision_scores_[
        list(ROWS.values())
    ].tolist()


def test_new_rows_are_not_compared_with_each_other(detector):
    new = make_orders(30, seed=2)
    assert (detector.decision_function(pd.concat([new, new]))[30:] == detector.decision_function(new)).all()


def test_unseen_category_scores_lower_in_long_tailed_column():
    generator = np.random.default_rng(0)
    words = np.array(["".join(generator.choice(list("abcdefghijklmnop"), 8)) for _ in range(300)])
    rows = pd.DataFrame(
        {"town": words[generator.zipf(1.4, 1000) % 300], "kind": words[generator.integers(0, 60, 1000)]}
    )
    scores = (
        AnomalyDetector(steps=1)
        .fit(rows.assign(size=1.5))
        .explain(pd.DataFrame({"town": ["zzzzzz"], "kind": ["zzzzzz"], "size": 1.5}))
    )
    assert scores["town"][0] < 1.2 < scores["kind"][0]


def test_frequent_word_in_numeric_column_is_missing_value_and_rare_word_is_flagged():
    scores = [f"{value}%" for value in np.random.default_rng(0).integers(50, 100, 200)]
    rows = pd.DataFrame({"score": [*scores, *["unknown"] * 40, "9x%"]})
    detector = AnomalyDetector(steps=1).fit(rows)
    assert np.flatnonzero(detector.labels_).tolist() == [240]
    assert detector.reasons(rows[240:]) == [["score `9x%` has the format `9x%`, but 99.5% of the cells have `9%`"]]


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        ("x", GENERATOR.normal(size=200), "measurement"),
        ("budget", GENERATOR.integers(10**6, 10**8, 200), "measurement"),
        ("age", np.sort(GENERATOR.normal(40, 10, 200).round()), "measurement"),
        ("hours_per_week", GENERATOR.integers(10, 60, 200), "measurement"),
        ("amount", [f"${value:,.2f}" for value in GENERATOR.uniform(1, 5000, 200)], "measurement"),
        ("x", np.arange(200) + 500, "running"),
        ("x", GENERATOR.permutation(200), "running"),
        ("x", 20240300 + GENERATOR.integers(1, 29, 200), "running"),
        ("created_at", GENERATOR.uniform(1.7e9, 1.71e9, 200), "running"),
        ("sales_last_year", GENERATOR.integers(0, 50, 200), "measurement"),
        ("Year", np.repeat([2022, 2023], 100), "running"),
        ("x", pd.date_range("2024", periods=200).strftime("%d.%m.%Y"), "running"),
        ("accountNumber", GENERATOR.choice([184287, 582328, 662263], 200), "category"),
        ("x", GENERATOR.choice(["007", "012"], 200), "category"),
        ("x", np.repeat(["east", "north", "south", "west"], 50), "category"),
        ("x", GENERATOR.choice([f"one of several long phrases, {word}" for word in "abc"], 200), "category"),
        ("phone", GENERATOR.integers(10**9, 10**10, 200), "identifier"),
        ("x", [f"firm {value}" for value in GENERATOR.integers(0, 2000, 200)], "identifier"),
        ("x", [f"SO-{row // 4}" for row in range(200)], "identifier"),
        ("x", [f"{hour}:{minute:02} pm" for hour, minute in GENERATOR.integers(1, [12, 60], (200, 2))], "measurement"),
        ("x", [f"my parcel {row} has not come" for row in range(200)], "text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_role_depends_only_on_values(name, cells, role):
    frame = pd.DataFrame({name: cells, "other": np.random.default_rng(0).normal(size=200)})
    for variant in (
        frame,
        frame.sample(frac=1, random_state=0),
        frame.sort_values(name).set_axis(["列", "other"], axis=1),
    ):
        assert infer_roles(variant, infer_value_formats(variant, None), {})[variant.columns[0]] == role


@pytest.mark.parametrize("count", [200, 500, 5000])
def test_false_alarm_rate_rarely_exceeds_twice_the_target(count):
    samples = np.sort(np.random.default_rng(0).random((400, count)), 1)
    rates = np.array([1 - calibrate_threshold(sample, 0.01) for sample in samples])
    assert 0.003 < rates.mean() <= 0.0105
    assert (rates > 0.02).mean() < 0.05


@settings(derandomize=True)
@given(st.floats(1, 1e9), st.floats(1e-6, 10))
def test_format_rounded_distinguishes_close_numbers(value, fraction):
    expected = value * (1 + fraction)
    assert abs(float(format_rounded(expected, value).replace(",", "")) - expected) <= (expected - value) / 9


def test_gross_outliers_lower_threshold_only_if_separated():
    scores = np.concatenate([np.linspace(0, 1.1, 270), np.linspace(1.4, 1.7, 30)])
    assert 1.1 < compute_max_threshold(scores, scores > 1.2) < 1.4
    long_tail = np.concatenate([np.linspace(0, 1.39, 270), scores[270:]])
    assert compute_max_threshold(long_tail, long_tail > 1.395) > long_tail.max()
