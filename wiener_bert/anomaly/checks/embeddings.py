"""Detect texts and photographs with outlying embeddings, and photographs with anomalous patches."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..columns.embedded import PhotoColumn, TextColumn
from ..columns.schema import Schema
from ..findings import Diagnosis, IssueType
from ..formatting import format_cell
from ..neighbors import NeighborIndex, map_fixed_blocks
from ..rows import Rows
from ..scaling import INLIER_QUANTILE, QuantileScaler, find_gross_outlier_threshold
from .base import Check, update_maximum

# Similar outliers are each other's nearest neighbors, so the distance is averaged over more distant neighbors.
# RANK_BAND is the range of their ranks, as fractions of the row count.
RANK_BAND = 0.07, 0.14
# The cluster statistic is the RANK_BAND distance minus the distance to the neighbor at rank CLUSTER_FRACTION. Normal
# rows also form small clusters, so it is reduced by CLUSTER_OFFSET and halved.
CLUSTER_FRACTION, CLUSTER_OFFSET = 0.03, 1.5
NEIGHBOR_COUNT, MIN_SCALE = 5, 0.01
# The patch statistic is the mean of the top PATCH_FRACTION of a heat map. If it exists, BAND_OFFSET is subtracted from
# the other statistics.
PATCH_FRACTION, BAND_OFFSET = 0.1, 1.0


@dataclass
class EmbeddingOutliers(Check):
    column: int
    references: Tensor
    is_clean: bool
    statistic_scalers: list[QuantileScaler] = field(default_factory=list)
    scaler: QuantileScaler = field(default_factory=QuantileScaler)

    @classmethod
    def fit_checks(
        cls, schema: Schema, rows: Rows, max_row_count: int, is_clean: bool
    ) -> list[tuple[Self, np.ndarray]]:
        """Return a check for each embedded column, with a mask of its gross outliers."""
        results = []
        for index, column in schema.select_columns(TextColumn).items():
            is_present = ~rows.embeddings[index][:, 0].isnan().numpy()
            embeddings = rows.embeddings[index][is_present]
            check = cls(index, embeddings[:max_row_count, : len(column.mean)], is_clean)
            statistics = map_fixed_blocks(check._compute_statistics, embeddings).numpy().T
            check.statistic_scalers = [QuantileScaler.fit(x, MIN_SCALE, INLIER_QUANTILE) for x in statistics]
            combined, is_gross = check._standardize_statistics(embeddings).max(1), np.zeros(len(rows), bool)
            is_gross[is_present] = combined > (np.inf if is_clean else find_gross_outlier_threshold(combined))
            check.scaler = QuantileScaler.fit(combined[~is_gross[is_present]], 1.0)
            results.append((check, is_gross))
        return results

    @cached_property
    def _index(self) -> NeighborIndex:
        return NeighborIndex(self.references)

    def _compute_statistics(self, embeddings: Tensor) -> Tensor:
        """Return the distance, the cluster statistic unless `is_clean`, and the patch statistic if there is one."""
        queries, heat_maps = embeddings.tensor_split([self.references.shape[1]], 1)
        if self.is_clean:
            statistics = [self._index.find_nearest(queries, NEIGHBOR_COUNT)[1].norm(dim=2).mean(1)]
        else:
            count = len(self.references)
            near, start, end = (min(round(x * count) + 1, count - 1) for x in (CLUSTER_FRACTION, *RANK_BAND))
            distances = self._index.compute_distances(queries, end + 1)
            statistics = [distances[:, start:].mean(1), distances[:, start:].mean(1) - distances[:, near]]
        if patch_count := heat_maps.shape[1]:
            statistics.append(heat_maps.topk(max(round(PATCH_FRACTION * patch_count), 1)).values.mean(1))
        return torch.stack(statistics, 1)

    def _standardize_statistics(self, embeddings: Tensor) -> np.ndarray:
        statistics = map_fixed_blocks(self._compute_statistics, embeddings.nan_to_num()).numpy().T
        scaled = np.column_stack(
            [each.standardize_values(x) for each, x in zip(self.statistic_scalers, statistics, strict=True)]
        )
        if not self.is_clean:
            scaled[:, 1] = (scaled[:, 1] - CLUSTER_OFFSET) / 2
        if embeddings.shape[1] > self.references.shape[1]:
            scaled[:, :-1] -= BAND_OFFSET
        return scaled

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        embeddings = rows.embeddings[self.column]
        check_scores = self.scaler.compute_scores(self._standardize_statistics(embeddings).max(1))
        update_maximum(scores[:, self.column], check_scores * ~embeddings[:, 0].isnan().numpy())

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        column, cells = schema.columns[self.column], rows.frame.iloc[:, self.column]
        predicates = [
            "is unlike the others",
            *["is in a small, separate cluster"] * (not self.is_clean),
            "has a region that is unlike the other images",
        ]
        subjects = [
            "the image" if isinstance(column, PhotoColumn) else f"{column.name} {format_cell(x)}" for x in cells
        ]
        kinds = self._standardize_statistics(rows.embeddings[self.column]).argmax(1)
        return [
            Diagnosis(IssueType.UNUSUAL_CONTENT, f"{x} {predicates[kind]}")
            for x, kind in zip(subjects, kinds, strict=True)
        ]
