"""Detect table rows with a large multivariate distance to the reference inliers."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..columns.categories import ONE_HOT_VALUE
from ..columns.fences import find_gross_outliers
from ..columns.schema import Schema
from ..findings import Diagnosis, IssueType
from ..formatting import format_cell, format_percentage
from ..neighbors import NeighborIndex, compute_local_mahalanobis, map_fixed_blocks, rank_inliers
from ..rows import Rows
from ..scaling import INLIER_QUANTILE, QuantileScaler, find_gross_outlier_threshold
from .base import Check, attribute_scores, reduce_by_column, update_maximum

NEIGHBOR_COUNT = 5
# The distance is a geometric mean over two reference sets, with weight CORE_WEIGHT on the smaller. CORE_FRACTION of the
# rows excludes more anomalies, and REFERENCE_FRACTION covers more normal rows.
CORE_FRACTION, REFERENCE_FRACTION, CORE_WEIGHT = 0.5, 0.9, 2 / 3
GAUSSIAN_NEIGHBOR_COUNT, RIDGE = 20, 0.05
# Lower bounds on `QuantileScaler.scale`, in standard deviations, so that dense data does not inflate scores.
MIN_SCALE, MIN_CLEAN_SCALE = 1.0, 0.25
MIN_OUTLIER_GROUP_SIZE = 5


def _select_dimensions(schema: Schema) -> np.ndarray:
    """Return a mask of the coordinates to use: the numeric ones if any, because categories add noise to them."""
    is_numeric = np.isin(schema.coordinate_columns, list(schema.numbers))
    return is_numeric if is_numeric.any() else ~is_numeric


def _find_gross_outlier_rows(schema: Schema, rows: Rows) -> np.ndarray:
    """Return a mask of the rows that belong to a cluster of gross outliers in some numeric column."""
    is_gross = np.zeros(len(rows), bool)
    for index in schema.numbers:
        present = np.flatnonzero(~np.isnan(rows.values[:, index]))
        outliers = present[find_gross_outliers(rows.values[present, index])] if len(present) else present
        is_gross[outliers] |= len(outliers) >= max(MIN_OUTLIER_GROUP_SIZE, 0.01 * len(rows))
    return is_gross & (is_gross.mean() <= 1 - INLIER_QUANTILE)


@dataclass
class NeighborDistance(Check):
    references: Tensor  # Sorted by `rank_inliers`.
    is_clean: bool
    scaler: QuantileScaler = field(default_factory=QuantileScaler)

    is_multivariate = True

    @classmethod
    def fit(cls, schema: Schema, rows: Rows, max_row_count: int, is_clean: bool) -> tuple[Self, np.ndarray]:
        """Return the check, and a mask of the gross outliers among `rows`."""
        is_gross = np.zeros(len(rows), bool) if is_clean else _find_gross_outlier_rows(schema, rows)
        queries = rows.coordinates[:, _select_dimensions(schema)]
        references = queries[~is_gross][:max_row_count]
        references = torch.where(references.isnan(), references.nanmean(0).nan_to_num(), references)
        if not is_clean:
            references = references[rank_inliers(references, True)[: round(REFERENCE_FRACTION * len(references))]]
        check = cls(references, is_clean)
        distances = check._compute_row_distances(schema, rows)[0]
        if not is_clean:
            # Ignore mostly constant dimensions, such as a flag or a discount, whose minority values are not anomalies.
            is_sparse = (queries == queries.nanmedian(0).values).float().mean(0) > 0.5
            dense = map_fixed_blocks(check._compute_block_distances, queries.masked_fill(is_sparse, torch.nan))[
                :, 0
            ].numpy()
            is_gross |= dense > find_gross_outlier_threshold(dense)
        check.scaler = QuantileScaler.fit(distances[~is_gross], MIN_CLEAN_SCALE if is_clean else MIN_SCALE)
        return check, is_gross

    @cached_property
    def _index(self) -> NeighborIndex:
        return NeighborIndex(self.references)

    def _compute_block_distances(self, queries: Tensor) -> Tensor:
        if self.is_clean:
            offsets = self._index.find_nearest(queries, GAUSSIAN_NEIGHBOR_COUNT)[1]
            distance = (offsets[:, 0].norm(dim=1) + compute_local_mahalanobis(offsets, RIDGE) * RIDGE**0.5) / 2
            return torch.column_stack([distance, offsets[:, :NEIGHBOR_COUNT].mean(1)])
        ranking, core_count = (
            self._index.compute_ranking(queries),
            round(CORE_FRACTION / REFERENCE_FRACTION * len(self.references)),
        )
        core = self._index.find_nearest(queries, NEIGHBOR_COUNT, ranking[:, :core_count])[1]
        offsets = self._index.find_nearest(queries, NEIGHBOR_COUNT, ranking)[1]
        distance = core.norm(dim=2).mean(1) ** CORE_WEIGHT * offsets.norm(dim=2).mean(1) ** (1 - CORE_WEIGHT)
        return torch.column_stack([distance, offsets.mean(1)])

    def _compute_row_distances(self, schema: Schema, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's distance, and the mean offset `(rows, dimensions)` of its neighbors."""
        results = map_fixed_blocks(
            self._compute_block_distances, rows.coordinates[:, _select_dimensions(schema)]
        ).numpy()
        return results[:, 0], results[:, 1:]

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        distances, offsets = self._compute_row_distances(schema, rows)
        columns = schema.coordinate_columns[_select_dimensions(schema)]
        weights = reduce_by_column(np.square(offsets), columns, len(schema.columns))
        update_maximum(scores, attribute_scores(self.scaler.compute_scores(distances), weights))

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        dimensions, diagnoses = _select_dimensions(schema), []
        neighbor_means = rows.coordinates.numpy()[:, dimensions] + self._compute_row_distances(schema, rows)[1]
        for row, index in enumerate(columns):
            mean, value = neighbor_means[row, schema.coordinate_columns[dimensions] == index], rows.values[row, index]
            reason, typical = "no single value is unusual", None
            if index in schema.numbers and not np.isnan(value):
                column = schema.numbers[index]
                if abs((expected := column.decode_coordinate(float(mean[0]))) - value) >= 1e-3 * column.scale:
                    typical = f"about {column.format_estimate(expected, value)}"
            elif len(mean) and mean.max() > ONE_HOT_VALUE / 2 and mean.argmax() != value:
                typical = f"mostly {format_cell(schema.categories[index].spellings[mean.argmax()])}"
            if typical:
                reason = f"{schema.describe_cell(rows, row, index)}, and {typical} in the most similar rows"
            diagnoses.append(Diagnosis(IssueType.UNUSUAL_COMBINATION, reason))
        return diagnoses


