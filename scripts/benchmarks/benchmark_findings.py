"""Benchmark cell-level findings on dirty tables, on injected frequent faults, and between files.

DATA contains `tables/` and `adbench/`, as docs/benchmarks.md lists them.
"""

import argparse
import html
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import fault_tasks as tasks
import numpy as np
import pandas as pd
from benchmarking import print_header, print_row
from sklearn.metrics import roc_auc_score
from table_tasks import load_adbench_tasks

from wiener_bert import AnomalyDetector
from wiener_bert.anomaly.checks.autoencoder import ConditionalOutliers
from wiener_bert.anomaly.checks.cells import RuleViolations
from wiener_bert.anomaly.checks.dependencies import DependencyViolations
from wiener_bert.anomaly.issues import collect_findings

ABLATIONS = {
    "Without rules": RuleViolations,
    "Without dependencies": DependencyViolations,
    "Without the autoencoder": ConditionalOutliers,
}
REAL_TABLES = ("taxis", "sales", "weather", "films")


def evaluate_findings(issues: pd.DataFrame, dirty: pd.DataFrame, clean: pd.DataFrame) -> dict[str, float]:
    """Score the findings against `clean`: a cell is faulty if it differs, and a suggestion is correct if it matches."""
    issues = issues[issues["column"].isin(dirty.columns)].dropna(subset="row")
    cells = issues["row"].to_numpy(int), dirty.columns.get_indexer(issues["column"])
    is_faulty, expected, is_suggested = (
        (dirty != clean).to_numpy(),
        clean.to_numpy()[cells],
        issues["suggested_value"].notna(),
    )
    true_positive_count = is_faulty[cells].sum()
    return {
        "Precision": true_positive_count / max(len(issues), 1),
        "Recall": true_positive_count / is_faulty.sum(),
        "F1": 2 * true_positive_count / (len(issues) + is_faulty.sum()),
        "With a suggestion": is_suggested.mean(),
        "Correct suggestions": (issues["suggested_value"] == expected)[is_suggested].mean(),
    }


def find_autoencoder_disagreements(dirty: pd.DataFrame) -> pd.DataFrame:
    """Return the cells that differ from the autoencoder's prediction. Low-cardinality columns are categories."""
    names = [name for name in dirty if dirty[name].nunique() < len(dirty) / 2]
    predicted = AnomalyDetector(roles=dict.fromkeys(names, "category"), steps=1000).fit(dirty).reconstruct(dirty)[names]
    rows, columns = np.nonzero((predicted != dirty[names]).to_numpy())
    return pd.DataFrame(
        {"row": rows, "column": predicted.columns[columns], "suggested_value": predicted.to_numpy()[rows, columns]}
    )


def benchmark_dirty_tables(data_directory: Path, _: int) -> None:
    print_header("Table", "Method", "Precision", "Recall", "F1", "With a suggestion", "Correct suggestions")
    for name in tasks.BENCHMARKS:
        dirty, clean = tasks.read_benchmark(data_directory / "tables", name)
        detector = AnomalyDetector().fit(dirty)
        results = {"Detector": detector.find_issues(dirty)}
        for label, kind in ABLATIONS.items():
            scorer = replace(
                detector.scorer_, checks=[each for each in detector.scorer_.checks if not isinstance(each, kind)]
            )
            results[label] = collect_findings(scorer, dirty, scorer.score_frame(dirty), detector.threshold_, False)
        results["The autoencoder alone"] = find_autoencoder_disagreements(dirty)
        for label, issues in results.items():
            print_row(name, label, *(f"{value:.3f}" for value in evaluate_findings(issues, dirty, clean).values()))
    print_header("Clean table", "Cells reported")
    for name in (*(f"{name}_clean" for name in tasks.BENCHMARKS), *REAL_TABLES):
        cells = tasks.read_cells(data_directory / f"tables/{name}.csv")
        print_row(name, f"{len(AnomalyDetector().fit(cells).find_issues(cells)) / cells.size:.2%}")


