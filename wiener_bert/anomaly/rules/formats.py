"""Cells whose pattern of character classes differs from that of most cells in their column."""

import re
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format
from rapidfuzz.distance import OSA

from ...tables.columns import match_pattern, replace_patterns
from ...tables.dates import infer_date_order
from ...tables.formats import MISSING_MARKERS, ValueFormat, cast_plain_numbers, normalize_cells
from ..findings import Diagnosis, IssueType
from ..formatting import format_percentage
from .base import Rule
from .units import DECIMAL_FACTORS, SI_PREFIXES, find_scale_factor

DIGITS = r"[0-9](?:[0-9.,'’\x{a0}\x{202f} ]*[0-9])?(?:[eE][-+]?[0-9]+)?"
EMAIL, EMAIL_PATTERN = r"[^@\s]+@[^@\s.]+(?:\.[^@\s.]+)+", "name@domain"
# Digit runs of at least MIN_FIXED_WIDTH count as fixed-width even without leading zeros.
MIN_FIXED_WIDTH, MIN_VALID_FRACTION = 5, 0.03
DATE_ORDERS = ("day-first", "month-first")


def _compute_pattern_fractions(patterns: pd.Series, counts: pd.Series) -> pd.Series:
    """Return the fraction of the cells that has each pattern, in descending order."""
    totals = counts[patterns.index].groupby(patterns).sum()
    return totals.sort_values(ascending=False, kind="stable") / totals.sum()


@dataclass
class FormatRule(Rule):
    patterns: list[str]  # The valid patterns. Suggestions use `patterns[0]`.
    fraction: float  # The fraction of training cells that match `patterns[0]`.

    issue_type: ClassVar[IssueType] = IssueType.MIXED_FORMAT

    @abstractmethod
    def compute_patterns(self, texts: pd.Series) -> pd.Series:
        """Return the pattern of each cell that this rule applies to."""

    @abstractmethod
    def convert_cells(self, texts: pd.Series, pattern: str) -> list[str | None]:
        """Rewrite `texts`, which all have `pattern`, in the first accepted pattern. None marks a failure."""

    def find_violations(self, texts: pd.Series) -> dict[int, Diagnosis]:
        patterns, violations = self.compute_patterns(texts), {}
        patterns = patterns[~patterns.isin(self.patterns)]
        expected = f"{format_percentage(self.fraction)} of the cells have `{self.patterns[0]}`"
        for pattern, group in texts[patterns.index].groupby(patterns):
            reason = f"has the format `{pattern[:40]}`, " + (f"but {expected}" if self.fraction else "one of several")
            for index, suggestion in zip(group.index, self.convert_cells(group, pattern), strict=True):
                violations[index] = Diagnosis(self.issue_type, reason, suggestion)
        return violations


