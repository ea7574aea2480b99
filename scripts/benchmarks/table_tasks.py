"""Anomaly-detection tasks on tables: ADBench's, data-entry errors injected into real files, and synthetic data."""

import html
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from anomaly_tasks import Task

TUNING_TABLES = (
    "fault",
    "letter",
    "Pima",
    "SpamBase",
    "cardio",
    "glass",
    "magic.gamma",
    "musk",
    "optdigits",
    "vertebral",
    "wine",
)
SAMPLE_ROW_COUNT, INJECTION_ROW_COUNT, TOP_K = 2000, 1000, 25


def load_adbench_tasks(path: Path) -> tuple[Task, Task]:
    """Return two tasks on up to 2,000 rows: one trains on all rows, and the other on half of the normal rows."""
    with np.load(path) as file:
        rows, is_anomaly = file["X"].astype(np.float32), file["y"].astype(bool)
    if len(rows) > SAMPLE_ROW_COUNT:
        order = np.random.RandomState(0).permutation(len(rows))
        kept_indices = order[:SAMPLE_ROW_COUNT]
        if is_anomaly[kept_indices].sum() < 10:
            kept_indices = np.concatenate(
                [order[~is_anomaly[order]][: SAMPLE_ROW_COUNT - 10], order[is_anomaly[order]][:10]]
            )
        rows, is_anomaly = rows[kept_indices], is_anomaly[kept_indices]
    train, held_out = np.array_split(np.random.RandomState(0).permutation(np.flatnonzero(~is_anomaly)), 2)
    test, name = np.concatenate([held_out, np.flatnonzero(is_anomaly)]), path.stem.partition("_")[2]
    return Task(name, rows, rows, is_anomaly), Task(name, rows[train], rows[test], is_anomaly[test])


@dataclass(frozen=True)
class TableSpec:
    """The target columns of each error type. A type that is undetectable in the table is omitted."""

    file: str
    unit: str
    typo: str
    swap: tuple[str, str]
    zero: str
    missing: str
    derived: str
    dependent: str  # A categorical column that the other columns determine.
    ordered: tuple[str, str] | None = None
    dates: tuple[str, ...] = ()

    def read_frame(self, directory: Path) -> pd.DataFrame:
        """Read `file`, and unescape the HTML entities in film titles, which would count as false alarms."""
        frame = pd.read_csv(directory / self.file, parse_dates=list(self.dates))
        return frame.assign(title=frame["title"].map(html.unescape)) if "title" in frame else frame


TIMES = ("pickup", "dropoff")
HUMIDITY, TEMPERATURE = "Rel Hum (%)", "Temp (C)"
TABLES = [
    TableSpec("taxis.csv", "distance", "pickup_borough", ("fare", "tolls"), "fare", "total", "total",
              "dropoff_borough", TIMES, TIMES),
    TableSpec("sales.csv", "unit price", "name", ("unit price", "ext price"), "unit price", "quantity", "ext price",
              "name", dates=("date",)),
    TableSpec("weather.csv", "Stn Press (kPa)", "Weather", (HUMIDITY, "Visibility (km)"), HUMIDITY, TEMPERATURE,
              HUMIDITY, "Weather", ("Dew Point Temp (C)", TEMPERATURE), ("Date/Time",)),
    # Held out: no setting was tuned on this table.
    TableSpec("films.csv", "budget", "clean_test", ("budget", "intgross"), "domgross", "budget", "budget_2013$",
              "binary", ("domgross", "intgross")),
]  # fmt: skip
WRONG_CATEGORY = "Another valid category"


class InjectedError(NamedTuple):
    kind: str
    row: int
    columns: list[str]  # The columns that count as a correct attribution.


