"""The statistics of each training column, and the tests of a new file's columns against them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.stats import betabinom

from .columns.base import Column
from .columns.categories import CategoricalColumn
from .columns.quantities import NumericColumn
from .findings import Diagnosis, IssueType
from .formatting import format_cell, format_percentage

MIN_ROWS, MAX_ROWS = 10, 5000
# A quantile is the mean of a bin of sorted values, so that an uploaded profile contains no single row's value.
MAX_BINS, MIN_BIN_SIZE = 25, 5
# SIGNIFICANCE is low to compensate for multiple testing: each column has several tests.
SIGNIFICANCE, KS_CRITICAL_VALUE, MIN_VALUES = 1e-3, 2.2, 5
# The minimum effect sizes of a finding: the change in the missing fraction, and the Kolmogorov-Smirnov statistic.
MISSING_TOLERANCE, MIN_SHIFT_TOLERANCE = 0.1, 0.1
# The tolerance is at least DRIFT_FACTOR times the largest shift among DRIFT_PERIODS periods of the training rows.
DRIFT_PERIODS, DRIFT_FACTOR, MAX_SHIFT = 6, 1.25, 0.9


def _select_comparable_values(column: Column, values: np.ndarray) -> np.ndarray:
    """Return the values to compare: category ranks, with the rare ones pooled, or non-zero numbers."""
    values = values[~np.isnan(values)]
    if isinstance(column, CategoricalColumn):
        return np.where(values < 0, column.modeled_count, values.clip(max=column.modeled_count))
    return values[values != 0] if isinstance(column, NumericColumn) else values[:0]


def _compute_cdf(values: np.ndarray, quantiles: list[float]) -> np.ndarray:
    """Return the empirical CDF of `values` at `quantiles`: the left limits, then the right limits."""
    return np.concatenate([np.searchsorted(np.sort(values), quantiles, side) for side in ("left", "right")]) / len(
        values
    )


@dataclass
class ColumnProfile:
    has_format_issues: bool  # Whether more than 40% of the training cells violated a rule.
    mode_fraction: float  # The frequency of the mode. A value of 1 disables the constant-column test.
    value_count: int
    quantiles: list[float]  # An empty list disables the distribution-shift test.
    cdf: list[float]
    shift_tolerance: float

    @classmethod
    def fit(
        cls, column: Column, values: np.ndarray, dates: np.ndarray | None, is_periodic: bool, has_format_issues: bool
    ) -> Self:
        """Profile `values`. `dates` order the rows, and `is_periodic` marks a part of a date, such as a month."""
        counts = np.unique(values[~np.isnan(values)], return_counts=True)[1]
        # Treat low-cardinality identifiers and counters, such as a year, as periodic: they may be constant in a new
        # file.
        is_periodic |= not column.category_counts and len(counts) < counts.sum() / 2
        mode_fraction = float(counts.max() / counts.sum()) if len(counts) and not is_periodic else 1.0
        comparable = _select_comparable_values(column, values)
        if is_periodic or len(comparable) < MIN_ROWS:
            return cls(has_format_issues, mode_fraction, 0, [], [], 0.0)
        bins = np.array_split(np.sort(comparable), min(MAX_BINS, len(comparable) // MIN_BIN_SIZE))
        quantiles = np.unique([part.mean().clip(part[0], part[-1]) for part in bins]).tolist()
        profile = cls(
            has_format_issues,
            mode_fraction,
            len(comparable),
            quantiles,
            _compute_cdf(comparable, quantiles).tolist(),
            0.0,
        )
        periods = [] if dates is None else np.array_split(values[np.argsort(dates, stable=True)], DRIFT_PERIODS)
        shifts = [profile._measure_shift(_select_comparable_values(column, period)) for period in periods]
        drift = max((shift - noise / 2 for shift, noise in shifts), default=0.0)
        profile.shift_tolerance = max(MIN_SHIFT_TOLERANCE, DRIFT_FACTOR * drift)
        return profile

    def _measure_shift(self, values: np.ndarray) -> tuple[float, float]:
        """Return the Kolmogorov-Smirnov statistic at the quantiles, and its critical value."""
        if len(values) < MIN_VALUES or not self.quantiles:
            return 0.0, 0.0
        shift = float(np.abs(_compute_cdf(values, self.quantiles) - self.cdf).max())
        return shift, KS_CRITICAL_VALUE * (1 / len(values) + 1 / self.value_count) ** 0.5

    def diagnose_column(self, column: Column, cells: pd.Series, values: np.ndarray) -> Diagnosis | None:
        """Return a diagnosis if the `cells` of a new file, encoded as `values`, are constant or shifted."""
        present = values[~np.isnan(values)]
        # All unknown categories are encoded as −1.
        is_unknown = isinstance(column, CategoricalColumn) and (present < 0).all()
        distinct_count = cells[~np.isnan(values)].nunique() if is_unknown else len(np.unique(present))
        if distinct_count == 1 and self.mode_fraction ** (len(present) - 1) < SIGNIFICANCE:
            reason = f"{column.name} has one value in all rows; in training, the most frequent had "
            return Diagnosis(IssueType.CONSTANT_COLUMN, reason + format_percentage(self.mode_fraction))
        comparable = _select_comparable_values(column, values)
        shift, critical_value = self._measure_shift(comparable)
        if shift <= min(self.shift_tolerance + critical_value, max(MAX_SHIFT, critical_value)):
            return None
        if isinstance(column, NumericColumn):
            median = float(np.median(present))
            change = f"its median is {column.format_value(median)}, and was {column.format_value(column.median)}"
        else:
            assert isinstance(column, CategoricalColumn)
            indices, counts = np.unique(present.astype(int), return_counts=True)
            new, old = counts / len(present), np.array([*column.counts, 0])[indices] / max(sum(column.counts), 1)
            top = (new - old).argmax()
            name = "new values" if indices[top] < 0 else format_cell(column.spellings[indices[top]])
            change = f"{format_percentage(new[top])} of its cells are {name}, and {format_percentage(old[top])} were"
        return Diagnosis(IssueType.SHIFTED_DISTRIBUTION, f"{column.name} has shifted: {change} in training")


def diagnose_missing_values(column: Column, values: np.ndarray, invalid_count: int) -> Diagnosis | None:
    """Return a diagnosis if significantly more `values` are missing than in training.

    `invalid_count` is the number of NaNs that are invalid values, and not missing ones.
    """
    count, previous = int(np.isnan(values).sum()) - invalid_count, column.missing_count / column.row_count
    p_value = betabinom.sf(
        count - 1, len(values), column.missing_count + 1, column.row_count - column.missing_count + 1
    )
    if p_value >= SIGNIFICANCE or count / len(values) < min(previous + MISSING_TOLERANCE, 1):
        return None
    extent = "all rows" if count == len(values) else f"{format_percentage(count / len(values))} of the rows"
    reason = f"{column.name} is missing in {extent}, and was in {format_percentage(previous)} of the training rows"
    return Diagnosis(IssueType.BLANK_COLUMN, reason)
