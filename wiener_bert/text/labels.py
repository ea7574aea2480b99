"""Map label strings to class indices."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import pandas as pd
from transformers import PreTrainedConfig

from ..tables import normalize_name
from ..tables.columns import TEXT_DTYPE

logger = logging.getLogger(__name__)

LABEL_SEPARATORS = "[,;|]"  # LABEL_SEPARATORS matches the delimiters between labels in a plain-text cell.
# Labels with fewer letters are case-sensitive, such as Mb and MB, or Co and CO.
_MIN_CASE_INSENSITIVE_LETTERS = 3
_SHORT_CASE_INSENSITIVE_WORDS = ("no", "ok")
_MAX_LISTED_ITEMS = 10


def normalize_label(label: object) -> str:
    """Return the most permissive matching key: equal for `MW`, `mW ` and `mw.`, and for `1`, `1.0` and `LABEL_1`."""
    key = normalize_name(label)
    number = re.fullmatch(r"(?:label_|\+)?(-?[0-9]+)(?:[.,]0*)?", key)
    return number[1] if number else key.removesuffix(".") or key


def _get_merge_key(label: str) -> str:
    """Return a key that only unambiguous spellings of one label share: `Pos` and `pos.`, but not `MW` and `mW`."""
    # Normalize only width variants, because full NFKC would turn 10² into 102.
    characters = (
        unicodedata.normalize("NFKC", character) if unicodedata.east_asian_width(character) in ("F", "H") else character
        for character in label
    )
    key = " ".join(unicodedata.normalize("NFC", "".join(characters)).split())
    # A trailing ".000" or ",000" is not stripped, because it may be a thousands group.
    if number := re.fullmatch(r"\+?(-?[0-9]+)(?![.,]000$)(?:[.,]0*)?", key):
        return number[1]
    key = key.removesuffix(".") or key
    lowercase = key.lower()
    has_regular_case = key in (lowercase, key.upper(), key.capitalize(), key.title())
    has_long_word = re.search(rf"[^\W\d_]{{{_MIN_CASE_INSENSITIVE_LETTERS}}}", key)
    return lowercase if has_regular_case and (has_long_word or lowercase in _SHORT_CASE_INSENSITIVE_WORDS) else key


def _group_indices(names: Sequence[str], get_key: Callable[[str], object]) -> dict[object, list[int]]:
    """Return the indices of `names` by key, without the names whose key is None."""
    groups = defaultdict(list)
    for index, name in enumerate(names):
        if (key := get_key(name)) is not None:
            groups[key].append(index)
    return groups


def format_items(items: Sequence[str]) -> str:
    """Join the first few `items` for a message, and count the others."""
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _parse_integer(label: str) -> int | None:
    key = normalize_label(label)
    return int(key) if re.fullmatch("-?[0-9]+", key) else None


def get_class_names(config: PreTrainedConfig) -> list[str]:
    """Return the class names in `config.id2label`, in index order."""
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def check_labels_present(column: pd.Series, allow_missing: bool = False) -> None:
    """Check that a column has labels.

    Args:
        column: The labels, indexed by data row.
        allow_missing: Whether individual rows may have no label.

    Raises:
        ValueError: All labels are missing, or one is missing and `allow_missing` is False.
    """
    if column.isna().all():
        raise ValueError(f"The column {column.name!r} has no labels. If they are withheld, use another split.")
    if not allow_missing and column.isna().any():
        raise ValueError(f"Data row {column.isna().idxmax() + 1} has no label in column {column.name!r}.")


def are_placeholder_labels(column: pd.Series, classes: Sequence[str]) -> bool:
    """Return whether every label is -1, GLUE's placeholder for withheld test labels, and -1 is not in `classes`."""
    is_all_minus_one = len(column) > 1 and all(normalize_label(label) == "-1" for label in column)
    return is_all_minus_one and "-1" not in map(normalize_label, classes)


