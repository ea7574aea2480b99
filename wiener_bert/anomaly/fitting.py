"""The steps of fitting: fit the schema and the checks, train the autoencoder, and calibrate."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..tables import Table
from .checks.autoencoder import ConditionalOutliers, Reconstruction
from .checks.base import Check
from .checks.cells import InvalidValues, RuleViolations, UnivariateOutliers
from .checks.dependencies import DependencyViolations
from .checks.distance import InfrequentCategories, NeighborDistance
from .checks.embeddings import EmbeddingOutliers
from .checks.groups import RareGroup
from .checks.images import ImageOutliers
from .checks.order import OrderViolations
from .checks.relations import FormulaViolations
from .checks.within_file import fit_file_checks
from .columns.embedded import PhotoColumn
from .columns.fitting import fit_table_schema
from .columns.pixels import PixelSchema, infer_small_grayscale_shape
from .columns.schema import Schema
from .inputs import IMAGE_COLUMN, has_images
from .profiles import ColumnProfile
from .rows import Rows
from .scaling import CERTAIN, UNIT_QUANTILE, UNREADABLE
from .scorer import Scorer
from .settings import Settings
from .threshold import MIN_OUTLIER_SCORE, calibrate_threshold, compute_max_threshold
from .training import make_config, train_autoencoder

MIN_ROWS = 10
MAX_SAMPLE_ROWS, MAX_SAMPLE_SIZE, MAX_HELD_OUT_ROWS = 16_384, 2**23, 2000
# `CERTAIN` scores in more than MIN_SYSTEMATIC_FRACTION of a column are a systematic fault, and are excluded from
# threshold calibration.
MIN_SYSTEMATIC_FRACTION, SYSTEMATIC_MARGIN = 0.015, 0.01


class FitResult(NamedTuple):
    scorer: Scorer
    scores: np.ndarray
    # The sorted scores of a training sample, corrected for the autoencoder's generalization gap.
    calibration_scores: np.ndarray


def _fit_schema(frame: pd.DataFrame, table: Table | None, settings: Settings) -> Schema:
    shape = settings.image_shape or frame.attrs.get("image_shape")
    if not shape and not settings.encoder and has_images(frame):
        shape = infer_small_grayscale_shape(frame.iloc[:, 0])
    if shape:
        return PixelSchema.fit(frame, tuple(shape))
    if has_images(frame):
        return Schema([PhotoColumn.fit(frame.iloc[:, 0], IMAGE_COLUMN, settings.encoder)], False)
    return fit_table_schema(frame, table, settings)


def _fit_table_checks(
    schema: Schema, frame: pd.DataFrame, rows: Rows, settings: Settings
) -> tuple[list[Check], np.ndarray]:
    """Return the checks in order of precedence for reasons, and a mask of the gross outliers among `rows`."""
    max_row_count, is_clean = settings.max_reference_rows, settings.assume_clean
    distances: list[tuple[Check, np.ndarray]] = [*EmbeddingOutliers.fit_checks(schema, rows, max_row_count, is_clean)]
    if schema.numbers:
        distances.append(NeighborDistance.fit(schema, rows, max_row_count, is_clean))
    is_gross = np.any([np.zeros(len(rows), bool), *(mask for _, mask in distances)], 0)
    formulas = FormulaViolations.fit_checks(schema, rows, is_clean)
    checks = [RuleViolations(), InvalidValues(), UnivariateOutliers.fit(schema, rows.select_rows(~is_gross)), *formulas]
    checks += [*OrderViolations.fit_checks(schema, rows), *DependencyViolations.fit_checks(schema, frame, is_clean)]
    checks += fit_file_checks(schema, frame, is_clean)
    if len(modeled := set(schema.input_columns.tolist())) > 1:
        checks.append(ConditionalOutliers(sorted(modeled.difference(*(each.exact_columns for each in formulas)))))
    if schema.categories and not schema.numbers:
        checks.append(InfrequentCategories.fit(schema, rows))
    return [*checks, *(check for check, _ in distances)], is_gross


def _fit_profiles(schema: Schema, checks: list[Check], rows: Rows) -> list[ColumnProfile]:
    dates = next(
        (rows.values[:, index] for index, each in schema.quantities.items() if each.value_format.is_date), None
    )
    dependencies = [check for check in checks if isinstance(check, DependencyViolations)]
    # Columns that a date or a counter determines vary between files, so they are not tested for a shift.
    times = {index for index in schema.quantities if index not in schema.numbers}
    periodic = {check.column for check in dependencies if any(each.column in times for each in check.determinants)}
    return [
        ColumnProfile.fit(
            column, rows.values[:, index], dates, index in periodic, rows.violations[:, index].mean() > 0.4
        )
        for index, column in enumerate(schema.columns)
    ]


def _get_systematic_fault_threshold(rows: Rows) -> float:
    return max(MIN_SYSTEMATIC_FRACTION * len(rows), 3)


def _score_repaired_rows(scorer: Scorer, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the row scores without `RuleViolations`, and a mask of the rows that have no systematic fault."""
    scorer = replace(scorer, checks=[check for check in scorer.checks if not isinstance(check, RuleViolations)])
    cell_scores = scorer.score_cells(rows)
    is_certain = (cell_scores >= CERTAIN) & (scorer.scoring == "auto") & scorer.is_table
    is_faulty = is_certain[:, is_certain.sum(0) > _get_systematic_fault_threshold(rows)].any(1)
    # Violations also count as systematic if their total over all columns exceeds the threshold.
    is_violating = (is_certain & np.isin(cell_scores, [CERTAIN, UNREADABLE])).any(1)
    is_faulty |= is_violating & (is_violating.sum() > _get_systematic_fault_threshold(rows))
    return scorer.checks[-1].reduce_scores(scorer.schema, rows, cell_scores), ~is_faulty | (
        (~is_faulty).sum() < MIN_ROWS
    )


