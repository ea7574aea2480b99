"""Withhold a suggested number if a category explains the finding, as a coupon code explains a lower total."""

from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.stats import binom

from .columns.cells import factorize_cells
from .columns.schema import Schema
from .findings import IssueType
from .formatting import format_cell, format_percentage
from .scorer import CellFinding

SEGMENT_ISSUES = (IssueType.MIXED_UNIT, IssueType.BROKEN_FORMULA)
# A segment is a category in which at least MIN_COUNT rows and MIN_FRACTION of the rows have the finding, and
# significantly more than in the whole file.
MIN_COUNT, MIN_FRACTION, SIGNIFICANCE = 3, 0.8, 1e-3


def _describe_segments(schema: Schema, frame: pd.DataFrame, rows: np.ndarray) -> dict[int, str]:
    """Return a description for each of `rows` that is in a segment."""
    descriptions: dict[int, str] = {}
    for index, column in schema.categories.items():
        codes, categories = factorize_cells(frame.iloc[:, index])
        sizes = np.bincount(codes + 1)
        counts = np.bincount(codes[rows] + 1, minlength=len(sizes))
        is_significant = binom.sf(counts - 1, sizes, len(rows) / len(frame)) < SIGNIFICANCE
        is_segment = is_significant & (counts >= np.maximum(MIN_COUNT, MIN_FRACTION * sizes))
        for row in rows[is_segment[codes[rows] + 1]].tolist():
            code = codes[row] + 1
            category = format_cell(categories.iat[code - 1]) if code else "missing"
            fraction = format_percentage(counts[code] / sizes[code])
            descriptions.setdefault(row, f"{fraction} of the rows where {column.name} is {category} have this issue")
    return descriptions


def withhold_segment_suggestions(schema: Schema, frame: pd.DataFrame, findings: list[CellFinding]) -> list[CellFinding]:
    """Return `findings`, with the segment named in the reason, and no suggestion, for those in a segment."""
    groups = defaultdict(list)
    for row, column, _, diagnosis in findings:
        if diagnosis.issue_type in SEGMENT_ISSUES:
            groups[column, diagnosis.issue_type].append(row)
    descriptions = {
        (row, column): description
        for (column, _), rows in groups.items()
        for row, description in _describe_segments(schema, frame, np.array(rows)).items()
    }

    def update_finding(finding: CellFinding) -> CellFinding:
        if not (description := descriptions.get((finding.row, finding.column))):
            return finding
        reason = f"{finding.diagnosis.reason}; {description}"
        return finding._replace(diagnosis=finding.diagnosis._replace(reason=reason, suggestion=None))

    return list(map(update_finding, findings))
