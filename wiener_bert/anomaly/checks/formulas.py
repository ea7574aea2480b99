"""Find columns that are approximately linear in a few others, with regression that is robust to outliers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

MAX_TERMS, MAX_CANDIDATES, MIN_ROWS = 4, 48, 30
# The residuals of the fitted rows must be below MAX_RELATIVE_RESIDUAL times the target's scale.
MAX_RELATIVE_RESIDUAL = 0.15
# A term is kept only if removing it multiplies the error by at least MIN_ERROR_RATIO.
MIN_ERROR_RATIO = 1.5


class Formula(NamedTuple):
    """`columns[target] ≈ constant + Σ weights · columns[terms]`."""

    target: int
    terms: list[int]
    weights: list[float]
    error: float


def _select_candidates(table: np.ndarray) -> list[tuple[int, list[int]]]:
    """Return targets with their best predictors by forward selection, best predicted first."""
    # Outliers would dominate the correlations, so drop their rows, or clip if that would drop half of the rows.
    low, high = np.nanquantile(table, [0.01, 0.99], axis=0)
    is_inlier = ((table >= low) & (table <= high)).all(1)
    inliers = table[is_inlier] if is_inlier.mean() > 0.5 else table.clip(low, high)
    scaled = np.nan_to_num((inliers - np.nanmean(inliers, 0)) / (np.nanstd(inliers, 0) + 1e-300))
    correlations = scaled.T @ scaled / len(scaled)
    candidates = []
    for target in np.flatnonzero(correlations.diagonal() > 0.25).tolist():
        terms: list[int] = []
        factors = np.empty((0, len(correlations)))  # Partial Cholesky factor of `correlations`, one row per term.
        for _ in range(min(MAX_TERMS, len(correlations) - 1)):
            variances = (correlations.diagonal() - np.square(factors).sum(0)).clip(1e-6)
            gains = np.square(correlations[target] - factors[:, target] @ factors) / variances
            gains[[target, *terms]] = -1
            terms.append(term := int(gains.argmax()))
            factors = np.vstack([factors, (correlations[term] - factors[:, term] @ factors) / variances[term] ** 0.5])
        candidates.append((1 - np.square(factors[:, target]).sum() / correlations[target, target], target, terms))
    return [(target, terms) for unexplained, target, terms in sorted(candidates)[:MAX_CANDIDATES] if unexplained < 0.6]


def _fit_trimmed_regression(
    table: np.ndarray, target: int, terms: list[int], fitted_fraction: float, evaluated_fraction: float
) -> Formula | None:
    """Fit by least trimmed squares (Rousseeuw, 1984), starting from the rows nearest the median."""
    data = table[:, [target, *terms]]
    data = data[~np.isnan(data).any(1)]
    if len(data) < MIN_ROWS:
        return None
    centered = data - np.median(data, 0)
    if not (scale := np.quantile(np.abs(centered), 0.98, axis=0)).all():
        return None
    scaled = centered / scale
    targets, design = scaled[:, 0], np.column_stack([scaled[:, 1:], np.ones(len(data))])
    is_fitted = np.abs(scaled).max(1) <= 1
    # Trimming more rows takes more iterations to converge.
    for _ in range(5 if fitted_fraction > 0.8 else 12):
        solution = np.linalg.lstsq(design[is_fitted], targets[is_fitted])[0]
        residuals = np.abs(targets - design @ solution)
        is_fitted = residuals <= (max_residual := np.quantile(residuals, fitted_fraction)) + 1e-9
    target_scale = np.quantile(np.abs(targets), fitted_fraction)
    error = float(
        np.sqrt(np.square(np.sort(residuals)[: int(evaluated_fraction * len(data))]).mean()) / (target_scale or 1e-300)
    )
    weights = (solution[:-1] * scale[0] / scale[1:]).tolist()
    return Formula(target, terms, weights, error) if max_residual < MAX_RELATIVE_RESIDUAL * target_scale else None


def find_formulas(table: np.ndarray, fitted_fraction: float, evaluated_fraction: float) -> Iterator[Formula]:
    """Yield linear formulas among the columns of `table`. For products, pass logarithms.

    Args:
        table: `(rows, columns)`, with NaN for missing values.
        fitted_fraction: The fraction of the rows that a formula is fitted on: those with the smallest residuals.
        evaluated_fraction: The fraction that its error is computed on. A larger one keeps terms that are usually 0.
    """
    for target, terms in _select_candidates(table):
        formula = _fit_trimmed_regression(table, target, terms, fitted_fraction, evaluated_fraction)
        for term in terms[::-1]:
            if formula and len(formula.terms) > 1:
                simpler = _fit_trimmed_regression(
                    table,
                    target,
                    [other for other in formula.terms if other != term],
                    fitted_fraction,
                    evaluated_fraction,
                )
                formula = simpler if simpler and simpler.error < MIN_ERROR_RATIO * formula.error + 1e-4 else formula
        if formula:
            yield formula
