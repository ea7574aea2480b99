"""Format 1: standardized or one-hot inputs, and a row score that is a weighted sum of statistics."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from ...metric.selection import select_smallest
from ...models.autoencoder.modeling import TransformerAutoencoder
from ...tables.formats import ValueFormat
from ..checks.autoencoder import diagnose_predictions
from ..checks.base import Check, reduce_by_column, update_maximum
from ..columns.base import Column, EncodedColumn
from ..columns.cells import compute_keys, factorize_cells, parse_quantities
from ..columns.schema import Schema
from ..edges import compute_edge_histograms
from ..findings import Diagnosis
from ..neighbors import IDENTITY_TOLERANCE, NeighborIndex, compute_local_mahalanobis, map_fixed_blocks
from ..rows import Rows

NEIGHBOR_COUNT, MAX_CLUSTER_FRACTION, SURPRISE_OFFSET, GROSS_SCALES = 20, 0.07, 3.0, 8
IMAGE_RIDGE, TABLE_RIDGE = 0.02, 0.1


@dataclass(kw_only=True)
class StandardizedColumn(Column):
    mean: float
    scale: float  # 0 if all training values were missing.

    role = "measurement"

    def encode_repaired_cells(self, cells: pd.Series) -> EncodedColumn:
        is_date = pd.api.types.infer_dtype(cells) in ("datetime64", "datetime", "date")
        values, is_invalid = parse_quantities(cells, ValueFormat(is_date))
        if is_invalid.any():
            raise ValueError(f"The column {self.name!r} must hold numbers; got {cells[is_invalid].iloc[0]!r}.")
        scaled = (values - self.mean) / (2 * self.scale) if self.scale else np.zeros(len(values))
        inputs = 2 * np.arcsinh(scaled.clip(-1e12, 1e12))[:, None]
        return EncodedColumn(values, np.zeros(len(values)), inputs, inputs)

    def decode_inputs(self, inputs: np.ndarray, cells: pd.Series) -> np.ndarray:
        return np.sinh(inputs[:, 0] / 2) * 2 * self.scale + self.mean


@dataclass(kw_only=True)
class OneHotColumn(Column):
    """One feature for each frequent category, and one for all others."""

    keys: list[str]
    spellings: list[str]
    other_value: float

    role = "category"

    @property
    def category_counts(self) -> list[int]:
        return [0] * (len(self.keys) + 1)

    def encode_repaired_cells(self, cells: pd.Series) -> EncodedColumn:
        codes, distinct = factorize_cells(cells)
        table = np.diag([math.sqrt(2)] * len(self.keys) + [self.other_value])[
            pd.Index(self.keys).get_indexer(compute_keys(distinct))
        ]
        inputs = np.vstack([table, np.full(table.shape[1], np.nan)])[codes]
        return EncodedColumn(inputs[:, 0], np.zeros(len(cells)), inputs, inputs)

    def decode_inputs(self, inputs: np.ndarray, cells: pd.Series) -> np.ndarray:
        return np.array([*self.spellings, "(other)"], dtype=object)[inputs.argmax(1)]


@dataclass
class WeightedSum(Check):
    """The row score of format 1. Cell scores are the autoencoder's errors. Call `bind_model` after loading."""

    scoring: str
    statistics: list[str]
    weights: list[float]
    parameters: list[Any]  # The statistics' medians and scales, and for images the critic's weights and biases.
    references: Tensor | None

    is_multivariate = True

    def bind_model(self, model: TransformerAutoencoder) -> None:
        self.run_model: Callable[[Tensor], Any] = partial(model.forward, return_loss=False)
        self.shape = model.config.image_shape
        self.tensors = [torch.tensor(values) for values in self.parameters]

    def _impute_inputs(self, inputs: Tensor) -> Tensor:
        return torch.where(inputs.isnan(), self.run_model(inputs).reconstruction, inputs)

    def _compute_features(self, imputed: Tensor) -> Tensor:
        if self.scoring == "rare_group":
            return functional.normalize(self.run_model(imputed).latent)
        return compute_edge_histograms(imputed, self.shape) if self.shape else imputed

    @cached_property
    def _index(self) -> tuple[Tensor, NeighborIndex]:
        assert self.references is not None
        imputed = map_fixed_blocks(self._impute_inputs, self.references)
        return imputed, NeighborIndex(map_fixed_blocks(self._compute_features, imputed))

    def _compute_errors(self, inputs: Tensor) -> Tensor:
        output = self.run_model(inputs)
        errors = (inputs - output.reconstruction).square().nan_to_num()
        if self.scoring == "reconstruction" or self.shape or output.variance is None:
            return errors / (~inputs.isnan()).sum(1, keepdim=True).clamp_min(1)
        return errors / output.variance

    def _compute_statistics(self, inputs: Tensor) -> Tensor:
        if self.scoring == "reconstruction":
            return self._compute_errors(inputs).sum(1, keepdim=True)
        imputed, (references, index) = self._impute_inputs(inputs), self._index
        features = self._compute_features(imputed)
        if self.scoring == "rare_group":
            count = max(round(MAX_CLUSTER_FRACTION * len(references)), 4)
            return index.compute_distances(features, count)[:, count // 2 :].mean(1, keepdim=True)
        count = min(NEIGHBOR_COUNT, len(references) - 1)
        indices = select_smallest(index.compute_ranking(features), count + 1)[1]
        is_identical = (references[indices[:, :count]] - imputed[:, None]).abs_().amax(2) < IDENTITY_TOLERANCE
        ranks = torch.arange(count) + (is_identical.cumsum(1) > 0)
        offsets = (references[indices.gather(1, ranks)] - inputs[:, None]).nan_to_num_()
        results = {"local": compute_local_mahalanobis(offsets, IMAGE_RIDGE if self.shape else TABLE_RIDGE)}
        if self.shape:
            hidden = functional.linear(self.run_model(imputed).encoding, *self.tensors[2:4]).relu()
            results["critic"] = functional.linear(hidden, *self.tensors[4:])[:, 0]
            results["edges"] = index.compute_distances(features, count + 1).gather(1, ranks)[:, :2].mean(1)
        else:
            results |= {"nearest": offsets.norm(dim=2).amin(1), "sparsity": offsets.norm(dim=2).mean(1)}
            results |= {
                "cells": offsets.abs().amin(1).norm(dim=1),
                "surprise": self._compute_errors(inputs).amax(1).sqrt(),
            }
        return torch.stack([results[name] for name in self.statistics], 1)

    def update_max_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> None:
        errors = map_fixed_blocks(self._compute_errors, rows.inputs).numpy()
        update_maximum(scores, reduce_by_column(errors, schema.input_columns, len(schema.columns)))

    def diagnose_cells(self, schema: Schema, rows: Rows, columns: np.ndarray) -> list[Diagnosis]:
        return diagnose_predictions(schema, rows, columns)

    def reduce_scores(self, schema: Schema, rows: Rows, scores: np.ndarray) -> np.ndarray:
        statistics = (map_fixed_blocks(self._compute_statistics, rows.inputs) - self.tensors[0]) / self.tensors[1]
        is_surprise = torch.tensor([name == "surprise" for name in self.statistics])
        statistics = torch.where(is_surprise, (statistics - SURPRISE_OFFSET).relu(), statistics)
        return (statistics * (torch.tensor(self.weights) / sum(self.weights))).sum(1).double().numpy()


def migrate_format_1(
    description: dict[str, Any], tensors: dict[str, Tensor], shape: list[int] | None
) -> dict[str, Any]:
    """Convert a format 1 `description` to format 3, preserving the scores."""
    schema = description["encoder"] | {"kind": "Schema"}
    if shape:  # All pixel columns have the same background and foreground levels.
        levels = [{name: column.pop(name) for name in ("background", "ink")} for column in schema["columns"]]
        schema |= {"kind": "PixelSchema", "shape": list(shape), **levels[0]}
    names = ["centre", "scale", "critic.0.weight", "critic.0.bias", "critic.2.weight", "critic.2.bias"]
    check = {
        "kind": "WeightedSum",
        "scoring": description["scoring"],
        "rows": {"tensor": "rows"} if "rows" in tensors else None,
    }
    check |= {"statistics": list(description["weights"]), "weights": list(description["weights"].values())}
    check["parameters"] = [tensors[name].tolist() for name in names if name in tensors]
    # `held_out_scores` include gross outliers, so `max_threshold` is the highest inlier score.
    scores = tensors["held_out_scores"].numpy()
    median, high = np.quantile(scores, [0.5, 0.9], method="lower") if len(scores) else (0, 0)
    max_threshold = float(scores[scores <= high + GROSS_SCALES * (high - median)].max()) if high > median else None
    return description | {"schema": schema, "evidence": [check], "scoring": "weighted_sum", "ceiling": max_threshold}