@dataclass
class CodeFormat(FormatRule):
    """Validates identifiers and codes with a common pattern, such as `AAA-99999`, and e-mail addresses."""

    has_fixed_width: bool = True
    mixes_letters_and_digits: bool = False

    issue_type = IssueType.INVALID_VALUE

    @classmethod
    def fit(cls, texts: pd.Series, counts: pd.Series, is_clean: bool, is_category: bool) -> Self | None:
        """Return a rule if most cells share a pattern with digits."""
        runs = texts.str.replace("[^0-9]+", " ", regex=True)
        is_padded = counts[match_pattern(runs, "(?:.* )?0[0-9].*")].sum() > counts.sum() / 20
        is_wide = counts[match_pattern(runs, f".*[0-9]{{{MIN_FIXED_WIDTH}}}.*")].sum() > counts.sum() / 2
        for is_mixed in (False, True):
            rule = cls([], 0.0, bool(is_padded or is_mixed or (is_wide and is_category)), is_mixed)
            patterns = rule.compute_patterns(texts)
            if patterns.empty or (fractions := _compute_pattern_fractions(patterns, counts)).iloc[0] <= 0.5:
                continue
            is_dominant = patterns == fractions.index[0]
            has_digits = match_pattern(runs[is_dominant.index[is_dominant]], ".*[0-9].*").mean() > 0.9
            if fractions.index[0] != EMAIL_PATTERN and not (has_digits and is_dominant.sum() >= 5):
                continue
            # Accept a pattern whose categories are about as frequent as those of the dominant pattern.
            frequencies = counts[patterns.index].groupby(patterns).mean()[fractions.index]
            is_frequent = (frequencies > max(frequencies.iloc[0] / 2, 2)) & fractions.index.str.contains("[9Aax]")
            # Frequent patterns that differ only in the length of letter runs, or by a separate suffix, are valid too.
            shapes = fractions.index.str.replace("A+", "A", regex=True).str.replace("a+", "a", regex=True)
            is_similar = shapes.str.fullmatch(re.escape(shapes[0]) + r"(?:[-_/][Aa9]*)?") & (
                fractions >= MIN_VALID_FRACTION
            )
            rule.patterns = list(fractions.index[is_similar | (is_frequent & is_category) | is_clean])
            return replace(rule, fraction=float(fractions.iloc[0]))
        return None

    def compute_patterns(self, texts: pd.Series) -> pd.Series:
        texts = texts[normalize_cells(texts).index]
        classes = [("[0-9]" if self.has_fixed_width else "[0-9]+", "9"), (r"\p{Lu}", "A"), (r"[\p{Ll}\p{Lo}]", "a")]
        patterns = replace_patterns(texts, *([("[[:alnum:]]", "x")] if self.mixes_letters_and_digits else classes))
        return patterns.mask(match_pattern(texts, EMAIL), EMAIL_PATTERN)

    def convert_cells(self, texts: pd.Series, pattern: str) -> list[str | None]:
        """Repair letter case and separators, where the letters and digits fit the pattern."""
        expected = self.patterns[0]
        if not self.has_fixed_width or re.sub("[^9a]", "", pattern.lower()) != re.sub("[^9a]", "", expected.lower()):
            return [None] * len(texts)
        converters: dict[str, Any] = {"9": str, "A": str.upper, "a": str.lower}

        def convert_cell(text: str) -> str:
            characters = (own for own, kind in zip(text, pattern, strict=True) if kind in converters)
            return "".join(converters[kind](next(characters)) if kind in converters else kind for kind in expected)

        return [None if self.mixes_letters_and_digits else convert_cell(text) for text in texts]


