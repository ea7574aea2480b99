"""Collect the findings of a file: those about whole columns, and those about cells."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from .acceptance import get_reported_column, is_accepted
from .columns.cells import sample_cells
from .columns.embedded import TextColumn
from .findings import Diagnosis, IssueType, build_findings
from .formatting import format_percentage
from .profiles import MAX_ROWS, MIN_ROWS, diagnose_missing_values
from .scaling import UNREADABLE
from .scorer import CellFinding, Scorer
from .segments import withhold_segment_suggestions
from .threshold import exceeds_false_alarm_rate

FORMAT_ISSUES = (IssueType.INVALID_VALUE, IssueType.MIXED_FORMAT, IssueType.SPELLING_VARIANT, IssueType.MIXED_UNIT)


class DetectionResult(NamedTuple):
    """The scores and the findings of one file."""

    scorer: Scorer  # With the checks and the value formats of this file.
    frame: pd.DataFrame  # The columns that the detector reads.
    scores: np.ndarray
    threshold: float
    issues: pd.DataFrame
    gate_failure: str  # Why the file fails a quality gate, or "".


def describe_gate_failure(issues: pd.DataFrame, row_count: int, rate: float, calibration_count: int) -> str:
    """Return why `issues` fail the gate, or "". `rate` is the fraction of normal rows that is flagged."""
    if names := issues.loc[issues["row"].isna(), "column"].tolist():
        return f"there is a finding about the whole of {', '.join(map(repr, names))}"
    if exceeds_false_alarm_rate(count := issues["row"].nunique(), row_count, rate, calibration_count):
        return f"{count:,} of {row_count:,} rows have findings, where {format_percentage(rate)} are expected"
    return ""


def _diagnose_columns(scorer: Scorer, frame: pd.DataFrame, findings: list[CellFinding]) -> dict[int, Diagnosis]:
    """Compare the columns of a new file with those in training."""
    format_findings = [each for each in findings if each.diagnosis.issue_type in FORMAT_ISSUES]
    format_counts, diagnoses = Counter(each.column for each in format_findings), {}
    examples = {each.column: each.diagnosis.reason for each in reversed(format_findings)}
    for index, column in enumerate(scorer.schema.columns):
        cells = frame.iloc[:, index]
        profile = scorer.profiles[index] if scorer.profiles else None
        if format_counts[index] > cells.count() / 2 and not (profile and profile.has_format_issues):
            extent = format_percentage(format_counts[index] / len(frame))
            reason = f"{column.name} has a new format in {extent} of the rows: {examples[index]}"
            diagnoses[index] = Diagnosis(IssueType.NEW_FORMAT, reason)
        elif column.row_count:
            sample = sample_cells(cells, MAX_ROWS)
            if isinstance(column, TextColumn):  # Hashing avoids computing its embeddings again.
                values, invalid_count = column.hash_to_floats(sample), 0
            else:
                encoded = column.encode_cells(sample)
                values, invalid_count = encoded.values, encoded.invalid_count
            diagnosis = diagnose_missing_values(column, values, invalid_count)
            if diagnosis := diagnosis or (profile.diagnose_column(column, sample, values) if profile else None):
                diagnoses[index] = diagnosis
    return diagnoses


def collect_findings(
    scorer: Scorer, frame: pd.DataFrame, scores: np.ndarray, threshold: float, is_new: bool
) -> pd.DataFrame:
    """Return the findings of the aligned `frame`, whose rows have `scores`. `is_new` adds those about whole columns."""
    names = scorer.schema.names
    findings = withhold_segment_suggestions(scorer.schema, frame, scorer.find_cell_issues(frame, scores, threshold))
    is_compared = is_new and scorer.is_table and len(frame) >= MIN_ROWS
    columns = _diagnose_columns(scorer, frame, findings) if is_compared else {}
    counts = Counter(each.column for each in findings)
    # A finding about a column replaces its many cell findings, except those that can be corrected.
    is_replaced = {index: counts[index] > len(frame) / 10 for index in columns}
    column_records = [
        (None, names[index], None, UNREADABLE, diagnosis)
        for index, diagnosis in columns.items()
        if not is_accepted(scorer.accepted, names[index], None, diagnosis)
    ]
    reported = {index: get_reported_column(frame, names[index], index) for index in counts}
    cell_records = [
        (row, reported[index][0], reported[index][1].iat[row], score, diagnosis)
        for row, index, score, diagnosis in findings
        if not is_replaced.get(index) or diagnosis.suggestion is not None
    ]
    return build_findings([*column_records, *cell_records])
