"""Detect rows in a small cluster that is disconnected from the rest of the neighbor graph."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from ..columns.embedded import TextColumn
from ..columns.schema import Schema
from ..findings import Diagnosis, IssueType
from ..neighbors import NeighborIndex, map_fixed_blocks
from ..rows import Rows
from ..scaling import QuantileScaler
from .base import Check, attribute_scores, reduce_by_column, update_maximum
from .images import compute_edge_features

NEIGHBOR_COUNT, DIFFUSION_STEPS, DIFFUSION_SIZE = 7, 40, 128
# The score is the mean distance to the farther half of the nearest MAX_CLUSTER_FRACTION of the rows, so it is high for
# smaller clusters.
MAX_CLUSTER_FRACTION = 0.07


def concatenate_features(schema: Schema, rows: Rows) -> Tensor:
    """Return the feature vector of each row: edge histograms, or coordinates and embeddings."""
    if schema.image_shape:
        return compute_edge_features(schema, rows)
    embeddings = [
        rows.embeddings[index][:, : len(column.mean)] for index, column in schema.select_columns(TextColumn).items()
    ]
    return torch.cat([rows.coordinates, *embeddings], 1)


@dataclass
class RareGroup(Check):
    """Finds small clusters by diffusing random vectors over the neighbor graph, which equalizes each cluster."""

    references: Tensor
    diffused: Tensor
    scaler: QuantileScaler = field(default_factory=QuantileScaler)

    is_multivariate = True

    @classmethod
    def fit(cls, schema: Schema, rows: Rows, max_row_count: int) -> Self:
        references = concatenate_features(schema, rows)[:max_row_count].nan_to_num()
        if not references.shape[1]:
            raise ValueError('`scoring="rare_group"` needs a measurement, a text, or a category of three rows or more.')
        index, count = NeighborIndex(references), len(references)
        links = map_fixed_blocks(lambda block: index.find_nearest(block, NEIGHBOR_COUNT)[0], references).numpy()
        graph = csr_array(
            (np.ones(links.size), (np.arange(count).repeat(links.shape[1]), links.ravel())), (count, count)
        )
        graph, diffused = graph + graph.T, np.random.default_rng(0).normal(size=(count, DIFFUSION_SIZE))
        for _ in range(DIFFUSION_STEPS):
            diffused = graph @ diffused / graph.sum(1)[:, None]
        check = cls(references, functional.normalize(torch.tensor(diffused - diffused.mean(0)).float()))
        check.scaler = QuantileScaler.fit(map_fixed_blocks(check._compute_distances, references).numpy(), 0.1)
        return check

    @cached_property
    def _indices(self) -> tuple[NeighborIndex, NeighborIndex]:
        return NeighborIndex(self.references), NeighborIndex(self.diffused)

    def _compute_distances(self, features: Tensor) -> Tensor:
        feature_index, diffusion_index = self._indices
        diffused = functional.normalize(self.diffused[feature_index.find_nearest(features, NEIGHBOR_COUNT)[0]].mean(1))
        count = max(round(MAX_CLUSTER_FRACTION * len(self.diffused)), 4)
        return diffusion_index.compute_distances(diffused, count)[:, count // 2 :].mean(1)

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        distances = map_fixed_blocks(self._compute_distances, concatenate_features(schema, rows)).numpy()
        weights = reduce_by_column(rows.prediction.surprise.numpy(), schema.input_columns, len(schema.columns))
        update_maximum(scores, attribute_scores(self.scaler.compute_scores(distances), weights))

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        return [Diagnosis(IssueType.UNUSUAL_COMBINATION, "few rows are in its cluster")] * len(rows)
