"""The tables that the command writes: scores, issues, and a corrected copy of the input."""

import datetime

import numpy as np
import pandas as pd

from ...tables.columns import convert_to_text
from .analysis import Analysis


def build_score_table(analysis: Analysis) -> pd.DataFrame:
    """Return each row's number, score, flag and, if it is flagged, reasons, followed by its cells."""
    result, cells = analysis.result, analysis.cells[: len(analysis.result.scores)]
    is_flagged, reasons = result.scores > result.threshold, np.full(len(cells), "", dtype=object)
    reasons[is_flagged] = ["; ".join(each.values()) for each in result.scorer.list_reasons(result.frame[is_flagged])]
    columns = {
        "row": np.arange(1, len(cells) + 1),
        "score": result.scores.astype(np.float32),
        "is_anomaly": is_flagged.astype(int),
        "reasons": reasons,
    }
    while any(name in cells for name in columns):
        columns = {f"new_{name}": column for name, column in columns.items()}
    return pd.concat([pd.DataFrame(columns), cells], axis=1)


def build_issue_table(analysis: Analysis) -> pd.DataFrame:
    """Return the findings, with rows counted from 1 and values as text, as the file has them."""
    result, issues = analysis.result, analysis.result.issues.copy()
    file_names = dict(zip(result.scorer.schema.names, result.frame.columns, strict=False))
    for name, group in issues.dropna(subset="row").groupby("column") if result.scorer.is_table else ():
        issues.loc[group.index, "value"] = (
            analysis.cells[file_names[name]].iloc[group["row"].to_numpy(int)].to_numpy(object)
        )
    texts = {name: convert_to_text(issues[name]) for name in ("value", "suggested_value")}
    return issues.assign(row=issues["row"] + 1, score=issues["score"].astype(np.float32), **texts)


def build_corrected_table(analysis: Analysis) -> pd.DataFrame:
    """Return the input's cells with every suggested value applied."""
    result, corrected = analysis.result, analysis.cells.copy()
    file_names = dict(zip(result.scorer.schema.names, result.frame.columns, strict=True))
    for name, group in result.issues.dropna(subset="suggested_value").groupby("column"):
        corrected[file_names[name]] = _apply_suggestions(
            corrected[file_names[name]], group["row"].to_numpy(int), group["suggested_value"]
        )
    return corrected


def _apply_suggestions(column: pd.Series, rows: np.ndarray, suggestions: pd.Series) -> pd.Series:
    """Return `column` with the `suggestions` in `rows`, in the type that most of its cells have."""
    suggestions, cells = suggestions.mask(suggestions == ""), column.astype(object)
    cell_type = cells.dropna().map(type).value_counts().idxmax()
    if issubclass(cell_type, datetime.date):
        dates = pd.to_datetime(suggestions, format="mixed")
        suggestions = dates if issubclass(cell_type, datetime.datetime) else dates.dt.date
    elif cell_type in (int, float):
        suggestions = pd.to_numeric(suggestions, errors="coerce").astype(object).fillna(suggestions)
    elif cell_type is str:
        suggestions = suggestions.map(
            lambda value: value if isinstance(value, str) else f"{value:.12g}", na_action="ignore"
        )
    if cell_type is int:
        suggestions = pd.Series(
            [int(x) if isinstance(x, float) and x.is_integer() else x for x in suggestions], dtype=object
        )
    cells.iloc[rows] = suggestions.to_numpy(object)
    if column.dtype == "category":
        return cells.astype("category")
    # `infer_objects` would round integers to floats if a cell is missing.
    return cells if cell_type is int else cells.infer_objects()
