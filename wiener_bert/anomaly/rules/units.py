"""Detect mixed units: a minority of values distributed like the majority times a conversion factor."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import ks_2samp

DECIMAL_FACTORS = (1.0, 1e3, 1e-3, 100.0, 0.01, 1e6, 1e-6, 10.0, 0.1)
SI_PREFIXES = {"µ": 1e-6, "m": 1e-3, "c": 0.01, "": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
# Seconds in a minute and in an hour, centimeters in an inch, pounds in a kilogram, feet in a meter, km in a mile.
OTHER_FACTORS = (60.0, 3600.0, 2.54, 2.20462, 3.28084, 1.609344)
ALL_FACTORS = (*DECIMAL_FACTORS[1:], *OTHER_FACTORS, *(1 / factor for factor in OTHER_FACTORS))
MIN_DISTINCT_VALUES, MIN_MINORITY_FRACTION = 5, 0.01
# MIN_GAP is the minimum log-scale distance between the central 90% of the two clusters.
MIN_GAP = 0.35
# Factors below MIN_LARGE_FACTOR occur between natural clusters, so they require MIN_SMALL_FACTOR_COUNT values.
MIN_COUNT, MIN_SMALL_FACTOR_COUNT, MIN_LARGE_FACTOR = 50, 200, 50
# Two samples match if the Kolmogorov-Smirnov statistic is below MAX_KS_STATISTIC, or is not significant.
MAX_KS_STATISTIC, SIGNIFICANCE = 0.1, 0.005


def find_scale_factor(sample: np.ndarray, reference: np.ndarray | None, factors: Sequence[float]) -> float | None:
    """Return the first of `factors` that scales `sample` to the distribution of `reference`, or None."""
    if reference is None or len(sample) < MIN_DISTINCT_VALUES:
        return None
    for factor in factors:
        # Round, because floating-point error in `sample * factor` would break ties with `reference`.
        result = ks_2samp(
            *(np.round(x / (np.abs(reference).max() or 1), 12) for x in (sample * factor, reference)), method="asymp"
        )
        if result.statistic < MAX_KS_STATISTIC or result.pvalue > SIGNIFICANCE:
            return factor
    return None


def find_second_unit(numbers: np.ndarray) -> tuple[float, float] | None:
    """Return the scale factor of a minority cluster of `numbers` and the magnitude that separates it, or None."""
    numbers = numbers[np.argsort(np.abs(numbers))][(numbers == 0).sum() :]
    logs = np.log(np.abs(numbers))
    for factor in ALL_FACTORS:
        if len(logs) < (MIN_COUNT if max(factor, 1 / factor) >= MIN_LARGE_FACTOR else MIN_SMALL_FACTOR_COUNT):
            continue
        # Multiply the logs by `sign`, so that the minority is always the upper cluster.
        sign, shift = np.sign(np.log(factor)), abs(np.log(factor))
        values, signed = (logs, numbers) if sign > 0 else (-logs[::-1], numbers[::-1])
        split = len(values) // 2
        for _ in range(4):
            boundary = (values[split // 50] + values[split - 1 - split // 50] + shift) / 2
            split = max(int(np.searchsorted(values, boundary)), 1)
        majority, minority = values[:split], values[split:]
        if not MIN_MINORITY_FRACTION * len(values) <= len(minority) < len(majority):
            continue
        # A uniform distribution is also a scaled copy of itself, so the density must have a minimum at the boundary.
        centers = np.array([[boundary], [np.median(minority)]])
        boundary_count, peak_count = np.diff(np.searchsorted(values, centers + shift * np.array([-0.1, 0.1])))[:, 0]
        is_narrow = majority[split - 1 - split // 20] - majority[split // 20] < min(0.7 * shift, shift - MIN_GAP)
        is_separate = is_narrow and boundary_count + boundary_count**0.5 < peak_count / 2
        if (
            is_separate
            and min(len(np.unique(minority)), len(np.unique(majority))) >= MIN_DISTINCT_VALUES
            and find_scale_factor(signed[split:], signed[:split], [1 / factor])
        ):
            return factor, float(np.exp(sign * boundary))
    return None
