"""Select the columns of a file, fit or load a detector, and analyze the file with it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...anomaly.columns.roles import CATEGORY
from ...anomaly.detector import AnomalyDetector
from ...anomaly.inputs import MAX_COLUMNS, check_column_names, convert_to_frame
from ...anomaly.issues import DetectionResult
from ...models.autoencoder.configuration import check_image_shape
from ...saving.atomic import check_output_folder, has_files
from ...tables import Table, find_column, normalize_name
from ...tables.columns import TEXT_DTYPE, convert_to_text, get_default_column_name
from ...tables.formats import cast_plain_numbers
from ...tables.numbers import infer_decimal_mark
from .summary import format_roles

logger = logging.getLogger(__name__)

LABEL_NAMES = ("label", "class", "digit", "target")
UCI_SHAPE, UCI_MAX_LEVEL = (8, 8), 16


class Analysis(NamedTuple):
    detector: AnomalyDetector
    result: DetectionResult
    cells: pd.DataFrame  # Every column as the file stores it, or the names of the image files.


def _is_uci_digits(frame: pd.DataFrame) -> bool:
    """Return whether the layout is that of the UCI digits: no header, 64 levels from 0 to 16, then a digit."""
    if list(frame) != [get_default_column_name(index) for index in range(math.prod(UCI_SHAPE) + 1)]:
        return False
    levels = frame.apply(pd.to_numeric, errors="coerce")
    return bool(levels.iloc[:, -1].isin(range(10)).all() and levels.isin(range(UCI_MAX_LEVEL + 1)).all(axis=None))


def _select_features(frame: pd.DataFrame, ignored: Sequence[str], image_shape: tuple[int, ...] | None) -> list[str]:
    """Return the columns that are not `ignored`, and for images not the one label beside the pixels."""
    excluded = {find_column(frame, name) for name in ignored}
    names = [name for name in frame if name not in excluded]
    if image_shape is None or len(names) != math.prod(image_shape) + 1:
        return names
    labels = names[-1:] if _is_uci_digits(frame) else [name for name in names if normalize_name(name) in LABEL_NAMES]
    if len(labels) != 1:
        raise ValueError(
            f"There are {len(names)} columns for {len(names) - 1} pixels. "
            f"Name the other one, as in `ignore=[{names[-1]!r}]`."
        )
    return [name for name in names if name != labels[0]]


def _prepare_column(column: pd.Series, decimal: str) -> pd.Series:
    """Convert nested cells to text, and parse a column of plain fractions, which has no fault of format, once."""
    if column.dtype == object:
        return column if all(map(pd.api.types.is_scalar, column)) else convert_to_text(column)
    numbers = cast_plain_numbers(column, decimal) if column.dtype == TEXT_DTYPE else None
    return (
        numbers if numbers is not None and np.isfinite(numbers).all() and infer_decimal_mark(column[:100]) else column
    )


def _select_table(table: Table, features: list[str]) -> Table:
    """Return the `features` without a row of totals."""
    check_column_names(table.cells[features])
    columns = {name: _prepare_column(table.cells[name], table.options.decimal or ".") for name in features}
    table = replace(table, cells=pd.DataFrame(dict(table.cells.items()) | columns, copy=False)).drop_totals_row()
    return replace(table, cells=table.cells[features])


def _prepare_training_table(
    table: Table, ignored: Sequence[str], settings: dict[str, Any]
) -> tuple[Table, dict[str, Any]]:
    """Return the table to fit on, and `settings` with what the file implies."""
    frame = table.cells
    if len(table.row_shape) == 2 or _is_uci_digits(frame):
        settings = {"image_shape": table.row_shape if len(table.row_shape) == 2 else UCI_SHAPE} | settings
    features = _select_features(frame, ignored, settings.get("image_shape"))
    roles = {find_column(frame, name): CATEGORY for name in table.options.keep_text}
    roles |= {find_column(frame, name): role for name, role in settings.get("roles", {}).items()}
    table = _select_table(table, features)
    if len(table.cells) > 1 and all(column.nunique(dropna=False) == 1 for _, column in table.cells.items()):
        raise ValueError("There is nothing to score: all the rows are the same.")
    subject = f"images of {settings['image_shape']}" if "image_shape" in settings else "rows"
    excluded = "".join(f", without {name}" for name in frame if name not in features)
    logger.info("Fitting on %s %s%s.", f"{len(table.cells):,}", subject, excluded)
    return table, settings | {"roles": {name: role for name, role in roles.items() if name in features} or None}


def _prepare_new_table(table: Table, ignored: Sequence[str], detector: AnomalyDetector) -> Table:
    frame, schema = table.cells, detector.scorer_.schema
    if not schema.has_names:
        return _select_table(table, _select_features(frame, ignored, schema.image_shape))
    features = [find_column(frame, name) for name in schema.names]
    if required := sorted({find_column(frame, name) for name in ignored}.intersection(features)):
        raise ValueError(f"The detector was fitted with the column {required[0]!r}, so it cannot be ignored.")
    return _select_table(table, features)


def _check_settings(detector: AnomalyDetector, directory: Path, settings: dict[str, Any]) -> None:
    """Raise a ValueError if `settings` differ from those that the saved `detector` was fitted with."""
    for column, role in settings.get("roles", {}).items():
        if (actual := detector.roles_[find_column(pd.DataFrame(columns=list(detector.roles_)), column)]) != role:
            raise ValueError(f"The detector in {directory} was fitted with {column!r} as a {actual}.")
    for name in settings.keys() - {"roles", "contamination", "false_alarm_rate"}:
        if settings[name] != getattr(detector, name):
            raise ValueError(f"The detector in {directory} was fitted with {name}={getattr(detector, name)}.")


def analyze_source(
    source: Table | Path,
    ignored: Sequence[str],
    directory: Path | None,
    settings: dict[str, Any],
    accepted: pd.DataFrame | None,
) -> Analysis:
    """Analyze a table or a directory of images.

    Args:
        source: The table, or the directory.
        ignored: The names of columns to leave out.
        directory: A saved detector to use. If it holds none, the one that is fitted on `source` is saved there.
        settings: Parameters of `AnomalyDetector`.
        accepted: Lines of an issues table that are not to be reported, now or by the detector in `directory`.
    """
    is_array = (
        isinstance(source, Table)
        and len(shape := source.row_shape) > 1
        and (len(shape) > 2 or math.prod(shape) > MAX_COLUMNS)
    )
    if (ignored or "roles" in settings) and (is_array or isinstance(source, Path)):
        raise ValueError("`ignore` and `role` are for the columns of a table, and images have none.")
    if "image_shape" in settings:
        settings = settings | {"image_shape": check_image_shape(settings["image_shape"])}
    saved = AnomalyDetector.from_pretrained(directory) if directory and has_files(directory) else None
    if directory:
        _check_settings(saved, directory, settings) if saved else check_output_folder(directory)
    rows: Table | pd.DataFrame
    if isinstance(source, Path):
        rows = convert_to_frame(source)
        # A file name need not be valid Unicode.
        names = [file.relative_to(source).as_posix().encode(errors="replace").decode() for file in rows.iloc[:, 0]]
        cells = pd.DataFrame({"file": names})
    elif is_array:
        cells, rows = source.cells.iloc[:, :0], convert_to_frame(source.cells.to_numpy().reshape(-1, *source.row_shape))
    elif saved:
        cells, rows = source.cells, _prepare_new_table(source, ignored, saved)
    else:
        cells, (rows, settings) = source.cells, _prepare_training_table(source, ignored, settings)

    detector = saved or AnomalyDetector(**settings).fit(rows)
    if not saved and detector.scorer_.is_table:
        logger.info("%s", "\n".join(f"  {line}" for line in format_roles(detector.roles_)))
    if accepted is not None:
        detector.accept_issues(accepted)
    if directory and (accepted is not None or not saved):
        detector.save_pretrained(directory, overwrite=bool(saved))
        logger.info("Saved the detector in %s.", directory)
    # This threshold applies to one run, so it is set after saving.
    if saved and (rates := {name: settings[name] for name in settings.keys() & {"contamination", "false_alarm_rate"}}):
        detector.set_threshold(**rates)
    # A new detector already has this file's value formats, which a `Table` would make it infer again.
    result = detector.analyze(rows if saved else convert_to_frame(rows), is_training_data=not saved)
    return Analysis(detector, result, cells)