@dataclass
class NumberFormat(FormatRule):
    """Validates the currency or unit of numbers, with patterns such as `$9`, `9 kg`, or `9,9` for other separators."""

    value_format: ValueFormat
    # `factors[i]` converts a number with `converted_patterns[i]` to the unit of `patterns[0]`.
    converted_patterns: list[str]
    factors: list[float]
    rejects_grouping: bool = False

    @classmethod
    def fit(cls, texts: pd.Series, counts: pd.Series, is_clean: bool, value_format: ValueFormat) -> Self:
        rule = cls(["9"], 1.0, value_format, [], [])
        if cast_plain_numbers(texts, value_format.decimal) is not None:
            return rule
        is_long = match_pattern(texts, r"[^0-9]*[0-9]{4}.*")
        rule.rejects_grouping = bool(not is_clean and 0 < counts[rule._is_grouped(texts)].sum() < counts[is_long].sum())
        patterns = rule.compute_patterns(texts)
        if (fractions := _compute_pattern_fractions(patterns, counts)).empty:
            return rule
        dominant = fractions.index[0]
        numbers = rule._parse_digits(texts[patterns.index]).dropna()
        samples = {name: part.repeat(counts[part.index]).to_numpy() for name, part in numbers.groupby(patterns)}
        factors = {name: _find_unit_factor(name, dominant, samples) for name in samples}
        rule.converted_patterns = [name for name in factors if factors[name]]
        rule.factors = [factor for factor in factors.values() if factor]
        rule.patterns = [dominant, *(fractions.index if is_clean else [f"{dominant}s", dominant.removesuffix("s")])]
        rule.fraction = float(fractions.iloc[0]) if fractions.iloc[0] > 0.5 or is_clean else 0.0
        # If one unit has several spellings and none has a majority, the expected pattern is the number alone.
        if not rule.fraction and all(map(factors.get, fractions.index[fractions >= MIN_VALID_FRACTION])):
            rule.patterns = ["9"]
        return rule

    def _is_grouped(self, texts: pd.Series) -> pd.Series:
        separator = "," if self.value_format.decimal == "." else "."
        return match_pattern(texts, f"[^0-9]*[0-9]{{1,3}}[{separator}'’ ][0-9]{{3}}(?:[^0-9].*)?")

    def _parse_digits(self, texts: pd.Series, other_mark: bool = True) -> pd.Series:
        """Parse `texts` as signed numbers without units. With `other_mark`, fall back to the other decimal mark."""
        suffix = r"(?:[^0-9-]|\pL-\pL)+$"  # A hyphen between letters is not a trailing minus sign.
        digits = replace_patterns(texts, (suffix, ""), (r"^[^0-9]*[-−(][^0-9.,]*", "-"), ("^[^-0-9.,]+", ""))
        marks = sorted(".,", key=self.value_format.decimal.__ne__)[: 1 + other_mark]
        numbers = [ValueFormat(decimal=mark).parse_column(digits).reindex(texts.index) for mark in marks]
        return numbers[0].fillna(numbers[-1])

    def compute_patterns(self, texts: pd.Series) -> pd.Series:
        if self.patterns[0] == "9" and cast_plain_numbers(texts, self.value_format.decimal) is not None:
            return texts[:0]
        texts = texts[match_pattern(texts, f"[^0-9]{{0,5}}{DIGITS}[^0-9]{{0,25}}")].str.strip()
        patterns = replace_patterns(
            texts, (rf"[.,]?{DIGITS}\.?", "9"), (r"^[-+−]|[-+−](9)|-$", r"\1"), (r"\((\S*9\S*)\)", r"\1")
        )
        is_unusual = self._parse_digits(texts, other_mark=False).isna()
        is_unusual |= self._is_grouped(texts) & self.rejects_grouping
        return patterns.mask(is_unusual, patterns.str.replace("9", "9,9"))

    def convert_cells(self, texts: pd.Series, pattern: str) -> list[str | None]:
        expected, factors = self.patterns[0], dict(zip(self.converted_patterns, self.factors, strict=True))
        factor = factors.get(pattern, 1.0 if _is_same_unit(pattern, expected) else np.nan)
        numbers = (self._parse_digits(texts) * factor).map("{:.15g}".format)
        return [
            None if text == "nan" else expected.replace("9", text.replace(".", self.value_format.decimal))
            for text in numbers
        ]


def _extract_unit(pattern: str) -> str:
    return "".join(re.findall(r"[^\s9.,]+", pattern)[:1])


def _is_same_unit(pattern: str, other: str) -> bool:
    """Return whether the units differ only in case, in punctuation, in later words or by a typo."""
    shorter, longer = sorted(map(_extract_unit, (pattern, other)), key=len)
    if not shorter:
        return longer in ("", *"$€£¥₹")
    if shorter.lower() == longer.lower():  # Case is significant in "mW" and "MW", or "Mb" and "MB".
        return shorter == longer or shorter.islower() or longer.islower()
    # Another first letter is usually another prefix, as in "Gbps" and "Mbps".
    return (
        shorter[0].lower() == longer[0].lower() and OSA.distance(shorter.lower(), longer.lower()) <= len(shorter) // 4
    )


def _list_unit_factors(pattern: str, other: str) -> Sequence[float]:
    """Return the factors from the unit of `pattern` to that of `other` that their names allow."""
    unit, other_unit = _extract_unit(pattern), _extract_unit(other)
    if not (unit and other_unit):
        has_suffix = any(re.fullmatch("9(?: .+|[a-z%°]+)", each) for each in (pattern, other))
        return DECIMAL_FACTORS if has_suffix else DECIMAL_FACTORS[1:]
    prefixed = [
        factor / other_factor
        for (prefix, factor), (other_prefix, other_factor) in product(SI_PREFIXES.items(), repeat=2)
        if unit.startswith(prefix) and other_unit.startswith(other_prefix)
        if unit[len(prefix) :].lower() == other_unit[len(other_prefix) :].lower() and prefix != other_prefix
    ]
    is_abbreviation = unit[0].lower() == other_unit[0].lower() and abs(len(unit) - len(other_unit)) >= 2
    return prefixed or [1.0] * is_abbreviation