def flatten_labels(rows: Sequence[Sequence[str]], column: pd.Series) -> pd.Series:
    """Return one entry per label in `rows`, the parsed cells of `column`, with the index of the label's row."""
    index = column.index.repeat([len(row) for row in rows])
    return pd.Series([label for row in rows for label in row], index, TEXT_DTYPE, column.name)


def rename_labels(labels: pd.Series, label_names: Sequence[str]) -> pd.Series:
    """Replace the labels 0, 1, ... with `label_names`. If `label_names` is empty, return `labels` unchanged."""
    if not label_names:
        return labels
    codes = labels.cat.codes if labels.dtype == "category" else labels
    class_indices = encode_labels(codes, [str(index) for index in range(len(label_names))])
    return pd.Series(pd.Categorical.from_codes(class_indices, list(label_names)), labels.index, name=labels.name)


def find_classes(labels: pd.Series) -> list[str]:
    """Return the class names in their declared order, or else sorted, each in its most frequent spelling.

    Args:
        labels: The training labels. A categorical dtype declares the classes, which are never merged.

    Raises:
        ValueError: There are fewer than two classes.
    """
    is_declared = labels.dtype == "category"
    spellings: dict[str, str] = {}
    for label in labels.astype(TEXT_DTYPE).value_counts().index:
        spellings.setdefault(label if is_declared else _get_merge_key(label), label.strip())
    classes = sorted(spellings.values(), key=lambda name: (normalize_label(name), name))
    if len(classes) < 2:
        raise ValueError(f"The column {labels.name!r} has one class only: {classes}. Training requires two.")
    if is_declared:
        return list(labels.cat.categories)
    if all(_parse_integer(name) is not None for name in classes):
        classes.sort(key=lambda name: int(normalize_label(name)))
    similar_groups = [indices for indices in _group_indices(classes, normalize_label).values() if len(indices) > 1]
    if similar_groups:
        logger.warning(
            "These labels have similar spellings but remain separate classes: %s. To merge them, use one spelling.",
            format_items([" and ".join(repr(classes[index]) for index in indices) for indices in similar_groups]),
        )
    return classes


def match_labels(labels: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Match labels to classes by name, trying the exact spelling first and then increasingly loose rules.

    Args:
        labels: Distinct labels.
        classes: The class names.

    Returns:
        The class index of each label. A label that matches no class, or several, is omitted.
    """
    # `_parse_integer` matches labels whose leading zeros a spreadsheet has removed, such as 001.
    key_functions: list[Callable[[str], object]] = [str, _get_merge_key, normalize_label, _parse_integer]
    rules = [(get_key, _group_indices(classes, get_key)) for get_key in key_functions]
    class_indices = {}
    for label in labels:
        candidates = next((groups[key] for get_key, groups in rules if (key := get_key(label)) in groups), [])
        if len(candidates) == 1:
            class_indices[label] = candidates[0]
    return class_indices


def encode_labels(labels: pd.Series, classes: Sequence[str]) -> list[int]:
    """Return the class index of each label, and log the labels that are spelled differently from their class.

    Args:
        labels: The labels, indexed by data row.
        classes: The class names.

    Raises:
        ValueError: A label does not match exactly one class.
    """
    labels = labels.astype(TEXT_DTYPE)
    class_indices = match_labels(labels.unique(), classes)
    for row_index, label in labels[~labels.isin(class_indices)].items():
        raise ValueError(
            f"Data row {row_index + 1} has the label {label!r}, which does not match exactly one of the classes "
            f"{format_items([repr(name) for name in classes])}. For labels numbered from 0, pass `label_names`."
        )
    respellings = [
        f"{label!r} as {classes[index]!r}"
        for label, index in class_indices.items()
        if label.strip() != classes[index].strip() and classes[index] != f"LABEL_{label}"
    ]
    if respellings:
        logger.warning("Merged label spellings: read %s.", format_items(respellings))
    return [class_indices[label] for label in labels]
