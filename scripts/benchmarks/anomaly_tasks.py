"""Deterministic anomaly-detection tasks on the UCI optical digits (8x8, levels 0-16).

Every protocol yields ``Task(name, train_x, test_x, test_is_anomaly)``. Names are
``protocol/sub-task``; a protocol's score is the unweighted mean over its sub-tasks.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Labels = NDArray[np.int64]
Mask = NDArray[np.bool_]
# RandomState, not Generator: numpy freezes its stream across releases.
Rng = np.random.RandomState

IMAGE_SIZE = 8
MAX_LEVEL = 16
PATCH_SIZE = 3
STUCK_PIXEL_COUNT = 3
MIN_CHANGE = 32  # The minimum sum of absolute pixel changes of a corruption: two full-scale pixels.
MAX_DRAWS = 1000


class Digits(NamedTuple):
    x: Floats  # Shape (n, 64).
    y: Labels  # Shape (n,).


class Task(NamedTuple):
    name: str
    train_x: Floats
    test_x: Floats
    test_is_anomaly: Mask


def load_optdigits(path: Path) -> Digits:
    """Read ``optdigits.tra`` or ``optdigits.tes``."""
    rows = np.loadtxt(path, delimiter=",", dtype=np.int64)
    return Digits(rows[:, :-1].astype(np.float32), rows[:, -1])


def _sample_window(rng: Rng) -> tuple[slice, slice]:
    row, col = rng.randint(IMAGE_SIZE - PATCH_SIZE + 1, size=2)
    return slice(row, row + PATCH_SIZE), slice(col, col + PATCH_SIZE)


def _set_stuck_pixels(image: Floats, other: Floats, rng: Rng) -> Floats:
    result = image.copy()
    indices = rng.choice(image.size, STUCK_PIXEL_COUNT, replace=False)
    result.flat[indices] = rng.choice([0, MAX_LEVEL], STUCK_PIXEL_COUNT)
    return result


def _erase_patch(image: Floats, other: Floats, rng: Rng) -> Floats:
    result = image.copy()
    result[_sample_window(rng)] = 0
    return result


def _swap_patch(image: Floats, other: Floats, rng: Rng) -> Floats:
    result, window = image.copy(), _sample_window(rng)
    result[window] = other[window]
    return result


def _blend_images(image: Floats, other: Floats, rng: Rng) -> Floats:
    return np.rint((image + other) / 2)


def _flip_or_rotate_image(image: Floats, other: Floats, rng: Rng) -> Floats:
    # A mirrored 0, 1 or 8 is still a valid digit, so the maximum AUROC on this task is below 1.
    views = (image[::-1], image[:, ::-1], np.rot90(image, 1), np.rot90(image, 3))
    return views[rng.randint(len(views))].copy()


CORRUPTIONS: dict[str, Callable[[Floats, Floats, Rng], Floats]] = {
    "stuck": _set_stuck_pixels,
    "blank": _erase_patch,
    "swap": _swap_patch,
    "blend": _blend_images,
    "fliprot": _flip_or_rotate_image,
}


def corrupt_rows(data: Digits, kind: str, fraction: float, seed: int) -> tuple[Floats, Mask]:
    """Corrupt ``fraction`` of the rows; a corruption smaller than `MIN_CHANGE` is redrawn."""
    rng = Rng([seed, list(CORRUPTIONS).index(kind)])
    images = data.x.reshape(-1, IMAGE_SIZE, IMAGE_SIZE)
    result = data.x.copy()
    is_anomaly = np.zeros(len(result), dtype=np.bool_)
    for i in rng.choice(len(result), round(fraction * len(result)), replace=False):
        other_class_indices = np.flatnonzero(data.y != data.y[i])
        for _ in range(MAX_DRAWS):
            new = CORRUPTIONS[kind](images[i], images[rng.choice(other_class_indices)], rng)
            if np.abs(new - images[i]).sum() >= MIN_CHANGE:
                break
        else:
            raise ValueError(f"{kind!r} cannot visibly change row {i}")
        result[i], is_anomaly[i] = new.ravel(), True
    return result, is_anomaly


def iter_novel_digit_tasks(train: Digits, test: Digits) -> Iterator[Task]:
    """Train on nine classes; the tenth is the anomaly."""
    for d in range(10):
        yield Task(f"novel/{d}", train.x[train.y != d], test.x, test.y == d)


def iter_one_class_tasks(train: Digits, test: Digits) -> Iterator[Task]:
    """Train on one class; the other nine are anomalies (90% of the test rows)."""
    for d in range(10):
        yield Task(f"oneclass/{d}", train.x[train.y == d], test.x, test.y != d)


def iter_corruption_tasks(train: Digits, test: Digits, fraction: float = 0.1, seed: int = 0) -> Iterator[Task]:
    """Train on clean rows; one sub-task per kind of corruption of the test rows."""
    for kind in CORRUPTIONS:
        yield Task(f"corrupt/{kind}", train.x, *corrupt_rows(test, kind, fraction, seed))


def iter_contaminated_tasks(train: Digits, fraction: float = 0.03, seed: int = 0) -> Iterator[Task]:
    """Fit and score the same rows, ``fraction`` of them corrupted, equally often by each kind."""
    x = train.x.copy()
    is_anomaly = np.zeros(len(x), dtype=np.bool_)
    partitions = np.array_split(Rng(seed).permutation(len(x)), len(CORRUPTIONS))
    for kind, rows in zip(CORRUPTIONS, partitions, strict=True):
        x[rows], is_anomaly[rows] = corrupt_rows(Digits(train.x[rows], train.y[rows]), kind, fraction, seed)
    yield Task("contam/mixed", x, x, is_anomaly)


def iter_rare_group_tasks(path: Path) -> Iterator[Task]:
    """Yield ADBench's optdigits task, which fits and scores the same rows: 150 zeros are the anomalies."""
    with np.load(path) as file:
        x, is_anomaly = file["X"].astype(np.float32), file["y"].astype(np.bool_)
    yield Task("rare/zeros", x, x, is_anomaly)


