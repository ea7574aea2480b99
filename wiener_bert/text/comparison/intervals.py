"""Confidence intervals for the difference between two arms with the same seeds and test rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from ..data import Example, get_row_indices
from ..tasks import Task
from ..tasks.base import Outputs

_JACKKNIFE_GROUP_COUNT = 20


def compute_jackknife_scores(task: Task, examples: Sequence[Example], outputs: Outputs) -> dict[str, list[float]]:
    """Partition the rows into fixed groups, and compute each metric with one group left out at a time.

    Args:
        task: The task.
        examples: The test examples. The examples of one row stay in one group.
        outputs: The model's output for each example.

    Returns:
        For each metric, one score per omitted group.
    """
    row_indices, targets = get_row_indices(examples), task.get_targets(examples)
    group_count = min(_JACKKNIFE_GROUP_COUNT, row_indices[-1] + 1)
    groups = np.random.default_rng(0).permutation(row_indices[-1] + 1)[row_indices] % group_count
    scores = []
    for group in range(group_count if group_count > 1 else 0):
        retained_indices = np.flatnonzero(groups != group).tolist()
        scores.append(
            task.compute_scores(
                [outputs[index] for index in retained_indices], [targets[index] for index in retained_indices]
            )
        )
    return {name: [group_scores[name] for group_scores in scores] for name in task.metrics}


def compute_paired_interval(
    differences: np.ndarray, jackknife_differences: np.ndarray, confidence: float
) -> dict[str, Any]:
    """Return the mean difference, with an interval for the sampling variance of both seeds and test rows.

    half-width² = t(seeds − 1)² · s² / seeds + t(groups − 1)² · (groups − 1) / groups · Σ (d_g − mean d_g)²

    Args:
        differences: `(seeds,)` score differences, with the standard deviation s.
        jackknife_differences: `(seeds, groups)` differences without one group of rows. d_g is their mean over seeds.
        confidence: The confidence level of Student's quantiles t.

    Returns:
        `mean`, `low` and `high`. The bounds are None with fewer than two seeds or groups.
    """
    seed_count, group_count = jackknife_differences.shape
    mean = float(differences.mean())
    if seed_count < 2 or group_count < 2:
        return {"mean": mean, "low": None, "high": None}
    quantile = (1 + confidence) / 2
    seed_half_width = stats.t.ppf(quantile, seed_count - 1) * differences.std(ddof=1) / math.sqrt(seed_count)
    row_half_width = (
        stats.t.ppf(quantile, group_count - 1) * jackknife_differences.mean(0).std() * math.sqrt(group_count - 1)
    )
    half_width = math.hypot(seed_half_width, row_half_width)
    return {"mean": mean, "low": mean - half_width, "high": mean + half_width}
