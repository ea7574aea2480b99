"""Calibrate the score threshold, and test whether a count of flagged rows exceeds the false alarm rate."""

import numpy as np
from scipy.stats import beta, betabinom

from .scaling import CERTAIN

# EXCESS_PROBABILITY bounds the probability, over training sets, of exceeding twice the false alarm rate.
EXCESS_PROBABILITY = 0.025
# Only scores above MIN_OUTLIER_SCORE lower the threshold, if a gap of MIN_SCORE_GAP separates them from the rest.
MIN_OUTLIER_SCORE, MIN_SCORE_GAP = 1.25, 0.4
# A group of GROUP_SIZE gross outliers needs no MIN_SCORE_GAP if at most MAX_MARGIN_FRACTION of the rows lie within
# MARGIN below it. Above GROUP_ROW_COUNT rows, the required group size decreases.
GROUP_SIZE, GROUP_ROW_COUNT, MAX_MARGIN_FRACTION, MARGIN = 16, 200, 0.005, 0.2
GATE_SIGNIFICANCE = 0.01


def compute_max_threshold(scores: np.ndarray, is_gross: np.ndarray) -> float:
    """Return the highest threshold that flags gross outliers, scores from `CERTAIN`, and scores above a gap."""
    ascending = np.sort(scores)
    separated = ascending[1:][(np.diff(ascending) > MIN_SCORE_GAP) & (ascending[1:] > MIN_OUTLIER_SCORE)]
    # `margin_counts` distinguishes gross outliers from a heavy tail, which has other scores just below it.
    gross = scores[is_gross & (scores > MIN_OUTLIER_SCORE)]
    margin_counts = np.searchsorted(ascending, gross) - np.searchsorted(ascending, gross - MARGIN)
    group_sizes = len(scores) - np.searchsorted(ascending, gross)
    min_sizes = GROUP_SIZE * min(GROUP_ROW_COUNT / len(scores), 1) * (1 + margin_counts / 3)
    grouped = gross[(margin_counts <= max(MAX_MARGIN_FRACTION * len(scores), 1)) & (group_sizes >= min_sizes)]
    return float(np.nextafter(np.concatenate([separated, grouped]).min(initial=CERTAIN), 0))


def calibrate_threshold(ascending: np.ndarray, false_alarm_rate: float) -> float:
    """Return the conformal quantile of the scores, or a higher one if they are too few to estimate it.

    The fraction of new rows above the k-th highest of n scores follows Beta(k, n + 1 − k) (Vovk, 2012).
    """
    count = len(ascending)
    ranks = np.arange(1, int((count + 1) * false_alarm_rate) + 1)
    safe_ranks = ranks[beta.sf(2 * false_alarm_rate, ranks, count + 1 - ranks) <= EXCESS_PROBABILITY]
    return float(ascending[-safe_ranks.max(initial=1)])


def exceeds_false_alarm_rate(flagged_count: int, row_count: int, rate: float, calibration_count: int) -> bool:
    """Return whether `flagged_count` is significantly high for a `rate` calibrated on `calibration_count` rows."""
    p_value = betabinom.sf(flagged_count - 1, row_count, rate * calibration_count + 1, (1 - rate) * calibration_count)
    return bool(p_value < GATE_SIGNIFICANCE)
