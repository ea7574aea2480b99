"""The base class of columns, and columns of identifiers."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from ...tables.columns import TEXT_DTYPE
from ..findings import Diagnosis, IssueType
from ..formatting import format_cell, format_percentage
from ..rules.base import Rule, apply_rules
from ..scaling import convert_frequency_to_score
from .cells import compute_keys, factorize_cells, select_texts


@dataclass
class EncodedColumn:
    """The encoded cells of one column, after applying the suggestions of its rules."""

    values: np.ndarray  # (rows,): the number, the index of the category, or a hash of the text. NaN is missing.
    cell_scores: np.ndarray  # (rows,): the univariate score of each cell.
    inputs: np.ndarray | None = None  # (rows, features), for the autoencoder.
    coordinates: np.ndarray | None = None  # (rows, dimensions), for the distance between rows.
    embeddings: np.ndarray | None = None  # (rows, dimensions), from a pretrained encoder.
    errors: np.ndarray | None = None  # (rows,): the error message of an unreadable image, or "".
    violations: np.ndarray | bool = False  # (rows,): whether the cell violates a rule.
    invalid_count: int = 0  # The number of NaN `values` whose cell is invalid, not missing.


def repair_cells(rules: list[Rule], cells: pd.Series) -> tuple[pd.Series, np.ndarray, dict[int, Diagnosis]]:
    """Return `cells` with the suggestions of `rules` applied, their factorization codes, and diagnoses by code."""
    if not rules or cells.dtype.kind != "O":
        return cells, np.full(len(cells), -1), {}
    codes, distinct = factorize_cells(cells)
    texts, diagnoses = apply_rules(rules, select_texts(distinct))
    if diagnoses:
        distinct = texts if distinct.dtype == TEXT_DTYPE else texts.astype(object).combine_first(distinct)
        cells = distinct.reindex(codes).set_axis(cells.index).rename(cells.name)
    return cells, codes, diagnoses


@dataclass
class Column:
    """The base class of columns, used directly for pixels. Each subclass is a dataclass with serialized fields."""

    name: str
    row_count: int = 0  # The number of training rows.
    missing_count: int = 0
    rules: list[Rule] = field(default_factory=list)

    role: ClassVar[str] = "pixel"

    @property
    def category_counts(self) -> list[int]:
        """The category count of each autoencoder feature of this column, or 0 for a numeric feature."""
        return [0]

    @property
    def dimension_count(self) -> int:
        """The width of `EncodedColumn.coordinates`."""
        return 0

    def encode_cells(self, cells: pd.Series) -> EncodedColumn:
        repaired, codes, diagnoses = repair_cells(self.rules, cells)
        encoded = self.encode_repaired_cells(repaired)
        encoded.violations = encoded.violations | (
            np.isin(codes, list(diagnoses)) if diagnoses else np.zeros(len(cells), bool)
        )
        return encoded

    def encode_repaired_cells(self, cells: pd.Series) -> EncodedColumn:
        raise NotImplementedError

    def decode_inputs(self, inputs: np.ndarray, cells: pd.Series) -> np.ndarray:
        """Return the cells that the autoencoder's features represent, or `cells` if it does not predict them."""
        return cells.to_numpy()

    def hash_cells(self, cells: pd.Series) -> np.ndarray:
        """Return one integer per cell, equal for equal keys, and 0 for a missing cell."""
        codes, distinct = factorize_cells(cells)
        return np.append(pd.util.hash_array(np.array(compute_keys(distinct), dtype=object)), np.uint64(0))[codes]

    def hash_to_floats(self, cells: pd.Series) -> np.ndarray:
        """Return 52 bits of `hash_cells`, which a float64 represents exactly, or NaN for a missing value."""
        return np.where(find_missing_cells(cells), np.nan, self.hash_cells(cells) >> np.uint64(12))

    def score_missing(self, is_missing: np.ndarray) -> np.ndarray:
        return is_missing * convert_frequency_to_score(max(self.missing_count, 1) / self.row_count)

    def describe_cell(self, cell: object, value: float) -> str:
        """Return the name and the content of a cell, for the start of a reason."""
        return f"{self.name} is {'missing' if pd.isna(cell) or cell == '' else format_cell(cell)}"

    def diagnose_violations(self, cells: pd.Series) -> list[Diagnosis | None]:
        """Return the diagnosis of each cell that violates a rule, and None for the others."""
        _, codes, diagnoses = repair_cells(self.rules, cells)
        named = {code: each._replace(reason=f"{self.name} {each.reason}") for code, each in diagnoses.items()}
        return [named.get(code) for code in codes]

    def diagnose_scores(self, cells: pd.Series) -> list[Diagnosis]:
        """Return the diagnosis for the `cell_scores` entry of each repaired cell."""
        presence = format_percentage(1 - self.missing_count / self.row_count)
        reason = f"{self.name} is missing, but present in {presence} of rows"
        return [Diagnosis(IssueType.MISSING_VALUE, reason)] * len(cells)


def find_missing_cells(cells: pd.Series) -> np.ndarray:
    codes, distinct = factorize_cells(cells)
    is_whitespace = (select_texts(distinct).str.strip() == "").reindex(distinct.index, fill_value=False)
    return np.append(is_whitespace.to_numpy(bool), True)[codes]


@dataclass
class IdentifierColumn(Column):
    """A column of mostly distinct values, checked only for format, missing values and duplicates."""

    role = "identifier"

    @classmethod
    def fit(cls, cells: pd.Series, name: str) -> Self:
        return cls(name, len(cells), int(find_missing_cells(cells).sum()))

    @property
    def category_counts(self) -> list[int]:
        return []

    def encode_repaired_cells(self, cells: pd.Series) -> EncodedColumn:
        hashes = self.hash_to_floats(cells)
        return EncodedColumn(hashes, self.score_missing(np.isnan(hashes)))
