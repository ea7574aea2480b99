"""Detect violations of functional dependencies, such as postal code → town."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..columns.base import repair_cells
from ..columns.embedded import TextColumn
from ..columns.schema import Schema
from ..findings import Diagnosis, IssueType
from ..formatting import format_cell
from ..rows import Rows
from ..scaling import CERTAIN, convert_frequency_to_score
from .base import Check, update_maximum
from .determinants import (
    DATE_PARTS,
    DependencyAssessment,
    assess_dependency,
    extract_keys,
    group_targets,
    select_reliable_groups,
)

MAX_COLUMNS, MAX_ROWS, SEARCHED_ROWS, MAX_DETERMINANTS = 32, 500_000, 5000, 3
PERIOD_COUNT, MAX_RATE_RANGE = 10, 0.7
# A group's mode is suggested only if its frequency in the group exceeds MIN_SUGGESTION_SUPPORT.
MIN_SUGGESTION_SUPPORT = 2 / 3

Source = tuple[int, str | None]  # (column index, one of DATE_PARTS or None)


@dataclass
class Determinant:
    column: int
    date_part: str | None
    max_score: float
    # Columns: key (ascending), expected value, its count, group size, and an index into `DependencyViolations.cells`.
    table: Tensor
    suggests: bool

    def look_up_entries(self, rows: Rows) -> np.ndarray:
        """Return the last four columns of `table` for each row, or NaN for an unknown key."""
        keys, table = extract_keys(rows.values[:, self.column], self.date_part), self.table.numpy()
        found = table[np.searchsorted(table[:, 0], keys).clip(max=len(table) - 1)]
        return np.where(found[:, :1] == keys[:, None], found[:, 1:], np.nan)


def _iter_sources(schema: Schema, values: dict[int, np.ndarray]) -> Iterator[tuple[Source, np.ndarray]]:
    """Yield each candidate source, and a sample of row indices in which small groups are kept complete."""
    for index in values:
        is_date = index in schema.quantities and schema.quantities[index].value_format.is_date
        for date_part in (None, *DATE_PARTS) if is_date else (None,):
            codes = pd.factorize(extract_keys(values[index], date_part))[0]
            if 1 <= codes.max() < len(codes) / 2:
                has_small_groups = codes.max() > SEARCHED_ROWS / 100
                order = (
                    np.argsort(codes, stable=True)
                    if has_small_groups
                    else np.random.default_rng(0).permutation(len(codes))
                )
                yield (index, date_part), order[codes[order] >= 0][:SEARCHED_ROWS]


def _is_time_dependent(schema: Schema, values: dict[int, np.ndarray], target: int, source: Source) -> bool:
    """Return whether the violations are concentrated in a period of the first date column, as after a price change."""
    dates = [
        values[index]
        for index in values
        if index in schema.quantities and schema.quantities[index].value_format.is_date
    ]
    if not dates or len(dates[0]) < PERIOD_COUNT**2:
        return False
    is_violated = _find_violations(values, target, source)[np.argsort(dates[0], stable=True)]
    return bool(np.ptp([period.mean() for period in np.array_split(is_violated, PERIOD_COUNT)]) > MAX_RATE_RANGE)


def _search_dependencies(
    schema: Schema, values: dict[int, np.ndarray]
) -> dict[int, dict[Source, DependencyAssessment]]:
    """Return up to `MAX_DETERMINANTS` sources per target, sorted by `is_certain` and then by `agreement`."""
    found: dict[int, dict[Source, DependencyAssessment]] = {target: {} for target in values}
    # Integer columns are not continuous, because they may be category codes.
    continuous = {
        index
        for index in values.keys() & schema.quantities
        if np.nansum(values[index] % 1) or not schema.quantities[index].value_format.is_number
    }
    for (source, date_part), sample in _iter_sources(schema, values):
        if source in continuous and source in schema.numbers:  # A continuous measurement cannot be a key.
            continue
        keys = extract_keys(values[source][sample], date_part)
        # Dependencies between numeric columns are handled by other checks.
        targets = values.keys() - {source} - (schema.numbers.keys() if source in schema.numbers else set())
        # In one year of data, the month would also determine identifiers such as 2024-03, so those are not targets.
        for target in targets & {*schema.categories, *schema.numbers} if date_part == "month" else targets:
            is_measured = source not in schema.quantities and target in continuous
            # Use only the first part of a date column that determines `target`, so that the column has one vote.
            if any(column == source for column, _ in found[target]):
                continue
            assessment = assess_dependency(keys, values[target][sample], is_measured)
            if assessment and not _is_time_dependent(schema, values, target, (source, date_part)):
                found[target][source, date_part] = assessment
    # If two columns determine each other and there is no third source, keep one direction: the target is the numeric
    # column, or else the later one.
    for target, sources in found.items():
        for source, _ in list(sources):
            is_mutual = (target, None) in found[source] and min(len(sources), len(found[source])) == 1
            if is_mutual and (source in schema.numbers, source) > (target in schema.numbers, target):
                sources.pop((source, None), None)
    return {
        target: dict(sorted(sources.items(), key=lambda item: item[1][1::-1], reverse=True)[:MAX_DETERMINANTS])
        for target, sources in found.items()
    }


def _find_violations(values: dict[int, np.ndarray], target: int, source: Source) -> np.ndarray:
    """Return a mask of the rows whose `target` is missing or is not the mode of its group."""
    groups = group_targets(keys := extract_keys(values[source[0]], source[1]), values[target])
    expected = pd.Series(groups.modes, groups.keys).reindex(keys).to_numpy()
    return ~np.isnan(expected) & (expected != values[target])


@dataclass
class DependencyViolations(Check):
    """Detects cells of `column` that differ from the majority vote of its `determinants`."""

    column: int
    determinants: list[Determinant]
    cells: list[Any]  # The expected values, in the table's original formatting.

    @classmethod
    def fit_checks(cls, schema: Schema, frame: pd.DataFrame, is_clean: bool) -> list[Self]:
        indices = [index for index, column in enumerate(schema.columns) if not isinstance(column, TextColumn)]
        indices, frame = sorted(indices, key=schema.numbers.__contains__)[:MAX_COLUMNS], frame[:MAX_ROWS]
        if set(indices) <= set(schema.numbers):
            return []
        values = {index: schema.columns[index].encode_cells(frame.iloc[:, index]).values for index in indices}
        dependencies = {target: sources for target, sources in _search_dependencies(schema, values).items() if sources}
        is_violated = {
            target: _find_violations(values, target, next(iter(dependencies[target]))) for target in dependencies
        }
        checks = []
        for target, sources in dependencies.items():
            # Halve a row's weight for each other dependency that it violates, because the row is less reliable.
            weights = 0.5 ** (sum(is_violated.values()) - is_violated[target].astype(int))
            distinct, first_rows = np.unique(values[target], return_index=True)
            determinants = []
            for (source, date_part), (agreement, is_certain, suggests) in sources.items():
                groups = group_targets(extract_keys(values[source], date_part), values[target], weights)
                is_reliable = groups.second_counts == 0 if is_clean else select_reliable_groups(groups, agreement)
                table = np.column_stack([*groups[:3], groups.sizes, np.searchsorted(distinct, groups.modes)])[
                    is_reliable
                ]
                max_score = (
                    CERTAIN
                    if is_certain
                    else min(float(convert_frequency_to_score(max(1 - agreement, 1 / len(frame)))), CERTAIN)
                )
                determinants += (
                    [Determinant(source, date_part, max_score, torch.from_numpy(table), suggests)] if len(table) else []
                )
            cells = repair_cells(schema.columns[target].rules, frame.iloc[first_rows, target])[0].tolist()
            cells = [cell if isinstance(cell, str | int | float) else str(cell) for cell in cells]
            checks += [cls(target, determinants, cells)] if determinants else []
        return checks

    def _count_votes(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's score, the index of the winning determinant, and that determinant's `table` entry."""
        entries = np.stack([determinant.look_up_entries(rows) for determinant in self.determinants], 1)
        expected, actual = entries[..., 0], rows.values[:, self.column, None]
        # An expected value with a count of 1 may impute a missing value, but does not flag a present one.
        expected = np.where((entries[..., 1] > 1) | np.isnan(actual), expected, np.nan)
        votes = (expected[:, :, None] == expected[:, None]).sum(2)
        winners = votes.argmax(1)
        is_contradicted = votes.max(1) > (expected == actual).sum(1)
        max_scores = np.array([determinant.max_score for determinant in self.determinants])
        return is_contradicted * max_scores[winners], winners, entries[np.arange(len(rows)), winners]

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        update_maximum(scores[:, self.column], self._count_votes(rows)[0])

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        diagnoses, (_, winners, entries) = [], self._count_votes(rows)
        for row, (count, size, index) in enumerate(entries[:, 1:].astype(int).tolist()):
            source, expected = self.determinants[winners[row]], self.cells[index]
            condition = f"whose {schema.describe_cell(rows, row, source.column)}"
            condition = (
                f"with the same {source.date_part} in {schema.names[source.column]}" if source.date_part else condition
            )
            support = f"{format_cell(expected)} in {count:,} of the {size:,} non-missing rows"
            reason = f"{schema.describe_cell(rows, row, self.column)}, but {support} {condition}"
            suggestion = expected if source.suggests and count > MIN_SUGGESTION_SUPPORT * size else None
            diagnoses.append(Diagnosis(IssueType.BROKEN_DEPENDENCY, reason, suggestion))
        return diagnoses