def benchmark_injected_faults(data_directory: Path, seed: int) -> None:
    for title, faults in {"Development": tasks.DEVELOPMENT_FAULTS, "Test": tasks.TEST_FAULTS}.items():
        print_header(f"{title}: F1 in the column", "Column", *(f"{rate:.0%}" for rate in tasks.FAULT_RATES))
        for fault in faults:
            scores = []
            for rate in tasks.FAULT_RATES:
                dirty, clean = tasks.inject_fault(data_directory / "tables", fault, rate, seed)
                issues = AnomalyDetector().fit(dirty).find_issues(dirty)
                scores.append(evaluate_findings(issues, dirty[[fault.column]], clean[[fault.column]])["F1"])
            print_row(fault.kind, f"{fault.file}: {fault.column}", *(f"{score:.2f}" for score in scores))


def benchmark_gate(data_directory: Path, seed: int) -> None:
    """Fit on half of a table, and run the quality gate on files of 150 other rows, sampled randomly or by date."""
    print_header("Table", "Split", "Normal files that pass", "Missing: fail", "Constant: fail", "Rescaled: fail")
    for name, date in {"taxis": "pickup", "sales": "date", "weather": "Date/Time", "films": "year"}.items():
        table = pd.read_csv(data_directory / f"tables/{name}.csv").sample(frac=1, random_state=seed)
        # The film titles contain HTML entities, which are real faults and fail the gate.
        table = table.assign(title=table["title"].map(html.unescape)) if "title" in table else table
        for split, frame in {"Random": table, "By time": table.sort_values(date, kind="stable")}.items():
            train, new = frame[: len(frame) // 2], frame[len(frame) // 2 :]
            detector, failures = AnomalyDetector().fit(train), defaultdict(list)
            starts = np.linspace(0, len(new) - 150, 20).astype(int)
            files = [
                new.sample(150, random_state=start) if split == "Random" else new[start : start + 150]
                for start in starts
            ]
            pass_count = sum(not detector.analyze(file).gate_failure for file in files)
            for kind, file in tasks.iter_column_faults(files[0]):
                if not file.equals(files[0]):
                    failures[kind].append(bool(detector.analyze(file).gate_failure))
            print_row(
                name, split, f"{pass_count} of 20", *(f"{sum(each)} of {len(each)}" for each in failures.values())
            )


def benchmark_categorical_tables(data_directory: Path, _: int) -> None:
    """Benchmark on ADBench's tables of up to 40 columns, each discretized into five equal-width categories."""
    results = {}
    for path in sorted((data_directory / "adbench").glob("*.npz")):
        task = load_adbench_tasks(path)[0]
        if task.train_x.shape[1] <= 40:
            frame = pd.DataFrame(task.train_x).apply(lambda column: pd.cut(column, 5, labels=list("abcde")).astype(str))
            frequencies = frame.apply(lambda column: column.map(column.value_counts(normalize=True)))
            scores = (
                AnomalyDetector().fit(frame).decision_scores_,
                -frequencies.mean(axis=1),
                -np.log(frequencies).sum(axis=1),
            )
            results[task.name] = [roc_auc_score(task.test_is_anomaly, each) for each in scores]
    print_header("AUROC", "Detector", "Mean frequency", "Sum of log frequencies")
    for name, row in (results | {"Mean": np.mean(list(results.values()), 0)}).items():
        print_row(name, *(f"{value:.3f}" for value in row))


def main() -> None:
    parts = {
        "dirty": benchmark_dirty_tables,
        "planted": benchmark_injected_faults,
        "gate": benchmark_gate,
        "categorical": benchmark_categorical_tables,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--seed", type=int, default=10, help="settings were tuned on seed 0")
    args = parser.parse_args()
    parts[args.part](args.data, args.seed)


if __name__ == "__main__":
    main()
