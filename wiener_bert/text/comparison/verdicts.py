"""Summarize the runs' scores as differences, tables and verdicts."""

from typing import Any

import numpy as np
import pandas as pd

from ..evaluation import describe_baseline_failures
from ..tasks import Task
from ..tasks.base import LOWER_IS_BETTER
from .arms import ARMS
from .intervals import compute_paired_interval

# The probability of at least one false positive among the verdicts of a comparison.
FAMILYWISE_ERROR_RATE = 0.05
NO_DIFFERENCE = "no difference shown"

Runs = dict[str, list[dict[str, Any]]]  # Maps each arm to one result per seed.


def summarize_runs(
    task: Task, metric: str, runs: Runs, baselines: dict[str, dict[str, Any]], row_counts: dict[str, int], control: str
) -> dict[str, Any]:
    """Return the content of `comparison.json`, except for its settings.

    Args:
        task: The task.
        metric: The metric of the verdicts.
        runs: The result of each seed, by arm.
        baselines: The scores of the constant baseline, by test set.
        row_counts: The number of rows, by test set.
        control: The arm that differs from the Wiener arm only in the distance function.
    """
    other_arms = [arm for arm in runs if arm != "wiener"] if "wiener" in runs else []
    # Bonferroni correction over all verdicts.
    confidence = 1 - FAMILYWISE_ERROR_RATE / max(1, len(other_arms) * len(row_counts))
    tests: dict[str, Any] = {}
    for test, baseline in baselines.items():
        means = {
            arm: {name: float(_collect_scores(arm_runs, "scores", test, name).mean()) for name in task.metrics}
            for arm, arm_runs in runs.items()
        }
        differences = {
            other_arm: {
                name: _compute_difference(runs["wiener"], runs[other_arm], test, name, confidence)
                for name in task.metrics
            }
            for other_arm in other_arms
        }
        tests[test] = {
            "rows": row_counts[test],
            "means": means,
            "baseline": baseline,
            "behind_baseline": {
                arm: failures for arm in runs if (failures := describe_baseline_failures(task, means[arm], baseline))
            },
            "wiener_minus": differences,
            "verdicts": {other_arm: get_verdict(differences[other_arm][metric], metric) for other_arm in other_arms},
        }
        tests[test]["verdict"] = tests[test]["verdicts"].get(control)
    summary = {
        "task": task.name,
        "metric": metric,
        "seeds": [run["seed"] for run in next(iter(runs.values()))],
        "confidence": confidence,
        "control": control,
        "tests": tests,
        "seconds": {arm: float(np.mean([run["seconds"] for run in arm_runs])) for arm, arm_runs in runs.items()},
    }
    if shares := [run["wiener_share"] for run in runs.get("wiener", []) if "wiener_share" in run]:
        summary["wiener_share"] = pd.DataFrame(shares).mean().to_dict()
    reported_runs = {
        arm: [{key: run[key] for key in run if key != "without_groups"} for run in runs[arm]] for arm in runs
    }
    return summary | {"runs": reported_runs}


def _collect_scores(runs: list[dict[str, Any]], key: str, test: str, metric: str) -> np.ndarray:
    return np.array([run[key][test][metric] for run in runs])


def _compute_difference(
    wiener_runs: list[dict[str, Any]], other_runs: list[dict[str, Any]], test: str, metric: str, confidence: float
) -> dict[str, Any]:
    differences = _collect_scores(wiener_runs, "scores", test, metric) - _collect_scores(
        other_runs, "scores", test, metric
    )
    jackknife_differences = _collect_scores(wiener_runs, "without_groups", test, metric) - _collect_scores(
        other_runs, "without_groups", test, metric
    )
    return compute_paired_interval(differences, jackknife_differences, confidence)


def get_verdict(interval: dict[str, Any], metric: str) -> str:
    """Return the verdict for a confidence `interval` of the Wiener arm's `metric` minus that of another arm."""
    if interval["low"] is None or interval["low"] <= 0 <= interval["high"]:
        return NO_DIFFERENCE
    return "Wiener is better" if (interval["mean"] < 0) == (metric in LOWER_IS_BETTER) else "Wiener is worse"


def format_summary(summary: dict[str, Any]) -> str:
    """Return the score table and the verdicts of each test set in `summary`, as text."""
    sections = []
    for name, test in summary["tests"].items():
        sections.append(f"Scores on {name!r} ({test['rows']} rows), means over the seeds {summary['seeds']}")
        sections.append(_format_table(summary, name))
        sections.append("\n".join(_format_verdicts(summary, test)))
    if share := summary.get("wiener_share"):
        sections.append(f"Wiener share: {share['before']:.3f} before fine-tuning, {share['after']:.3f} after.")
    return "\n\n".join(filter(None, sections))


def _format_table(summary: dict[str, Any], name: str) -> str:
    test, metric = summary["tests"][name], summary["metric"]
    rows = {}
    for arm, means in test["means"].items():
        values = _collect_scores(summary["runs"][arm], "scores", name, metric)
        rows[ARMS[arm]] = {key: f"{value:.4f}" for key, value in means.items()} | {
            f"{metric} range": f"{values.min():.4f} to {values.max():.4f}",
            "seconds": f"{summary['seconds'][arm]:.1f}",
        }
    rows["baseline"] = {key: f"{value:.4f}" for key, value in test["baseline"].items() if key != "always"}
    return pd.DataFrame.from_dict(rows, orient="index").fillna("").to_string()


def _format_verdicts(summary: dict[str, Any], test: dict[str, Any]) -> list[str]:
    metric, lines = summary["metric"], []
    for other_arm, verdict in test["verdicts"].items():
        interval = test["wiener_minus"][other_arm][metric]
        interval_text = "an interval needs two seeds and two rows"
        if interval["low"] is not None:
            interval_text = (
                f"{100 * summary['confidence']:.4g}% interval {interval['low']:+.4f} to {interval['high']:+.4f}"
            )
        line = f"Wiener against {ARMS[other_arm]}: {verdict} ({metric} {interval['mean']:+.4f}; {interval_text})."
        if other_arm == summary["control"]:
            line = f"Verdict on Wiener attention. {line}"
        elif other_arm == "dot":
            line = f"Gain over stock BERT, with that of normalization and relative positions. {line}"
        lines.append(line)
    for arm, failures in test["behind_baseline"].items():
        prediction = test["baseline"]["always"]
        lines.append(f"With {ARMS[arm]}, the model does not beat always predicting {prediction!r} in {failures}.")
    return lines
