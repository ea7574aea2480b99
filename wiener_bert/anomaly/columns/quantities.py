"""Columns of numbers, dates or durations."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from ...tables import normalize_name
from ...tables.formats import ValueFormat
from ..findings import Diagnosis, IssueType
from ..formatting import format_cell, format_duration, format_rounded, format_timestamp
from ..rules.units import DECIMAL_FACTORS, find_second_unit
from ..scaling import UNREADABLE
from .base import Column, EncodedColumn, repair_cells
from .cells import factorize_cells, parse_quantities, sample_cells
from .fences import WIDE_GAP_WIDTH, Fences, drop_gross_outliers

STATISTICS_ROW_COUNT = 20_000
# A placeholder or a non-median value counts as normal if its frequency exceeds MIN_CONVENTION_FRACTION.
MIN_CONVENTION_FRACTION = 0.02
CURRENCY_AFFIXES = re.compile(r"-?([$€£¥₹]\s?)?.*?(\s?[$€£¥₹])?")


@dataclass(kw_only=True)
class QuantityColumn(Column):
    value_format: ValueFormat
    placeholders: list[str]  # Frequent words such as "unknown", which count as missing.
    fences: Fences
    # Magnitudes beyond `unit_boundary` are in a second unit, and too large by `unit_factor`.
    unit_factor: float = 1.0
    unit_boundary: float = np.inf
    sentinel: float | None = None  # A number such as -999 that marks a missing value.

    @classmethod
    def fit(cls, cells: pd.Series, name: str, value_format: ValueFormat, finds_faults: bool) -> Self:
        values, is_invalid = parse_quantities(cells, value_format)
        counts = cells[is_invalid].astype(object).map(normalize_name).value_counts()
        counts = counts[counts > max(MIN_CONVENTION_FRACTION * len(cells), 3)]
        placeholders = sorted(text for text in counts.index if text.replace(" ", "").isalpha())
        missing_count = int((np.isnan(values) & ~is_invalid).sum() + counts[placeholders].sum())
        numbers = sample_cells(pd.Series(values).dropna(), STATISTICS_ROW_COUNT).to_numpy()
        if not len(numbers):
            raise ValueError(f"The column {name!r} contains no numbers or dates, so its role cannot be {cls.role!r}.")
        is_amount = cls is NumericColumn and value_format.is_number
        fields: dict[str, Any] = {"value_format": value_format, "placeholders": placeholders}
        if is_amount and finds_faults and (sentinel := _find_sentinel(numbers)):
            fields["sentinel"], numbers = sentinel, numbers[numbers != sentinel]
            missing_count += int((values == sentinel).sum())
        if is_amount and finds_faults and (unit := find_second_unit(numbers)):
            fields["unit_factor"], fields["unit_boundary"] = unit
            numbers = _convert_units(numbers, *unit)[0]
        fences = Fences.fit(numbers, allows_log_scale=is_amount)
        return cls(name, len(cells), missing_count, fences=fences, **fields, **cls._fit_scales(numbers))

    @staticmethod
    def _fit_scales(numbers: np.ndarray) -> dict[str, Any]:
        return {}

    @property
    def category_counts(self) -> list[int]:
        return []

    def _parse_cells(self, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `parse_quantities`, with `placeholders` marked as missing instead of invalid."""
        values, is_invalid = parse_quantities(cells, self.value_format)
        if self.placeholders and is_invalid.any():
            codes, distinct = factorize_cells(cells[is_invalid])
            is_invalid[is_invalid] = ~distinct.map(normalize_name).isin(self.placeholders).to_numpy()[codes]
        return values, is_invalid

    def encode_repaired_cells(self, cells: pd.Series) -> EncodedColumn:
        values, is_invalid = self._parse_cells(cells)
        is_sentinel = values == (self.sentinel or np.nan)
        values = np.where(is_sentinel, np.nan, values) if self.sentinel else values
        values, is_converted = _convert_units(values, self.unit_factor, self.unit_boundary)
        scores = np.where(is_invalid, UNREADABLE, self.score_missing(np.isnan(values)))
        return EncodedColumn(values, scores, violations=is_converted | is_sentinel, invalid_count=int(is_invalid.sum()))

    def hash_cells(self, cells: pd.Series) -> np.ndarray:
        return np.nan_to_num(parse_quantities(cells, self.value_format)[0] + 0.0, nan=np.inf).view(np.uint64)

    def format_value(self, value: float, other: float | None = None) -> str:
        """Return `value` with enough precision to show its distance from `other`."""
        if self.value_format.is_date:
            return format_timestamp(value, other)
        return format_duration(value) if self.value_format.is_duration else format_rounded(value, other)

    def format_suggestion(self, number: float, like: object) -> object:
        """Return `number` as a float, or as text with the column's decimal mark and unit if `like` is a string."""
        text, unit = f"{number:.12g}", self.value_format.unit
        if not isinstance(like, str):
            return float(text)
        # `unit` is in lower case, which would turn "MW" into "mw".
        unit = like.strip()[-len(unit) :] if unit and like.strip().lower().endswith(unit) else unit
        currency = CURRENCY_AFFIXES.fullmatch(like.strip())
        prefix, suffix = currency.groups("") if currency and not unit else ("", unit)
        sign = "-" if number < 0 else ""
        return sign + prefix + text.removeprefix("-").replace(".", self.value_format.decimal) + suffix

    def describe_cell(self, cell: object, value: float) -> str:
        """Describe the parsed `value`, so that the reason does not depend on the file's number and date formats."""
        if np.isnan(value) or self.value_format.is_duration or isinstance(cell, np.float32):
            return super().describe_cell(cell, value)
        return f"{self.name} is {format_timestamp(value) if self.value_format.is_date else format_cell(value)}"

    def diagnose_violations(self, cells: pd.Series) -> list[Diagnosis | None]:
        diagnoses = super().diagnose_violations(cells)
        values = parse_quantities(repair_cells(self.rules, cells)[0], self.value_format)[0]
        converted, is_converted = _convert_units(values, self.unit_factor, self.unit_boundary)
        size = f"{format_rounded(max(self.unit_factor, 1 / self.unit_factor))} times too "
        size += "large" if self.unit_factor > 1 else "small"
        for row in np.flatnonzero(is_converted):
            if (violation := diagnoses[row]) and violation.suggestion is None:  # Such as another currency.
                continue
            reason = f"{self.describe_cell(cells.iat[row], values[row])}, in a cluster of values that are about {size}"
            # Suggest only for DECIMAL_FACTORS: other factors may be a different conversion, such as of temperatures.
            suggestion = (
                self.format_suggestion(converted[row], cells.iat[row]) if self.unit_factor in DECIMAL_FACTORS else None
            )
            diagnoses[row] = Diagnosis(IssueType.MIXED_UNIT, reason, suggestion)
        for row in np.flatnonzero(values == (self.sentinel or np.nan)):
            reason = f"{self.describe_cell(cells.iat[row], values[row])}, a repeated marker far from all other values"
            diagnoses[row] = Diagnosis(IssueType.MISSING_MARKER, reason, "")
        return diagnoses

    def diagnose_scores(self, cells: pd.Series) -> list[Diagnosis]:
        diagnoses = super().diagnose_scores(cells)
        kind = "date" if self.value_format.is_date else "time" if self.value_format.is_duration else "number"
        for row in np.flatnonzero(self._parse_cells(cells)[1]):
            reason = f"{self.name} {format_cell(cells.iat[row])} is not a {kind}"
            diagnoses[row] = Diagnosis(IssueType.INVALID_VALUE, reason)
        return diagnoses

    def diagnose_outlier(self, cell: object, value: float, fences: Fences) -> Diagnosis:
        low, high = self.format_value(fences.low, fences.high), self.format_value(fences.high, fences.low)
        normal = f"are {low}" if low == high else f"lie between {low} and {high}"
        return Diagnosis(IssueType.OUTLIER, f"{self.describe_cell(cell, value)}, and most values {normal}")


