"""Infer each column's role from its values, independently of the column name and the row order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ...tables import find_column
from ...tables.columns import convert_to_text, match_pattern
from ...tables.formats import ValueFormat
from ...utils.checks import check_choice
from .cells import factorize_cells, parse_quantities, sample_cells, select_texts

ROLES = MEASUREMENT, CATEGORY, IDENTIFIER, RUNNING, TEXT = "measurement", "category", "identifier", "running", "text"
MIN_TEXT_WORDS = 4
# Fixed-width integers are categories from MIN_CODE_DIGITS if they have many duplicates, and otherwise identifiers from
# MIN_KEY_DIGITS.
MIN_CODE_DIGITS, MIN_KEY_DIGITS, MAX_CODE_DIGITS = 5, 9, 24
# Serial codes with fewer than MIN_ROWS_PER_CATEGORY rows each, such as invoice numbers, are identifiers, because new
# files have new values.
MIN_ROWS_PER_CATEGORY = 8
PERIOD = "(?:19|20)[0-9]{2}[-/ ]?[QWqw]?[0-9]{1,2}|[QWqw][0-9]{1,2}[-/ ](?:19|20)[0-9]{2}"


def _are_timestamps(numbers: np.ndarray, low: float, high: float) -> bool:
    """Return whether the numbers are Unix times, years, or dates such as 202403 or 20240315."""
    if any(scale < low <= high < min(2.2 * scale, 1.3 * low) for scale in (1e9, 1e12)):
        return True
    for scale, month in [(1, 1), (100, numbers % 100), (10_000, numbers // 100 % 100)]:
        is_date = (numbers % 1 == 0) & (abs(numbers // scale - 1980) < 80) & (month >= 1) & (month <= 12)
        if is_date.mean() > 0.95:
            return True
    return False


def has_fewer_duplicates_than_expected(count: int, duplicate_count: int, span: float) -> bool:
    """Return whether `duplicate_count` is significantly low for `count` independent draws from `span` integers."""
    expected = count + span * np.expm1(-count / span)
    return duplicate_count <= max(expected - 2 * (expected * (1 - expected / count) / 2) ** 0.5, 0)


def _infer_number_role(numbers: np.ndarray, row_count: int) -> str:
    low, lower, upper, high = np.quantile(numbers, [0.05, 0.25, 0.75, 0.95])
    if _are_timestamps(numbers, low, high):
        return RUNNING
    if (numbers % 1).any() or low < 0:
        return MEASUREMENT
    distinct = np.unique(numbers)
    is_uniform = 0.4 * (high - low) < upper - lower < 0.7 * (high - low)
    is_dense = is_uniform and len(distinct) >= max(20, len(numbers) / 2) and high - low < 100 * row_count
    if is_dense and has_fewer_duplicates_than_expected(
        len(numbers), len(numbers) - len(distinct), (high - low + 1) / 0.9
    ):
        return RUNNING
    digit_count = len(str(int(np.median(numbers))))
    # Long keys have a lower threshold, so that truncated cells do not change their role to measurement.
    has_one_width = (np.floor(np.log10(numbers.clip(1))) == digit_count - 1).mean() > (
        0.9 if digit_count < MIN_KEY_DIGITS else 0.5
    )
    has_one_width &= high < 10**digit_count
    is_rounded = (distinct % (10 if digit_count < MIN_KEY_DIGITS else 10_000) == 0).mean() > 0.5
    if not MIN_CODE_DIGITS <= digit_count <= MAX_CODE_DIGITS or not has_one_width or is_rounded:
        return MEASUREMENT
    if len(distinct) <= len(numbers) / 2:
        return RUNNING if is_uniform and high - low < len(distinct) > len(numbers) / MIN_ROWS_PER_CATEGORY else CATEGORY
    return IDENTIFIER if digit_count >= MIN_KEY_DIGITS else MEASUREMENT


def _count_words(cells: pd.Series) -> float:
    """Return the median word count. In Chinese or Japanese, two characters count as a word."""
    texts = convert_to_text(cells).str.slice(0, 200)
    return float((texts.str.count(r"\S+") + texts.str.count("[\u3040-\u9fff]") // 2).median())


def _infer_text_role(cells: pd.Series) -> str:
    codes, distinct = factorize_cells(cells)
    singleton_fraction = (np.bincount(codes) == 1).sum() / len(codes)
    if singleton_fraction > 0.25 and _count_words(distinct) >= MIN_TEXT_WORDS:
        return TEXT
    texts = convert_to_text(distinct)
    is_numbered = match_pattern(texts, r"[^0-9]{0,8}[0-9][-/0-9]*").mean() > 0.9
    is_serial = is_numbered and len(distinct) >= max(20, len(codes) / MIN_ROWS_PER_CATEGORY)
    return (
        IDENTIFIER if singleton_fraction > 0.5 or is_serial or match_pattern(texts, PERIOD).mean() > 0.9 else CATEGORY
    )


def _infer_role(column: pd.Series, value_format: ValueFormat | None) -> str:
    cells = sample_cells(column).dropna()
    if isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.infer_dtype(cells) == "boolean":
        return CATEGORY
    if value_format is None:
        return _infer_text_role(cells)
    values = parse_quantities(cells, value_format)[0]
    numbers = values[~np.isnan(values)]
    if not len(numbers):
        return MEASUREMENT if value_format.unit else IDENTIFIER
    if not value_format.is_number:
        return RUNNING if value_format.is_date else MEASUREMENT
    if cells.dtype.kind == "O" and match_pattern(select_texts(cells), "0[0-9]+").mean() > 0.01:
        return _infer_text_role(cells)
    return _infer_number_role(numbers, len(column))


def resolve_roles(frame: pd.DataFrame, roles: Mapping[Any, str] | None) -> dict[str, str]:
    """Validate the `roles` that a user gave, and return them under the exact names of the columns."""
    resolved = {find_column(frame, str(name)): role for name, role in (roles or {}).items()}
    for name, role in resolved.items():
        check_choice(f"roles[{name!r}]", role, ROLES)
    return resolved


def infer_roles(frame: pd.DataFrame, formats: Mapping[str, ValueFormat], given: Mapping[str, str]) -> dict[str, str]:
    """Return each column's role: the `given` one, or else the inferred one."""
    roles = {name: given.get(name) or _infer_role(column, formats.get(name)) for name, column in frame.items()}
    if set(roles.values()) <= {IDENTIFIER, RUNNING}:
        # If no column is scorable, treat multi-word identifiers as text, or without identifiers, running columns as
        # measurements.
        inferred = [name for name in roles if name not in given and frame[name].count()]
        phrases = [name for name in inferred if roles[name] == IDENTIFIER and _count_words(frame[name].dropna()) >= 2]
        has_identifier = IDENTIFIER in roles.values()
        roles |= dict.fromkeys(phrases, TEXT) if has_identifier else dict.fromkeys(inferred, MEASUREMENT)
    return roles