def _find_unit_factor(pattern: str, other: str, samples: dict[str, np.ndarray]) -> float | None:
    """Return the factor from `pattern` to `other`, if both their units and their `samples` of numbers support one."""
    if _is_same_unit(pattern, other):
        return 1.0
    return find_scale_factor(samples[pattern], samples.get(other), _list_unit_factors(pattern, other))


@dataclass
class TimeFormat(FormatRule):
    """Validates the format of dates, times of day and durations."""

    value_format: ValueFormat
    strftime_format: str = ""
    # The patterns with a known date order, which may differ from that of the column.
    ordered_patterns: tuple[list[str], list[str]] = ([], [])  # (day-first patterns, month-first patterns)

    @classmethod
    def fit(cls, texts: pd.Series, counts: pd.Series, is_clean: bool, value_format: ValueFormat) -> Self | None:
        rule = cls([], 0.0, value_format)
        patterns = rule.compute_patterns(texts)
        fractions = _compute_pattern_fractions(patterns, counts)
        # Spreadsheet serial dates, with the pattern "99999", are never the expected format.
        if not len(written := fractions.index.drop("99999", errors="ignore")):
            return None
        rule.patterns, rule.fraction = list(written if is_clean else written[:1]), float(fractions[written[0]])
        if value_format.is_date:
            orders = {name: infer_date_order(cells) for name, cells in normalize_cells(texts).groupby(patterns)}
            day_first, month_first = ([name for name in orders if orders[name] == each] for each in DATE_ORDERS)
            rule.ordered_patterns = day_first, month_first
            with warnings.catch_warnings(action="ignore"):  # pandas warns if `dayfirst` does not fit a year-first date.
                example = texts[patterns.index[patterns == written[0]]].max()
                is_day_first = value_format.date_order == "day-first" and not written[0].startswith("9999")
                rule.strftime_format = guess_datetime_format(example, is_day_first) or ""
        return rule

    def compute_patterns(self, texts: pd.Series) -> pd.Series:
        cells = normalize_cells(texts)
        cells = cells[cells.str.contains("[0-9]")]
        optional_parts = r"^[0-9]+ days?,? |(:[0-9]+|^[0-9]{5})\.[0-9]+", r"\1"
        digits = [("[0-9]", "9"), ("9{4}", "Y"), ("Y9", "YZ"), ("9+", "9"), ("Y", "9999"), ("Z", "9")]
        return replace_patterns(
            cells,
            optional_parts,
            ("[a-z]+", "a"),
            *digits,
            ("(9:9:9)(?: ?[-+]9:9| ?[-+]9999|a)$", r"\1z"),
            (r"\+", "-"),
        )

    def convert_cells(self, texts: pd.Series, pattern: str) -> list[str | None]:
        if not self.strftime_format:
            return [None] * len(texts)
        orders = [order for order, names in zip(DATE_ORDERS, self.ordered_patterns, strict=True) if pattern in names]
        parsed_dates = [
            replace(self.value_format, date_order=order).parse_column(texts) for order in orders or DATE_ORDERS
        ]
        converted = parsed_dates[0].where(parsed_dates[0] == parsed_dates[-1]).dt.strftime(self.strftime_format)
        # A suggestion must not drop the time of day.
        is_exact = self.value_format.parse_column(converted.astype(texts.dtype)).reindex(texts.index).astype(
            str
        ) == parsed_dates[0].astype(str)
        return [
            text if exact and isinstance(text, str) else None for text, exact in zip(converted, is_exact, strict=True)
        ]


@dataclass
class MissingMarkerRule(Rule):
    """Reports markers such as N/A in a table whose other missing values are empty cells."""

    def find_violations(self, texts: pd.Series) -> dict[int, Diagnosis]:
        is_marker = texts.str.strip().str.lower().isin(MISSING_MARKERS - {""})
        diagnosis = Diagnosis(IssueType.MISSING_MARKER, "marks a missing value, but other missing cells are empty", "")
        return dict.fromkeys(texts.index[is_marker], diagnosis)
