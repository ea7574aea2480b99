"""Manage the checkpoints of an unfinished run, so that it can be resumed after a kill at any point."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import rotate_checkpoints, sort_checkpoints

from ..saving.atomic import atomic_file, list_directory_entries
from ..saving.contents import move_user_files

RUN_DIRECTORY = "unfinished-run"
# _SETTINGS_FILE is written last, so its presence marks a checkpoint as complete.
_SETTINGS_FILE = "run.json"


def _is_checkpoint(path: Path) -> bool:
    return path.is_dir() and bool(re.fullmatch("checkpoint-[0-9]+", path.name))


def list_user_files(run_directory: Path) -> list[Path]:
    """Return the entries of `run_directory` that are not Trainer's checkpoints. The directory need not exist."""
    return [path for path in sorted(run_directory.glob("*")) if not _is_checkpoint(path)]


def find_last_checkpoint(directory: Path) -> Path | None:
    """Return the latest complete checkpoint in `directory`, if any."""
    checkpoints = filter(_is_checkpoint, map(Path, sort_checkpoints(str(directory))))
    complete_checkpoints = [path for path in checkpoints if (path / _SETTINGS_FILE).exists()]
    return complete_checkpoints[-1] if complete_checkpoints else None


def find_checkpoint(output: Path, resume: bool, overwrite: bool) -> Path | None:
    """Return the checkpoint to resume from, if any.

    Args:
        output: The output directory.
        resume: Whether to continue an unfinished run.
        overwrite: Whether existing results may be replaced.

    Raises:
        FileExistsError: `output` has contents that neither `resume` nor `overwrite` allows to replace.
    """
    checkpoint = find_last_checkpoint(output / RUN_DIRECTORY)
    # The interrupted run was allowed to write to `output`, and may have left files there.
    if resume and (output / RUN_DIRECTORY).exists():
        return checkpoint
    if checkpoint and not overwrite:
        raise FileExistsError(
            f"{output} contains an unfinished run. Pass `resume=True`, or `overwrite=True` to start again."
        )
    if not overwrite and any(path.name != RUN_DIRECTORY for path in list_directory_entries(output)):
        state = "contains no unfinished run, and is not empty" if resume else "is not empty"
        raise FileExistsError(f"{output} {state}. Choose another directory, or pass `overwrite=True`.")
    return None


def _remove_checkpoints(paths: list[str]) -> None:
    # Delete every _SETTINGS_FILE first, because a checkpoint may refer to another as the best checkpoint.
    for path in paths:
        Path(path, _SETTINGS_FILE).unlink(missing_ok=True)
    for path in paths:
        shutil.rmtree(path)


def remove_run(run_directory: Path, output_directory: Path) -> None:
    """Delete a run's checkpoints and its directory.

    Args:
        run_directory: Trainer's `output_dir`.
        output_directory: The command's output directory. Entries other than checkpoints move to `kept-N` in it.
    """
    move_user_files(list_user_files(run_directory), output_directory)
    _remove_checkpoints(sort_checkpoints(str(run_directory)))
    run_directory.rmdir()


def find_changed_settings(file: Path, settings: dict[str, Any]) -> list[str]:
    """Return the names of the `settings` that differ from those in the JSON `file`."""
    saved, current = json.loads(file.read_text(encoding="utf-8")), json.loads(json.dumps(settings, default=str))
    return sorted(name for name in saved | current if saved.get(name) != current.get(name))


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` as JSON, atomically."""
    with atomic_file(path) as file:
        file.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")


class CheckpointCallback(TrainerCallback):
    """Marks each checkpoint as complete by saving the run's settings in it, and then deletes older checkpoints."""

    def __init__(self, settings: dict[str, Any], checkpoint: Path | None, max_checkpoints: int | None) -> None:
        self.settings = settings
        self.checkpoint = checkpoint
        self.max_checkpoints = max_checkpoints
        self.has_started = False
        if checkpoint and (changed := find_changed_settings(checkpoint / _SETTINGS_FILE, settings)):
            raise ValueError(f"Cannot resume: the run started with different {', '.join(changed)}.")

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.has_started = True
        checkpoints = sort_checkpoints(args.output_dir)
        if args.should_save:
            _remove_checkpoints(checkpoints[checkpoints.index(str(self.checkpoint)) + 1 if self.checkpoint else 0 :])
        # Trainer stores a path to the best checkpoint, which is stale if the directory has moved.
        if state.best_global_step:
            state.best_model_checkpoint = str(Path(args.output_dir, f"checkpoint-{state.best_global_step}"))

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        PartialState().wait_for_everyone()
        # A checkpoint without optimizer state cannot be resumed exactly.
        if args.should_save and not args.save_only_model:
            write_json(Path(args.output_dir, f"checkpoint-{state.global_step}", _SETTINGS_FILE), self.settings)
            rotate_checkpoints(args.output_dir, self.max_checkpoints, state.best_model_checkpoint)
