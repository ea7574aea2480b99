"""Findings that a user has accepted, which are not reported again."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ..tables import find_column
from .columns.cells import compute_keys, factorize_cells
from .columns.schema import Schema
from .findings import Diagnosis, IssueType
from .inputs import IMAGE_COLUMN, has_images


@dataclass(frozen=True)
class AcceptedIssue:
    """A finding without its row index.

    `value` and `suggestion` come from `_compute_match_keys`. A `value` of None matches every cell, and an empty
    `suggestion` every suggestion.
    """

    column: str
    issue_type: str
    value: str | None
    suggestion: str = ""


def _compute_match_keys(cells: list[object]) -> list[str]:
    """Return keys that are invariant to a spreadsheet's number formatting and leading apostrophes."""
    texts = ["" if pd.isna(np.array(cell)) else str(cell).strip().removeprefix("'") for cell in cells]
    return compute_keys(pd.Series([text.removesuffix(" 00:00:00") for text in texts], dtype=object))


def parse_accepted_issues(issues: pd.DataFrame, schema: Schema, is_table: bool) -> list[AcceptedIssue]:
    """Parse the rows of `issues`. One without `row` and `value` accepts its issue type for the entire column.

    Raises:
        ValueError: If a line has an unknown column or issue type, or is about an image that is not a file.
    """
    names = ("row", "column", "issue_type", "value", "suggested_value")
    lines = issues[[find_column(issues, name) for name in names]].set_axis(names, axis=1).dropna(how="all")
    known, accepted = pd.DataFrame(columns=list(dict.fromkeys([*schema.names, IMAGE_COLUMN]))), []
    keys = (_compute_match_keys(lines[name].tolist()) for name in ("row", "value", "suggested_value"))
    for column, issue_type, row, value, suggestion in zip(lines["column"], lines["issue_type"], *keys, strict=True):
        if issue_type not in list(IssueType):
            raise ValueError(f"Cannot accept the issue type {issue_type!r}. The types are {', '.join(IssueType)}.")
        name = str(column) if str(column) in known else find_column(known, str(column).removeprefix("'"))
        if name == IMAGE_COLUMN and row and not value and not is_table:
            raise ValueError("A finding about an image can be accepted only if its value is the path of a file.")
        accepted.append(
            AcceptedIssue(name, issue_type, value, suggestion)
            if row or value
            else AcceptedIssue(name, issue_type, None)
        )
    return accepted


def get_reported_column(frame: pd.DataFrame, name: str, index: int) -> tuple[str, pd.Series]:
    """Return the column name and values that findings report for column `index`. An image's value is its path."""
    if has_images(frame):
        return IMAGE_COLUMN, frame.iloc[:, 0].map(lambda source: str(source) if isinstance(source, Path) else None)
    return name, frame.iloc[:, index]


def find_accepted_values(accepted: list[AcceptedIssue], schema: Schema, frame: pd.DataFrame) -> np.ndarray:
    """Return a mask `(rows, columns)` of the cells that have the column and the value of an accepted issue."""
    mask = np.zeros((len(frame), len(schema.columns)), bool)
    for index, name in enumerate(schema.names if accepted else []):
        name, cells = get_reported_column(frame, name, index)
        if values := [issue.value for issue in accepted if issue.column == name]:
            codes, distinct = factorize_cells(cells)
            mask[:, index] = pd.Index(_compute_match_keys([*distinct, None])).isin(values)[codes] | (None in values)
    return mask


def is_accepted(accepted: Collection[AcceptedIssue], column: str, cell: object, diagnosis: Diagnosis) -> bool:
    if not accepted:
        return False
    value, suggestion = _compute_match_keys([cell, diagnosis.suggestion])
    keys = (None, ""), (value, ""), (value, suggestion)
    return any(AcceptedIssue(column, diagnosis.issue_type, *key) in accepted for key in keys)
