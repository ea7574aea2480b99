"""Manage the files in a comparison's output directory, replacing only those that `compare` wrote."""

import hashlib
import json
import re
import shutil
from pathlib import Path

from ...saving.atomic import atomic_file
from ...saving.contents import move_user_files
from ..resuming import list_user_files, write_json
from .arms import ARMS

RUNS_DIRECTORY = "comparison-runs"
SETTINGS_FILE = "settings.json"
# _MANIFEST_FILE, in RUNS_DIRECTORY, lists the SHA-256 digests of the reports that `compare` has written.
_MANIFEST_FILE = "reports.json"
_RUN_PATTERN = re.compile(f"(?:{'|'.join(ARMS)})-[0-9]+(?:[.]json)?")
_STAGING_PREFIX = ".partial-"  # `atomic_file` leaves a directory with this prefix if the process is killed.


def _list_runs(runs_directory: Path) -> list[Path]:
    """Return the result file and the checkpoint directory of each run."""
    return [path for path in sorted(runs_directory.glob("*")) if _RUN_PATTERN.fullmatch(path.name)]


def has_comparison(output_directory: Path) -> bool:
    """Return whether `compare` has started in `output_directory`, even if it was killed before saving its settings."""
    runs_directory = output_directory / RUNS_DIRECTORY
    if (runs_directory / SETTINGS_FILE).is_file():
        return True
    names = (path.name for path in runs_directory.glob("*"))
    return runs_directory.is_dir() and all(
        name == _MANIFEST_FILE or name.startswith(_STAGING_PREFIX) or _RUN_PATTERN.fullmatch(name) for name in names
    )


def discard_runs(output_directory: Path) -> None:
    """Delete the settings, results and checkpoints of earlier runs. Other files remain or move to `kept-N`."""
    runs_directory = output_directory / RUNS_DIRECTORY
    if runs_directory.exists() and not has_comparison(output_directory):
        move_user_files([runs_directory], output_directory)
    runs = _list_runs(runs_directory)
    move_user_files([path for run in runs for path in list_user_files(run)], output_directory)
    # Delete SETTINGS_FILE first, so that runs left by an interrupted deletion are not reused.
    (runs_directory / SETTINGS_FILE).unlink(missing_ok=True)
    for run in runs:
        if run.is_dir():
            shutil.rmtree(run)
        else:
            run.unlink()
    runs_directory.mkdir(exist_ok=True)


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_reports(output_directory: Path, reports: dict[str, bytes]) -> None:
    """Write the reports. An existing file that `compare` did not write, or that was edited since, moves to `kept-N`.

    Args:
        output_directory: The comparison's directory.
        reports: The content of each file, by name.
    """
    manifest = output_directory / RUNS_DIRECTORY / _MANIFEST_FILE
    digests = json.loads(manifest.read_bytes()) if manifest.exists() else []
    existing_paths = [path for name in reports if (path := output_directory / name).exists()]
    move_user_files(
        [path for path in existing_paths if not path.is_file() or _compute_digest(path.read_bytes()) not in digests],
        output_directory,
    )
    # Keep the old digests, because an interruption may leave the old reports.
    write_json(manifest, sorted({*digests, *map(_compute_digest, reports.values())}))
    for name, content in reports.items():
        with atomic_file(output_directory / name) as file:
            file.write_bytes(content)
