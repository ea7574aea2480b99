"""Detect small grayscale images with a large distance to the references or a large prediction error."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from ..columns.schema import Schema
from ..edges import compute_edge_histograms
from ..findings import Diagnosis, IssueType
from ..neighbors import NeighborIndex, compute_local_mahalanobis, map_fixed_blocks, rank_inliers
from ..rows import Rows
from ..scaling import INLIER_QUANTILE, QuantileScaler, find_gross_outlier_threshold
from .autoencoder import diagnose_predictions
from .base import Check, attribute_scores, update_maximum

STATISTIC_WEIGHTS = {"edges": 1.5, "local": 1.2, "surprise": 1.0, "excess": 1.0}
NEIGHBOR_COUNT, RIDGE, INLIER_FRACTION, MIN_SCALE = 20, 0.02, 0.93, 1e-3


def compute_edge_features(schema: Schema, rows: Rows) -> Tensor:
    """Return edge histograms. Missing pixels use the autoencoder's prediction if available, and otherwise 0."""
    images = torch.where(
        rows.inputs.isnan(), rows.prediction.reconstruction if rows.outputs.shape[1] else 0, rows.inputs
    )
    return map_fixed_blocks(partial(compute_edge_histograms, shape=schema.image_shape or ()), images)


@dataclass
class ImageOutliers(Check):
    references: Tensor  # Edge histograms, sorted by `rank_inliers`.
    inlier_count: int
    statistic_scalers: list[QuantileScaler] = field(default_factory=list)
    scaler: QuantileScaler = field(default_factory=QuantileScaler)

    is_multivariate = True

    @classmethod
    def fit(cls, schema: Schema, rows: Rows, max_row_count: int, is_clean: bool) -> tuple[Self, np.ndarray, np.ndarray]:
        """Return the check, a mask of gross outliers, and a mask of suspected outliers to exclude from training."""
        features = compute_edge_features(schema, rows)
        references = features[:max_row_count]
        if is_clean:
            return cls(references, len(references)), np.zeros(len(rows), bool), np.zeros(len(rows), bool)
        check = cls(references[rank_inliers(references, False)], round(INLIER_FRACTION * len(references)))
        distances = map_fixed_blocks(check._compute_distances, features)[:, 1].numpy()
        return (
            check,
            distances > find_gross_outlier_threshold(distances),
            distances > np.quantile(distances, INLIER_FRACTION),
        )

    @cached_property
    def _index(self) -> NeighborIndex:
        return NeighborIndex(self.references)

    def _compute_distances(self, features: Tensor) -> Tensor:
        """Return the mean distance to the two nearest references, and the local Mahalanobis distance to the inliers."""
        ranking = self._index.compute_ranking(features)
        nearest = self._index.find_nearest(features, 2, ranking)[1].norm(dim=2).mean(1)
        offsets = self._index.find_nearest(features, NEIGHBOR_COUNT, ranking[:, : self.inlier_count])[1]
        return torch.stack([nearest, compute_local_mahalanobis(offsets, RIDGE)], 1)

    def _compute_statistics(self, schema: Schema, rows: Rows) -> np.ndarray:
        distances = map_fixed_blocks(self._compute_distances, compute_edge_features(schema, rows))
        surprise, excess = (
            x.numpy().mean(1, dtype=np.float64) for x in (rows.prediction.surprise, rows.prediction.excess)
        )
        return np.column_stack([distances, np.sqrt(surprise), excess])

    def standardize_statistics(self, schema: Schema, rows: Rows) -> np.ndarray:
        """Return `(rows, statistics)`: 0 for the median image, and the statistic's weight at `INLIER_QUANTILE`."""
        pairs = zip(self.statistic_scalers, self._compute_statistics(schema, rows).T, strict=True)
        return np.column_stack([scaler.standardize_values(x) for scaler, x in pairs]) * list(STATISTIC_WEIGHTS.values())

    def calibrate_scores(self, schema: Schema, rows: Rows) -> None:
        statistics = self._compute_statistics(schema, rows).T
        self.statistic_scalers = [QuantileScaler.fit(x, MIN_SCALE, INLIER_QUANTILE) for x in statistics]
        self.scaler = QuantileScaler.fit(logsumexp(self.standardize_statistics(schema, rows), axis=1), 1.0)

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        row_scores = self.scaler.compute_scores(logsumexp(self.standardize_statistics(schema, rows), axis=1))
        update_maximum(scores, attribute_scores(row_scores, rows.prediction.surprise.numpy()))

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        is_shape = self.standardize_statistics(schema, rows).argmax(1) < list(STATISTIC_WEIGHTS).index("surprise")
        shape = Diagnosis(IssueType.UNUSUAL_CONTENT, "its shape is unlike that of the other images")
        return [
            shape if is_shape[row] else pixel for row, pixel in enumerate(diagnose_predictions(schema, rows, columns))
        ]