@dataclass
class InfrequentCategories(Check):
    """Scores a row by the summed negative log frequencies of its categories, if no column is numeric."""

    scaler: QuantileScaler = field(default_factory=QuantileScaler)

    is_multivariate = True

    @classmethod
    def fit(cls, schema: Schema, rows: Rows) -> Self:
        return cls(QuantileScaler.fit(cls._compute_weights(schema, rows).sum(1), MIN_SCALE))

    @staticmethod
    def _compute_weights(schema: Schema, rows: Rows) -> np.ndarray:
        """Return log(mode count / category count) for each cell, and 0 for a missing cell."""
        weights = np.zeros(rows.values.shape)
        for index, column in schema.categories.items():
            counts = np.array([*column.counts, 1])
            weights[:, index] = np.log(counts[0] / counts[np.nan_to_num(rows.values[:, index]).astype(int)])
        return weights

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        weights = self._compute_weights(schema, rows)
        update_maximum(scores, attribute_scores(self.scaler.compute_scores(weights.sum(1)), weights) * (weights > 0))

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        diagnoses = []
        for row, index in enumerate(columns):
            column = schema.categories[index]
            frequency = format_percentage([*column.counts, 0][int(rows.values[row, index])] / column.row_count)
            reason = f"{schema.describe_cell(rows, row, index)}, as in {frequency} of rows"
            diagnoses.append(Diagnosis(IssueType.UNUSUAL_COMBINATION, reason))
        return diagnoses
