"""Columns of categories."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from ..findings import Diagnosis, IssueType
from ..formatting import format_cell, format_occurrences
from ..scaling import convert_frequency_to_score
from .base import Column, EncodedColumn
from .cells import compute_keys, factorize_cells

MAX_DISTANCE_CATEGORIES = 32
# With ONE_HOT_VALUE, two categories have distance 1, like two numbers that are one standard deviation apart.
ONE_HOT_VALUE = 0.5**0.5


@dataclass(kw_only=True)
class CategoricalColumn(Column):
    # All categories, most frequent first.
    keys: list[str]
    spellings: list[str]
    counts: list[int]
    modeled_count: int  # The autoencoder models the first `modeled_count` categories, and treats the others as missing.

    role = "category"

    @classmethod
    def fit(cls, cells: pd.Series, name: str, max_modeled_count: int) -> Self:
        codes, distinct = factorize_cells(cells)
        totals: Counter[str] = Counter()
        spellings: dict[str, str] = {}
        for key, cell, count in zip(compute_keys(distinct), distinct, np.bincount(codes + 1)[1:].tolist(), strict=True):
            totals[key] += count
            spellings.setdefault(key, cell if isinstance(cell, str) else format_cell(cell))
        keys = sorted(totals.keys() - {""}, key=lambda key: (-totals[key], key))
        counts = [totals[key] for key in keys]
        modeled_count = min(sum(count > 2 for count in counts), max_modeled_count)
        fields = {"keys": keys, "spellings": [spellings[key] for key in keys], "counts": counts}
        return cls(name, len(cells), len(cells) - sum(counts), modeled_count=modeled_count, **fields)  # type: ignore[arg-type]

    @property
    def category_counts(self) -> list[int]:
        return [max(self.modeled_count, 1)]

    @property
    def dimension_count(self) -> int:
        return min(self.modeled_count, MAX_DISTANCE_CATEGORIES)

    @cached_property
    def indices(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self.keys)}

    @cached_property
    def _rarity_scores(self) -> np.ndarray:
        """The score of each category, followed by that of an unseen category, which has a count of 1.

        The frequency is that of all categories that are at most as frequent (Good and Turing).
        """
        counts = np.array([*self.counts, 1])
        ascending = counts[-2::-1]
        totals = np.append(0, ascending.cumsum())[np.searchsorted(ascending, counts, "right")]
        # Cap the score by the ratio to the median count, so that near-uniform categories are not scored as rare.
        median = ascending[np.searchsorted(ascending.cumsum(), ascending.sum() / 2)] if self.counts else 1
        scores = convert_frequency_to_score(np.maximum(totals, 1) / self.row_count)
        return np.minimum(scores, np.log2(np.maximum(median / counts, 1)) / 2)

    def score_key(self, key: str) -> float:
        return float(self._rarity_scores[self.indices.get(key, -1)] if key else self.score_missing(np.array(True)))

    def encode_repaired_cells(self, cells: pd.Series) -> EncodedColumn:
        """Encode `cells` as category indices, with −1 for an unseen category."""
        codes, distinct = factorize_cells(cells)
        keys = [*compute_keys(distinct), ""]
        indices = np.array([self.indices.get(key, -1) if key else np.nan for key in keys])[codes, None]
        inputs = np.where((indices >= 0) & (indices < self.modeled_count), indices, np.nan)
        one_hot = np.where(np.isnan(inputs), np.nan, ONE_HOT_VALUE * (indices == np.arange(self.dimension_count)))
        return EncodedColumn(indices[:, 0], np.array([self.score_key(key) for key in keys])[codes], inputs, one_hot)

    def decode_inputs(self, inputs: np.ndarray, cells: pd.Series) -> np.ndarray:
        if not self.modeled_count:
            return cells.to_numpy()
        indices = np.rint(inputs[:, 0]).clip(0, self.modeled_count - 1).astype(int)
        return np.array(self.spellings[: self.modeled_count], dtype=object)[indices]

    def diagnose_scores(self, cells: pd.Series) -> list[Diagnosis]:
        diagnoses = super().diagnose_scores(cells)
        mode = (
            f"; the most frequent, {format_cell(self.spellings[0])}, {format_occurrences(self.counts[0])}"
            if self.keys
            else ""
        )
        for row, (cell, key) in enumerate(zip(cells, compute_keys(cells), strict=True)):
            if key and not pd.isna(cell):
                own = (
                    f"occurs {format_occurrences(self.counts[self.indices[key]])}" if key in self.indices else "is new"
                )
                diagnoses[row] = Diagnosis(IssueType.RARE_VALUE, f"{self.name} {format_cell(cell)} {own}{mode}")
        return diagnoses
