"""Find approximate functional dependencies between columns, tolerating up to half of the cells being faulty.

A statistical association, such as between the origin and the destination of a trip, also has a mode in each group. A
functional dependency additionally has the same violation rate in all groups, or a nearly one-to-one mapping.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import binom

DATE_PARTS = ("month", "year", "day_of_week")
# The test of homogeneity needs MIN_GROUPS groups of MIN_GROUP_SIZE rows.
MIN_GROUPS, MIN_GROUP_SIZE = 8, 8
# A target counts as one-to-one if two random rows have equal values with probability MAX_CHANCE_AGREEMENT or less.
MAX_CHANCE_AGREEMENT = 0.15
MIN_AGREEMENT, HIGH_AGREEMENT, MIN_QUANTITY_AGREEMENT = 0.55, 0.9, 0.4
MIN_SUGGESTION_AGREEMENT, MAX_SUGGESTION_CHANCE = 0.95, 0.2
# MIN_GAIN is the minimum relative error reduction over always predicting the target's mode.
MIN_GAIN = 0.2
# A dependency that is neither one-to-one nor homogeneous needs an error rate of at most MAX_RARE_ERROR_RATE, and
# CHANCE_RATIO times lower than that of predicting the mode.
MAX_RARE_ERROR_RATE, CHANCE_RATIO = 0.02, 10


class Groups(NamedTuple):
    """For each distinct source value, the most frequent target value and its support."""

    keys: np.ndarray
    modes: np.ndarray
    mode_counts: np.ndarray
    second_counts: np.ndarray
    sizes: np.ndarray
    is_tied: np.ndarray


class DependencyAssessment(NamedTuple):
    agreement: float
    is_certain: bool
    suggests: bool = True


def extract_keys(values: np.ndarray, date_part: str | None) -> np.ndarray:
    """Return `values`, or the `date_part` of these Unix timestamps if it is not None."""
    if date_part is None:
        return values
    return getattr(pd.to_datetime(values.clip(-9e9, 9e9), unit="s"), date_part).to_numpy(float, na_value=np.nan)


def group_targets(sources: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None) -> Groups:
    """Group `targets` by `sources`, ignoring NaNs. `weights` are the row weights for the mode, by default 1."""
    is_present = ~np.isnan(sources + targets)
    keys, source_codes = np.unique(sources[is_present], return_inverse=True)
    values, target_codes = np.unique(targets[is_present], return_inverse=True)
    pairs, pair_codes, counts = np.unique(source_codes * len(values) + target_codes, False, True, True)
    votes = counts if weights is None else np.bincount(pair_codes, weights[is_present])
    groups, modes = np.divmod(pairs, max(len(values), 1))
    order = np.lexsort((-votes, groups))
    starts, sizes = np.searchsorted(groups, np.arange(len(keys))), np.bincount(source_codes, minlength=len(keys))
    first, second = order[starts], np.roll(order, -1)[starts]
    has_second = sizes > counts[first]
    is_tied = has_second & (votes[first] == votes[second])
    return Groups(keys, values[modes[first]], counts[first], counts[second] * has_second, sizes, is_tied)


def _compute_agreement(groups: Groups, selection: np.ndarray) -> float:
    """Return the fraction of rows that equal their group's mode, excluding one such row per group."""
    return float((groups.mode_counts[selection] - 1).sum() / max((groups.sizes[selection] - 1).sum(), 1))


def _is_homogeneous(groups: Groups, overall_mode: float) -> bool:
    """Return whether all groups have the same error rate, including those whose mode is not `overall_mode`."""
    is_large = groups.sizes >= MIN_GROUP_SIZE
    sizes, errors = groups.sizes[is_large], (groups.sizes - groups.mode_counts)[is_large]
    if len(sizes) < MIN_GROUPS:
        return False
    rate = max(errors.sum(), 0.5) / sizes.sum()
    dispersion = np.mean((errors - rate * sizes) ** 2 / (rate * (1 - rate) * sizes))
    # The variance of `dispersion` increases if a group's expected error count is below 1.
    max_dispersion = 1 + 3 * np.sqrt(np.mean(2 + 1 / (rate * sizes)) / len(sizes))
    other_agreement = _compute_agreement(groups, is_large & (groups.modes != overall_mode))
    return bool(dispersion < max_dispersion and other_agreement > max(0.85 - rate, MIN_AGREEMENT))


def assess_dependency(sources: np.ndarray, targets: np.ndarray, is_measured: bool) -> DependencyAssessment | None:
    """Return how well `sources` determine `targets`, or None if they do not.

    Args:
        sources: The key of each row, or NaN.
        targets: The value of each row, or NaN.
        is_measured: Whether a label determines a fractional number or a time. Several reports of one measurement
            disagree more, and less evenly, than copies of a label.
    """
    groups = group_targets(sources, targets)
    is_evaluated = groups.sizes >= 3
    if is_evaluated.sum() < 2 or groups.sizes[is_evaluated].sum() < max(groups.sizes.sum() / 3, 20):
        return None
    agreement = _compute_agreement(groups, is_evaluated)
    if agreement < MIN_QUANTITY_AGREEMENT:
        return None
    # Count only the evaluated groups, whose target distribution may differ from that of the column.
    values, counts = np.unique(
        targets[np.isin(sources, groups.keys[is_evaluated]) & ~np.isnan(targets)], return_counts=True
    )
    frequencies = counts / counts.sum()
    is_one_to_one = np.square(frequencies).sum() <= MAX_CHANCE_AGREEMENT and is_evaluated.sum() >= MIN_GROUPS
    has_large_groups = groups.sizes[is_evaluated].mean() >= MIN_GROUP_SIZE
    if is_one_to_one and (agreement >= HIGH_AGREEMENT or (is_measured and has_large_groups)):
        return DependencyAssessment(agreement, True)
    min_agreement = max(MIN_AGREEMENT, frequencies.max() + MIN_GAIN * (1 - frequencies.max()))
    if agreement >= min_agreement and _is_homogeneous(groups, values[counts.argmax()]):
        # With few distinct targets, an association is indistinguishable from a dependency with frequent faults.
        suggests = agreement >= MIN_SUGGESTION_AGREEMENT or np.square(frequencies).sum() <= MAX_SUGGESTION_CHANCE
        # If `targets` determine `sources` better than the reverse, they are subcategories and not faults.
        reverse = group_targets(targets, sources)
        is_hierarchy = agreement < HIGH_AGREEMENT < _compute_agreement(reverse, reverse.sizes >= 3) - 0.05
        return None if is_hierarchy else DependencyAssessment(agreement, True, bool(suggests))
    is_nearly_exact = max(1 - agreement, 1 / counts.sum()) <= min(
        MAX_RARE_ERROR_RATE, (1 - frequencies.max()) / CHANCE_RATIO
    )
    return DependencyAssessment(agreement, False) if is_nearly_exact else None


def select_reliable_groups(groups: Groups, agreement: float) -> np.ndarray:
    """Return a mask of the groups whose mode is taken as the correct value."""
    is_reliable = ~groups.is_tied
    if agreement < HIGH_AGREEMENT:
        return is_reliable & (groups.mode_counts > 1)
    # A significantly frequent second value is valid, for example if two towns have the same name.
    is_split = (groups.second_counts > 1) & (binom.sf(groups.second_counts - 1, groups.sizes, 1 - agreement) < 0.01)
    return is_reliable & ~is_split
