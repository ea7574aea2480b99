"""Detect violations of a sum or product formula between columns, such as total = quantity × price."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..columns.fences import drop_gross_outliers
from ..columns.schema import Schema
from ..findings import Diagnosis, IssueType
from ..formatting import format_rounded
from ..rows import Rows
from ..scaling import (
    INLIER_QUANTILE,
    MIN_RATIO,
    SHARED_MARGIN,
    UNIT_QUANTILE,
    compute_normal_limit,
    convert_ratio_to_score,
)
from .base import Check
from .formulas import MIN_ROWS, Formula, find_formulas

SEARCHED_ROWS, MAX_RELATIONS, MAX_IDENTITY_COLUMNS = 2000, 24, 32
WEIGHT_TOLERANCE = 0.02
# MIN_RESIDUAL is the lower bound of `Relation.step`, relative to the target's scale.
MIN_RESIDUAL = 0.002
# A relation is exact if EXACT_FRACTION of the rows satisfy it, or IDENTITY_FRACTION if it has no fitted coefficient.
EXACT_FRACTION, IDENTITY_FRACTION = 0.89, 0.55
GROSS_STEP_COUNT = 20
# A violation is attributed to the target, unless a term's plausibility gain is higher by TARGET_PRIOR.
TARGET_PRIOR = 0.3


def _infer_precision(values: np.ndarray) -> float:
    """Return the unit that `values` are rounded to, such as 0.01, or else 0."""
    units = (10.0**-digits for digits in range(7))
    return next((unit for unit in units if np.mean(np.abs(values / unit - np.rint(values / unit)) < 0.01) > 0.95), 0.0)


@dataclass
class Relation:
    """`target ≈ constant + Σ weight · term`, or for a product `target ≈ constant · Π term ^ weight`."""

    target: int
    terms: list[int]
    weights: list[float]
    constant: float
    is_product: bool
    rounding: float = 0.0
    # `low` and `high` bound the inlier residuals. `step` is the unit of distance beyond them.
    low: float = 0.0
    high: float = 0.0
    step: float = 1.0
    is_exact: bool = False

    @classmethod
    def fit(cls, formula: Formula, is_product: bool, values: np.ndarray) -> Self:
        weights = [float(round(w)) if round(w) and abs(w - round(w)) < WEIGHT_TOLERANCE else w for w in formula.weights]
        relation = cls(formula.target, formula.terms, weights, float(is_product), is_product)
        values = values[~np.isnan(values[:, relation.columns]).any(1)]
        actual, unscaled = values[:, relation.target], relation.compute_expected_values(values)
        with np.errstate(all="ignore"):
            relation.constant = float(np.nanmedian(actual / unscaled if is_product else actual - unscaled))
        relation.rounding = _infer_precision(actual) / 2
        residuals = relation._compute_residuals(values)
        relation.step = MIN_RESIDUAL * (
            1 if is_product else float(np.quantile(np.abs(actual - np.median(actual)), INLIER_QUANTILE))
        )
        is_exact = np.abs(residuals) <= relation.step
        # Residuals within a few units of precision are rounding errors of the terms, not faults.
        is_near = np.abs(actual - relation.compute_expected_values(values)) <= 8 * relation.rounding
        has_only_faults = relation.is_identity and (is_near & ~is_exact).sum() <= (~is_exact).sum() / 4
        relation.is_exact = bool(is_exact.mean() > (IDENTITY_FRACTION if has_only_faults else EXACT_FRACTION))
        residuals = residuals[is_exact] if relation.is_exact else drop_gross_outliers(residuals)
        relation.low, relation.high = np.quantile(residuals, [1 - UNIT_QUANTILE, UNIT_QUANTILE]).tolist()
        relation.step = max((relation.high - relation.low) / 3, relation.step)
        return relation

    @property
    def columns(self) -> list[int]:
        return [self.target, *self.terms]

    @property
    def is_identity(self) -> bool:
        """Whether the relation is a sum or product of several columns with weights of ±1 and no constant."""
        return len(self.terms) > 1 and set(self.weights) <= {1, -1} and abs(self.constant - self.is_product) < 1e-4

    def compute_expected_values(self, values: np.ndarray) -> np.ndarray:
        result = np.full(len(values), self.constant)
        for column, weight in zip(values[:, self.terms].T, self.weights, strict=True):
            with np.errstate(all="ignore"):
                base = column if weight % 1 == 0 else np.abs(column)
                result = result * base**weight if self.is_product else result + weight * column
        return result.clip(-1e200, 1e200)

    def _compute_residuals(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals in excess of `rounding`. For a product, they are relative to the larger side."""
        actual, expected = values[:, self.target], self.compute_expected_values(values)
        residuals = actual - expected - (actual - expected).clip(-self.rounding, self.rounding)
        return residuals / (np.maximum(np.abs(actual), np.abs(expected)) + 1e-300) if self.is_product else residuals

    def count_steps(self, values: np.ndarray) -> np.ndarray:
        residuals = self._compute_residuals(values)
        return np.nan_to_num(np.maximum(self.low - residuals, residuals - self.high).clip(0) / self.step)

    def compute_violation_rate(self, values: np.ndarray) -> float:
        """Return the violation rate, ignoring satisfied rows at the target's median: sparse columns agree at 0."""
        is_violated, actual = self.count_steps(values) > 2, values[:, self.target]
        return float(is_violated[is_violated | (actual != np.nanmedian(actual))].mean())

    def attribute_violations(self, schema: Schema, values: np.ndarray) -> np.ndarray:
        """Return for each row the column whose distance beyond its fences decreases most when it is solved for."""
        actual, expected, gains = values[:, self.target], self.compute_expected_values(values), []
        for index, weight in zip(self.columns, [-1.0, *self.weights], strict=True):
            own, fences = values[:, index], schema.numbers[index].fences
            with np.errstate(all="ignore"):
                # Keep the sign of `ratio` for weights of ±1, so that sign errors can be attributed.
                ratio = actual / expected if abs(weight) == 1 else np.abs(actual / expected)
                solved = own * ratio ** (1 / weight) if self.is_product else own + (actual - expected) / weight
                solved = expected if index == self.target else solved.clip(-1e200, 1e200)
            gains.append(np.log2((1 + fences.count_steps(own)) / (1 + fences.count_steps(solved))))
        gains[0] = gains[0] + TARGET_PRIOR
        return np.array(self.columns)[np.argmax(gains, 0)]

    def format_expression(self, names: list[str]) -> str:
        text = "" if not self.is_product or format_rounded(self.constant) == "1" else format_rounded(self.constant)
        for term, weight in sorted(zip(self.terms, self.weights, strict=True), key=lambda part: (part[1] < 0, part[0])):
            size = "" if abs(weight) == 1 else format_rounded(abs(weight))
            if self.is_product:
                text += f" {'x' if weight > 0 else '/'} {names[term]}{size and f'^{size}'}"
            else:
                text += f" {'+' if weight > 0 else '-'} {size and f'{size} x '}{names[term]}"
        if not self.is_product and abs(self.constant) > self.step:
            text += f" {'+' if self.constant > 0 else '-'} {format_rounded(abs(self.constant))}"
        return f"1{text}" if text.startswith(" /") else text.removeprefix(" x ").removeprefix(" + ").strip()

    def diagnose_violation(self, schema: Schema, rows: Rows, row: int, column: int) -> Diagnosis:
        actual, expected = rows.values[row, self.target], self.compute_expected_values(rows.values[[row]])[0]
        expression, ratio = self.format_expression(schema.names), actual / expected if expected else 0
        if self.is_product and 0.01 <= ratio < 1e6 and abs(ratio - 1) > 0.01:
            size = f"{100 * ratio:.0f}% of" if ratio < 1.995 else f"{format_rounded(ratio)} times"
            reason = f"{schema.names[self.target]} is {size} {expression}"
        else:
            result = (
                schema.numbers[self.target].format_value(expected, actual) if abs(expected) < 1e200 else "undefined"
            )
            reason = f"{schema.describe_cell(rows, row, self.target)}, but {expression} is {result}"
        if column != self.target:
            return Diagnosis(IssueType.BROKEN_FORMULA, f"{schema.describe_cell(rows, row, column)}, so {reason}")
        suggestion = None
        if self.is_exact and self.is_identity and abs(expected) < 1e200:
            rounded = round(expected / (2 * self.rounding)) * 2 * self.rounding if self.rounding else expected
            suggestion = schema.numbers[column].format_suggestion(rounded, rows.frame.iat[row, column])
        return Diagnosis(IssueType.BROKEN_FORMULA, reason, suggestion)


