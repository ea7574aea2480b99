"""Encoded rows: the input of every check."""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from torch import Tensor


class Prediction(NamedTuple):
    """The autoencoder's outputs, each `(rows, features)`. `AutoencoderOutput` defines them."""

    reconstruction: Tensor
    surprise: Tensor
    log_ratio: Tensor
    excess: Tensor


@dataclass
class Rows:
    """A batch of encoded rows. The fields combine those of each column's `EncodedColumn`."""

    frame: pd.DataFrame  # The cells as given, before any repair.
    values: np.ndarray  # (rows, columns)
    cell_scores: np.ndarray  # (rows, columns)
    violations: np.ndarray  # (rows, columns)
    inputs: Tensor  # (rows, features)
    coordinates: Tensor  # (rows, dimensions)
    embeddings: dict[int, Tensor]  # Keyed by column index.
    errors: np.ndarray  # (rows,)
    outputs: Tensor  # (rows, 4, features): the fields of `Prediction`, set by `Scorer.run_autoencoder`.

    def __len__(self) -> int:
        return len(self.values)

    @property
    def prediction(self) -> Prediction:
        return Prediction(*self.outputs.unbind(1))

    def select_rows(self, selection: np.ndarray) -> Self:
        """Return the subset of the rows that an index array or a boolean mask selects."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        frame = arrays.pop("frame").iloc[selection]
        embeddings = {index: each[selection] for index, each in arrays.pop("embeddings").items()}
        return type(self)(frame, embeddings=embeddings, **{name: each[selection] for name, each in arrays.items()})
