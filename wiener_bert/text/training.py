"""Train one model, and save it with its metrics."""

import json
import logging
import os
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from transformers import set_seed

from ..saving.atomic import StrPath, lock_directory
from ..saving.contents import move_user_files, write_model_directory
from ..saving.hub import push_directory
from ..saving.upload import create_repo
from .arguments import make_training_arguments
from .curves import plot_learning_curve
from .data import count_rows
from .evaluation import compute_report
from .fitting import TaskTrainer, TrainingOptions
from .overlap import hash_inputs, report_overlap
from .reader import ExampleReader
from .resuming import RUN_DIRECTORY, find_checkpoint, list_user_files, remove_run
from .sources import DataSource, drop_blank_rows
from .user_files import check_inputs_outside

logger = logging.getLogger(__name__)


def train_model(
    source: DataSource,
    output: StrPath,
    options: TrainingOptions,
    attention: str = "wiener",
    *,
    resume: bool = False,
    overwrite: bool = False,
) -> dict[str, Any] | None:
    """Train a model, and save the best checkpoint with its tokenizer, metrics and learning curve.

    Args:
        source: The data. It must have a training split.
        output: The output directory.
        options: The training options.
        attention: A key of `ATTENTION_CLASSES`.
        resume: Whether to continue the unfinished run in `output`.
        overwrite: Whether to replace a model in `output`.

    Returns:
        The validation report on the main process, and None on the others.

    Raises:
        FileExistsError: `output` is not empty, or another run is writing to it.
        ValueError: The data or the options are invalid, `output` would replace an input, or training diverged.
    """
    output = Path(output).resolve()
    pretrained = options.model.pretrained
    if pretrained and Path(pretrained).exists() and output.exists() and output.samefile(pretrained):
        raise ValueError(f"`output` is the directory of the `pretrained` model, {pretrained}. Choose another `output`.")
    check_inputs_outside([source.location, pretrained, options.model.tokenizer], output / RUN_DIRECTORY)
    if (strategy := options.trainer.get("hub_strategy")) in ("checkpoint", "all_checkpoints"):
        raise ValueError(
            f"This command uploads only the final model. For `hub_strategy={strategy!r}`, use WienerTrainer."
        )
    is_main_process = int(os.environ.get("RANK", 0)) == 0
    # Trainer prints its logs, and standard output is for results.
    with lock_directory(output) if is_main_process else nullcontext(), redirect_stdout(sys.stderr):
        checkpoint = find_checkpoint(output, resume, overwrite)
        trainer, settings = _make_trainer(source, output / RUN_DIRECTORY, options, attention)
        arguments, task = trainer.args, trainer.task
        repo = None
        if options.trainer.get("push_to_hub") and is_main_process:
            # Create the repository before training, so that an invalid token fails early.
            name = arguments.hub_model_id or output.name
            repo = create_repo(name, arguments.hub_private_repo, arguments.hub_token)
        if is_main_process:  # Trainer's rotation would delete a copy such as `checkpoint-8-backup`.
            move_user_files(list_user_files(output / RUN_DIRECTORY), output)
        outputs = trainer.fit(options, settings, checkpoint)
        trainer.accelerator.wait_for_everyone()  # Other processes may still be reading the best checkpoint.
        if not is_main_process:
            return None
        report = compute_report(task, outputs, task.get_targets(trainer.eval_dataset))
        _save_results(trainer, report, output)
        remove_run(output / RUN_DIRECTORY, output)
        if repo:
            push_directory(
                output,
                repo,
                token=arguments.hub_token,
                revision=arguments.hub_revision,
                private=arguments.hub_private_repo,
            )
    return report


def _make_trainer(
    source: DataSource, directory: Path, options: TrainingOptions, attention: str
) -> tuple[TaskTrainer, dict[str, Any]]:
    frame = drop_blank_rows(source.read_split("train"), "the training split")
    reader = ExampleReader.from_training_data(frame, options.columns, options.task, options.model)
    task = reader.task
    arguments = make_training_arguments(
        directory, type(task), len(frame), bool(options.model.pretrained), options.trainer
    )
    set_seed(arguments.seed)
    model = options.model.build_model(task, attention)
    reader.save_columns_to_config(model.config)

    train = reader.encode_labeled_rows(frame)
    if (validation_frame := source.read_optional_split("validation")) is None:
        train, validation = options.split_examples(task, train)
    else:
        validation = reader.encode_labeled_rows(
            drop_blank_rows(validation_frame, "the validation split"), "the validation split"
        )
    if arguments.should_log:
        logger.info("%d training and %d validation rows: %s", count_rows(train), count_rows(validation), reader)
        report_overlap(validation, "validation", set(hash_inputs(train)), "training")
    settings = options.get_settings(task, train, validation) | {
        "attention": attention,
        "processes": arguments.world_size,
    }
    return TaskTrainer(model, arguments, task, train, validation), settings


def _save_results(trainer: TaskTrainer, report: dict[str, Any], output: Path) -> None:
    with write_model_directory(output, overwrite=True) as directory:
        (directory / "metrics.json").write_text(json.dumps(report, indent=2) + "\n")
        plot_learning_curve(trainer.state.log_history, trainer.task, directory / "learning_curve.png")
        trainer.task.tokenizer.save_pretrained(directory)
        trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False).save_pretrained(directory)