def _search_relations(
    values: np.ndarray, indices: list[int], fitted_fraction: float, evaluated_fraction: float
) -> Iterator[Relation]:
    """Yield one relation for each set of related columns among `indices`, most accurate first."""
    positive = [index for index in indices if (values[:, index] > 0).sum() > 4 * (values[:, index] <= 0).sum()]
    logs = np.log(np.where(values[:, positive] > 0, values[:, positive], np.nan))
    formulas = [
        (formula._replace(target=columns[formula.target], terms=[columns[term] for term in formula.terms]), is_product)
        for table, columns, is_product in [(values[:, indices], indices, False), (logs, positive, True)]
        if len(columns) > 1
        for formula in find_formulas(table, fitted_fraction, evaluated_fraction)
    ]
    by_columns: dict[frozenset[int], list[tuple[Formula, bool]]] = {}
    for formula, is_product in sorted(formulas, key=lambda pair: pair[0].error):
        key = frozenset([formula.target, *formula.terms])
        # Skip a formula whose columns are a proper subset of those of a more accurate formula.
        if key in by_columns or not any(key < other for other in by_columns):
            by_columns.setdefault(key, []).append((formula, is_product))
    for variants in list(by_columns.values())[:MAX_RELATIONS]:
        # Prefer the variant with only positive weights, and then the one whose target is the last column.
        same_kind = [pair for pair in variants if pair[1] == variants[0][1]]
        yield Relation.fit(*max(same_kind, key=lambda pair: (min(pair[0].weights) > 0, pair[0].target)), values)


