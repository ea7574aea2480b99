"""Checks that compare each value with the autoencoder's prediction from the rest of its row."""

from dataclasses import dataclass, field

import numpy as np

from ..columns.schema import Schema
from ..findings import Diagnosis, IssueType
from ..formatting import format_cell, format_rounded
from ..rows import Rows
from ..scaling import compute_normal_limit, convert_ratio_to_score
from .base import Check, reduce_by_column, update_maximum

# MIN_LOG_RATIO is the lower bound of each column's limit, so a smaller excess log ratio scores below 1.
MIN_LOG_RATIO, LOG_RATIO_COMPRESSION_SCALE = 2.0, 4.0
# The limits are estimated from few rows, so they are multiplied by MARGIN + MIN_ROWS / len(rows).
MARGIN, MIN_ROWS = 1.05, 35
MIN_LIKELIHOOD_GAIN = 0.1
# The limits are scaled to cover ROW_QUANTILE of the held-out rows, which have higher residuals than training rows.
ROW_QUANTILE = 0.995


def diagnose_predictions(schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
    """Return for each row a diagnosis that compares its cell in `columns` with the autoencoder's prediction."""
    predictions, diagnoses = schema.decode_rows(rows).to_numpy(object), []
    for row, index in enumerate(columns):
        value, predicted, expectation = rows.values[row, index], predictions[row, index], None
        if schema.image_shape:
            expectation = f"the image suggests {format_rounded(round(predicted, 2))}"
        elif index in schema.numbers and not np.isnan(value):
            expectation = f"the row suggests about {schema.numbers[index].format_estimate(predicted, value)}"
        elif index in schema.categories and value >= 0 and schema.categories[index].spellings[int(value)] != predicted:
            expectation = f"the row suggests {format_cell(predicted)}"
        ending = f"and the rest of {expectation}" if expectation else "which the rest of the row does not predict"
        diagnoses.append(
            Diagnosis(IssueType.UNUSUAL_COMBINATION, f"{schema.describe_cell(rows, row, index)}, {ending}")
        )
    return diagnoses


@dataclass
class ConditionalOutliers(Check):
    """Detects values that are likely under their column's marginal distribution, but not given their row."""

    candidates: list[int]
    # `columns` are the `candidates` that the autoencoder predicts better than their marginal distributions. `medians`
    # are their median log ratios, and `limits` the excess log ratios that score 1.
    columns: list[int] = field(default_factory=list)
    medians: list[float] = field(default_factory=list)
    limits: list[float] = field(default_factory=list)

    is_multivariate = True

    @staticmethod
    def _get_log_ratios(schema: Schema, rows: Rows) -> np.ndarray:
        return reduce_by_column(
            rows.prediction.log_ratio.numpy(), schema.input_columns, len(schema.columns), np.maximum
        )

    def _compute_excess_log_ratios(self, log_ratios: np.ndarray) -> np.ndarray:
        """Return the excess of `log_ratios` over `medians`, log-compressed because large values vary with the seed."""
        return LOG_RATIO_COMPRESSION_SCALE * np.log1p(
            (log_ratios[:, self.columns] - np.array(self.medians)).clip(0) / LOG_RATIO_COMPRESSION_SCALE
        )

    def calibrate_scores(self, schema: Schema, rows: Rows) -> None:
        if len(rows) < MIN_ROWS:
            return
        log_ratios = self._get_log_ratios(schema, rows)
        gains = -log_ratios.clip(max=MIN_LOG_RATIO).mean(0)
        self.columns = [index for index in self.candidates if gains[index] > MIN_LIKELIHOOD_GAIN]
        self.medians = np.median(log_ratios[:, self.columns], 0).tolist()
        excess = self._compute_excess_log_ratios(log_ratios)
        limits = np.array([compute_normal_limit(column, MIN_LOG_RATIO) for column in excess.T])
        row_limit = max(np.quantile((excess / limits).max(1, initial=0), ROW_QUANTILE), 1.0)
        self.limits = (limits * (MARGIN + MIN_ROWS / len(rows)) * row_limit).tolist()

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        check_scores = convert_ratio_to_score(
            self._compute_excess_log_ratios(self._get_log_ratios(schema, rows)) / np.array(self.limits)
        )
        scores[:, self.columns] = np.maximum(scores[:, self.columns], check_scores)

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        return diagnose_predictions(schema, rows, columns)


@dataclass
class Reconstruction(Check):
    """Scores each cell by its contribution to the row's mean `surprise`, without the scale of `scaling.py`."""

    is_multivariate = True

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        contributions = rows.prediction.surprise / (~rows.inputs.isnan()).sum(1, keepdim=True).clamp_min(1)
        update_maximum(scores, reduce_by_column(contributions.numpy(), schema.input_columns, len(schema.columns)))

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        return diagnose_predictions(schema, rows, columns)

    def reduce_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> np.ndarray:
        return scores.sum(1)
