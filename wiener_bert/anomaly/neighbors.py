"""Exact nearest-neighbor search, with results that do not depend on the batch."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.stats import rankdata
from sklearn.ensemble import IsolationForest
from torch import Tensor
from torch.nn import functional

from ..metric.selection import select_smallest

# Rows are padded to blocks of BLOCK_SIZE, so that rounding does not depend on the batch.
BLOCK_SIZE = 512
# Two rows are identical if they differ by less than IDENTITY_TOLERANCE in every dimension.
IDENTITY_TOLERANCE = 1e-4
DENSITY_FRACTION = 0.1


@torch.no_grad()
def map_fixed_blocks(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    blocks = (functional.pad(block, (0, 0, 0, BLOCK_SIZE - len(block))) for block in rows.split(BLOCK_SIZE))
    return torch.cat([function(block) for block in blocks])[: len(rows)]


class NeighborIndex:
    """Search among reference points. A dimension in which a query is NaN is ignored."""

    def __init__(self, references: Tensor) -> None:
        self.mean = references.mean(0)
        self.references = references - self.mean
        self.squares = self.references.square()
        # Each query gets a last dimension of 1, so that one product gives |point|² − 2 · point · query.
        self.weights = torch.column_stack([-2 * self.references, self.squares.sum(1)])

    def compute_ranking(self, queries: Tensor) -> Tensor:
        """Return the squared distances `(queries, references)`, minus a constant per query."""
        is_missing = queries.isnan()
        ranking = functional.pad((queries - self.mean).nan_to_num(), (0, 1), value=1) @ self.weights.T
        return ranking - is_missing.float() @ self.squares.T if is_missing.any() else ranking

    def compute_distances(self, queries: Tensor, count: int) -> Tensor:
        """Return the ascending distances to the `count` nearest points, identical ones included."""
        smallest = select_smallest(self.compute_ranking(queries), count)[0]
        return (smallest + (queries - self.mean).square().nansum(1, keepdim=True)).clamp_min(0).sqrt()

    def find_nearest(self, queries: Tensor, count: int, ranking: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the indices of the nearest points, and their offsets `(queries, count, dimensions)` from the query.

        One identical point is skipped, so a training row scores as if it were new. A `ranking` of only the first
        points limits the search to those.
        """
        ranking = self.compute_ranking(queries) if ranking is None else ranking
        count = min(count, ranking.shape[1] - 1)
        indices = select_smallest(ranking, count + 1)[1]
        centered = (queries - self.mean)[:, None]
        # Rounding can move an identical point to the second rank.
        is_identical = (self.references[indices[:, :2]] - centered).nan_to_num_().abs_().amax(2) < IDENTITY_TOLERANCE
        is_shifted = functional.pad(is_identical, (0, count - 2)).cumsum(1) > 0
        indices = torch.where(is_shifted, indices[:, 1:], indices[:, :-1])
        return indices, functional.embedding(indices, self.references).sub_(centered).nan_to_num_()


def rank_inliers(references: Tensor, uses_forest: bool) -> np.ndarray:
    """Return the indices of `references`, most typical first, so that clusters of anomalies can be excluded.

    The rank is by the mean distance to `DENSITY_FRACTION` of the points, and by an isolation forest (Liu et al., 2008).
    """
    index, count = NeighborIndex(references), max(round(DENSITY_FRACTION * len(references)), 2)
    ranks = rankdata(map_fixed_blocks(lambda block: index.compute_distances(block, count).mean(1), references))
    if uses_forest:
        # The seed is fixed, so that `random_state` does not change the reference set.
        forest = IsolationForest(n_estimators=200, random_state=0).fit(references.numpy())
        ranks += rankdata(-forest.score_samples(references.numpy()))
    return np.argsort(ranks, kind="stable")


def compute_local_mahalanobis(offsets: Tensor, ridge: float) -> Tensor:
    """Return each row's Mahalanobis distance under a Gaussian fitted to the `offsets` of its neighbors."""
    count, width = offsets.shape[1:]
    mean = offsets.mean(1, keepdim=True)
    centered = (offsets - mean) / math.sqrt(count)
    if width <= count:
        solved = _solve_ridge(centered.mT @ centered, mean.mT, ridge).mT
    else:  # The Woodbury identity reduces the system to size `count`.
        solved = (mean - _solve_ridge(centered @ centered.mT, centered @ mean.mT, ridge).mT @ centered) / ridge
    return (solved * mean).sum((1, 2)).clamp_min(0).sqrt()


def _solve_ridge(gram: Tensor, right_side: Tensor, ridge: float) -> Tensor:
    return torch.linalg.solve(gram.double() + ridge * torch.eye(gram.shape[1]), right_side.double()).float()
