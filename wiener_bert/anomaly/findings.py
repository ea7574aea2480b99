"""A finding: a cell or a column, an issue type, a reason and a suggested value."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple

import pandas as pd

FINDING_COLUMNS = ["row", "column", "issue_type", "value", "suggested_value", "score", "reason"]


class IssueType(StrEnum):
    """The type of a finding. The values are serialized in issues files and saved detectors."""

    INVALID_VALUE = "invalid_value"
    MISSING_VALUE = "missing_value"
    MISSING_MARKER = "missing_marker"
    MIXED_FORMAT = "mixed_format"
    MIXED_UNIT = "mixed_unit"
    SPELLING_VARIANT = "spelling_variant"
    DAMAGED_ENCODING = "damaged_encoding"
    RARE_VALUE = "rare_value"
    OUTLIER = "outlier"
    BROKEN_DEPENDENCY = "broken_dependency"
    BROKEN_FORMULA = "broken_formula"
    WRONG_ORDER = "wrong_order"
    DUPLICATE_KEY = "duplicate_key"
    DUPLICATE_ROW = "duplicate_row"
    UNUSUAL_COMBINATION = "unusual_combination"
    UNUSUAL_CONTENT = "unusual_content"
    BLANK_COLUMN = "blank_column"
    CONSTANT_COLUMN = "constant_column"
    NEW_FORMAT = "new_format"
    SHIFTED_DISTRIBUTION = "shifted_distribution"


class Diagnosis(NamedTuple):
    """The issue type and reason of a finding. `suggestion` is None if there is none, and "" for a missing value."""

    issue_type: IssueType
    reason: str
    suggestion: Any = None


def build_findings(records: Iterable[tuple[int | None, str, Any, float, Diagnosis]]) -> pd.DataFrame:
    """Return a frame with `FINDING_COLUMNS` from tuples of a row, a column name, a value, a score and a diagnosis."""
    lines = [
        (row, column, str(diagnosis.issue_type), value, diagnosis.suggestion, score, diagnosis.reason)
        for row, column, value, score, diagnosis in records
    ]
    return pd.DataFrame(lines, columns=FINDING_COLUMNS, dtype=object).astype({"row": "Int64", "score": float})
