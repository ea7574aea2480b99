"""Train and score every arm with every seed, saving each result when its run finishes."""

import io
import json
import logging
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...models.configuration import MODEL_FORMAT
from ...saving.atomic import StrPath, check_output_folder, lock_directory
from ...saving.contents import move_user_files
from ..arguments import make_training_arguments
from ..curves import plot_comparison
from ..data import count_rows, hash_examples
from ..evaluation import compute_baseline_scores
from ..fitting import TaskTrainer, TrainingOptions, get_step_seconds
from ..reader import ExampleReader
from ..resuming import find_changed_settings, find_last_checkpoint, list_user_files, remove_run, write_json
from ..sources import DataSource, drop_blank_rows
from ..tasks import Task
from ..tasks.base import NotFiniteError
from ..user_files import check_inputs_outside
from .arms import (
    ARMS,
    CONVERTED_DIRECTORY,
    DOT_ARMS,
    build_arm_model,
    build_baseline_model,
    convert_and_cache_model,
    measure_wiener_share_on_examples,
)
from .directory import RUNS_DIRECTORY, SETTINGS_FILE, discard_runs, has_comparison, write_reports
from .intervals import compute_jackknife_scores
from .splits import Splits, make_splits
from .verdicts import summarize_runs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ComparisonOptions:
    """The runs and test sets of a comparison.

    Attributes:
        seeds: The number of runs per arm.
        arms: Keys of `ARMS`.
        tests: Additional labeled test sets.
        metric: The metric of the verdict. The default is `metric_for_best_model`.
        wiener_share: The target Wiener share of a pretrained model's conversion.
    """

    seeds: int = 5
    arms: Sequence[str] = tuple(ARMS)
    tests: Sequence[DataSource] = field(default_factory=list)
    metric: str | None = None
    wiener_share: float = 0.1


