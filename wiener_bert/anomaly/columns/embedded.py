"""Columns that a pretrained encoder embeds: free text and photographs."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...saving.atomic import StrPath
from ..encoders import Encoder, PhotoEncoder, TextEncoder
from .base import Column, EncodedColumn, find_missing_cells
from .cells import sample_cells

# The autoencoder receives COMPONENT_COUNT principal components, to detect texts that are inconsistent with their row.
COMPONENT_COUNT = 8
MAX_FITTED_ROWS = 2048


@dataclass(kw_only=True)
class TextColumn(Column):
    encoder: Encoder
    mean: Tensor
    basis: Tensor  # (components, dimensions), scaled so that nearly all rows project to between −0.5 and 0.5.

    role = "text"
    encoder_class: ClassVar[type[Encoder]] = TextEncoder

    @classmethod
    def fit(cls, cells: pd.Series, name: str, encoder_name: StrPath | None) -> Self:
        encoder = cls.encoder_class.from_name(encoder_name)
        items = cls._select_encoder_inputs(cells)[1]
        sample = list(sample_cells(pd.Series(np.fromiter(items, object)), MAX_FITTED_ROWS))
        encoder.fit(sample)
        results = encoder.embed_inputs(sample)
        embeddings = [result for result in results if isinstance(result, Tensor)]
        if len(embeddings) < 2:
            cause = next((f": one {error}" for error in results if isinstance(error, str)), "")
            raise ValueError(f"There are too few {encoder.input_kind} to fit on in {name!r}{cause}.")
        stacked = torch.stack(embeddings)[:, : len(embeddings[0]) - encoder.heat_map_size]
        _, singular_values, directions = torch.linalg.svd(stacked - stacked.mean(0), full_matrices=False)
        deviations = (singular_values[:COMPONENT_COUNT, None] / len(stacked) ** 0.5).clamp_min(1e-3)
        basis = directions[:COMPONENT_COUNT] / (6 * deviations)
        return cls(name, len(cells), len(cells) - len(items), encoder=encoder, mean=stacked.mean(0), basis=basis)

    @staticmethod
    def _select_encoder_inputs(cells: pd.Series) -> tuple[np.ndarray, list[Any]]:
        """Return a mask of the missing cells, and the encoder's inputs for the others."""
        is_missing = find_missing_cells(cells)
        return is_missing, [" ".join(str(cell).split()) for cell in cells[~is_missing]]

    @property
    def category_counts(self) -> list[int]:
        return [0] * len(self.basis)

    @property
    def embedding_size(self) -> int:
        return len(self.mean) + self.encoder.heat_map_size

    def encode_repaired_cells(self, cells: pd.Series) -> EncodedColumn:
        is_missing, items = self._select_encoder_inputs(cells)
        embeddings = np.full((len(cells), self.embedding_size), np.nan, np.float32)
        errors = np.full(len(cells), "", dtype=object)
        for row, result in zip(np.flatnonzero(~is_missing), self.encoder.embed_inputs(items), strict=True):
            if isinstance(result, str):
                errors[row] = result
            else:
                embeddings[row] = result.numpy()
        # `inputs` avoids a matrix product, whose rounding would depend on the batch.
        centered = embeddings[:, : len(self.mean)] - self.mean.numpy()
        inputs = np.stack([(centered * direction).sum(1) for direction in self.basis.numpy()], 1) + 0.5
        values = inputs[:, 0].astype(np.float64)
        return EncodedColumn(values, self.score_missing(is_missing), inputs, embeddings=embeddings, errors=errors)


@dataclass(kw_only=True)
class PhotoColumn(TextColumn):
    role = "photograph"
    encoder_class = PhotoEncoder

    @staticmethod
    def _select_encoder_inputs(cells: pd.Series) -> tuple[np.ndarray, list[Any]]:
        return np.zeros(len(cells), bool), list(cells)

    def get_heat_maps(self, embeddings: Tensor) -> Tensor:
        """Return the `(rows, height, width)` patch distances that follow the unit vectors in `embeddings`."""
        side = round(self.encoder.heat_map_size**0.5)
        return embeddings[:, len(self.mean) :].reshape(len(embeddings), side, side)
