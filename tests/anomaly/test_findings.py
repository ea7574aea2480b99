"""Tests of cell-level findings: issue types and suggestions, at low and high fault rates."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from wiener_bert import AnomalyDetector
from wiener_bert.anomaly.checks.determinants import group_targets
from wiener_bert.anomaly.findings import FINDING_COLUMNS
from wiener_bert.anomaly.rules.units import find_second_unit

TABLES_DIRECTORY = Path(__file__).parent / "tables"
CITIES = ["Zürich", "São Paulo", "Málaga", "New York", "Kraków", "Le Havre"]
STATISTICAL_ISSUES = ["outlier", "unusual_combination", "rare_value"]


def make_orders(count=600, seed=0):
    """Return a clean table, as text."""
    generator = np.random.default_rng(seed)
    quantity, price = generator.integers(1, 30, count), generator.uniform(5, 90, count).round(2)
    shop, start = (
        generator.integers(0, 24, count),
        pd.Timestamp("2023") + pd.to_timedelta(generator.integers(0, 700, count), "D"),
    )
    columns = {
        "invoice": [f"INV-{number:05}" for number in generator.permutation(count)],
        "email": [f"{generator.choice(['ann', 'b.lee', 'cy_o'])}{number}@example.com" for number in range(count)],
        "shop": [f"S{number:03}" for number in shop],
        "city": np.array(CITIES)[shop % 6],
        "channel": generator.choice(["Mail order", "Telephone", "Web shop"], count),
        "quantity": quantity,
        "price": price,
        "total": (quantity * price).round(2),
        "weight": generator.lognormal(1, 0.5, count).round(2),
        "volume": [f"{number} ml" for number in generator.integers(100, 900, count)],
        "start": start.strftime("%Y-%m-%d"),
        "end": (start + pd.to_timedelta(generator.integers(1, 20, count), "D")).strftime("%Y-%m-%d"),
    }
    return pd.DataFrame(columns).map(lambda cell: f"{cell:.12g}" if isinstance(cell, float) else str(cell))


def find_issues(frame, **settings):
    return AnomalyDetector(steps=2, **settings).fit(frame).find_issues(frame)


def read_fixture_table(name):
    return pd.read_csv(TABLES_DIRECTORY / f"{name}.csv", dtype=str, keep_default_na=False)


def get_next_city(city):
    return CITIES[(CITIES.index(city) + 1) % 6]


# Each value is (column, cell corruption function, expected issue type, whether the original value is suggested).
FAULTS = {
    "unit": ("weight", lambda cell: f"{float(cell) * 1000:g}", "mixed_unit", True),
    "unit suffix": ("volume", lambda cell: f"{int(cell[:-3]) / 1000:g} l", "mixed_format", True),
    "currency": ("price", "${}".format, "mixed_format", True),
    "decimal comma": ("weight", lambda cell: cell.replace(".", ","), "mixed_format", True),
    "date": ("start", lambda cell: pd.Timestamp(cell).strftime("%d %b %Y"), "mixed_format", True),
    "case": ("channel", str.upper, "spelling_variant", True),
    "transposition": ("channel", lambda cell: cell[:-2] + cell[:-3:-1], "spelling_variant", True),
    "mojibake": ("city", lambda cell: cell.encode().decode("cp1252"), "damaged_encoding", True),
    "key separator": ("invoice", lambda cell: cell.replace("-", "").lower(), "invalid_value", True),
    "truncated key": ("invoice", lambda cell: cell[:-1], "invalid_value", False),
    "email": ("email", lambda cell: cell.replace("@", " at "), "invalid_value", False),
    "dependency": ("city", get_next_city, "broken_dependency", True),
    "missing dependent": ("city", lambda _: "", "broken_dependency", True),
    "sentinel": ("weight", lambda _: "-999", "missing_marker", False),
    "invalid date": ("end", lambda _: "2024-19-45", "invalid_value", False),
    "formula": ("total", lambda cell: f"{float(cell) * 0.8:.2f}", "broken_formula", False),
}


@pytest.mark.parametrize("rate", [0.02, 0.25])
@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow(step=3)
def test_fault_is_found_at_any_frequency(name, rate):
    (column, corrupt, issue_type, is_suggested), clean = FAULTS[name], make_orders()
    is_selected = np.random.default_rng(1).random(len(clean)) < rate
    dirty = clean.assign(**{column: clean[column].mask(is_selected, clean[column].map(corrupt))})
    issues = find_issues(dirty)
    own = issues[(issues["column"] == column) & (issues["issue_type"] == issue_type)]
    expected = set(np.flatnonzero(dirty[column] != clean[column]))
    assert 2 * len(expected & set(own["row"])) / (len(expected) + len(own)) > 0.9
    assert len(issues) - len(own) <= 0.03 * len(clean)
    assert (own["value"] == dirty[column][own["row"]].to_numpy()).all()
    if is_suggested:
        suggested = own.dropna(subset="suggested_value")
        assert len(suggested) > 0.7 * len(own)
        assert (suggested["suggested_value"] == clean[column][suggested["row"]].to_numpy()).all()


@pytest.mark.parametrize("step", [50, 4])
def test_duplicate_keys_are_reported_after_first_occurrence(step):
    orders = make_orders()
    orders.loc[1::step, "invoice"] = orders["invoice"][::step].to_numpy()
    issues = find_issues(orders)
    assert issues.loc[issues["issue_type"] == "duplicate_key", "row"].tolist() == list(range(1, 600, step))


def test_frequent_reversed_dates_are_found():
    orders = make_orders()
    orders.loc[::8, ["start", "end"]] = orders.loc[::8, ["end", "start"]].to_numpy()
    issues = find_issues(orders)
    assert issues.loc[issues["issue_type"] == "wrong_order", "row"].tolist() == list(range(0, 600, 8))


def test_frequent_fault_does_not_mask_rare_fault():
    orders = make_orders()
    orders.loc[::3, "channel"] = orders["channel"].str.lower()
    orders.loc[3, "weight"] = "30"
    issues = find_issues(orders)
    assert issues.loc[issues["score"].idxmax(), ["row", "column"]].tolist() == [3, "weight"]
    assert issues.loc[issues["row"] == 3, "issue_type"].tolist() in (
        ["spelling_variant", kind] for kind in STATISTICAL_ISSUES
    )


def test_clean_table_with_associations_has_no_systematic_finding():
    orders, generator = make_orders(1500), np.random.default_rng(2)
    shop = orders["shop"].str[1:].astype(int)
    orders["payment"] = np.where(generator.random(1500) < shop / 23, "card", "cash")
    orders["till"] = orders["shop"] + generator.choice(["-left", "-right"], 1500, p=[0.7, 0.3])
    orders["customer"] = [f"C-{number}" for number in generator.integers(1000, 9000, 1500)]
    orders["delivery"] = [f"D-{1000 + row * 3 // 4}" for row in range(1500)]
    orders["district"] = generator.choice(
        ["Port East", "Port West", "East Gate", "West Gate"], 1500, p=[0.6, 0.03, 0.2, 0.17]
    )
    issues = find_issues(orders)
    assert list(issues) == FINDING_COLUMNS
    assert issues["issue_type"].isin(STATISTICAL_ISSUES).all()
    assert issues["row"].nunique() <= 0.015 * len(orders)


def test_valid_infrequent_values_get_no_suggestion():
    generator, days = np.random.default_rng(0), pd.date_range("2024", periods=600, freq="13h", tz="Europe/London")
    products, amounts = generator.integers(0, 20, 600), generator.uniform(10, 900, 600).round(2).astype(str)

    def draw_values(*values):
        return generator.choice(values, 600, p=[0.92, 0.05, 0.03])

    columns = {
        "status": draw_values("Employed", "Unemployed", "Retired"),
        "plan": draw_values("Plan A", "Plan B", "Custom"),
        "country": draw_values("Australia", "Austria", "Chile"),
        "amount": np.char.add(draw_values("$", "£", "$"), amounts),
        "balance": np.char.add(amounts[::-1], draw_values(" DR", " CR", " DR")),
        "sku": [f"AB-{row:04}{suffix}" for row, suffix in enumerate(draw_values("", "-XL", ""))],
        "time": [day.isoformat().replace("+00:00", "Z") for day in days],
        "product": [f"P{product:02}" for product in products],
        "price": (products + 4.99) * np.where(np.arange(600) < 480, 1, 1.1),
    }
    issues = find_issues(pd.DataFrame(columns))
    assert issues["suggested_value"].isna().all()
    assert set(issues.loc[~issues["issue_type"].isin(STATISTICAL_ISSUES), "column"]) == {"amount", "balance"}


def test_text_among_typed_cells_is_reported():
    frame = pd.DataFrame(
        {"amount": np.arange(100) % 17 + 40.5, "day": pd.date_range("2024", periods=100)}, dtype=object
    )
    frame.loc[5, "amount"], frame.loc[84, "day"] = "$45.5", "25/03/2024"
    issues = find_issues(frame).query("issue_type == 'mixed_format'")
    assert issues["suggested_value"].tolist() == ["45.5", "2024-03-25 00:00:00"]


def test_missing_marker_is_reported_only_if_table_has_empty_cells():
    orders = make_orders()
    orders.loc[::4, "weight"] = "N/A"
    assert "missing_marker" not in set(find_issues(orders)["issue_type"])
    orders.loc[::5, "volume"] = ""
    assert find_issues(orders).query("issue_type == 'missing_marker'")["suggested_value"].tolist() == [""] * 150


def test_unit_without_majority_spelling_is_suggested_as_plain_number():
    orders = make_orders()
    numbers = orders["volume"].str[:-3]
    orders["volume"] = numbers + np.random.default_rng(0).choice([" ml", " ML.", " millilitres"], 600)
    assert find_issues(orders).query("column == 'volume'")["suggested_value"].tolist() == numbers.tolist()


def test_assume_clean_accepts_spellings_and_formats_of_training_rows():
    orders = make_orders()
    orders.loc[::4, "channel"], orders.loc[::5, "price"] = orders["channel"].str.upper(), "$" + orders["price"]
    assert find_issues(orders, assume_clean=True)["issue_type"].isin(STATISTICAL_ISSUES).all()


def test_autoencoder_suggests_category_that_measurement_implies():
    height = np.random.default_rng(0).normal(170, 10, 2000)
    frame = pd.DataFrame({"height": height, "size": np.where(height > 170, "large", "small")})
    new = pd.DataFrame({"height": [185.0, 155.0], "size": ["small", None]})
    issues = AnomalyDetector().fit(frame).find_issues(new.assign(size=["unheard of", None]))
    assert issues.query("column == 'size'")["suggested_value"].tolist() == ["large", "small"]


def test_findings_survive_saving_and_do_not_depend_on_other_rows(tmp_path):
    dirty = make_orders()
    for offset, (column, corrupt, *_) in enumerate(FAULTS.values()):
        dirty.loc[offset::20, column] = dirty[column][offset::20].map(corrupt)
    detector = AnomalyDetector(steps=2).fit(dirty)
    detector.save_pretrained(tmp_path)
    loaded = AnomalyDetector.from_pretrained(tmp_path)
    pd.testing.assert_frame_equal(loaded.find_issues(dirty), detector.find_issues(dirty))
    assert [loaded.decision_function(dirty[row : row + 1])[0] for row in range(16)] == detector.decision_scores_[
        :16
    ].tolist()


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("case_and_space_variants", "supplier", {101, 201, 301}),
        ("case_single_letter", "gender", {101}),
        ("month_names", "month", {51, 151, 251, 301}),
        ("identifier_format", "email", {11, 21}),
        ("identifier_format", "invoice", {31, 41}),
        ("encoding_damage", "name", {11, 21, 31}),
        ("low_unit_error", "altitude", set(range(1, 11))),
    ],
)
@pytest.mark.slow(step=2)
def test_rare_faults_are_found_in_their_rows(name, column, expected):
    issues = find_issues(read_fixture_table(name))
    assert set(issues.loc[issues["column"] == column, "row"] + 1) == expected


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("mixed_percent", "rate", {"mixed_format": 100}),
        ("frequent_variants", "contract_type", {"spelling_variant": 185}),
        ("dependency_sorted", "departure", {"broken_dependency": 6}),
        ("dependency_shuffled", "departure", {"broken_dependency": 6}),
        ("dependency_15_percent", "departure", {"broken_dependency": 90}),
        ("mixed_date_formats", "event_date", {"mixed_format": 239, "invalid_value": 2}),
        ("valid_short_code", "language", {}),
    ],
)
@pytest.mark.slow(step=2)
def test_systematic_faults_are_counted(name, column, expected):
    issues = find_issues(read_fixture_table(name)).query("issue_type not in @STATISTICAL_ISSUES")
    assert issues.loc[issues["column"] == column, "issue_type"].value_counts().to_dict() == expected


def test_outlier_reason_reports_inlier_range():
    frame = read_fixture_table("wrong_unit_reason")
    reason = find_issues(frame).query("column == 'amount'")["reason"].iloc[0]
    low, high = (float(text.replace(",", "")) for text in reason.rpartition("between ")[2].split(" and "))
    assert 0.9 < frame["amount"].astype(float).between(low, high).mean() < 0.99


@pytest.mark.parametrize("seed", range(5))
def test_grouping_equals_pandas(seed):
    generator = np.random.default_rng(seed)
    sources, targets = np.where(generator.random((2, 200)) < 0.1, np.nan, generator.integers(0, [[30], [3]], (2, 200)))
    groups = group_targets(sources, targets)
    for index, (key, values) in enumerate(pd.Series(targets).dropna().groupby(pd.Series(sources))):
        counts = [*values.value_counts(), 0]
        assert [field[index] for field in groups[2:]] == [*counts[:2], len(values), counts[0] == counts[1]]
        assert (groups.keys[index], (values == groups.modes[index]).sum()) == (key, counts[0])


@pytest.mark.parametrize("seed", range(5))
def test_second_unit_is_not_found_in_heavy_tails_or_unequal_clusters(seed):
    generator = np.random.default_rng(seed)
    clusters = np.concatenate([generator.normal(5, 0.1, 700), generator.lognormal(6, 0.8, 300)])
    for numbers in (
        generator.lognormal(0, 2.5, 1000),
        generator.pareto(0.8, 1000),
        generator.normal(size=1000),
        *generator.uniform(5, 90, (20, 300)),
        clusters,
    ):
        assert find_second_unit(numbers) is None
    heights = generator.normal(170, 9, 1000) / np.where(np.arange(1000) % 5, 1, 2.54)
    assert find_second_unit(heights)[0] == pytest.approx(1 / 2.54)


@pytest.mark.parametrize(
    ("majority", "minority", "scale", "expected_factor"),
    [
        ("{} Mbps", "{} Gbps", 0.01, None),
        ("{} mW", "{} MW", 1, None),
        ("{} Mb", "{} MB", 1, None),
        ("¥{}", "${}", 0.01, None),
        ("{} Mbps", "{} Gbps", 0.001, 1000),
        ("{} kg", "{} KG", 1, 1),
    ],
)
@pytest.mark.slow(step=2)
def test_suggested_unit_preserves_the_quantity(majority, minority, scale, expected_factor):
    numbers = np.random.default_rng(0).integers(100, 900, 160)
    cells = [majority.format(x) if row % 8 else minority.format(f"{x * scale:g}") for row, x in enumerate(numbers)]
    issues = find_issues(pd.DataFrame({"size": cells, "other": numbers[::-1]})).query("issue_type == 'mixed_format'")
    assert issues["row"].tolist() == list(range(0, 160, 8))
    assert issues["suggested_value"].tolist() == [expected_factor and majority.format(x) for x in numbers[::8]]


@pytest.mark.parametrize("template", ["${}", "-${}", "{} €", "{} MW"])
def test_rescaled_suggestion_keeps_the_currency_or_unit(template):
    numbers = np.random.default_rng(0).integers(100, 900, 160)
    cells = [template.format(x if row % 8 else x * 1000) for row, x in enumerate(numbers)]
    issues = find_issues(pd.DataFrame({"size": cells, "other": numbers[::-1]})).query("issue_type == 'mixed_unit'")
    assert issues["suggested_value"].tolist() == [template.format(x) for x in numbers[::8]]


def test_spellings_of_one_unit_without_a_majority_are_removed():
    numbers = np.random.default_rng(0).integers(8, 30, 160)
    cells = [f"{x} {['oz', 'oz.', 'ounce', 'oz. Twist-Off'][row % 4]}" for row, x in enumerate(numbers)]
    issues = find_issues(pd.DataFrame({"size": cells, "other": numbers[::-1]})).query("issue_type == 'mixed_format'")
    assert issues["suggested_value"].tolist() == list(map(str, numbers))


def test_different_currencies_without_a_majority_are_not_removed():
    numbers = np.random.default_rng(0).integers(1, 900, 150)
    cells = [f"{'$€£'[row % 3]}{number}" for row, number in enumerate(numbers)]
    issues = find_issues(pd.DataFrame({"amount": cells, "other": numbers[::-1]}))
    assert (issues["issue_type"] == "mixed_format").sum() == 100
    assert issues["suggested_value"].isna().all()


@pytest.mark.parametrize(
    ("column", "factor", "issue_type"), [("total", 0.9, "broken_formula"), ("weight", 1000, "mixed_unit")]
)
def test_finding_that_a_category_explains_has_no_suggestion_and_can_be_accepted(column, factor, issue_type):
    orders = make_orders(300).assign(offer=["bulk", *["none"] * 9] * 30)
    orders.loc[::10, column] = (orders[column].astype(float) * factor).map("{:.2f}".format)
    orders.loc[7, column] = f"{float(orders.at[7, column]) * factor:.2f}"
    detector = AnomalyDetector(steps=2).fit(orders)
    issues = detector.find_issues(orders).query("issue_type == @issue_type")
    assert issues.dropna(subset="suggested_value")["row"].tolist() == [7]
    assert issues["reason"].str.contains("where offer is `bulk`").sum() == 30
    detector.accept_issues(issues[issues["row"] != 7])
    assert detector.find_issues(orders).query("issue_type == @issue_type")["row"].tolist() == [7]


def test_frequent_name_with_a_further_last_letter_is_not_a_typo():
    names = ["Daniel"] * 60 + ["Daniela"] * 24 + ["Peter"] * 40 + ["Sabine"] * 36
    issues = find_issues(pd.DataFrame({"name": names, "age": np.random.default_rng(0).normal(50, 5, 160)}))
    assert "spelling_variant" not in set(issues["issue_type"])


def test_time_objects_are_measurements():
    times = pd.to_datetime(np.random.default_rng(0).normal(43_200, 3600, 100), unit="s").time
    times[4] = datetime.time(1, 5)
    detector = AnomalyDetector(steps=2).fit(pd.DataFrame({"time": times}))
    assert (detector.roles_, detector.decision_scores_.argmax()) == ({"time": "measurement"}, 4)
