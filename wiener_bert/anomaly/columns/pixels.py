"""Small grayscale images, from rows of pixels or from image files."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from PIL import Image

from ...tables.formats import ValueFormat
from ..images import open_image
from ..inputs import MAX_COLUMNS, align_columns, check_column_names, has_column_names, has_images
from ..rows import Rows
from .base import Column
from .cells import MAX_MAGNITUDE, parse_quantities, sample_cells
from .schema import Schema

SAMPLE_IMAGES, SAMPLE_PIXELS = 100, 2**22
# GRAY_TOLERANCE allows for the channel differences that JPEG compression adds to a grayscale image.
GRAY_TOLERANCE = 8


def infer_small_grayscale_shape(sources: pd.Series) -> tuple[int, ...] | None:
    """Return the most frequent `(height, width)` if nearly all images are small and grayscale."""
    shapes: Counter[tuple[int, ...]] = Counter()
    other_count = 0
    for source in sample_cells(sources, SAMPLE_IMAGES):
        if isinstance(image := open_image(source, 64), str):
            continue
        if image.width * image.height <= MAX_COLUMNS and np.ptp(np.asarray(image), axis=2).max() <= GRAY_TOLERANCE:
            shapes[image.height, image.width] += 1
        elif (other_count := other_count + 1) > SAMPLE_IMAGES / 5:
            break
    return shapes.most_common(1)[0][0] if shapes.total() > 4 * other_count else None


def _read_pixels(frame: pd.DataFrame, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel values `(rows, pixels)`, and each row's error message, or "" if it is readable."""
    errors = np.full(len(frame), "", dtype=object)
    if has_images(frame):
        values = np.full((len(frame), math.prod(shape)), np.nan)
        for row, source in enumerate(frame.iloc[:, 0]):
            if isinstance(image := open_image(source, max(shape)), str):
                errors[row] = image
            else:
                values[row] = np.asarray(
                    image.convert("L").resize((shape[1], shape[0]), Image.Resampling.BICUBIC)
                ).ravel()
        return values, errors
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in set(frame.dtypes)):
        values = frame.to_numpy(np.float64)
        if not np.isinf(values).any():
            return values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), errors
    parsed = [parse_quantities(cells, ValueFormat()) for _, cells in frame.items()]
    for name, (_, is_invalid) in zip(frame.columns, parsed, strict=True):
        errors[is_invalid] = f"has a cell that is not a number, in column {name}"
    return np.stack([values for values, _ in parsed], 1), errors


@dataclass
class PixelSchema(Schema):
    """Maps pixels to autoencoder inputs: `background` to 0, `foreground` to 1, and values outside through asinh."""

    shape: list[int]
    background: float
    foreground: float

    @classmethod
    def fit(cls, frame: pd.DataFrame, shape: tuple[int, ...]) -> Self:
        size = math.prod(shape)
        table = pd.DataFrame(columns=range(size)) if has_images(frame) else frame
        names = check_column_names(table)
        if size != len(names):
            raise ValueError(f"`image_shape` {shape} has {size} pixels; rows have {len(names)}.")
        values = _read_pixels(frame.iloc[:: len(frame) * size // SAMPLE_PIXELS + 1], shape)[0]
        values = values[~np.isnan(values).all(1)]
        if not len(values):
            raise ValueError("There is nothing to score: none of the images can be read.")
        # Quantiles over images make the range robust to a few images with a different scale.
        low, high = np.quantile(np.nanmin(values, 1), 0.1), np.quantile(np.nanmax(values, 1), 0.8)
        median = np.nanmedian(values)
        background, foreground = (low, high) if median - low <= high - median else (high, low)
        foreground = foreground if high > low else low + (abs(low) or 1)
        return cls(list(map(Column, names)), has_column_names(table), list(shape), float(background), float(foreground))

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.shape)

    def align_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame if has_images(frame) else align_columns(frame, self.names, self.has_names)

    def encode_frame(self, aligned: pd.DataFrame) -> Rows:
        values, errors = _read_pixels(aligned, self.image_shape)
        levels = np.ascontiguousarray((values - self.background) / (self.foreground - self.background))
        clipped = levels.clip(0, 1)
        inputs = torch.from_numpy(clipped + np.arcsinh(levels - clipped)).float()
        empty = np.zeros((len(values), 0))
        return Rows(aligned, values, empty, empty, inputs, inputs, {}, errors, torch.from_numpy(empty))

    def decode_rows(self, rows: Rows) -> pd.DataFrame:
        levels = rows.prediction.reconstruction.double().numpy()
        return pd.DataFrame(levels * (self.foreground - self.background) + self.background, columns=self.names)

    def describe_cell(self, rows: Rows, row: int, column: int) -> str:
        y, x = divmod(column, self.shape[1])
        return f"pixel ({y + 1}, {x + 1}) is {rows.values[row, column]:g}"
