"""Open images from a file, a PIL image, an array, or a row of a data set."""

import functools
import io
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

logger = logging.getLogger(__name__)

MAX_PIXELS = 80_000_000
BIT_DEPTHS = (8, 10, 12, 14, 16)
# Pillow decodes these formats with an external program, or has only a stub for them.
EXCLUDED_FORMATS = {"EPS", "PDF", "MPEG", "BUFR", "GRIB", "HDF5", "WMF", "PALM"}


@dataclass(eq=False)
class DatasetImage:
    """A row of a `datasets.Dataset` whose only column holds encoded images."""

    dataset: Any
    row: int

    def open_file(self) -> Any:
        (cell,) = self.dataset[self.row].values()
        if cell is None:
            raise ValueError("the row contains no image")
        return io.BytesIO(cell["bytes"]) if cell["bytes"] else cell["path"]


IMAGE_TYPES = (Path, Image.Image, np.ndarray, DatasetImage)


@functools.cache
def _list_formats() -> dict[str, str]:
    """Return the format name for each suffix."""
    formats = Image.registered_extensions().items()
    return {suffix: name for suffix, name in formats if name in Image.OPEN and name not in EXCLUDED_FORMATS}


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _list_formats()


def list_images(directory: Path) -> list[Path]:
    """Return the images in and below `directory`, sorted by name. Hidden files and directories are skipped."""
    files = []
    for parent, directories, names in os.walk(directory):
        directories[:] = [name for name in directories if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    images = sorted((file for file in files if is_image_name(file.name)), key=Path.as_posix)
    others = sorted(set(files) - set(images))
    cause = f"Pillow has no decoder for {', '.join(sorted({file.suffix.upper() or file.name for file in others})[:5])}"
    if not images:
        raise ValueError(f"{directory} contains no images, such as .png or .jpg files. {cause * bool(others)}".strip())
    if others:
        logger.warning("Skipped %d of the files, such as %s: %s.", len(others), others[0], cause)
    return images


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        array = np.moveaxis(array, 0, 2)  # PyTorch puts the channels first.
    maximum = float(np.nanmax(array))
    if np.nanmin(array) < 0 or maximum >= 2**16:
        raise ValueError("its values must be between 0 and 65,535")
    # Files rarely record their bit depth, so assume the smallest one that can represent `maximum`.
    is_unit_range = array.dtype.kind in "fb" and maximum <= 1
    white = 1 if is_unit_range else next(2**bits - 1 for bits in BIT_DEPTHS if maximum < 2**bits)
    levels = (
        array
        if array.dtype == np.uint8
        else np.rint(np.nan_to_num(array) * (255 / white)).clip(0, 255).astype(np.uint8)
    )
    return Image.fromarray(levels[..., 0] if levels.shape[2:] == (1,) else levels)


def _convert_to_oriented_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's RGB conversion would clip integer and float modes at 255.
        levels = np.asarray(image)
        image = _convert_array(levels if image.mode == "F" else levels.clip(0, 2**16 - 1))
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _decode_image(source: Any, side: int) -> Image.Image:
    if isinstance(source, np.ndarray):
        source = _convert_array(source)
    if isinstance(source, Image.Image):
        _check_size(source)
        return _convert_to_oriented_rgb(source)
    if isinstance(source, Path) and not source.is_file():
        raise OSError("it is not a file")
    file = source.open_file() if isinstance(source, DatasetImage) else source
    with Image.open(file, formats=sorted(set(_list_formats().values()))) as image:
        _check_size(image)
        image.draft(None, (2 * side, 2 * side))  # `draft` decodes a JPEG at a reduced size, which is much faster.
        return _convert_to_oriented_rgb(image)


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


def open_image(source: Any, side: int) -> Image.Image | str:
    """Return the EXIF-oriented RGB image, or an error message. It may be downscaled, but not below `side`."""
    try:
        return _decode_image(source, side)
    except Image.DecompressionBombError:
        return f"is too large: the limit is {MAX_PIXELS:,} pixels"
    except Image.UnidentifiedImageError:
        return "cannot be read: it is not an image in a known format"
    except Exception as error:  # Pillow's decoders raise many exception types on corrupted files.
        return f"cannot be read: {getattr(error, 'strerror', None) or error}"
