"""The text that the command prints: each issue once, then the rows with the highest scores."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ...anomaly.findings import IssueType
from ...anomaly.formatting import format_cell
from ...anomaly.inputs import has_images
from ...anomaly.issues import DetectionResult

MAX_LISTED_NAMES, MAX_LISTED_ISSUES, EXAMPLE_COUNT, MAX_ROWS_PER_ISSUE = 12, 40, 2, 3
# Each finding of these types has its own cause, so they may fill the list of rows.
INDIVIDUAL_ISSUES = (IssueType.OUTLIER, IssueType.UNUSUAL_COMBINATION, IssueType.UNUSUAL_CONTENT)


def escape_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def format_roles(roles: dict[str, str], max_name_count: int = MAX_LISTED_NAMES) -> list[str]:
    """Return one line per role in `roles`, with at most `max_name_count` column names."""
    lines = []
    for role in dict.fromkeys(roles.values()):
        names = [name for name in roles if roles[name] == role]
        remainder = f" and {len(names) - max_name_count:,} more" if len(names) > max_name_count else ""
        lines.append(escape_control_characters(f"{role}: {', '.join(names[:max_name_count])}{remainder}"))
    return lines


def group_issues(issues: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the findings of each column and issue type, by descending score. Whole columns and large groups lead."""
    groups = issues.sort_values("score", ascending=False, kind="stable").groupby(["column", "issue_type"], sort=False)
    return sorted((group for _, group in groups), key=lambda group: (group["row"].notna().all(), -len(group)))


def format_extent(group: pd.DataFrame) -> str:
    return "whole column" if group["row"].hasnans else f"{len(group):,} cell{'s' * (len(group) > 1)}"


def iter_examples(group: pd.DataFrame) -> Iterator[str]:
    for row, reason, suggestion in group.drop_duplicates("reason")[["row", "reason", "suggested_value"]][
        :EXAMPLE_COUNT
    ].to_numpy():
        ending = (
            "" if suggestion is None else f"; suggested: {format_cell(suggestion) if suggestion != '' else 'missing'}"
        )
        yield f"{'' if pd.isna(row) else f'in row {row + 1}, '}{reason}{ending}"


def select_top_rows(result: DetectionResult, count: int) -> np.ndarray:
    """Return the rows with the highest scores, with at most `MAX_ROWS_PER_ISSUE` for each systematic issue."""
    is_listed = result.scores <= result.threshold
    for group in group_issues(result.issues.dropna(subset="row")):
        is_individual = group["issue_type"].iloc[0] in INDIVIDUAL_ISSUES or has_images(result.frame)
        is_listed[group["row"].to_numpy(int)[: None if is_individual else MAX_ROWS_PER_ISSUE]] = True
    order = np.argsort(-result.scores, kind="stable")
    return order[is_listed[order]][:count]


def format_summary(result: DetectionResult, cells: pd.DataFrame, top_count: int) -> str:
    scores, groups = result.scores, group_issues(result.issues)
    lines = [f"{(scores > result.threshold).sum()} of {len(scores)} rows score above {result.threshold:.3g}."]
    lines.append("Issues by column:" if groups else "No issues were found.")
    for group in groups[:MAX_LISTED_ISSUES]:
        lines.append(f"  {group['column'].iloc[0]}: {group['issue_type'].iloc[0]}, {format_extent(group)}")
        lines += [f"    {example}" for example in iter_examples(group)]
    if len(groups) > MAX_LISTED_ISSUES:
        lines.append(f"  and {len(groups) - MAX_LISTED_ISSUES:,} more")
    lines.append("Highest scores:")
    rows = select_top_rows(result, top_count)
    for row, reasons in zip(rows, result.scorer.list_reasons(result.frame.iloc[rows]), strict=True):
        file = f"{cells.iat[row, 0]}: " if has_images(result.frame) and cells.shape[1] else ""
        lines.append(
            f"row {row + 1:<7} score {scores[row]:<8.3g} {file}{'; '.join(reasons.values()) or 'no value is unusual'}"
        )
    return "\n".join(map(escape_control_characters, lines))