def inject_errors(table: TableSpec, directory: Path, seed: int) -> tuple[pd.DataFrame, list[InjectedError]]:
    """Return up to 1,000 complete rows and their injected errors, about ten. `WRONG_CATEGORY` is scored separately."""
    generator = np.random.default_rng(seed)
    frame = table.read_frame(directory).dropna()
    frame = frame.sample(min(INJECTION_ROW_COUNT, len(frame)), random_state=seed).sort_index().reset_index(drop=True)
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("number"), float))
    rows: Iterator[int] = iter(generator.permutation(np.arange(1, len(frame))).tolist())
    errors = []

    def inject_error(
        kind: str, columns: list[str], corrupt: Callable[..., object], is_detectable: Callable[..., bool]
    ) -> None:
        row = next(row for row in rows if is_detectable(*frame.loc[row, columns]))
        frame.loc[row, columns] = corrupt(*frame.loc[row, columns])
        errors.append(InjectedError(kind, row, columns))

    inject_error("Wrong unit", [table.unit], lambda x: 100 * x, lambda x: x > 0)
    inject_error(
        "Swapped cells", list(table.swap), lambda a, b: [b, a], lambda a, b: abs(a - b) > 0.3 * max(abs(a), abs(b))
    )
    inject_error("Missing value", [table.missing], lambda _: np.nan, lambda _: True)
    for _ in range(3):
        inject_error("Zero for missing", [table.zero], lambda _: 0.0, lambda x: x > 0)
    inject_error("Typo", [table.typo], lambda s: s[0] + s[2] + s[1] + s[3:], lambda s: len(s) > 3 and s[1] != s[2])
    inject_error("30% off", [table.derived], lambda x: round(0.7 * x, 2), lambda x: x > 0)
    if table.ordered:
        inject_error("Wrong order", list(table.ordered), lambda a, b: [b, a], lambda a, b: a < b)
    row = next(rows)
    frame.iloc[row] = frame.iloc[row - 1]
    errors.append(InjectedError("Duplicate row", row, []))
    frequent_values = frame[table.dependent].value_counts().index[:6].tolist()
    inject_error(
        WRONG_CATEGORY,
        [table.dependent],
        lambda current: generator.choice([each for each in frequent_values if each != current]),
        lambda _: True,
    )
    return frame, errors


def is_in_top_k(scores: np.ndarray, error: InjectedError) -> bool:
    """Return whether the row of `error` has one of the `TOP_K` highest scores. Tied rows rank above it."""
    return bool((scores >= scores[error.row]).sum() <= TOP_K)


def load_hospital_table(directory: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the hospital data-cleaning benchmark, and the mask of its rows that contain an error."""
    dirty, clean = (pd.read_csv(directory / f"hospital_{kind}.csv", dtype=str) for kind in ("dirty", "clean"))
    return pd.read_csv(directory / "hospital_dirty.csv"), (dirty.to_numpy() != clean.to_numpy()).any(1)


def iter_gross_outlier_tasks(seed: int) -> Iterator[Task]:
    """Yield Gaussian rows with outliers at 6 to 10 standard deviations, in a random direction or in one column."""
    generator = np.random.default_rng(seed)
    for count, width, fraction in [(2000, 5, 0.03), (2000, 5, 0.1), (300, 3, 0.1), (1000, 10, 0.05)]:
        is_anomaly = np.arange(count) < fraction * count
        for kind in ("any direction", "one column"):
            rows = generator.normal(size=(count, width))
            magnitudes = generator.uniform(6, 10, is_anomaly.sum())
            if kind == "one column":
                rows[is_anomaly, 0] = magnitudes
            else:
                rows[is_anomaly] *= (magnitudes / np.linalg.norm(rows[is_anomaly], axis=1))[:, None]
            order = generator.permutation(count)
            yield Task(f"{fraction:.0%} of {count}x{width}, {kind}", rows[order], rows[order], is_anomaly[order])


def iter_temporal_splits(directory: Path, count: int, seed: int) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Yield `count` clean training rows, and the other rows of the same file with later dates and ids."""
    for table in TABLES:
        frame = table.read_frame(directory).sample(frac=1, random_state=seed).reset_index(drop=True)
        frame = frame.assign(order_id=frame.index + 1000, invoice=[f"INV-{row:05}" for row in frame.index])
        for name in table.dates:
            frame.loc[count:, name] += pd.Timedelta(days=400)
        yield table.file, frame[:count], frame[count:]


def make_nonlinear_task(seed: int) -> Task:
    """Return a task in which one column is the sine of another, negated in anomalies. Other columns are noise."""
    rows = np.random.default_rng(seed).normal(size=(3000, 10))
    curve = np.sin(2 * rows[:, 0])
    is_anomaly = (np.arange(len(rows)) % 50 == 0) & (np.abs(curve) > 0.5)
    rows[:, 1] = np.where(is_anomaly, -curve, curve) + 0.05 * rows[:, 1]
    return Task("curve", rows, rows, is_anomaly)
