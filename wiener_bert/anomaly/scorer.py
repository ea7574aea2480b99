"""Score and diagnose rows with a fitted schema, autoencoder and checks."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..models.autoencoder.modeling import TransformerAutoencoder
from ..tables import Table
from .acceptance import AcceptedIssue, find_accepted_values, get_reported_column, is_accepted
from .checks.autoencoder import ConditionalOutliers
from .checks.base import Check
from .checks.cells import RuleViolations
from .checks.within_file import fit_file_checks
from .columns.schema import Schema
from .findings import Diagnosis, IssueType
from .inputs import infer_value_formats
from .neighbors import map_fixed_blocks
from .profiles import ColumnProfile
from .rows import Prediction, Rows
from .scaling import CERTAIN, MEDIAN_SCORE, UNREADABLE

logger = logging.getLogger(__name__)

MAX_CHUNK_SIZE, MAX_CHUNK_ROWS = 2**21, 32_768
MAX_LOGGED_ERRORS, REASONS_PER_ROW = 10, 3
# A cell is listed as a reason if its score reaches `CERTAIN`, or MIN_REASON_FRACTION of its row's maximum.
MIN_REASON_FRACTION = 0.6
# A predicted category is suggested if its probability reaches MIN_SUGGESTION_PROBABILITY, and MIN_SUGGESTION_LIFT times
# its prior.
MIN_SUGGESTION_PROBABILITY, MIN_SUGGESTION_LIFT = 0.95, 1.3


class CellFinding(NamedTuple):
    row: int
    column: int
    score: float
    diagnosis: Diagnosis


def _log_unreadable_rows(frame: pd.DataFrame, errors: np.ndarray) -> None:
    rows = np.flatnonzero(errors != "")
    for row in rows[:MAX_LOGGED_ERRORS]:
        name = repr(str(cell)) if isinstance(cell := frame.iat[row, 0], Path) else f"Image {row + 1}"
        logger.warning("%s %s. It is flagged.", name, errors[row])
    if len(rows) > MAX_LOGGED_ERRORS:
        logger.warning("%s more images cannot be read.", f"{len(rows) - MAX_LOGGED_ERRORS:,}")


@dataclass
class Scorer:
    """Scores each cell by the maximum over `checks`, and each row by the maximum over its cells."""

    model: TransformerAutoencoder
    schema: Schema
    checks: list[Check]
    scoring: str
    # The upper bound of the calibrated threshold, so that gross outliers are flagged at any frequency.
    max_threshold: float = np.inf
    unreadable_score: float = UNREADABLE
    profiles: list[ColumnProfile] = field(default_factory=list)
    accepted: list[AcceptedIssue] = field(default_factory=list)
    # In `systematic_columns`, `CERTAIN` scores are frequent. They are lowered to `systematic_score`, just above the
    # threshold, so that rare faults rank higher.
    systematic_columns: list[int] = field(default_factory=list)
    systematic_score: float = CERTAIN

    @property
    def is_table(self) -> bool:
        return not self.schema.image_shape and self.schema.columns[0].role != "photograph"

    def add_file_checks(self, frame: pd.DataFrame) -> Self:
        """Return a copy that also finds the duplicates and the out-of-range dates of `frame`."""
        if self.scoring != "auto" or not self.is_table:
            return self
        return replace(self, checks=self.checks + fit_file_checks(self.schema, self.schema.align_frame(frame)))

    def replace_formats(self, table: Table) -> Self:
        """Return a copy that uses the decimal marks and date orders of `table`."""
        frame, quantities = self.schema.align_frame(table.cells), self.schema.quantities
        known = {frame.columns[index]: column.value_format for index, column in quantities.items()}
        inferred = infer_value_formats(frame[list(known)], table, known)
        formats = {
            index: replace(known[name], decimal=inferred[name].decimal, date_order=inferred[name].date_order)
            for index, name in zip(quantities, known, strict=True)
            if name in inferred
        }
        return replace(self, schema=self.schema.replace_formats(formats))

    def run_autoencoder(self, rows: Rows) -> Rows:
        """Return `rows` with the autoencoder's outputs."""

        def predict_block(block: Tensor) -> Tensor:
            output = self.model(block, return_loss=False)
            return torch.stack([output[name] for name in Prediction._fields], 1)

        return replace(rows, outputs=map_fixed_blocks(predict_block, rows.inputs))

    def iter_chunks(self, frame: pd.DataFrame) -> Iterator[Rows]:
        """Yield the encoded rows with predictions in chunks of bounded size, with a progress bar on a terminal."""
        frame, step = (
            self.schema.align_frame(frame),
            min(max(MAX_CHUNK_SIZE // self.schema.row_size, 1024), MAX_CHUNK_ROWS),
        )
        starts = range(0, max(len(frame), 1), step)
        for start in tqdm(starts, "Scoring", unit_scale=step, disable=None, delay=1, leave=False):
            yield self.run_autoencoder(self.schema.encode_frame(frame.iloc[start : start + step]))

    def _run_checks(self, rows: Rows, checks: list[Check]) -> np.ndarray:
        scores = np.zeros((len(rows), len(self.schema.columns)))
        for check in checks:
            check.update_max_scores(self.schema, rows, scores)
        scores[rows.errors != ""] = self.unreadable_score * (np.arange(scores.shape[1]) == 0)
        return scores

    def _score_unaccepted_cells(self, rows: Rows) -> np.ndarray:
        scores = self._run_checks(rows, self.checks)
        candidates = find_accepted_values(self.accepted, self.schema, rows.frame) & (scores > MEDIAN_SCORE)
        if len(selection := np.flatnonzero(candidates.any(1))):
            subset, accepted = rows.select_rows(selection), set(self.accepted)
            for row, column, _, diagnosis in self._diagnose_cells(subset, scores[selection], candidates[selection]):
                name, cells = get_reported_column(subset.frame[row : row + 1], self.schema.names[column], column)
                if is_accepted(accepted, name, cells.iloc[0], diagnosis):
                    scores[selection[row], column] = -1
            # Use only univariate scores in rows with an accepted cell, which would otherwise raise the other cells'
            # scores.
            univariate = self._run_checks(subset, [check for check in self.checks if not check.is_multivariate])
            is_suppressed = scores[selection] < 0
            scores[selection] = np.where(
                is_suppressed.any(1, keepdims=True), univariate * ~is_suppressed, scores[selection]
            )
        return scores

    def _lower_systematic_scores(self, scores: np.ndarray) -> np.ndarray:
        if not self.systematic_columns:
            return scores
        is_systematic = (scores == CERTAIN) & np.isin(np.arange(scores.shape[1]), self.systematic_columns)
        return np.where(is_systematic, self.systematic_score, scores)

    def score_cells(self, rows: Rows) -> np.ndarray:
        """Return the scores `(rows, columns)`, without the accepted issues."""
        return self._lower_systematic_scores(self._score_unaccepted_cells(rows))

    def score_rows(self, rows: Rows) -> np.ndarray:
        return self.checks[-1].reduce_scores(self.schema, rows, self.score_cells(rows))

    def score_frame(self, frame: pd.DataFrame) -> np.ndarray:
        scores, errors = zip(*((self.score_rows(rows), rows.errors) for rows in self.iter_chunks(frame)), strict=True)
        _log_unreadable_rows(frame, np.concatenate(errors))
        return np.concatenate(scores)

    def _diagnose_cells(self, rows: Rows, scores: np.ndarray, mask: np.ndarray) -> list[CellFinding]:
        """Diagnose the cells under `mask` by the first check that gives their score, in row-major order."""
        row_indices, columns = np.nonzero(mask)
        cell_scores, diagnoses = scores[mask], {}
        for cell in np.flatnonzero(rows.errors[row_indices] != "").tolist():
            diagnoses[cell] = Diagnosis(IssueType.INVALID_VALUE, f"the image {rows.errors[row_indices[cell]]}")
        suggestions = {}
        for check in self.checks:
            check_scores = self._run_checks(rows, [check])[mask] * (rows.errors[row_indices] == "")
            # Include checks without the highest score, because they may provide the suggestion.
            cells = np.flatnonzero(check_scores >= np.minimum(cell_scores, CERTAIN))
            results = (
                check.diagnose_cells(self.schema, rows.select_rows(row_indices[cells]), columns[cells])
                if len(cells)
                else []
            )
            for cell, diagnosis in zip(cells.tolist(), results, strict=True):
                if check_scores[cell] == cell_scores[cell] or isinstance(check, RuleViolations):
                    diagnoses.setdefault(cell, diagnosis)
                if diagnosis.suggestion is not None:
                    suggestions[cell] = diagnosis.suggestion
        suggestions = self._predict_categories(rows, row_indices, columns) | suggestions
        return [
            CellFinding(
                row, column, float(cell_scores[cell]), diagnoses[cell]._replace(suggestion=suggestions.get(cell))
            )
            for cell, (row, column) in enumerate(zip(row_indices.tolist(), columns.tolist(), strict=True))
        ]

    def _predict_categories(self, rows: Rows, row_indices: np.ndarray, columns: np.ndarray) -> dict[int, str]:
        """Return the autoencoder's category for each given cell, if it differs and has a high probability."""
        predictable = [index for each in self.checks if isinstance(each, ConditionalOutliers) for index in each.columns]
        cells = np.flatnonzero(np.isin(columns, list(self.schema.categories.keys() & predictable)))
        if not len(cells) or self.model.config.decoder != "masked":
            return {}
        subset = rows.select_rows(row_indices[cells])
        features = np.arange(len(cells)), np.searchsorted(self.schema.input_columns, columns[cells])
        actual, predicted = subset.inputs[features], subset.prediction.reconstruction[features]
        subset.inputs[features] = predicted
        _, surprise, log_ratio, _ = (output[features] for output in self.run_autoencoder(subset).prediction)
        is_certain = ((-surprise.sqrt()).exp() >= MIN_SUGGESTION_PROBABILITY) & (
            (-log_ratio).exp() >= MIN_SUGGESTION_LIFT
        )
        is_suggested = (is_certain & (predicted != actual)).numpy()
        pairs = zip(cells[is_suggested].tolist(), predicted[is_suggested].int().tolist(), strict=True)
        return {cell: self.schema.categories[columns[cell]].spellings[index] for cell, index in pairs}

    def _iter_findings(self, frame: pd.DataFrame, threshold: float | None) -> Iterator[CellFinding]:
        start = 0
        for rows in self.iter_chunks(frame):
            scores = self._score_unaccepted_cells(rows)
            ranked = self._lower_systematic_scores(scores)
            mask = self._select_reasons(ranked) if threshold is None else self._select_findings(rows, scores, threshold)
            for row, column, _, diagnosis in self._diagnose_cells(rows, scores, mask):
                yield CellFinding(start + row, column, float(ranked[row, column]), diagnosis)
            start += len(rows)

    def _select_reasons(self, scores: np.ndarray) -> np.ndarray:
        ranks = np.argsort(np.argsort(-scores, 1, kind="stable"), 1)
        is_high = scores >= np.minimum(MIN_REASON_FRACTION * scores.max(1, keepdims=True), CERTAIN)
        return (
            is_high
            & (ranks < REASONS_PER_ROW)
            & (scores > (MEDIAN_SCORE if self.scoring in ("auto", "rare_group") else 0))
        )

    def _select_findings(self, rows: Rows, scores: np.ndarray, threshold: float) -> np.ndarray:
        if self.scoring != "auto":
            return (np.arange(scores.shape[1]) == scores.argmax(1)[:, None]) & (scores > 0)
        univariate = self._run_checks(rows, [check for check in self.checks if not check.is_multivariate])
        # Multivariate checks receive repaired values, so a repaired cell must not suppress their findings.
        unrepaired = np.where(rows.violations & (scores == CERTAIN), 0, scores) if self.is_table else scores
        is_highest = np.arange(scores.shape[1]) == unrepaired.argmax(1)[:, None]
        is_explained = ((univariate > threshold) & (unrepaired > threshold)).any(1, keepdims=True)
        return (scores > threshold) & ((univariate > threshold) | (is_highest & ~is_explained))

    def find_cell_issues(self, frame: pd.DataFrame, scores: np.ndarray, threshold: float) -> list[CellFinding]:
        """Return the findings of the rows whose `scores` exceed `threshold` or reach `CERTAIN`."""
        threshold = min(threshold, float(np.nextafter(CERTAIN, 0))) if self.scoring == "auto" else threshold
        flagged = np.flatnonzero(
            (scores > threshold) | ((scores >= self.systematic_score) & bool(self.systematic_columns))
        )
        return [
            each._replace(row=int(flagged[each.row])) for each in self._iter_findings(frame.iloc[flagged], threshold)
        ]

    def list_reasons(self, frame: pd.DataFrame) -> list[dict[int, str]]:
        """Return each row's reasons by column index, highest score first. A normal row may have none."""
        reasons: list[dict[int, str]] = [{} for _ in range(len(frame))]
        for row, column, _, diagnosis in sorted(self._iter_findings(frame, None), key=lambda each: -each.score):
            if diagnosis.reason not in reasons[row].values():
                reasons[row][column] = diagnosis.reason
        return reasons
