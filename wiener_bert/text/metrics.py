"""The metrics of each task, computed with scikit-learn and SciPy.

Those are slow to import, so this module is imported lazily, and never by `predict`.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse, stats
from sklearn import metrics

_CLASS_METRICS = ("precision", "recall", "f1")


def _make_sparse_indicators(rows: Sequence[np.ndarray], class_count: int) -> sparse.csr_matrix:
    row_starts, class_indices = np.cumsum([0, *map(len, rows)]), np.concatenate(rows)
    if (max_index := class_indices.max(initial=0)) >= class_count:
        raise ValueError(f"The class index {max_index} is out of range for {class_count} `label_names`.")
    # scikit-learn does not recognize a matrix with one column as multi-label.
    shape = len(rows), max(class_count, 2)
    return sparse.csr_matrix((np.ones(len(class_indices), np.int32), class_indices, row_starts), shape)


def compute_class_scores(y_true: Any, y_pred: Any, label_names: Sequence[str]) -> dict[str, Any]:
    """Return the accuracy, and precision, recall and F1 per class and macro-averaged over the classes that occur.

    Args:
        y_true: Class indices, or a sparse `(rows, classes)` indicator matrix.
        y_pred: The predictions, in the same format.
        label_names: The name of each class.
    """
    present_classes = np.union1d(y_true, y_pred) if y_true.ndim == 1 else np.union1d(y_true.indices, y_pred.indices)
    per_class = _compute_per_class_scores(y_true, y_pred, present_classes, label_names) if len(present_classes) else {}
    means = {
        name: sum(scores[name] for scores in per_class.values()) / max(1, len(present_classes))
        for name in _CLASS_METRICS
    }
    return {"accuracy": float(metrics.accuracy_score(y_true, y_pred)), **means, "per_class": per_class}


def _compute_per_class_scores(
    y_true: np.ndarray, y_pred: np.ndarray, classes: np.ndarray, label_names: Sequence[str]
) -> dict[str, Any]:
    columns = metrics.precision_recall_fscore_support(y_true, y_pred, labels=classes, zero_division=0)
    return {
        label_names[class_index]: dict(zip(_CLASS_METRICS, map(float, scores), strict=True)) | {"support": int(support)}
        for class_index, *scores, support in zip(classes, *columns, strict=True)
    }


def compute_micro_scores(y_true: np.ndarray, y_pred: np.ndarray, classes: np.ndarray | None = None) -> dict[str, float]:
    """Return precision, recall and F1, micro-averaged over `classes`, by default all of them."""
    scores = metrics.precision_recall_fscore_support(y_true, y_pred, labels=classes, average="micro", zero_division=0)
    return dict(zip(_CLASS_METRICS, map(float, scores[:3]), strict=True))


def compute_regression_scores(y_true: np.ndarray, y_pred: np.ndarray) -> dict[str, float]:
    """Return the RMSE, MAE, R², and the Pearson and Spearman correlations."""
    # The correlation with a constant is NaN, which JSON cannot represent.
    both_vary = np.ptp(y_true) > 0 and np.ptp(y_pred) > 0
    return {
        "rmse": float(metrics.root_mean_squared_error(y_true, y_pred)),
        "mae": float(metrics.mean_absolute_error(y_true, y_pred)),
        "r2": float(metrics.r2_score(y_true, y_pred)) if len(y_true) > 1 else 0.0,
        "pearson": float(stats.pearsonr(y_true, y_pred).statistic) if both_vary else 0.0,
        "spearman": float(stats.spearmanr(y_true, y_pred).statistic) if both_vary else 0.0,
    }


def are_entity_tags(tags: Sequence[str]) -> bool:
    """Return whether `tags` follow the BIO, BIOES or BILOU scheme."""
    return all(re.fullmatch("O|[BIESLU]([-_].+)?", tag, re.IGNORECASE) for tag in tags) and any(
        tag[0] in "BIbi" for tag in tags
    )


def _extract_entities(rows: Sequence[np.ndarray], tags: Sequence[str]) -> dict[tuple[int, int, int], str]:
    """Map `(row, first word, last word)` to the entity type. As in CoNLL, an I tag without a B starts an entity."""
    parsed_tags = [(tag[0].upper(), tag[2:] or "entity") for tag in tags]
    entities: dict[tuple[int, int, int], str] = {}
    for row_index, row in enumerate(rows):
        open_type, start_index = None, 0
        for word_index, (prefix, entity_type) in enumerate(parsed_tags[tag] for tag in row.tolist()):
            if prefix in "IEL" and entity_type == open_type:
                del entities[row_index, start_index, word_index - 1]
            else:
                start_index = word_index
            if prefix != "O":
                entities[row_index, start_index, word_index] = entity_type
            open_type = entity_type if prefix in "BI" else None
    return entities


def compute_entity_scores(
    y_true: Sequence[np.ndarray], y_pred: Sequence[np.ndarray], tags: Sequence[str]
) -> dict[str, Any]:
    """Return entity-level precision, recall and F1, micro-averaged and per type. Span and type must both match.

    Args:
        y_true: The tag indices of each example.
        y_pred: The predictions, in the same format.
        tags: The name of each tag.
    """
    entity_maps = [_extract_entities(rows, tags) for rows in (y_true, y_pred)]
    spans = list(entity_maps[0] | entity_maps[1])
    if not spans:
        return dict.fromkeys(_CLASS_METRICS, 0.0) | {"per_class": {}}
    entity_types = ["", *sorted({entity_type for entities in entity_maps for entity_type in entities.values()})]
    type_indices = {entity_type: index for index, entity_type in enumerate(entity_types)}
    true_types, predicted_types = (
        np.array([type_indices[entities.get(span, "")] for span in spans]) for entities in entity_maps
    )
    classes = np.arange(1, len(entity_types))
    per_class = _compute_per_class_scores(true_types, predicted_types, classes, entity_types)
    return {**compute_micro_scores(true_types, predicted_types, classes), "per_class": per_class}


def score_predictions(task: str, y_true: Any, y_pred: Any, label_names: Sequence[str]) -> dict[str, Any]:
    """Return the scores that depend only on the predicted labels.

    Args:
        task: The task name.
        y_true: Per example, a class index, a number, or an array of class or token indices, depending on `task`.
        y_pred: The predictions, in the same format.
        label_names: The name of each class.
    """
    if task == "regression":
        return compute_regression_scores(np.array(y_true, float), np.array(y_pred, float))
    if task == "classification":
        return compute_class_scores(np.array(y_true), np.array(y_pred), label_names)
    if task == "multi-label":
        y_true, y_pred = (_make_sparse_indicators(rows, len(label_names)) for rows in (y_true, y_pred))
        return compute_class_scores(y_true, y_pred, label_names) | {
            "micro_f1": compute_micro_scores(y_true, y_pred)["f1"]
        }
    if task == "masked-lm":
        return {"accuracy": float(np.mean(np.concatenate(y_true) == np.concatenate(y_pred)))}
    scores = compute_class_scores(np.concatenate(y_true), np.concatenate(y_pred), label_names)
    return scores | compute_entity_scores(y_true, y_pred, label_names) if are_entity_tags(label_names) else scores
