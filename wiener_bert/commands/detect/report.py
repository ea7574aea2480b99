"""A self-contained HTML report: a summary by column and issue, the findings, and the rows with the highest scores."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from jinja2 import Environment, PackageLoader

from ...anomaly.checks.groups import concatenate_features
from ...anomaly.inputs import has_images
from ...anomaly.issues import DetectionResult
from ...anomaly.report import plot_scores
from .analysis import Analysis
from .gallery import encode_data_url, render_gallery
from .summary import format_extent, format_roles, group_issues, iter_examples, select_top_rows

SEARCHED_ROWS, SEARCHED_CELLS, SIMILAR_IMAGE_COUNT = 16_384, 2**21, 3
MAX_LISTED_FINDINGS, MIN_FINDINGS_PER_ISSUE = 5000, 10


def _format_text(cell: object) -> str:
    return "" if pd.api.types.is_scalar(cell) and pd.isna(cell) else str(cell)


def _find_similar_rows(
    result: DetectionResult, rows: np.ndarray, columns: list[int | None], count: int
) -> list[np.ndarray]:
    """Return for each of `rows` the nearest among the lowest-scoring 80%: by its column if that is embedded."""
    schema, normal = result.scorer.schema, np.flatnonzero(result.scores <= np.quantile(result.scores, 0.8))
    normal = normal[:: len(normal) // min(SEARCHED_ROWS, SEARCHED_CELLS // schema.row_size) + 1]
    encoded, similar = schema.encode_frame(result.frame.iloc[np.concatenate([rows, normal])]), []
    all_features = concatenate_features(schema, encoded)
    for index, (row, column) in enumerate(zip(rows, columns, strict=True)):
        features = (
            encoded.embeddings[column] if column in encoded.embeddings and result.scorer.is_table else all_features
        )
        # Without the clamp, an outlier would be matched with the most extreme normal row.
        distances = (features[len(rows) :] - features[index]).square_().clamp_max_(1).nan_to_num_(1).sum(1)
        order = normal[torch.argsort(distances, stable=True).numpy()]
        similar.append(order[order != row][:count])
    return similar


def _format_caption(analysis: Analysis, row: int) -> str:
    frame = analysis.result.frame
    labels = [name for name in analysis.cells if has_images(frame) or name not in frame][:3]
    return ", ".join([f"row {row + 1}", *map(_format_text, analysis.cells.iloc[row][labels])])


def _describe_row(analysis: Analysis, row: int, reasons: dict[int, str], similar: np.ndarray) -> dict[str, Any]:
    result, own = analysis.result, analysis.result.issues[analysis.result.issues["row"].eq(row).fillna(False)]
    entry = {
        "score": result.scores[row],
        "reasons": list(reasons.values()),
        "issues": own[["column", "issue_type"]].to_numpy().tolist(),
    }
    if not result.scorer.is_table:
        captions = ["This image", "Heat map", *(f"Normal: {_format_caption(analysis, other)}" for other in similar)]
        sources = render_gallery(result.scorer, result.frame.iloc[[row, *similar]])
        return entry | {"title": _format_caption(analysis, row), "gallery": list(zip(sources, captions, strict=False))}
    indices = dict.fromkeys([*reasons, *map(result.scorer.schema.names.index, own["column"])])
    affected, cells = (
        [result.frame.columns[index] for index in indices],
        analysis.cells.iloc[[row, *similar]].astype(object),
    )
    columns = [
        (name, list(map(_format_text, cells[name])), name in affected) for name in dict.fromkeys([*affected, *cells])
    ]
    return entry | {"title": f"row {row + 1}", "similar": (similar + 1).tolist(), "columns": columns}


def render_report(analysis: Analysis, name: str, top_count: int) -> str:
    """Return the page for the file `name`, with `top_count` rows in detail."""
    result, scorer = analysis.result, analysis.result.scorer
    rows, groups = select_top_rows(result, top_count), group_issues(result.issues)
    reasons = scorer.list_reasons(result.frame.iloc[rows])
    similar = _find_similar_rows(
        result, rows, [next(iter(each), None) for each in reasons], 1 if scorer.is_table else SIMILAR_IMAGE_COUNT
    )
    group_size = max(MAX_LISTED_FINDINGS // max(len(groups), 1), MIN_FINDINGS_PER_ISSUE)
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    environment.filters["text"] = _format_text
    return environment.get_template("report.html.jinja").render(
        name=name,
        row_count=len(result.scores),
        flagged_count=int((result.scores > result.threshold).sum()),
        finding_count=len(result.issues),
        detector=analysis.detector,
        summary=[
            (*group.iloc[0][["column", "issue_type"]], format_extent(group), list(iter_examples(group)))
            for group in groups
        ],
        findings=[line for group in groups for line in group[:group_size].assign(row=group["row"] + 1).itertuples()],
        roles=format_roles(analysis.detector.roles_, len(scorer.schema.names)) if scorer.is_table else [],
        histogram=encode_data_url(plot_scores(result.scores, result.threshold)),
        entries=[_describe_row(analysis, *parts) for parts in zip(rows, reasons, similar, strict=True)],
    )
