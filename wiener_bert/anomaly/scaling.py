"""The scale that all checks share: normal rows reach a score of about 1, and `CERTAIN` is always flagged."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

MEDIAN_SCORE, CERTAIN, UNREADABLE = 0.25, 2.5, 3.0
# The UNIT_QUANTILE of the normal rows has score 1.
UNIT_QUANTILE = 0.98
# SHARED_MARGIN widens the limits of checks that normal rows often fail, so that their false alarms do not add up.
SHARED_MARGIN = 2.0
MIN_RATIO, SCORE_PER_DOUBLING = 0.75, 0.7
# Gross outliers lie above INLIER_QUANTILE, at least MIN_GROSS_SCALES scales from the median, and beyond a gap.
INLIER_QUANTILE, MIN_GROSS_SCALES = 0.85, 3.0
# A gap is an interval of GAP_WIDTH on an asinh scale. It contains at most MAX_GAP_FRACTION of the values, and at most
# one for every OUTLIERS_PER_GAP_VALUE values above it.
GAP_WIDTH, MAX_GAP_FRACTION, OUTLIERS_PER_GAP_VALUE = 0.4, 0.01, 5


def convert_ratio_to_score(ratio: np.ndarray) -> np.ndarray:
    """Return the score of a residual that is `ratio` times the normal limit. It is 0 below `MIN_RATIO`."""
    return np.interp(ratio, [MIN_RATIO, 1], [0, 1]) + SCORE_PER_DOUBLING * np.log2(np.maximum(ratio, 1))


def convert_frequency_to_score(fraction: ArrayLike) -> np.ndarray:
    """Return the score of the relative frequency `fraction`: 0 at 0.05 or above, 1 at 0.01, and 2.5 at 0.001."""
    return np.maximum(1 + 1.5 * np.log10(0.01 / np.asarray(fraction)), 0)


def find_gross_outlier_threshold(values: np.ndarray, gap_width: float = GAP_WIDTH, min_scale: float = 0.0) -> float:
    """Return the value above which `values` are gross outliers, or infinity if there are none."""
    median, high = np.quantile(values, [0.5, INLIER_QUANTILE], method="lower")
    if not (scale := max(high - median, min_scale)):
        return np.inf
    tail = np.sort(np.arcsinh((values[values >= high] - median) / scale))
    ends = np.searchsorted(tail, tail + gap_width)
    within, beyond = ends - np.searchsorted(tail, tail, "right"), len(tail) - ends
    is_gap = (beyond > 0) & (within <= np.minimum(beyond / OUTLIERS_PER_GAP_VALUE, MAX_GAP_FRACTION * len(values)))
    starts = tail[is_gap & (np.sinh(tail[ends.clip(max=len(tail) - 1)]) >= MIN_GROSS_SCALES)]
    return float(median + scale * np.sinh(starts[0] + gap_width / 2)) if len(starts) else np.inf


def compute_normal_limit(values: np.ndarray, minimum: float) -> float:
    """Return the `UNIT_QUANTILE` of `values`, or `minimum` if that is higher."""
    return max(float(np.quantile(values, UNIT_QUANTILE)), minimum) if len(values) else minimum


@dataclass
class QuantileScaler:
    """A strictly increasing map from a per-row statistic, such as a distance, to scores."""

    median: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(cls, values: np.ndarray, min_scale: float, quantile: float = UNIT_QUANTILE) -> Self:
        median, high = np.quantile(values, [0.5, quantile])
        return cls(float(median), max(float(high - median), min_scale))

    def standardize_values(self, values: np.ndarray) -> np.ndarray:
        return (np.asarray(values, np.float64) - self.median) / self.scale

    def compute_scores(self, values: np.ndarray) -> np.ndarray:
        ratio = self.standardize_values(values)
        return MEDIAN_SCORE ** (1 - np.minimum(ratio, 1)) + SCORE_PER_DOUBLING * np.log2(np.maximum(ratio, 1))
