"""Save and load a detector: the autoencoder's files, JSON, and safetensors."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.utils import cached_file

from ..models.autoencoder.modeling import TransformerAutoencoder
from ..saving.atomic import StrPath
from ..saving.checkpoints import check_format
from ..saving.contents import write_model_directory
from ..saving.names import DETECTOR_FILE, REFERENCE_FILE, TENSORS_FILE
from ..tables.formats import ValueFormat
from ..training.isolation import isolate_random_state
from . import acceptance, encoders, profiles, scaling
from .checks import (
    autoencoder,
    cells,
    dependencies,
    distance,
    embeddings,
    groups,
    images,
    order,
    relations,
    within_file,
)
from .columns import base, categories, embedded, fences, pixels, quantities, schema
from .legacy import format1, format2
from .rules import formats, spelling
from .scorer import Scorer

FORMAT_VERSION = 3
_COLUMN = "name rows blanks rules"
_QUANTITY = f"{_COLUMN} notation keys fences unit_factor unit_boundary sentinel"
_DUPLICATES = "columns marked strength hashes counts"
# Maps each serialized class name to its dataclass and serialized field names. Changing a string breaks saved files.
SAVED_CLASSES: dict[str, tuple[type, str]] = {
    "Schema": (schema.Schema, "columns named"),
    "PixelSchema": (pixels.PixelSchema, "columns named shape background ink"),
    "Pixel": (base.Column, _COLUMN),
    "Identifier": (base.IdentifierColumn, _COLUMN),
    "Running": (quantities.SequentialColumn, _QUANTITY),
    "Measurement": (quantities.NumericColumn, f"{_QUANTITY} centre scale origin unit low high"),
    "CategoricalColumn": (categories.CategoricalColumn, f"{_COLUMN} keys spellings counts learned"),
    "Text": (embedded.TextColumn, f"{_COLUMN} encoder centre basis"),
    "Photo": (embedded.PhotoColumn, f"{_COLUMN} encoder centre basis"),
    "Notation": (ValueFormat, "is_date decimal date_order is_duration unit has_serial_dates"),
    "Fences": (fences.Fences, "low high low_step high_step smallest"),
    "TextEncoder": (encoders.TextEncoder, "name revision checksum uses_pooling"),
    "PhotoEncoder": (encoders.PhotoEncoder, "name revision checksum prototypes patch_count"),
    "Yardstick": (scaling.QuantileScaler, "middle width"),
    "EncodingRule": (spelling.EncodingRule, ""),
    "SpellingRule": (spelling.SpellingRule, "spellings counts finds_typos"),
    "MissingMarkerRule": (formats.MissingMarkerRule, ""),
    "CodeFormat": (formats.CodeFormat, "patterns fraction has_fixed_width is_mixed"),
    "NumberFormat": (formats.NumberFormat, "patterns fraction notation converted_patterns factors rejects_grouping"),
    "TimeFormat": (formats.TimeFormat, "patterns fraction notation strftime_format ordered_patterns"),
    "RuleViolations": (cells.RuleViolations, ""),
    "OddCells": (cells.InvalidValues, ""),
    "Extremes": (cells.UnivariateOutliers, "edge"),
    "Relations": (relations.FormulaViolations, "relations edge"),
    "Relation": (relations.Relation, "target terms weights constant is_product rounding low high step is_exact"),
    "Order": (order.OrderViolations, "first second broken_share durations"),
    "BrokenDependencies": (dependencies.DependencyViolations, "column determinants cells"),
    "Determinant": (dependencies.Determinant, "column date_part max_score table suggests"),
    "Repeats": (within_file.DuplicateRows, _DUPLICATES),
    "DuplicateKeys": (within_file.DuplicateKeys, _DUPLICATES),
    "OutOfRange": (within_file.OutOfRange, "column fences far_values"),
    "Misfit": (autoencoder.ConditionalOutliers, "candidates columns middles edges"),
    "Reconstruction": (autoencoder.Reconstruction, ""),
    "Distance": (distance.NeighborDistance, "points is_clean yardstick"),
    "InfrequentCategories": (distance.InfrequentCategories, "yardstick"),
    "OddImage": (images.ImageOutliers, "points trusted parts yardstick"),
    "OddMeaning": (embeddings.EmbeddingOutliers, "column points is_clean parts yardstick"),
    "RareGroup": (groups.RareGroup, "points homes yardstick"),
    "ColumnProfile": (profiles.ColumnProfile, "has_format_issues mode_fraction value_count quantiles cdf tolerance"),
    "AcceptedIssue": (acceptance.AcceptedIssue, "column issue_type value suggestion"),
    "Category": (format2.TypoCategoricalColumn, f"{_COLUMN} keys spellings counts learned"),
    "Dependency": (format2.CategoryDependency, "source target broken_share settled"),
    "Numeric": (format1.StandardizedColumn, f"{_COLUMN} centre scale"),
    "Categorical": (format1.OneHotColumn, f"{_COLUMN} keys spellings other_level"),
    "WeightedSum": (format1.WeightedSum, "scoring statistics weights parameters rows"),
}
_KINDS = {saved_class: kind for kind, (saved_class, _) in SAVED_CLASSES.items()}


class SavedDetector(NamedTuple):
    parameters: dict[str, Any]
    threshold: float
    scorer: Scorer
    training_scores: np.ndarray
    held_out_scores: np.ndarray


def _map_field_names(kind: str) -> dict[str, str]:
    """Return the attribute name for each saved field name."""
    saved_class, names = SAVED_CLASSES[kind]
    return dict(zip(names.split(), (field.name for field in dataclasses.fields(saved_class)), strict=True))


def _serialize(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return JSON data, and move each tensor into `tensors`. All tensors derive from training rows."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.contiguous().clone()
        return {"tensor": name}
    if dataclasses.is_dataclass(value):
        names = _map_field_names(kind := _KINDS[type(value)])
        return {"kind": kind} | {saved: _serialize(getattr(value, name), tensors) for saved, name in names.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return [_serialize(each, tensors) for each in value] if isinstance(value, list | tuple) else value


def _deserialize(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_deserialize(each, tensors) for each in value]
    if not isinstance(value, dict):
        return value
    if "kind" not in value:
        return tensors[value["tensor"]] if "tensor" in value else float(value["float"])
    names = _map_field_names(value["kind"])
    fields = {names[saved]: _deserialize(each, tensors) for saved, each in value.items() if saved != "kind"}
    return SAVED_CLASSES[value["kind"]][0](**fields)


def _list_columns_with_stored_values(scorer: Scorer) -> list[str]:
    """Return the columns whose cell values `detector.json` contains."""
    names = {issue.column for issue in scorer.accepted if issue.value}
    for check in scorer.checks:
        if isinstance(check, dependencies.DependencyViolations) or (
            isinstance(check, within_file.OutOfRange) and check.outlier_values
        ):
            names.add(scorer.schema.names[check.column])
    for column in scorer.schema.columns:
        if any(getattr(part, name, None) for part in (column, *column.rules) for name in ("spellings", "placeholders")):
            names.add(column.name)
    return sorted(names)


def save_detector(saved: SavedDetector, directory: StrPath, overwrite: bool) -> None:
    scorer, rows = saved.scorer, dict[str, Tensor]()
    parts = {
        "schema": scorer.schema,
        "evidence": scorer.checks,
        "profiles": scorer.profiles,
        "accepted": scorer.accepted,
    }
    description = {
        "format": FORMAT_VERSION,
        "parameters": saved.parameters,
        "threshold": saved.threshold,
        "scoring": scorer.scoring,
        "ceiling": scorer.max_threshold if math.isfinite(scorer.max_threshold) else None,
        "unreadable_score": scorer.unreadable_score,
        "systematic": [scorer.systematic_columns, scorer.systematic_score],
        "private_columns": _list_columns_with_stored_values(scorer),
        **{name: _serialize(part, rows) for name, part in parts.items()},
        "keeps_rows": bool(rows),
    }
    scores = {
        "training_scores": torch.tensor(saved.training_scores),
        "held_out_scores": torch.tensor(saved.held_out_scores),
    }
    with write_model_directory(directory, overwrite) as staging:
        scorer.model.save_pretrained(staging)
        (staging / DETECTOR_FILE).write_text(json.dumps(description, indent=1, default=np.generic.item) + "\n")
        save_file(scores, staging / TENSORS_FILE)
        if rows:
            save_file(rows, staging / REFERENCE_FILE)


def load_detector(name: StrPath, **hub_options: Any) -> SavedDetector:
    def fetch_file(file_name: str) -> Path:
        # For a Hub name, let Transformers raise: it would otherwise report an outage as a missing file.
        path = cached_file(
            name, file_name, _raise_exceptions_for_missing_entries=not Path(name).is_dir(), **hub_options
        )
        if path is None:
            raise FileNotFoundError(f"{name} is not a complete detector: it has no {file_name}.")
        return Path(path)

    try:
        description = json.loads(fetch_file(DETECTOR_FILE).read_text())
        check_format(description.get("format"), FORMAT_VERSION, "detector")
        tensors = load_file(fetch_file(TENSORS_FILE))
        if description.get("keeps_rows", description["scoring"] != "reconstruction"):
            tensors |= load_file(fetch_file(REFERENCE_FILE))
        # `from_pretrained` also verifies the checksums of the files that were fetched above.
        with isolate_random_state():
            model = TransformerAutoencoder.from_pretrained(name, **hub_options)
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"The detector in {name} is truncated or corrupted ({error}).") from error
    # Clone the memory-mapped tensors, whose different alignment would change rounding.
    tensors = {key: value.clone() for key, value in tensors.items()}
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    if description["format"] == 1:
        description = format1.migrate_format_1(description, tensors, model.config.image_shape)
    elif description["format"] == 2:
        description = format2.migrate_format_2(description)
    parts = [_deserialize(description.get(key, []), tensors) for key in ("schema", "evidence", "profiles", "accepted")]
    max_threshold = np.inf if description["ceiling"] is None else description["ceiling"]
    unreadable_score = description.get("unreadable_score", scaling.UNREADABLE)
    scorer = Scorer(model, parts[0], parts[1], description["scoring"], max_threshold, unreadable_score, *parts[2:])
    scorer.systematic_columns, scorer.systematic_score = description.get("systematic", ([], scaling.CERTAIN))
    if isinstance(scorer.checks[-1], format1.WeightedSum):
        scorer.checks[-1].bind_model(model)
    scores = tensors["training_scores"].numpy(), tensors["held_out_scores"].numpy()
    return SavedDetector(description["parameters"], description["threshold"], scorer, *scores)