def _find_sentinel(numbers: np.ndarray) -> float | None:
    """Return a repeated all-nines value whose distance from the other `numbers` exceeds their range, or None."""
    for extreme in (numbers.min(), numbers.max()):
        others = numbers[numbers != extreme]
        if (
            re.fullmatch(r"-?99+(\.9+)?", f"{extreme:.12g}")
            and len(numbers) - len(others) >= 3
            and len(others) > len(numbers) / 2
        ):
            low, high = np.quantile(others, [0.01, 0.99])
            if max(low - extreme, extreme - high) > high - low:
                return float(extreme)
    return None


def _convert_units(values: np.ndarray, factor: float, boundary: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` converted to the majority unit, and a mask of the converted ones."""
    if factor == 1:
        return values, np.zeros(len(values), bool)
    is_converted = np.abs(values) > boundary if factor > 1 else (np.abs(values) < boundary) & (values != 0)
    return np.where(is_converted, values / factor, values), is_converted


@dataclass(kw_only=True)
class SequentialColumn(QuantityColumn):
    """A date or a counter. Its values increase over time, so the autoencoder and the distance check exclude it."""

    role = "running"


@dataclass(kw_only=True)
class NumericColumn(QuantityColumn):
    mean: float
    scale: float
    # The autoencoder's input is asinh((value − median) / input_unit), with input_low at 0 and input_high at 1.
    median: float
    input_unit: float
    input_low: float
    input_high: float

    role = "measurement"

    @staticmethod
    def _fit_scales(numbers: np.ndarray) -> dict[str, Any]:
        numbers = drop_gross_outliers(numbers, WIDE_GAP_WIDTH)
        median = float(np.median(numbers))
        deviations = np.abs(numbers[numbers != median] - median)
        # A constant column gets a small `scale`, so that any deviation has a large distance.
        scale = float(numbers.std()) if len(deviations) else (abs(median) or 1) / 1000
        deviation = float(np.median(deviations)) if len(deviations) else scale
        if len(deviations) > MIN_CONVENTION_FRACTION * len(numbers):
            # Keep `scale` large in a sparse column, such as tolls, so that its non-zero values are not outliers.
            scale = max(scale, deviation / 2)
        low, high = np.quantile(np.arcsinh((numbers - median) / (2 * deviation)), [0.005, 0.995]).tolist()
        inputs = {"input_unit": 2 * deviation, "input_low": low, "input_high": high if high > low else low + 1}
        return {"mean": float(numbers.mean()), "scale": scale, "median": median, **inputs}

    @property
    def category_counts(self) -> list[int]:
        return [0]

    @property
    def dimension_count(self) -> int:
        return 1

    def encode_repaired_cells(self, cells: pd.Series) -> EncodedColumn:
        encoded = super().encode_repaired_cells(cells)
        compressed = np.arcsinh((encoded.values[:, None] - self.median) / self.input_unit)
        encoded.inputs = (compressed - self.input_low) / (self.input_high - self.input_low)
        # asinh compresses outliers, so that one column does not dominate the distance.
        encoded.coordinates = 2 * np.arcsinh((encoded.values[:, None] - self.mean) / (2 * self.scale))
        return encoded

    def decode_coordinate(self, coordinate: float) -> float:
        return float(np.sinh(coordinate / 2) * 2 * self.scale + self.mean)

    def decode_inputs(self, inputs: np.ndarray, cells: pd.Series) -> np.ndarray:
        compressed = inputs[:, 0] * (self.input_high - self.input_low) + self.input_low
        return np.sinh(compressed) * self.input_unit + self.median

    def format_estimate(self, value: float, other: float) -> str:
        """Format `value` like `format_value`, rounded to the third significant digit of `scale`."""
        return self.format_value(round(value, 2 - int(np.floor(np.log10(self.scale)))), other)