def run_comparison(
    source: DataSource,
    output: StrPath,
    training: TrainingOptions,
    options: ComparisonOptions,
    *,
    resume: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train the runs that are missing from `output`, and write `comparison.json` and `learning_curves.png`.

    Args:
        source: The data. It must have a training split.
        output: The output directory.
        training: The training options of every run.
        options: The arms, seeds and test sets.
        resume: Whether to keep runs with the same settings even if `overwrite` is set.
        overwrite: Whether to discard earlier runs, and to accept a directory that is not empty.

    Returns:
        The content of `comparison.json`.

    Raises:
        FileExistsError: `output` contains other files or a different comparison, and `overwrite` is False.
        ValueError: The data or the options are invalid, or a run diverged.
    """
    with lock_directory(output) as directory, redirect_stdout(sys.stderr):
        check_output_folder(directory, overwrite or has_comparison(directory))
        inputs = [
            training.model.pretrained,
            training.model.tokenizer,
            *(data.location for data in (source, *options.tests)),
        ]
        check_inputs_outside(inputs, directory / RUNS_DIRECTORY)
        if training.model.pretrained:
            check_inputs_outside(inputs, directory / CONVERTED_DIRECTORY)
        frame = drop_blank_rows(source.read_split("train"), "the training split")
        reader = ExampleReader.from_training_data(frame, training.columns, training.task, training.model)
        task = reader.task
        # Building a model sets the truncation length and validates the options before training.
        build_baseline_model(training.model, task, training.seed)
        splits = make_splits(reader.encode_labeled_rows(frame), source, options.tests, reader, training)
        logger.info(
            "%d training and %d validation rows: %s", count_rows(splits.train), count_rows(splits.validation), reader
        )
        runner = _ComparisonRunner(directory, task, splits, training, options)
        metric = task.check_metric(
            options.metric or runner.make_arguments(directory, training.seed).metric_for_best_model
        )
        runner.prepare_directory(resume, overwrite)

        seeds = range(training.seed, training.seed + options.seeds)
        runs: dict[str, list[dict[str, Any]]] = {arm: [] for arm in ARMS if arm in options.arms}
        # The arms are interleaved, so that varying machine load affects their timings equally.
        for seed in seeds:
            for arm, results in runs.items():
                results.append(runner.load_or_compute_result(arm, seed))

        baselines = {name: compute_baseline_scores(task, task.get_targets(test)) for name, test in splits.tests.items()}
        row_counts = {name: count_rows(test) for name, test in splits.tests.items()}
        control = "dot" if training.model.pretrained and "matched-dot" not in runs else "matched-dot"
        summary = summarize_runs(task, metric, runs, baselines, row_counts, control) | {"settings": runner.settings}
        image = io.BytesIO()
        plot_comparison(
            {ARMS[arm]: [run["curve"] for run in arm_runs] for arm, arm_runs in runs.items()}, metric, image
        )
        report = json.dumps(summary, indent=2, default=str) + "\n"
        write_reports(directory, {"learning_curves.png": image.getvalue(), "comparison.json": report.encode()})
    return summary


class _ProgressCallback(TrainerCallback):
    def __init__(self, run_name: str) -> None:
        self.run_name = run_name

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        metric = args.metric_for_best_model
        score = kwargs["metrics"][f"eval_{metric}"]
        logger.info(
            "%s: step %d of %d, validation %s %.4g", self.run_name, state.global_step, state.max_steps, metric, score
        )


class _ComparisonRunner:
    def __init__(
        self, directory: Path, task: Task, splits: Splits, training: TrainingOptions, options: ComparisonOptions
    ) -> None:
        self.runs_directory, self.converted_directory = directory / RUNS_DIRECTORY, directory / CONVERTED_DIRECTORY
        self.task, self.splits, self.training, self.options = task, splits, training, options
        self.settings = training.get_settings(task, splits.train, splits.validation) | {
            # Runs are not reused across MODEL_FORMAT versions, whose defaults may differ.
            "model_format": MODEL_FORMAT,
            "training_rows": count_rows(splits.train),
            "test_sets": {name: hash_examples(test) for name, test in splits.tests.items()},
            "wiener_share": options.wiener_share if training.model.pretrained else None,
        }

    def make_arguments(self, directory: Path, seed: int) -> TrainingArguments:
        overrides = self.training.trainer
        defaults: dict[str, Any] = {"logging_steps": 0.04, "disable_tqdm": True}
        # `max_steps` may end within the first epoch, which would give a curve with one point.
        if "max_steps" in overrides and not overrides.keys() & {"eval_strategy", "eval_steps", "save_steps"}:
            defaults["eval_steps"] = math.ceil(overrides["max_steps"] / 5)
        example_count, is_pretrained = len(self.splits.train), bool(self.training.model.pretrained)
        arguments = make_training_arguments(
            directory, type(self.task), example_count, is_pretrained, defaults | overrides | {"seed": seed}
        )
        if arguments.world_size > 1:
            raise ValueError("A comparison runs in one process, so that its timings are comparable.")
        return arguments

    def prepare_directory(self, resume: bool, overwrite: bool) -> None:
        """Discard earlier runs unless they can be reused, and convert a pretrained model."""
        file = self.runs_directory / SETTINGS_FILE
        changed = find_changed_settings(file, self.settings) if file.exists() else []
        if changed and not overwrite:
            raise FileExistsError(
                f"{self.runs_directory.parent} contains a comparison with different {', '.join(changed)}. "
                "Choose another directory, or pass `overwrite=True`."
            )
        if changed or (overwrite and not resume) or not file.exists():
            discard_runs(self.runs_directory.parent)
        model, seed = self.training.model, self.training.seed
        if model.pretrained and not set(self.options.arms) <= set(DOT_ARMS):
            convert_and_cache_model(
                model, self.task, self.splits.train, self.options.wiener_share, seed, self.converted_directory
            )
        write_json(file, self.settings)

    def load_or_compute_result(self, arm: str, seed: int) -> dict[str, Any]:
        directory = self.runs_directory / f"{arm}-{seed}"
        file, name = directory.with_suffix(".json"), f"{ARMS[arm]}, seed {seed}"
        if file.exists():
            logger.info("%s: already complete", name)
        else:
            try:
                write_json(file, self._train_and_score_arm(arm, seed, directory, name))
            except NotFiniteError as error:
                raise ValueError(f"{name}: {error}") from error
        if directory.exists():
            remove_run(directory, self.runs_directory.parent)
        return json.loads(file.read_text(encoding="utf-8"))

    def _train_and_score_arm(self, arm: str, seed: int, directory: Path, name: str) -> dict[str, Any]:
        task, splits = self.task, self.splits
        model = build_arm_model(self.training.model, task, arm, seed, self.converted_directory)
        trainer = TaskTrainer(model, self.make_arguments(directory, seed), task, splits.train, splits.validation)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_ProgressCallback(name))
        reports_wiener_share = arm == "wiener" and self.training.model.pretrained
        initial_wiener_share = (
            measure_wiener_share_on_examples(model, splits.validation) if reports_wiener_share else None
        )
        move_user_files(list_user_files(directory), self.runs_directory.parent)
        trainer.fit(self.training, self.settings, find_last_checkpoint(directory))

        result: dict[str, Any] = {
            "seed": seed,
            "seconds": get_step_seconds(trainer.state),
            "kept_step": trainer.selected_step,
        }
        if reports_wiener_share:
            result["wiener_share"] = {
                "before": initial_wiener_share,
                "after": measure_wiener_share_on_examples(model, splits.validation),
            }
        scores, jackknife_scores = {}, {}
        for test_name, test in splits.tests.items():
            outputs = trainer.compute_outputs(test)
            scores[test_name] = task.compute_scores(outputs, task.get_targets(test))
            jackknife_scores[test_name] = compute_jackknife_scores(task, test, outputs)
        keys = ("step", "loss", *(f"eval_{metric}" for metric in task.metrics))
        logs = [log for log in trainer.state.log_history if "loss" in log or "eval_loss" in log]
        curve = [{key: log[key] for key in keys if math.isfinite(log.get(key, math.nan))} for log in logs]
        return result | {"scores": scores, "curve": curve, "without_groups": jackknife_scores}
