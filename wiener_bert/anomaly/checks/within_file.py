"""Checks that compare a row with the other rows of its file: duplicates and out-of-range values.

Each check stores the values that it found, so that a row's score depends on no other row that is scored with it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...tables.columns import convert_to_text
from ..columns.base import IdentifierColumn
from ..columns.cells import parse_quantities, sample_cells
from ..columns.fences import Fences
from ..columns.quantities import SequentialColumn
from ..columns.roles import has_fewer_duplicates_than_expected
from ..columns.schema import Schema
from ..findings import Diagnosis, IssueType
from ..formatting import UNIT_SECONDS, format_occurrences
from ..rows import Rows
from ..rules.formats import CodeFormat
from ..scaling import CERTAIN, convert_ratio_to_score
from .base import Check, update_maximum

MIN_ROWS = 20
# Rows that are equal apart from identifiers may be chance duplicates. They score CHANCE_DUPLICATE_SCORE, and only if
# their fraction is at most MAX_CHANCE_DUPLICATE_FRACTION.
MAX_CHANCE_DUPLICATE_FRACTION, CHANCE_DUPLICATE_SCORE = 0.02, 1.5
# A column with a higher duplicate fraction counts as a key only if the table has no other key.
MAX_SECONDARY_KEY_DUPLICATE_FRACTION = 0.05
# A date more than MIN_OUTLIER_SECONDS and MIN_OUTLIER_STEPS beyond the fences is an outlier in any file.
MIN_OUTLIER_SECONDS, MIN_OUTLIER_STEPS = 10 * UNIT_SECONDS["years"], 20


def _hash_rows(schema: Schema, frame: pd.DataFrame, columns: list[int]) -> np.ndarray:
    """Return one hash per row. Saved detectors store these hashes, so the hash function must not change."""
    hashes = np.zeros(len(frame), np.uint64)
    for index in columns:
        hashes = pd.util.hash_array(hashes ^ schema.columns[index].hash_cells(frame.iloc[:, index]))
    return hashes.view(np.int64)


@dataclass
class DuplicateRows(Check):
    """Rows that are equal in `columns`."""

    columns: list[int]
    scored_column: int
    score: float
    hashes: Tensor
    counts: Tensor

    @classmethod
    def fit_checks(
        cls, columns: list[int], scored_column: int, score: float, hashes: np.ndarray, max_count: float
    ) -> list[Self]:
        """Return a check for the duplicate `hashes`, or none if their row count is 0 or exceeds `max_count`."""
        hashes, counts = np.unique(hashes, return_counts=True)
        tensors = torch.tensor(hashes[counts > 1]), torch.tensor(counts[counts > 1])
        return [cls(columns, scored_column, score, *tensors)] if 0 < tensors[1].sum() <= max_count else []

    def _count_occurrences(self, schema: Schema, rows: Rows) -> np.ndarray:
        hashes = _hash_rows(schema, rows.frame, self.columns)
        indices = np.searchsorted(self.hashes.numpy(), hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes.numpy()[indices] == hashes, self.counts.numpy()[indices], 0)

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        update_maximum(scores[:, self.scored_column], self.score * (self._count_occurrences(schema, rows) > 0))

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        ignored = " and ".join(name for index, name in enumerate(schema.names) if index not in self.columns)
        reasons = (f"this record occurs {format_occurrences(count)}" for count in self._count_occurrences(schema, rows))
        return [
            Diagnosis(IssueType.DUPLICATE_ROW, reason + (ignored and f", apart from {ignored}")) for reason in reasons
        ]


@dataclass
class DuplicateKeys(DuplicateRows):
    """Detects rows whose key occurs in an earlier, different row. `counts` are the occurrences of each key."""

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        reasons = (
            f"{schema.describe_cell(rows, row, self.scored_column)}, a key that occurs {format_occurrences(count)}"
            for row, count in enumerate(self._count_occurrences(schema, rows))
        )
        return [Diagnosis(IssueType.DUPLICATE_KEY, reason) for reason in reasons]


def _is_key_column(cells: pd.Series, duplicate_count: int, has_other_key: bool) -> bool:
    """Return whether `cells` are a primary key, whose duplicates are faults, and not a foreign key."""
    numbers = pd.to_numeric(
        convert_to_text(sample_cells(cells)).str.extract(r"([0-9]{1,15})(?:\.0)?[^0-9]*$")[0]
    ).dropna()
    span = (numbers.quantile(0.95) - numbers.quantile(0.05) + 1) / 0.9 if len(numbers) else np.inf
    is_rare = duplicate_count <= MAX_SECONDARY_KEY_DUPLICATE_FRACTION * len(cells)
    if not 0.5 * len(cells) < span < 100 * len(cells):
        return is_rare or not has_other_key
    # A gapless counter with duplicates is a group id, such as the invoice number of invoice lines.
    has_gaps = span > len(cells) - duplicate_count / 2
    return has_fewer_duplicates_than_expected(len(cells), duplicate_count, span) and (is_rare or has_gaps)


def _find_duplicates(schema: Schema, frame: pd.DataFrame) -> list[Check]:
    frame = frame[frame.notna().any(axis=1)]
    candidates = sorted(schema.select_columns(IdentifierColumn) | schema.select_columns(SequentialColumn))
    keys = {index: pd.Series(_hash_rows(schema, frame, [index])) for index in candidates}
    distinct = {index: hashes for index, hashes in keys.items() if hashes.nunique() > len(frame) / 2}
    dates = {index for index, column in schema.quantities.items() if column.value_format.is_date}
    identifiers, all_columns = [index for index in distinct if index not in dates], list(range(len(schema.columns)))
    checks: list[Check] = []
    is_first = np.ones(len(frame), bool)
    if distinct:
        row_hashes = _hash_rows(schema, frame, all_columns)
        is_first = ~pd.Series(row_hashes).duplicated().to_numpy()
        checks += DuplicateRows.fit_checks(all_columns, min(identifiers or distinct), CERTAIN, row_hashes, len(frame))
    if len(others := [index for index in all_columns if index not in identifiers]) > 1:
        hashes, max_count = _hash_rows(schema, frame, others)[is_first], MAX_CHANCE_DUPLICATE_FRACTION * len(frame)
        checks += DuplicateRows.fit_checks(others, others[0], CHANCE_DUPLICATE_SCORE, hashes, max(max_count, 2))
    has_format = {
        index: any(isinstance(rule, CodeFormat) for rule in schema.columns[index].rules) for index in identifiers
    }
    codes = [index for index in identifiers if index in schema.quantities or has_format[index]]
    for index in (index for index in codes if not keys[index].is_unique):
        encoded = schema.columns[index].encode_cells(frame.iloc[:, index])
        is_valid = ~np.isnan(encoded.values) & ~encoded.violations & is_first
        valid = keys[index][is_valid].set_axis(row_hashes[is_valid])
        counts = valid.map(valid.value_counts())[valid.duplicated()].sort_index()
        if len(counts) and _is_key_column(
            frame.iloc[is_valid, index], len(counts), any(keys[each].is_unique for each in codes)
        ):
            checks.append(
                DuplicateKeys(all_columns, index, CERTAIN, torch.tensor(counts.index), torch.tensor(counts.array))
            )
    return checks


@dataclass
class OutOfRange(Check):
    """Detects dates and counters outside `fences`: those in `outlier_values`, and dates that are years outside."""

    column: int
    fences: Fences
    outlier_values: list[float]

    @classmethod
    def fit_checks(cls, schema: Schema, frame: pd.DataFrame, is_clean: bool) -> list[Self]:
        checks = []
        for index, column in schema.select_columns(SequentialColumn).items():
            values = pd.Series(parse_quantities(frame.iloc[:, index], column.value_format)[0]).dropna()
            if len(values) >= MIN_ROWS:
                fences = Fences.fit(sample_cells(values).to_numpy(), allows_log_scale=False)
                outlier_values = values[(fences.count_steps(values.to_numpy()) > 1) & (not is_clean)]
                checks.append(cls(index, fences, outlier_values.unique().tolist()))
        return checks

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        values = rows.values[:, self.column]
        steps, is_outlier = self.fences.count_steps(values), np.isin(values, self.outlier_values)
        if schema.quantities[self.column].value_format.is_date:
            distances = np.maximum(self.fences.low - values, values - self.fences.high)
            is_outlier |= (steps > MIN_OUTLIER_STEPS) & (distances > MIN_OUTLIER_SECONDS)
        update_maximum(scores[:, self.column], convert_ratio_to_score(steps) * is_outlier)

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        cells = zip(rows.frame.iloc[:, self.column], rows.values[:, self.column], strict=True)
        return [schema.quantities[self.column].diagnose_outlier(cell, value, self.fences) for cell, value in cells]


def fit_file_checks(schema: Schema, frame: pd.DataFrame, is_clean: bool = False) -> list[Check]:
    has_duplicates = not is_clean and len(frame) >= MIN_ROWS and len(schema.columns) > 1
    return [
        *OutOfRange.fit_checks(schema, frame, is_clean),
        *(_find_duplicates(schema, frame) if has_duplicates else []),
    ]
