"""Fit the schema of a table: each column's format, role, rules and statistics."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ...tables import Table
from ...tables.columns import convert_to_text
from ...tables.formats import ValueFormat
from ..inputs import check_column_names, has_column_names, infer_value_formats
from ..rules.base import Rule, apply_rules
from ..rules.formats import CodeFormat, MissingMarkerRule, NumberFormat, TimeFormat
from ..rules.spelling import EncodingRule, SpellingRule
from ..settings import Settings
from .base import Column, IdentifierColumn, find_missing_cells, repair_cells
from .categories import CategoricalColumn
from .cells import factorize_cells, sample_cells, select_texts
from .embedded import TextColumn
from .quantities import NumericColumn, SequentialColumn
from .roles import CATEGORY, IDENTIFIER, MEASUREMENT, RUNNING, TEXT, infer_roles, resolve_roles
from .schema import Schema

# The limits on the categories that the autoencoder models: per column, and in total.
MAX_MODELED_CATEGORIES, MAX_TOTAL_CATEGORIES = 128, 2048


def _fit_rules(
    cells: pd.Series, role: str, value_format: ValueFormat, is_clean: bool, has_empty_cells: bool
) -> list[Rule]:
    """Return the rules of a column. `has_empty_cells` is True if the table writes missing values as empty cells."""
    rules: list[Rule | None] = [MissingMarkerRule()] if has_empty_cells and role in (MEASUREMENT, RUNNING) else []
    codes, distinct = factorize_cells(sample_cells(cells) if cells.dtype.kind == "O" else cells[:0])
    # Include a workbook's typed numbers and dates, so that a few text cells do not determine the format.
    texts = convert_to_text(distinct).dropna() if role in (MEASUREMENT, RUNNING) else select_texts(distinct)
    counts = pd.Series(np.bincount(codes + 1)[1:])[texts.index]
    if role in (MEASUREMENT, RUNNING):
        rule_class = NumberFormat if value_format.is_number else TimeFormat
        rules.append(rule_class.fit(texts, counts, is_clean, value_format))
    elif len(texts):
        rules.append(EncodingRule())
        texts = apply_rules([EncodingRule()], texts)[0]
        totals = counts.groupby(texts).sum()
        spelling = SpellingRule.fit(totals.index.to_series().reset_index(drop=True), totals.to_numpy(), is_clean)
        rules.append(spelling if spelling.spellings else None)
        rules.append(None if role == TEXT else CodeFormat.fit(texts, counts, is_clean, role == CATEGORY))
    return [rule for rule in rules if rule]


def fit_table_schema(frame: pd.DataFrame, table: Table | None, settings: Settings) -> Schema:
    """Fit the schema of `frame`. `table` is the file that it was read from, if any."""
    has_names, frame = has_column_names(frame), frame.set_axis(check_column_names(frame), axis=1)
    given = resolve_roles(frame, settings.roles)
    names = [name for name in frame if given.get(name) not in (CATEGORY, IDENTIFIER, TEXT)]
    formats = infer_value_formats(frame[names], table)
    roles = infer_roles(frame, formats, given)
    category_count = list(roles.values()).count(CATEGORY)
    max_modeled_count = min(max(MAX_TOTAL_CATEGORIES // max(category_count, 1), 2), MAX_MODELED_CATEGORIES)
    is_clean, has_rules = settings.assume_clean, settings.scoring == "auto"
    samples = (sample_cells(cells) for _, cells in frame.items() if cells.dtype.kind == "O")
    has_empty_cells = not is_clean and any(find_missing_cells(cells).any() for cells in samples)
    columns: list[Column] = []
    for name, cells in frame.items():
        role, value_format = roles[name], formats.get(name, ValueFormat())
        rules = _fit_rules(cells, role, value_format, is_clean, has_empty_cells) if has_rules else []
        cells = repair_cells(rules, cells)[0]
        column: Column
        if role == CATEGORY:
            column = CategoricalColumn.fit(cells, name, max_modeled_count)
        elif role == TEXT:
            column = TextColumn.fit(cells, name, settings.encoder)
        elif role == IDENTIFIER:
            column = IdentifierColumn.fit(cells, name)
        else:
            column_class = NumericColumn if role == MEASUREMENT else SequentialColumn
            column = column_class.fit(cells, name, value_format, finds_faults=has_rules and not is_clean)
        columns.append(replace(column, rules=rules))
    if not any(column.category_counts for column in columns):
        raise ValueError(
            "There is nothing to score: every column is empty, an identifier or a counter "
            f"({', '.join(frame.columns[:10])}). To score one of them, specify its role."
        )
    return Schema(columns, has_names)
