"""Detect violations of an order between two columns, such as a start and an end."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..columns.fences import Fences
from ..columns.schema import Schema
from ..findings import Diagnosis, IssueType
from ..formatting import format_duration, format_percentage
from ..rows import Rows
from ..scaling import CERTAIN, convert_frequency_to_score, convert_ratio_to_score
from .base import Check

SEARCHED_ROWS, SEARCHED_COLUMNS, MAX_ORDERS, MIN_ROWS = 2000, 128, 16, 50
# MAX_DATE_VIOLATION_RATE is higher because `_has_reversed_pairs` can identify swapped dates at high rates.
MAX_VIOLATION_RATE, MAX_DATE_VIOLATION_RATE = 0.02, 0.35
# A numeric order is informative only if values from different rows violate it at a rate above MIN_CHANCE_RATE.
MIN_CHANCE_RATE = 0.15


def _has_reversed_pairs(gaps: np.ndarray) -> bool:
    """Return whether the negative `gaps` are distributed like the positive ones, which indicates swapped values."""
    negative, positive = -gaps[gaps < 0], gaps[gaps > 0]
    is_frequent = 0 < len(negative) <= MAX_DATE_VIOLATION_RATE * (len(negative) + len(positive))
    return is_frequent and abs(np.mean(positive < np.median(negative)) - 0.5) < 0.05 + len(negative) ** -0.5 / 2


@dataclass
class OrderViolations(Check):
    first: int
    second: int
    violation_rate: float
    durations: Fences | None  # The fences of `second − first` if both columns are dates, otherwise None.

    @classmethod
    def fit_checks(cls, schema: Schema, rows: Rows) -> list[Self]:
        values, indices, candidates = rows.values[:SEARCHED_ROWS], list(schema.quantities)[:SEARCHED_COLUMNS], []
        dates = [index for index in indices if schema.quantities[index].value_format.is_date]
        for group in (dates, [index for index in indices if index not in dates and index in schema.numbers]):
            for first in group:
                gaps = values[:, group] - values[:, first, None]
                counts, violations = (~np.isnan(gaps)).sum(0), (gaps < 0).sum(0)
                chance = (np.roll(values[:, first, None], 1) > values[:, group]).mean(0)
                holds = (violations <= MAX_VIOLATION_RATE * counts) & ((chance > MIN_CHANCE_RATE) | (group is dates))
                holds |= group is dates and np.array(list(map(_has_reversed_pairs, gaps.T)))
                for index in np.flatnonzero(holds & (counts >= MIN_ROWS) & ((gaps > 0).sum(0) > violations)):
                    durations = Fences.fit(gaps[gaps[:, index] >= 0, index], False) if group is dates else None
                    check = cls(first, group[index], float(violations[index] / counts[index]), durations)
                    candidates.append((chance[index] + (group is dates), check))
        return [check for _, check in sorted(candidates, key=lambda pair: -pair[0])[:MAX_ORDERS]]

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        gaps = rows.values[:, self.second] - rows.values[:, self.first]
        if self.durations:
            check_scores = np.where(
                gaps < 0,
                CERTAIN,
                convert_ratio_to_score(self.durations.count_steps(gaps)) * (gaps > self.durations.high),
            )
        else:
            min_rate = 1 / min(schema.columns[self.first].row_count, SEARCHED_ROWS)
            check_scores = (gaps < 0) * convert_frequency_to_score(max(self.violation_rate, min_rate))
        # Attribute the score to `second`, unless `first` is over one step beyond its fences and further than `second`.
        first, second = (
            schema.quantities[index].fences.count_steps(rows.values[:, index]) for index in (self.first, self.second)
        )
        columns = np.where(first > np.maximum(second, 1), self.first, self.second)
        np.maximum.at(scores, (np.arange(len(rows)), columns), check_scores)

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        first, second = schema.names[self.first], schema.names[self.second]
        contrast, diagnoses = f"unlike in {format_percentage(1 - self.violation_rate)} of rows", []
        for row, gap in enumerate(rows.values[:, self.second] - rows.values[:, self.first]):
            if not self.durations:
                cells = [schema.describe_cell(rows, row, index) for index in (self.second, self.first)]
                reason = f"{' and '.join(cells)}, so {second} is the lower one, {contrast}"
            elif gap < 0:
                reason = f"{second} is {format_duration(-gap)} before {first}, {contrast}"
            else:
                limit = format_duration(self.durations.high)
                reason = f"{second} is {format_duration(gap)} after {first}, and usually within {limit}"
            diagnoses.append(Diagnosis(IssueType.WRONG_ORDER if gap < 0 else IssueType.OUTLIER, reason))
        return diagnoses
