"""Benchmark the detector on tables, with baselines and an ablation of each check.

DATA contains `adbench/` (Han et al., 2022) and `tables/`, as docs/benchmarks.md lists them.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import table_tasks as tasks
from anomaly_tasks import Task
from benchmarking import print_header, print_row
from pyod.models.iforest import IForest
from pyod.models.knn import KNN
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.preprocessing import StandardScaler

from wiener_bert import AnomalyDetector

CHECKS = "NeighborDistance ConditionalOutliers UnivariateOutliers InvalidValues RuleViolations"
CHECKS += " FormulaViolations OrderViolations DependencyViolations DuplicateRows"
Scores = dict[str, np.ndarray]


def compute_ablation_scores(detector: AnomalyDetector, rows: pd.DataFrame | np.ndarray) -> Scores:
    scorer = detector.scorer_
    encoded = scorer.run_autoencoder(scorer.schema.encode_frame(pd.DataFrame(rows)))
    ablations = {name: [each for each in scorer.checks if type(each).__name__ != name] for name in CHECKS.split()}
    return {"Detector": scorer.score_rows(encoded)} | {
        f"Without {name}": replace(scorer, checks=checks).score_rows(encoded) for name, checks in ablations.items()
    }


def compute_baseline_scores(train: np.ndarray, test: np.ndarray) -> Scores:
    scale = StandardScaler().fit(train).transform
    baselines = {
        "Nearest neighbour": KNN(n_neighbors=1),
        "Five neighbours": KNN(n_neighbors=5, method="mean"),
        "Nearest tenth of the rows": KNN(n_neighbors=len(train) // 10, method="mean"),
        "Isolation forest": IForest(random_state=0),
    }
    fitted = {name: baseline.fit(scale(train)) for name, baseline in baselines.items()}
    return {
        name: baseline.decision_scores_ if test is train else baseline.decision_function(scale(test))
        for name, baseline in fitted.items()
    }


def encode_as_numbers(frame: pd.DataFrame) -> np.ndarray:
    """Encode `frame` for the baselines: one-hot categories, dates as integers, and medians for missing values."""
    dates = {name: column.astype("int64") for name, column in frame.select_dtypes("datetime").items()}
    frame = frame.assign(**dates).drop(
        columns=[name for name in frame.select_dtypes("str") if frame[name].nunique() > len(frame) / 2]
    )
    numbers = pd.get_dummies(frame).astype(float)
    return numbers.fillna(numbers.median()).to_numpy()


def compute_all_scores(task: Task) -> Scores:
    return compute_ablation_scores(AnomalyDetector().fit(task.train_x), task.test_x) | compute_baseline_scores(
        task.train_x, task.test_x
    )


def benchmark_adbench(data_directory: Path, _: int) -> None:
    results = defaultdict(lambda: defaultdict(list))
    for path in sorted((data_directory / "adbench").glob("*.npz")):
        dirty, clean = tasks.load_adbench_tasks(path)
        dirty_scores, clean_scores = compute_all_scores(dirty), compute_all_scores(clean)
        assume_clean_scores = compute_ablation_scores(
            AnomalyDetector(assume_clean=True).fit(clean.train_x), clean.test_x
        )
        for name, scores in dirty_scores.items():
            metrics = [
                roc_auc_score(dirty.test_is_anomaly, scores),
                average_precision_score(dirty.test_is_anomaly, scores),
            ]
            metrics += [
                roc_auc_score(clean.test_is_anomaly, each)
                for each in (clean_scores[name], assume_clean_scores.get(name, clean_scores[name]))
            ]
            for group in ("Tuning" if dirty.name in tasks.TUNING_TABLES else "Other", "All"):
                results[f"{group} tables"][name].append(metrics)
    for group, methods in results.items():
        print_header(group, "Dirty, AUROC", "Dirty, average precision", "Clean, AUROC", "Clean, `assume_clean`")
        for name, metrics in methods.items():
            print_row(name, *(f"{each:.3f}" for each in np.mean(metrics, 0)))


def benchmark_injected_errors(data_directory: Path, seed_count: int) -> None:
    records = []
    for table in tasks.TABLES:
        for seed in range(10, 10 + seed_count):  # Seeds below 10 were used for tuning.
            frame, errors = tasks.inject_errors(table, data_directory / "tables", seed)
            detector, numbers = AnomalyDetector().fit(frame), encode_as_numbers(frame)
            methods = compute_ablation_scores(detector, frame) | compute_baseline_scores(numbers, numbers)
            top_columns = detector.explain(frame).idxmax(axis=1)
            for error in errors:
                row = {name: tasks.is_in_top_k(scores, error) for name, scores in methods.items()}
                is_attributed = (
                    float(top_columns[error.row] in error.columns) if row["Detector"] and error.columns else np.nan
                )
                records.append({"kind": error.kind, "file": table.file, "Correct column first": is_attributed} | row)
    results = pd.DataFrame(records)
    main_results = results[results["kind"] != tasks.WRONG_CATEGORY]
    groups = {
        **dict(list(results.groupby("kind"))),
        **dict(list(main_results.groupby("file"))),
        "All but the wrong category": main_results,
    }
    methods = list(results.columns[2:])
    print_header(f"Fraction in the top {tasks.TOP_K}", *methods)
    for name, group in groups.items():
        print_row(name, *(f"{group[method].mean():.2f}" for method in methods))

    frame, is_anomaly = tasks.load_hospital_table(data_directory / "tables")
    numbers, nonlinear_task = encode_as_numbers(frame), tasks.make_nonlinear_task(0)
    hospital_scores, nonlinear_scores = (
        compute_ablation_scores(AnomalyDetector().fit(frame), frame) | compute_baseline_scores(numbers, numbers),
        compute_all_scores(nonlinear_task),
    )
    print_header("AUROC", "Hospital", "Nonlinear relation")
    for name in hospital_scores:
        print_row(
            name,
            f"{roc_auc_score(is_anomaly, hospital_scores[name]):.3f}",
            f"{roc_auc_score(nonlinear_task.test_is_anomaly, nonlinear_scores[name]):.3f}",
        )


def benchmark_threshold(data_directory: Path, seed_count: int) -> None:
    flag_rates = defaultdict(list)
    for seed in range(10, 10 + seed_count):
        for task in tasks.iter_gross_outlier_tasks(seed):
            labels = AnomalyDetector().fit_predict(task.train_x)
            flag_rates[task.name].append((labels[task.test_is_anomaly].mean(), labels[~task.test_is_anomaly].mean()))
    print_header("Gross outliers", "Flagged, mean", "Flagged, min", "False alarms, max")
    for name, fractions in flag_rates.items():
        flagged, false_alarm_rates = np.transpose(fractions)
        print_row(name, f"{flagged.mean():.1%}", f"{flagged.min():.1%}", f"{false_alarm_rates.max():.1%}")

    print_header("Clean new rows", "Training rows", "Flagged, mean", "Flagged, max")
    for count in (200, 1000):
        rates = defaultdict(list)
        for seed in range(10, 10 + seed_count):
            for name, train, new in tasks.iter_temporal_splits(data_directory / "tables", count, seed):
                rates[name].append(AnomalyDetector().fit(train).predict(new).mean())
        for name, fractions in rates.items():
            print_row(name, count, f"{np.mean(fractions):.1%}", f"{max(fractions):.1%}")

    print_header("Table", "Rows flagged by all seeds, of those flagged by any")
    for table in tasks.TABLES:
        frame = tasks.inject_errors(table, data_directory / "tables", 10)[0]
        labels = np.array([AnomalyDetector(random_state=seed).fit_predict(frame) for seed in range(seed_count)])
        print_row(table.file, f"{labels.all(0).sum()} of {labels.any(0).sum()}")


def main() -> None:
    parts = {"adbench": benchmark_adbench, "mistakes": benchmark_injected_errors, "threshold": benchmark_threshold}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    parts[args.part](args.data, args.seeds)


if __name__ == "__main__":
    main()
