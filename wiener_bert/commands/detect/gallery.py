"""The images of a report: an anomalous one, its heat map, and the most similar normal ones."""

import base64
import io

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from ...anomaly.columns.embedded import PhotoColumn
from ...anomaly.encoders import PHOTO_SIDE, PhotoEncoder
from ...anomaly.images import open_image
from ...anomaly.prototypes import compute_heat_map
from ...anomaly.scorer import Scorer

THUMBNAIL_SIDE = 192


def encode_data_url(image: Figure | Image.Image, image_format: str = "png") -> str:
    data = io.BytesIO()
    if isinstance(image, Figure):
        image.savefig(data, format=image_format, dpi=110)
    else:
        image.save(data, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(data.getvalue()).decode()}"


def _render_levels(levels: np.ndarray, colormap: str) -> str:
    image = Image.fromarray(colormaps[colormap](np.nan_to_num(levels).clip(0, 1).astype(float), bytes=True))
    zoom = max(THUMBNAIL_SIDE // max(image.size), 1)
    return encode_data_url(image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST))


def _make_thumbnail(image: Image.Image) -> Image.Image:
    """`ImageOps.contain` would round a thin strip down to no pixels."""
    width, height = (max(round(side * THUMBNAIL_SIDE / max(image.size)), 1) for side in image.size)
    return image.resize((width, height))


def render_gallery(scorer: Scorer, frame: pd.DataFrame) -> list[str]:
    """Return data URLs of the first image in `frame`, its heat map, and the others. None if it is unreadable."""
    rows = next(scorer.iter_chunks(frame))
    if rows.errors[0]:
        return []
    if shape := scorer.schema.image_shape:
        first, *others = (_render_levels(pixels.reshape(shape), "gray_r") for pixels in rows.inputs.numpy())
        scores = scorer.score_cells(rows)[0].reshape(shape)
        return [first, _render_levels(scores / (scores.max() or 1), "Reds"), *others]
    images = [image for source in frame.iloc[:, 0] if not isinstance(image := open_image(source, PHOTO_SIDE), str)]
    column = scorer.schema.select_columns(PhotoColumn)[0]
    heat_map = column.get_heat_maps(rows.embeddings[0])[0]
    if not heat_map.numel() and isinstance(column.encoder, PhotoEncoder):  # Format 2 has no prototypes.
        patches, *references = (column.encoder.compute_features(image)[1] for image in images)
        heat_map = compute_heat_map(patches, torch.cat(references or [patches]).float()[None]).view(
            round(len(patches) ** 0.5), -1
        )
    opacity = ((heat_map - heat_map.median()) / (heat_map.max() - heat_map.median() + 1e-6)).clamp(0, 1)
    thumbnail, *thumbnails = map(_make_thumbnail, images)
    mask = Image.fromarray((200 * opacity).byte().numpy()).resize(thumbnail.size, Image.Resampling.BILINEAR)
    overlay = Image.composite(Image.new("RGB", mask.size, "red"), thumbnail.convert("L").convert("RGB"), mask)
    return [encode_data_url(image, "jpeg") for image in (thumbnail, overlay, *thumbnails)]
