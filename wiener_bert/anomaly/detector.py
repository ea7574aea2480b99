"""The scikit-learn estimator for anomaly detection."""

import dataclasses
import tempfile
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..models.autoencoder.configuration import AutoencoderConfig, check_image_shape
from ..models.autoencoder.modeling import TransformerAutoencoder
from ..saving.atomic import StrPath
from ..saving.hub import push_directory
from ..tables import Table
from ..utils.checks import check_choice, check_count, check_number
from . import storage
from .acceptance import parse_accepted_issues
from .columns.embedded import PhotoColumn
from .columns.roles import TEXT
from .encoders import cache_embeddings
from .fitting import MIN_ROWS, fit_scorer
from .inputs import TEXT_COLUMN, convert_to_frame, has_images, is_text_sequence, make_single_column
from .issues import DetectionResult, collect_findings, describe_gate_failure
from .scorer import Scorer
from .threshold import calibrate_threshold


def _check_fraction(name: str, value: float | None, **lower_bound: float) -> None:
    check_number(name, value, **lower_bound)
    if value is not None and value > 0.5:
        raise ValueError(f"`{name}` must be a fraction of at most 0.5; got {value!r}.")


class AnomalyDetector(BaseEstimator):
    """Finds faulty cells, and anomalous rows, images and texts. As in PyOD, a higher score is more anomalous.

    `X` is an array, a pandas, Polars or Arrow table, a `datasets.Dataset`, a directory of images, or a list of texts,
    paths or images.

    Args:
        image_shape: `(height, width)` if the rows are the pixels of grayscale images.
        attention: `"wiener"` or `"dot"`.
        scoring: `"auto"`, `"reconstruction"` for the autoencoder alone, which stores no rows, or `"rare_group"` for a
            cluster of similar anomalies among the training rows.
        contamination: The fraction of training rows to flag. With None, `false_alarm_rate` sets the threshold.
        random_state: The autoencoder's seed, or a `RandomState` to draw it from. None draws one.
        false_alarm_rate: The fraction of normal rows that may be flagged.
        steps: Training steps. None derives them from the row count.
        max_reference_rows: The maximum count of training rows that are stored to compare new rows with.
        model_config: Fields of `AutoencoderConfig` to override, such as `decoder` or `loss`.
        assume_clean: Whether the training rows are known to hold no anomalies.
        encoder: The pretrained model for photographs or free text. None selects a small one if the data need it.
        roles: By column, `"measurement"`, `"category"`, `"identifier"`, `"running"` or `"text"`. Others are inferred.
    """

    scorer_: Scorer

    def __init__(
        self,
        *,
        image_shape: tuple[int, ...] | None = None,
        attention: str = "wiener",
        scoring: str = "auto",
        contamination: float | None = None,
        random_state: int | np.random.RandomState | None = 0,
        false_alarm_rate: float = 0.01,
        steps: int | None = None,
        max_reference_rows: int = 4096,
        model_config: dict[str, Any] | None = None,
        assume_clean: bool = False,
        encoder: StrPath | None = None,
        roles: dict[Any, str] | None = None,
    ) -> None:
        self.image_shape = image_shape
        self.attention = attention
        self.scoring = scoring
        self.contamination = contamination
        self.random_state = random_state
        self.false_alarm_rate = false_alarm_rate
        self.steps = steps
        self.max_reference_rows = max_reference_rows
        self.model_config = model_config
        self.assume_clean = assume_clean
        self.encoder = encoder
        self.roles = roles

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = tags.input_tags.sparse = True
        tags.classifier_tags = ClassifierTags(multi_class=False)  # `predict_proba` has two columns.
        return tags

    def _check_parameters(self) -> None:
        check_choice("scoring", self.scoring, ("auto", "reconstruction", "rare_group"))
        check_choice("assume_clean", self.assume_clean, (False, True))
        _check_fraction("false_alarm_rate", self.false_alarm_rate, above=0)
        if self.contamination is not None:
            _check_fraction("contamination", self.contamination, at_least=0)
        if self.image_shape is not None:
            check_image_shape(self.image_shape)
        if not isinstance(self.random_state, np.random.RandomState | None):
            check_count("random_state", self.random_state, at_least=0)
        if self.steps is not None:
            check_count("steps", self.steps)
        check_count("max_reference_rows", self.max_reference_rows, at_least=MIN_ROWS)
        derived = {"num_features", "image_shape", "attention", "levels", "categories"}
        known = {field.name for field in dataclasses.fields(AutoencoderConfig)} - derived
        if unknown := sorted(set(self.model_config or {}) - known):
            raise ValueError(f"`model_config` cannot set {unknown[0]!r}.")

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit on rows that are mostly normal. `y` is ignored."""
        self._check_parameters()
        generator = np.random.RandomState() if self.random_state is None else check_random_state(self.random_state)
        with cache_embeddings():
            frame, seed = convert_to_frame(X, self.image_shape), int(generator.randint(2**31, dtype=np.int64))
            result = fit_scorer(frame, X if isinstance(X, Table) else None, self, seed)
        self.scorer_, self.decision_scores_, self.held_out_scores_ = result
        return self.set_threshold()

    def set_threshold(self, *, contamination: float | None = None, false_alarm_rate: float | None = None) -> Self:
        """Move the threshold without refitting. With no argument, apply the current parameters."""
        check_is_fitted(self)
        if not len(self.decision_scores_):
            raise ValueError(
                "This detector was uploaded without its training rows' scores, so its threshold cannot be "
                "recomputed. Choose one from your own rows' scores, and assign it to `threshold_`."
            )
        if contamination is not None and false_alarm_rate is not None:
            raise ValueError("Pass `contamination` or `false_alarm_rate`, not both.")
        if contamination is not None:
            _check_fraction("contamination", contamination, at_least=0)
            self.contamination = contamination
        elif false_alarm_rate is not None:
            _check_fraction("false_alarm_rate", false_alarm_rate, above=0)
            self.contamination, self.false_alarm_rate = None, false_alarm_rate
        if self.contamination is None:
            self.threshold_ = min(
                calibrate_threshold(self.held_out_scores_, self.false_alarm_rate), self.scorer_.max_threshold
            )
        elif self.contamination:
            self.threshold_ = float(np.quantile(self.decision_scores_, 1 - self.contamination))
        else:
            self.threshold_ = float(np.nextafter(self.decision_scores_.max(), np.inf))
        return self

    @property
    def labels_(self) -> np.ndarray:
        return (self.decision_scores_ > self.threshold_).astype(int)

    @property
    def model_(self) -> TransformerAutoencoder:
        return self.scorer_.model

    @property
    def n_features_in_(self) -> int:
        return len(self.scorer_.schema.names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not self.scorer_.schema.has_names:
            raise AttributeError("The detector was fitted on columns without names.")
        return np.array(self.scorer_.schema.names, dtype=object)

    @property
    def roles_(self) -> dict[str, str]:
        """The role of each column."""
        return {column.name: column.role for column in self.scorer_.schema.columns}

    def _convert_input(self, X: Any) -> tuple[Scorer, pd.DataFrame]:
        """Return the scorer for `X`, and its rows as a frame."""
        check_is_fitted(self)
        scorer = self.scorer_.replace_formats(X) if isinstance(X, Table) else self.scorer_
        if isinstance(X, list | tuple) and not X:
            return scorer, pd.DataFrame(columns=scorer.schema.names)
        # Bypass type inference, which would misread texts that are all empty or resemble file names.
        if list(self.roles_.values()) == [TEXT] and is_text_sequence(X):
            return scorer, make_single_column(TEXT_COLUMN, X)
        return scorer, convert_to_frame(X, scorer.schema.image_shape)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return one score per row of `X`. A score depends on no other row."""
        scorer, frame = self._convert_input(X)
        return scorer.score_frame(frame)

    def predict(self, X: Any) -> np.ndarray:
        """Return 1 for each row that scores above `threshold_`, and 0 for the others."""
        return (self.decision_function(X) > self.threshold_).astype(int)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit on `X`, and return `labels_`."""
        return self.fit(X).labels_

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return `(rows, 2)` for normal and anomalous. It is 0.5 at the threshold, and is not calibrated."""
        anomalous = expit(4 * (self.decision_function(X) - self.threshold_) / (abs(self.threshold_) or 1))
        return np.column_stack([1 - anomalous, anomalous])

    def analyze(self, X: Any, *, is_training_data: bool = False) -> DetectionResult:
        """Score `X` as one file: with its duplicates, and with its columns compared with those in training.

        Args:
            X: The rows.
            is_training_data: Whether `X` is what the detector was fitted on, whose scores are then reused.

        Returns:
            A named tuple with `scores`, `issues` as `find_issues` returns them, and `gate_failure`: why the file fails
            a quality gate, or "".
        """
        with cache_embeddings():
            scorer, frame = self._convert_input(X)
            frame = scorer.schema.align_frame(frame)
            scorer = scorer if is_training_data else scorer.add_file_checks(frame)
            scores = self.decision_scores_ if is_training_data and not scorer.accepted else scorer.score_frame(frame)
            issues = collect_findings(scorer, frame, scores, self.threshold_, is_new=not is_training_data)
        rate = self.false_alarm_rate if self.contamination is None else self.contamination
        calibration_count = len(self.held_out_scores_) or scorer.schema.columns[0].row_count or len(frame)
        failure = describe_gate_failure(issues, len(frame), rate, calibration_count)
        return DetectionResult(scorer, frame, scores, self.threshold_, issues, failure)

    def find_issues(self, X: Any) -> pd.DataFrame:
        """Return one line for each finding in `X`.

        Returns:
            A frame with the columns `row`, `column`, `issue_type`, `value`, `suggested_value`, `score` and `reason`.
            `row` is a position from 0, and is missing for a finding about a whole column. `suggested_value` is None
            if there is no suggestion, and "" if the cell should be blank.
        """
        return self.analyze(X).issues

    def accept_issues(self, issues: pd.DataFrame) -> Self:
        """Stop reporting findings with the column, issue type, value and suggested value of a line of `issues`.

        A line with neither a `row` nor a `value` accepts its issue type in the whole column.
        """
        check_is_fitted(self)
        accepted = parse_accepted_issues(issues, self.scorer_.schema, self.scorer_.is_table)
        self.scorer_.accepted = list(dict.fromkeys([*self.scorer_.accepted, *accepted]))
        return self

    def explain(self, X: Any) -> np.ndarray | pd.DataFrame:
        """Return one score per cell. The highest in a row belongs to the cell that contributes most to its score."""
        scorer, frame = self._convert_input(X)
        scores = np.concatenate([scorer.score_cells(rows).astype(np.float32) for rows in scorer.iter_chunks(frame)])
        return self._match_input_type(X, frame, pd.DataFrame(scores))

    def compute_heat_maps(self, X: Any) -> np.ndarray:
        """Return `(images, height, width)` for photographs: each patch's cosine distance from the normal patches."""
        scorer, frame = self._convert_input(X)
        column = scorer.schema.select_columns(PhotoColumn).get(0)
        if not column or not column.encoder.heat_map_size:
            raise ValueError("Heat maps need a detector of format 3 that was fitted on photographs. See `explain`.")
        return np.concatenate([column.get_heat_maps(rows.embeddings[0]) for rows in scorer.iter_chunks(frame)])

    def reasons(self, X: Any) -> list[list[str]]:
        """Return for each row the causes of its score as sentences, highest first. A normal row may have none."""
        scorer, frame = self._convert_input(X)
        return [list(reasons.values()) for reasons in scorer.list_reasons(frame)]

    def reconstruct(self, X: Any) -> np.ndarray | pd.DataFrame:
        """Return each value as the autoencoder predicts it from the rest of its row. Other columns are unchanged."""
        scorer, frame = self._convert_input(X)
        chunks = [scorer.schema.decode_rows(rows) for rows in scorer.iter_chunks(frame)]
        return self._match_input_type(X, frame, pd.concat(chunks, ignore_index=True))

    def _match_input_type(self, X: Any, frame: pd.DataFrame, result: pd.DataFrame) -> np.ndarray | pd.DataFrame:
        """Return `result` as a DataFrame with the labels of `X` if `X` is one, and otherwise as an array."""
        schema = self.scorer_.schema
        if has_images(frame):
            return result.to_numpy().reshape(len(frame), *schema.image_shape or [1])
        if isinstance(X, pd.DataFrame):
            return result.set_axis(X.index).set_axis(schema.align_frame(X).columns, axis=1)
        return result.to_numpy().reshape(X.shape) if isinstance(X, np.ndarray | Tensor) else result.to_numpy()

    def save_pretrained(self, directory: StrPath, *, overwrite: bool = False) -> None:
        """Save to `directory` as JSON and safetensors. Without `overwrite`, it must be empty."""
        check_is_fitted(self)
        parameters = self.get_params() | {
            "random_state": None if isinstance(self.random_state, np.random.RandomState) else self.random_state,
            "encoder": self.encoder and str(self.encoder),
            "roles": self.roles and {str(name): role for name, role in self.roles.items()},
        }
        saved = storage.SavedDetector(
            parameters, self.threshold_, self.scorer_, self.decision_scores_, self.held_out_scores_
        )
        storage.save_detector(saved, directory, overwrite)

    @classmethod
    def from_pretrained(cls, name_or_dir: StrPath, **hub_options: Any) -> Self:
        """Load from a directory or the Hub. `hub_options` are `token`, `revision`, `cache_dir` and the like."""
        saved = storage.load_detector(name_or_dir, **hub_options)
        detector = cls(**saved.parameters)
        detector.image_shape = detector.image_shape and tuple(detector.image_shape)
        detector.threshold_, detector.scorer_ = saved.threshold, saved.scorer
        detector.decision_scores_, detector.held_out_scores_ = saved.training_scores, saved.held_out_scores
        return detector

    def push_to_hub(self, repo_id: str, *, include_rows: bool = False, **options: Any) -> str:
        """Upload with a card. Without `include_rows`, training scores are omitted, and stored rows are refused."""
        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(directory)
            return push_directory(directory, repo_id, include_rows=include_rows, **options)