@dataclass
class FormulaViolations(Check):
    relations: list[Relation]
    step_limit: float = 1.0

    @classmethod
    def fit_checks(cls, schema: Schema, rows: Rows, is_clean: bool) -> list[Self]:
        values = rows.values[:SEARCHED_ROWS]
        indices = [index for index in schema.numbers if (~np.isnan(values[:, index])).sum() >= MIN_ROWS]
        relations = list(_search_relations(values, indices, INLIER_QUANTILE, UNIT_QUANTILE))
        if not is_clean and len(indices) <= MAX_IDENTITY_COLUMNS:
            exact = {index for each in relations if each.is_exact for index in each.columns}
            others = _search_relations(values, indices, IDENTITY_FRACTION, IDENTITY_FRACTION)
            relations += [
                each for each in others if each.is_exact and each.is_identity and not exact >= {*each.columns}
            ]
        max_rates = [
            1
            - (
                UNIT_QUANTILE
                if is_clean
                else IDENTITY_FRACTION
                if each.is_exact and each.is_identity
                else EXACT_FRACTION
            )
            for each in relations
        ]
        relations = [
            each for each, rate in zip(relations, max_rates, strict=True) if each.compute_violation_rate(values) <= rate
        ]
        if not relations:
            return []
        # Fit `step_limit` on the inexact relations, so that frequent chance violations get lower scores.
        steps = np.max([each.count_steps(values) * (not (each.is_exact and each.is_identity)) for each in relations], 0)
        return [cls(relations, compute_normal_limit(SHARED_MARGIN * steps[steps < GROSS_STEP_COUNT], 1.0))]

    @property
    def exact_columns(self) -> list[int]:
        """The column indices of exact relations, which are excluded from the less accurate autoencoder check."""
        return [index for relation in self.relations if relation.is_exact for index in relation.columns]

    def _iter_violations(
        self, schema: Schema, values: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield for each relation the rows that violate it, the attributed columns, and the scores."""
        for relation in self.relations:
            ratios = relation.count_steps(values) / self.step_limit
            violating = np.flatnonzero(ratios > MIN_RATIO)
            yield (
                violating,
                relation.attribute_violations(schema, values[violating]),
                convert_ratio_to_score(ratios[violating]),
            )

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        for violating, columns, check_scores in self._iter_violations(schema, rows.values):
            np.maximum.at(scores, (violating, columns), check_scores)

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        scores = np.zeros((len(self.relations), len(rows)))
        for index, (violating, attributed, check_scores) in enumerate(self._iter_violations(schema, rows.values)):
            scores[index, violating] = check_scores * (attributed == columns[violating])
        return [
            self.relations[index].diagnose_violation(schema, rows, row, columns[row])
            for row, index in enumerate(scores.argmax(0))
        ]