def fit_scorer(frame: pd.DataFrame, table: Table | None, settings: Settings, seed: int) -> FitResult:
    """Fit on `frame`. `table` is the file that it was read from, if any."""
    _check_row_count(len(frame))
    schema = _fit_schema(frame, table, settings)
    # The sample does not depend on `seed`, which changes only the autoencoder.
    sample_size = max(min(MAX_SAMPLE_ROWS, MAX_SAMPLE_SIZE // schema.row_size), settings.max_reference_rows)
    order = np.random.default_rng(0).permutation(len(frame))
    rows = schema.encode_frame(frame.iloc[order[:sample_size]])
    rows = rows.select_rows(rows.errors == "")
    _check_row_count(len(rows))
    is_gross = is_suspected = np.zeros(len(rows), bool)
    checks: list[Check]
    if settings.scoring != "auto":
        checks = [
            RareGroup.fit(schema, rows, settings.max_reference_rows)
            if settings.scoring == "rare_group"
            else Reconstruction()
        ]
    elif schema.image_shape:
        check, is_gross, is_suspected = ImageOutliers.fit(
            schema, rows, settings.max_reference_rows, settings.assume_clean
        )
        checks = [check]
    else:
        checks, is_gross = _fit_table_checks(schema, frame, rows, settings)

    is_held_out = np.arange(len(rows)) < min(max(len(rows) // 10, min(len(rows) // 5, 100)), MAX_HELD_OUT_ROWS)
    config = make_config(schema, settings.attention, settings.model_config or {})
    model = train_autoencoder(
        config, rows.select_rows(~(is_held_out | is_gross | is_suspected)).inputs, settings.steps, seed
    )
    scorer = Scorer(model, schema, checks, settings.scoring)
    scorer.profiles = _fit_profiles(schema, checks, rows) if scorer.is_table else []
    rows = scorer.run_autoencoder(rows)
    is_normal = is_held_out & ~is_gross
    # Exclude the outliers of the other checks. `ConditionalOutliers` scores 0 until it is calibrated.
    if any(isinstance(check, ConditionalOutliers) for check in checks):
        is_normal[is_normal] = _score_repaired_rows(scorer, rows.select_rows(is_normal))[0] <= MIN_OUTLIER_SCORE
    normal_rows = rows.select_rows(is_normal if is_normal.any() else is_held_out)
    for each in checks:
        each.calibrate_scores(schema, normal_rows)

    scores, is_used = _score_repaired_rows(scorer, rows)
    # Reconstruction scores are not normalized, so `unreadable_score` is derived from them.
    if settings.scoring == "reconstruction":
        scorer.unreadable_score = max(UNREADABLE, 2 * float(np.quantile(scores, UNIT_QUANTILE)))
    if settings.scoring == "auto" and not settings.assume_clean:
        scorer.max_threshold = compute_max_threshold(scores, is_gross)
    calibration_scores = _add_generalization_gap(scores[is_used], is_held_out[is_used])
    if scorer.is_table and settings.scoring == "auto":
        counts = (scorer.score_cells(rows) == CERTAIN).sum(0)
        scorer.systematic_columns = np.flatnonzero(counts > _get_systematic_fault_threshold(rows)).tolist()
        threshold = min(calibrate_threshold(calibration_scores, settings.false_alarm_rate), scorer.max_threshold)
        scorer.systematic_score = float(np.clip(threshold + SYSTEMATIC_MARGIN, 1, CERTAIN))
    # A sample of all rows already has its encoding and the autoencoder's outputs.
    scores = scorer.score_rows(rows)[np.argsort(order)] if len(rows) == len(frame) else scorer.score_frame(frame)
    return FitResult(scorer, scores, calibration_scores)


def _add_generalization_gap(scores: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
    """Return sorted `scores`, with the generalization gap added where `is_held_out` is False."""
    if is_held_out.all() or not is_held_out.any():
        return np.sort(scores)
    quantiles = np.linspace(0.5, 0.9, 9)
    gap = np.mean(np.quantile(scores[is_held_out], quantiles) - np.quantile(scores[~is_held_out], quantiles))
    return np.sort(scores + max(gap, 0) * ~is_held_out)


def _check_row_count(count: int) -> None:
    if count < MIN_ROWS:
        raise ValueError(f"Fitting needs at least {MIN_ROWS} rows that can be read; got {count} sample(s).")
