"""Format 2 classes, which format 3 replaces with rules and `DependencyViolations`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from rapidfuzz.distance import OSA

from ..checks.base import Check, update_maximum
from ..columns.categories import CategoricalColumn
from ..columns.schema import Schema
from ..findings import Diagnosis, IssueType
from ..formatting import format_cell
from ..rows import Rows
from ..rules.spelling import MAX_LENGTH, MAX_TYPO_TARGETS, are_spellings_distinct, find_nearest_spelling
from ..scaling import CERTAIN, convert_frequency_to_score

TYPO_RATIO = 4


@dataclass(kw_only=True)
class TypoCategoricalColumn(CategoricalColumn):
    """A categorical column that raises the score of a category within a few edits of a much more frequent one."""

    @cached_property
    def _frequent_keys(self) -> list[str]:
        count = min(sum(count >= TYPO_RATIO for count in self.counts), MAX_TYPO_TARGETS)
        keys = [key[:MAX_LENGTH] for key in self.keys[:count]]
        is_majority = sum(self.counts[: len(keys)]) > (self.row_count - self.missing_count) / 2
        return keys if is_majority and are_spellings_distinct(keys) else []

    def score_key(self, key: str) -> float:
        score, count = super().score_key(key), self.counts[self.indices[key]] if key in self.indices else 1
        candidates = self._frequent_keys[: np.searchsorted(-np.array(self.counts), -TYPO_RATIO * count, "right")]
        if (
            not key
            or count > max(0.02 * self.row_count, 1)
            or (index := find_nearest_spelling(key[:MAX_LENGTH], candidates)) is None
        ):
            return score
        likelihood = 0.6 * np.log2(self.counts[index] / count**1.5) - 0.5 * (
            OSA.distance(key[:MAX_LENGTH], candidates[index]) > 1
        )
        return max(score + 0.5, min(likelihood, CERTAIN))


@dataclass
class CategoryDependency(Check):
    source: int
    target: int
    violation_rate: float
    table: list[list[int]]  # Each row is (source category, expected target category, its count, group size).

    def _look_up_entries(self, rows: Rows) -> np.ndarray:
        return pd.DataFrame(self.table).set_index(0).reindex(rows.values[:, self.source]).to_numpy(float)

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        (expected, counts, _), actual = self._look_up_entries(rows).T, rows.values[:, self.target]
        is_violated = (
            (expected >= 0)
            & (actual != expected)
            & (actual >= 0)
            & (actual < schema.categories[self.target].modeled_count)
        )
        check_scores = np.minimum(convert_frequency_to_score(self.violation_rate), 0.5 * np.log2(2 * counts))
        update_maximum(scores[:, self.target], np.where(is_violated, check_scores, 0))

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        diagnoses = []
        for row, (index, count, size) in enumerate(self._look_up_entries(rows).astype(int)):
            expected = schema.categories[self.target].spellings[index]
            target, source = (schema.describe_cell(rows, row, column) for column in (self.target, self.source))
            reason = f"{target}, but {format_cell(expected)} in {count:,} of the {size:,} rows whose {source}"
            diagnoses.append(Diagnosis(IssueType.BROKEN_DEPENDENCY, reason, expected))
        return diagnoses


def migrate_format_2(description: dict[str, Any]) -> dict[str, Any]:
    """Convert a format 2 `description` to format 3, preserving the scores."""
    schema = description["schema"]
    if "names" in schema:
        schema["columns"] = [{"kind": "Pixel", "name": name} for name in schema.pop("names")]
    return description
