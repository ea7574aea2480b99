"""The inlier range of a column, and the distance of a value beyond it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..scaling import GAP_WIDTH, INLIER_QUANTILE, UNIT_QUANTILE, find_gross_outlier_threshold

# A nearly constant column needs MIN_OTHER_VALUES non-median values to estimate their range.
MIN_OTHER_VALUES = 5
# If MAX_LEVELS values cover most of a column, it is discrete, so gross outliers require a gap of WIDE_GAP_WIDTH.
MAX_LEVELS, WIDE_GAP_WIDTH = 5, 1.2
SKEW_RATIO = 1.5


def _find_upper_gross_outliers(values: np.ndarray, gap_width: float) -> np.ndarray:
    low, median, high = np.quantile(values, [1 - INLIER_QUANTILE, 0.5, INLIER_QUANTILE])
    # Use a log scale for right-skewed values, such as prices.
    if low > 0 and high - median > SKEW_RATIO * (median - low):
        values, low, high = np.log(values.clip(low)), np.log(low), np.log(high)
    counts = np.unique(values, return_counts=True)[1]
    has_levels = np.sort(counts)[-MAX_LEVELS:].sum() > len(values) / 2 and len(counts) < len(values) / 2
    return values > find_gross_outlier_threshold(values, WIDE_GAP_WIDTH if has_levels else gap_width, (high - low) / 2)


def find_gross_outliers(values: np.ndarray, gap_width: float = GAP_WIDTH) -> np.ndarray:
    """Return a mask of the `values` that a gap of `gap_width` separates from the inliers."""
    # If most values equal the median, such as 0, search only among the other values.
    is_median = values == np.median(values)
    is_compared = ~is_median if is_median.mean() > 0.5 else np.ones(len(values), bool)
    is_gross = np.zeros(len(values), bool)
    for sign in (1, -1) if is_compared.any() else ():
        is_gross[is_compared] |= _find_upper_gross_outliers(sign * values[is_compared], gap_width)
    if values.min() > 0 and is_median.mean() <= 0.5:  # Values near 0 are separated from the others only on a log scale.
        is_gross |= _find_upper_gross_outliers(-np.log(values / values.min()), WIDE_GAP_WIDTH)
    return is_gross


def drop_gross_outliers(values: np.ndarray, gap_width: float = GAP_WIDTH) -> np.ndarray:
    return values[~find_gross_outliers(values, gap_width)]


def _fit_upper_fence(values: np.ndarray) -> tuple[float, float]:
    """Return the upper fence, and the unit of distance beyond it, which is larger for a heavy tail."""
    median, high, fence = np.quantile(values, [0.5, 0.9, UNIT_QUANTILE])
    if fence > median:
        return float(fence), float(max(fence - median, 3 * (fence - high)))
    others = values[values != median]
    if len(others) < MIN_OTHER_VALUES:
        return float(fence), 0.0
    return float(max(np.quantile(others, 0.9), median)), float(np.quantile(np.abs(others - median), 0.9))


@dataclass
class Fences:
    low: float
    high: float
    low_step: float  # A step of 0 disables the corresponding fence.
    high_step: float
    # If set, the low side uses the scale asinh(value / resolution), so that 0 is an outlier in a positive column.
    resolution: float | None

    @classmethod
    def fit(cls, values: np.ndarray, allows_log_scale: bool = True) -> Self:
        values = drop_gross_outliers(values)
        low, decile = np.quantile(values, [1 - UNIT_QUANTILE, 0.1])
        resolution = None
        if allows_log_scale and low > 0 and (values.min() >= 0 or low >= decile - low):
            resolution = float(max(np.diff(np.unique(values)).min(initial=low), low / 100))
        high, high_step = _fit_upper_fence(values)
        fence, low_step = _fit_upper_fence(-(np.arcsinh(values / resolution) if resolution else values))
        return cls(float(np.sinh(-fence) * resolution) if resolution else -fence, high, low_step, high_step, resolution)

    def count_steps(self, values: np.ndarray) -> np.ndarray:
        """Return each value's distance beyond the nearer fence in steps, or 0 for an inlier or a missing value."""
        steps = np.zeros(len(values))
        if self.high_step:
            is_above = values > self.high
            steps[is_above] = (values[is_above] - self.high) / self.high_step
        if self.low_step:
            is_below = values < self.low
            fence, lows = self.low, values[is_below]
            if self.resolution:
                fence, lows = np.arcsinh(fence / self.resolution), np.arcsinh(lows / self.resolution)
            steps[is_below] = (fence - lows) / self.low_step
        return steps
