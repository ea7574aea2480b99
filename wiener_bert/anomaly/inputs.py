"""Convert each supported type of `X` to a DataFrame. Images and texts give a single column."""

import math
import os
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy.sparse import issparse
from torch import Tensor

from ..tables import Table, TableOptions, find_column
from ..tables.errors import wrap_reading_errors
from ..tables.formats import ValueFormat, infer_formats
from .images import IMAGE_TYPES, DatasetImage, is_image_name, list_images

MAX_COLUMNS = 4096
IMAGE_COLUMN, TEXT_COLUMN = "image", "text"
# Ambiguous cells up to a fraction of AMBIGUITY_TOLERANCE are reported as findings instead of raising an error.
AMBIGUITY_TOLERANCE = 0.3


def make_single_column(name: str, cells: Any) -> pd.DataFrame:
    return pd.DataFrame({name: pd.Series(np.fromiter(cells, object), dtype=object)})


def _convert_dataset(dataset: Any) -> Any:
    import datasets

    dataset = dataset.select_columns(dataset.format["columns"]).with_format(None)
    if names := [name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image)]:
        if len(names) > 1:
            raise ValueError(f"The data set has several image columns, {names}. Select one.")
        encoded = dataset.select_columns(names).cast_column(names[0], datasets.Image(decode=False))
        return make_single_column(IMAGE_COLUMN, (DatasetImage(encoded, row) for row in range(len(encoded))))
    if dataset.num_columns == 1 and len(dataset) and np.ndim(dataset[0][dataset.column_names[0]]):
        # Each cell of the only column is a feature vector or an image.
        return np.array(dataset[:][dataset.column_names[0]])
    labels = [name for name, feature in dataset.features.items() if hasattr(feature, "int2str")]
    return dataset.to_pandas().astype(dict.fromkeys(labels, "category"))


def _is_sequence(rows: Any) -> bool:
    return isinstance(rows, list | tuple) or (isinstance(rows, pd.Series | np.ndarray) and rows.ndim == 1)


def is_text_sequence(rows: Any) -> bool:
    """Return whether every item is a string or is missing."""
    return _is_sequence(rows) and all(isinstance(row, str) or pd.isna(row) is True for row in rows)


def _convert_list(items: list[Any], image_shape: tuple[int, ...] | None) -> pd.DataFrame:
    if any(isinstance(item, str) for item in items[:1000]):
        if np.mean([is_image_name(str(item)) for item in items[:1000]]) < 0.5:
            return make_single_column(TEXT_COLUMN, items)
        items = [Path(item) if isinstance(item, str) else item for item in items]
    if any(isinstance(item, Path | Image.Image) for item in items[:1000]):
        return make_single_column(IMAGE_COLUMN, items)
    if items and np.ndim(items[0]) > 1:
        arrays = [np.asarray(item) for item in items]
        is_uniform = len({array.shape for array in arrays}) == 1 and arrays[0].size <= MAX_COLUMNS
        return _convert_array(np.stack(arrays), image_shape) if is_uniform else make_single_column(IMAGE_COLUMN, arrays)
    return _convert_array(np.asarray(items, dtype=object), image_shape)


def convert_to_frame(rows: Any, image_shape: tuple[int, ...] | None = None) -> pd.DataFrame:
    """Return `rows` as a DataFrame, without a copy where possible. No image is opened."""
    if (datasets := sys.modules.get("datasets")) and isinstance(rows, datasets.Dataset):
        rows = _convert_dataset(rows)
    elif hasattr(rows, "to_pandas"):  # Polars and Arrow tables have `to_pandas`.
        rows = rows.to_pandas()
    rows = rows.cells if isinstance(rows, Table) else rows
    if isinstance(rows, pd.DataFrame):
        sparse = {name: dtype.subtype for name, dtype in rows.dtypes.items() if isinstance(dtype, pd.SparseDtype)}
        return rows.astype(sparse) if sparse else rows
    if isinstance(rows, str | os.PathLike):
        if not os.path.isdir(rows):
            raise ValueError(f"`X` names {str(rows)[:200]!r}, which is not a directory of images.")
        rows = list_images(Path(rows))
    if _is_sequence(rows):
        return _convert_list(list(rows), image_shape)
    rows = rows.toarray() if issparse(rows) else rows.detach().cpu() if isinstance(rows, Tensor) else rows
    return _convert_array(np.asarray(rows), image_shape)


def _convert_array(array: np.ndarray, image_shape: tuple[int, ...] | None) -> pd.DataFrame:
    if array.ndim < 2:
        raise ValueError(
            f"`X` must be rows of equal width, (rows, features); got shape {array.shape}. "
            "Reshape your data with `X.reshape(-1, 1)` if it has one feature."
        )
    size = math.prod(array.shape[1:])
    is_color = array.ndim == 4 and 1 not in (array.shape[1], array.shape[3])
    if is_color or (array.ndim in (3, 4) and size > MAX_COLUMNS):
        return make_single_column(IMAGE_COLUMN, array)
    if image_shape and array.ndim == 3 and array.shape[1:] != tuple(image_shape):
        raise ValueError(f"`image_shape` is {tuple(image_shape)}, but the images are {array.shape[1:]}.")
    frame = pd.DataFrame(array.reshape(len(array), size), copy=False)
    if array.ndim in (3, 4):
        frame.attrs["image_shape"] = array.shape[2:] if array.ndim == 4 and array.shape[1] == 1 else array.shape[1:3]
    return frame


def infer_value_formats(
    frame: pd.DataFrame, table: Table | None, known: Mapping[str, ValueFormat] | None = None
) -> dict[str, ValueFormat]:
    """Return the formats of the columns of `frame`, with the options of the `table` that it comes from, if any."""
    if not table:
        return infer_formats(frame, TableOptions(), tolerance=AMBIGUITY_TOLERANCE)
    with wrap_reading_errors(table.path):
        return infer_formats(frame, table.options, table.default_decimal, known, AMBIGUITY_TOLERANCE)


def has_images(frame: pd.DataFrame) -> bool:
    return frame.shape[1] == 1 and any(isinstance(cell, IMAGE_TYPES) for cell in frame.iloc[:20, 0])


def has_column_names(frame: pd.DataFrame) -> bool:
    return list(frame.columns) != list(range(frame.shape[1]))


def check_column_names(frame: pd.DataFrame) -> list[str]:
    """Return the column names of `frame`. Raise a ValueError if their count is invalid or one is duplicated."""
    if not frame.shape[1]:
        raise ValueError(f"Found 0 feature(s) (shape={frame.shape}) while a minimum of 1 is required.")
    if frame.shape[1] > MAX_COLUMNS:
        raise ValueError(f"Rows may have up to {MAX_COLUMNS:,} columns; got {frame.shape[1]:,}.")
    names = list(map(str, frame.columns))
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Two columns are named {duplicates[0]!r}.")
    return names


def align_columns(frame: pd.DataFrame, names: list[str], has_names: bool) -> pd.DataFrame:
    """Return the training columns of `frame`: by name if both sides have names, and else by position."""
    labels = list(map(str, frame.columns))
    if labels != names and ((has_names and has_column_names(frame)) or sorted(labels) == sorted(names)):
        labeled = frame.set_axis(labels, axis=1)
        frame = frame.iloc[:, [labels.index(find_column(labeled, name)) for name in names]]
    if frame.shape[1] != len(names):
        raise ValueError(
            f"X has {frame.shape[1]} features, but AnomalyDetector is expecting {len(names)} features as input."
        )
    return frame
