"""All the columns of a table, or a single column of texts or photographs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
import pandas as pd
import torch

from ...tables.formats import ValueFormat
from ..inputs import TEXT_COLUMN, align_columns, has_images
from ..rows import Rows
from .base import Column
from .categories import CategoricalColumn
from .embedded import PhotoColumn, TextColumn
from .quantities import NumericColumn, QuantityColumn

ColumnType = TypeVar("ColumnType", bound=Column)


def _concatenate_columns(parts: list[np.ndarray | None], row_count: int) -> torch.Tensor:
    # Stacking whole columns and transposing is several times faster than writing across rows.
    columns = [np.empty((0, row_count)), *(part.T for part in parts if part is not None)]
    return torch.from_numpy(np.concatenate(columns, dtype=np.float32)).T.contiguous()


@dataclass
class Schema:
    columns: list[Column]
    has_names: bool

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """`(height, width)` if the columns are pixels."""
        return None

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def select_columns(self, kind: type[ColumnType]) -> dict[int, ColumnType]:
        return {index: column for index, column in enumerate(self.columns) if isinstance(column, kind)}

    @cached_property
    def quantities(self) -> dict[int, QuantityColumn]:
        return self.select_columns(QuantityColumn)

    @cached_property
    def numbers(self) -> dict[int, NumericColumn]:
        return self.select_columns(NumericColumn)

    @cached_property
    def categories(self) -> dict[int, CategoricalColumn]:
        return self.select_columns(CategoricalColumn)

    @cached_property
    def input_columns(self) -> np.ndarray:
        """For each feature of the autoencoder, the index of its column."""
        return np.repeat(np.arange(len(self.columns)), [len(column.category_counts) for column in self.columns])

    @cached_property
    def coordinate_columns(self) -> np.ndarray:
        """For each dimension of the distance, the index of its column."""
        return np.repeat(np.arange(len(self.columns)), [column.dimension_count for column in self.columns])

    @property
    def row_size(self) -> int:
        """The approximate count of floats in an encoded row."""
        embedding_size = sum(column.embedding_size for column in self.select_columns(TextColumn).values())
        return max(len(self.columns), len(self.coordinate_columns)) + embedding_size

    def replace_formats(self, formats: dict[int, ValueFormat]) -> Self:
        """Return a copy with the given value `formats`, for a file with other decimal marks or date orders."""
        columns = list(self.columns)
        for index, value_format in formats.items():
            rules = [rule.replace_format(value_format) for rule in columns[index].rules]
            columns[index] = replace(self.quantities[index], value_format=value_format, rules=rules)
        return replace(self, columns=columns)

    def align_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        if len(frame) and has_images(frame) != (is_photo := bool(self.select_columns(PhotoColumn))):
            expected, actual = ("images", "none") if is_photo else ("a table or texts", "images")
            raise ValueError(f"The detector was fitted on {expected}, and `X` contains {actual}.")
        # A list of texts matches a single-column schema regardless of the column name.
        is_plain_list = list(frame.columns) == [TEXT_COLUMN] and len(self.columns) == 1
        return align_columns(frame, self.names, self.has_names and not is_plain_list)

    def encode_frame(self, aligned: pd.DataFrame) -> Rows:
        parts = [column.encode_cells(cells) for column, (_, cells) in zip(self.columns, aligned.items(), strict=True)]
        errors = [part.errors for part in parts if part.errors is not None]
        return Rows(
            aligned,
            np.stack([part.values for part in parts]).T,
            np.stack([part.cell_scores for part in parts]).T,
            np.stack([part.violations for part in parts]).T,
            _concatenate_columns([part.inputs for part in parts], len(aligned)),
            _concatenate_columns([part.coordinates for part in parts], len(aligned)),
            {
                index: torch.from_numpy(part.embeddings)
                for index, part in enumerate(parts)
                if part.embeddings is not None
            },
            errors[0] if errors else np.full(len(aligned), "", dtype=object),
            torch.empty(len(aligned), 0),
        )

    def decode_rows(self, rows: Rows) -> pd.DataFrame:
        inputs = rows.prediction.reconstruction.double().numpy()
        return pd.DataFrame(
            {
                column.name: column.decode_inputs(inputs[:, self.input_columns == index], rows.frame.iloc[:, index])
                for index, column in enumerate(self.columns)
            }
        )

    def describe_cell(self, rows: Rows, row: int, column: int) -> str:
        return self.columns[column].describe_cell(rows.frame.iat[row, column], rows.values[row, column])
