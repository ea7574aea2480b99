"""Write a model directory, distinguishing the files of a previous save from user files."""

import itertools
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .atomic import StrPath, check_output_folder, lock_directory
from .checksums import record_checksum
from .manifest import MANIFEST_FILE, compute_sha256, format_manifest, read_manifest
from .names import (
    ADAPTER_FILES,
    DETECTOR_FILES,
    ONNX_FILES,
    WEIGHT_FILES,
    filter_names,
    select_model_files,
    select_processor_files,
)
from .pooling import list_pooling_names
from .transaction import commit_transaction, create_parent, create_staging_directory, list_file_names

logger = logging.getLogger(__name__)


def list_loadable_files(directory: Path) -> set[str]:
    """Return the names of the files that a loader may open. Other subdirectories may be large, and are skipped."""
    files = [*directory.glob("*"), *directory.glob("additional_chat_templates/*")]
    return {file.relative_to(directory).as_posix() for file in files if file.is_file()}


def find_model_files(directory: Path) -> set[str]:
    """Return the names of the files of the model or detector in `directory`, or an empty set if it has none."""
    names = list_loadable_files(directory)
    if "config.json" not in names or not filter_names(names, WEIGHT_FILES + ONNX_FILES):
        return set()
    pooling_names = list_pooling_names(directory / "modules.json") if "modules.json" in names else []
    pooling = {name for name in pooling_names if (directory / name).is_file()}
    return select_model_files(names) | select_processor_files(names) | filter_names(names, DETECTOR_FILES) | pooling


def find_managed_files(directory: Path) -> set[str]:
    """Return the manifest's files, except modified reports. Without a manifest, return the model files."""
    model_files = find_model_files(directory)
    if not (directory / MANIFEST_FILE).is_file():
        return model_files
    return {MANIFEST_FILE} | {
        name
        for name, digest in read_manifest(directory / MANIFEST_FILE).items()
        if name in model_files or ((directory / name).is_file() and compute_sha256(directory / name) == digest)
    }


def move_user_files(paths: Sequence[Path], output_directory: Path, staging_directory: Path | None = None) -> None:
    """Move files or directories to a new subdirectory `kept-N`, and log their names.

    Args:
        paths: Paths below `output_directory`. If there are none, nothing is created.
        output_directory: The directory in which `kept-N` is created. The caller must hold its lock.
        staging_directory: If given, the files are copied into this transaction, which must remove the originals.
    """
    if not paths:
        return
    backup_names = (f"kept-{number}" for number in itertools.count(1))
    backup_name = next(name for name in backup_names if not (output_directory / name).exists())
    names = [path.relative_to(output_directory).as_posix() for path in paths]
    transfer_file = shutil.copy2 if staging_directory else shutil.move
    for path, name in zip(paths, names, strict=True):
        transfer_file(path, create_parent((staging_directory or output_directory) / backup_name / name))
    logger.warning(
        "Moved to %s, because they may be your own files: %s.", output_directory / backup_name, ", ".join(names)
    )


@contextmanager
def write_model_directory(path: StrPath, overwrite: bool) -> Iterator[Path]:
    """Yield a staging directory whose files atomically replace the previous save in `path`, with a new manifest.

    Each safetensors file gets a checksum.

    Args:
        path: The output directory. User files that conflict with the new save are moved to `kept-N`.
        overwrite: Whether to accept a directory that is not empty.

    Raises:
        FileExistsError: `path` is locked, or is not empty and `overwrite` is False.
    """
    with lock_directory(path) as directory:
        check_output_folder(path, overwrite)
        managed = find_managed_files(directory)
        # If not removed, these files would be loaded with the new model.
        loaded = filter_names(list_loadable_files(directory), WEIGHT_FILES + ADAPTER_FILES)
        loaded |= find_model_files(directory)
        with create_staging_directory(directory) as new:
            yield new
            for file in list(new.rglob("*.safetensors")):
                record_checksum(file)
            written = {name: new / name for name in list_file_names(new) if name != MANIFEST_FILE}
            (new / MANIFEST_FILE).write_text(format_manifest(written, find_model_files(new)), encoding="utf-8")
            conflicts = [directory / name for name in sorted({*written, *loaded} - managed)]
            move_user_files([file for file in conflicts if file.is_file()], directory, new)
            commit_transaction(directory, remove=managed | loaded)
