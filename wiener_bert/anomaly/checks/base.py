"""The interface of a check, and helpers that attribute a row's score to its cells."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ..columns.schema import Schema
from ..findings import Diagnosis
from ..rows import Rows


class Check(ABC):
    """The base class of checks. Each subclass is a dataclass, whose fields are serialized."""

    # One faulty cell raises a multivariate check's scores in the entire row, so only the top cell is reported.
    is_multivariate: ClassVar[bool] = False

    def calibrate_scores(self, schema: Schema, rows: Rows) -> None:  # noqa: B027
        """Fit the score scale on held-out inlier `rows`."""

    @abstractmethod
    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        """Update `scores` `(rows, columns)` in place to the elementwise maximum with this check's scores."""

    @abstractmethod
    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> Sequence[Diagnosis]:
        """Return, for each row, the diagnosis of its cell in `columns`."""

    def reduce_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> np.ndarray:
        """Reduce the cell `scores` to one score per row. `Scorer` calls this on its last check."""
        return scores.max(1)


def update_maximum(scores: np.ndarray, new_scores: np.ndarray) -> None:
    np.maximum(scores, new_scores, out=scores)


def attribute_scores(row_scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return cell scores proportional to `weights`, scaled so that each row's maximum is its `row_scores` entry."""
    weights = weights + 1e-12
    return row_scores[:, None] * (weights / weights.max(1, keepdims=True))


def reduce_by_column(
    values: np.ndarray, columns: np.ndarray, column_count: int, ufunc: np.ufunc = np.add
) -> np.ndarray:
    """Reduce `(rows, features)` to `(rows, column_count)`. `columns` is each feature's column index, ascending."""
    if len(columns) == column_count and (columns == np.arange(column_count)).all():
        return values
    indices, starts = np.unique(columns, return_index=True)
    reduced = np.zeros((len(values), column_count))
    reduced[:, indices] = ufunc.reduceat(values, starts, 1)
    return reduced