def iter_other_corruption_tasks(train: Digits, test: Digits, seed: int = 0) -> Iterator[Task]:
    rng = Rng(seed)
    images = test.x.reshape(-1, IMAGE_SIZE, IMAGE_SIZE)
    kinds = {
        "noise": np.rint(images + rng.normal(0, 2.5, images.shape)).clip(0, MAX_LEVEL),
        "shift": np.roll(images, 2, axis=1),
        "low contrast": np.rint(images * 0.6),
        "dilation": np.maximum(images, np.roll(images, 1, axis=2)),
        "swapped rows": images[:, [0, 1, 4, 3, 2, 5, 6, 7]],
    }
    yield from _iter_partially_corrupted_tasks("other", kinds, train, test, rng)


def iter_subtle_corruption_tasks(train: Digits, test: Digits, seed: int = 0) -> Iterator[Task]:
    """Yield held-out corruption types, which were not used to tune any setting."""
    rng = Rng(seed)
    images = test.x.reshape(-1, IMAGE_SIZE, IMAGE_SIZE)
    neighbor_mean = sum(np.roll(images, step, axis) for step in (-1, 1) for axis in (1, 2)) / 4
    rotated, brightened = images.copy(), images.copy()
    for image, (row, column) in zip(rotated, rng.randint(2, 5, (len(images), 2)), strict=True):
        image[row : row + 2, column : column + 2] = image[row : row + 2, column : column + 2][::-1, ::-1].copy()
    brightened[:, 2:6, 1:7] += 2
    kinds = {
        "four grey levels": np.rint(images / MAX_LEVEL * 3) * MAX_LEVEL / 3,
        "sharpened": images + 0.5 * (images - neighbor_mean),
        "brightness gradient": images * np.linspace(1.1, 0.6, IMAGE_SIZE),
        "a repeated column": images[:, :, [0, 1, 2, 3, 3, 5, 6, 7]],
        "a rotated 2x2 patch": rotated,
        "brightness offset": brightened,
    }
    yield from _iter_partially_corrupted_tasks(
        "subtle", {kind: np.rint(each).clip(0, MAX_LEVEL) for kind, each in kinds.items()}, train, test, rng
    )


def _iter_partially_corrupted_tasks(
    protocol: str, kinds: dict[str, Floats], train: Digits, test: Digits, rng: Rng
) -> Iterator[Task]:
    for kind, corrupted in kinds.items():
        is_anomaly = rng.rand(len(corrupted)) < 0.1
        rows = np.where(is_anomaly[:, None], corrupted.reshape(test.x.shape), test.x).astype(np.float32)
        yield Task(f"{protocol}/{kind}", train.x, rows, is_anomaly)


def add_outliers(inliers: np.ndarray, outliers: np.ndarray, seed: int) -> tuple[np.ndarray, Mask]:
    """Return `inliers` shuffled with enough `outliers` to make up 5%, and the outlier mask."""
    rng = Rng(seed)
    joined = np.concatenate([inliers, rng.permutation(outliers)[: round(len(inliers) / 19)]])
    order = rng.permutation(len(joined))
    return joined[order], order >= len(inliers)
