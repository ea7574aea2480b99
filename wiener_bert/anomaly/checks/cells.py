"""Univariate checks, which score a cell independently of the rest of its row."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..columns.base import repair_cells
from ..columns.schema import Schema
from ..findings import Diagnosis
from ..rows import Rows
from ..scaling import CERTAIN, SHARED_MARGIN, compute_normal_limit, convert_ratio_to_score
from .base import Check, update_maximum


@dataclass
class InvalidValues(Check):
    """Reports `rows.cell_scores`: unparsable values, rare missing values and rare categories."""

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        update_maximum(scores, rows.cell_scores)

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        diagnoses: dict[int, Diagnosis] = {}
        for index in np.unique(columns):
            selection = np.flatnonzero(columns == index)
            diagnoses.update(
                zip(selection, self._diagnose_column(schema, rows.select_rows(selection), index), strict=True)
            )
        return [diagnoses[row] for row in range(len(rows))]

    def _diagnose_column(self, schema: Schema, rows: Rows, index: int) -> list[Diagnosis]:
        column = schema.columns[index]
        return column.diagnose_scores(repair_cells(column.rules, rows.frame.iloc[:, index])[0])


@dataclass
class RuleViolations(InvalidValues):
    """Scores a cell that violates a rule of its column as `CERTAIN`. Other checks receive the repaired cell."""

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        scores[rows.violations] = scores[rows.violations].clip(CERTAIN)

    def _diagnose_column(self, schema: Schema, rows: Rows, index: int) -> list[Diagnosis]:
        return list(filter(None, schema.columns[index].diagnose_violations(rows.frame.iloc[:, index])))


@dataclass
class UnivariateOutliers(Check):
    """Detects numeric values outside the fences of their column."""

    # The distance beyond a fence, in steps, that scores 1. It is fitted because most rows exceed some fence if many
    # columns are heavy-tailed.
    step_limit: float = 1.0

    @classmethod
    def fit(cls, schema: Schema, rows: Rows) -> Self:
        return cls(compute_normal_limit(SHARED_MARGIN * cls._count_steps(schema, rows).max(1), 1.0))

    @staticmethod
    def _count_steps(schema: Schema, rows: Rows) -> np.ndarray:
        steps = np.zeros_like(rows.values)
        for index, column in schema.numbers.items():
            steps[:, index] = column.fences.count_steps(rows.values[:, index])
        return steps

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        update_maximum(scores, convert_ratio_to_score(self._count_steps(schema, rows) / self.step_limit))

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        return [
            column.diagnose_outlier(rows.frame.iat[row, index], rows.values[row, index], column.fences)
            for row, index in enumerate(columns)
            for column in [schema.numbers[index]]
        ]
