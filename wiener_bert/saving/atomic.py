"""Output path checks, directory locks and atomic writes of single files."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .transaction import STAGING_DIRECTORY, create_staging_directory, recover_transaction

StrPath = str | os.PathLike[str]
# Inside the directory, which may be a mount point, or have a read-only parent.
LOCK_FILE = ".wiener-lock"


def list_directory_entries(path: StrPath) -> list[Path]:
    """Return the sorted entries of `path`, without the lock file and the staging directory. `path` need not exist."""
    return sorted(entry for entry in Path(path).glob("*") if entry.name not in (LOCK_FILE, STAGING_DIRECTORY))


def has_files(path: StrPath) -> bool:
    """Return whether the directory `path` has an entry other than the lock file and the staging directory."""
    # `exists` excludes the dangling symlinks that an interrupted first save can leave.
    return any(entry.exists() for entry in list_directory_entries(path))


def check_output_folder(path: StrPath, overwrite: bool = False) -> None:
    """Check that an output directory can be written, without creating it.

    Args:
        path: The output directory.
        overwrite: Whether to accept a directory that is not empty.

    Raises:
        NotADirectoryError: `path` or one of its parents is a file.
        PermissionError: `path` is not writable.
        FileExistsError: `path` is not empty and `overwrite` is False.
    """
    directory = Path(path).resolve()
    existing_parent = next(parent for parent in (directory, *directory.parents) if parent.exists())
    if not existing_parent.is_dir():
        raise NotADirectoryError(f"Cannot write to {path}: {existing_parent} is a file, not a directory.")
    try:
        tempfile.TemporaryFile(dir=existing_parent).close()
    except OSError as error:
        raise PermissionError(f"Cannot write to {path}: {error.strerror}.") from error
    if not overwrite and has_files(directory):
        raise FileExistsError(f"{path} is not empty. Choose another directory, or pass `overwrite=True`.")


def check_output_file(path: StrPath, source: StrPath | None = None) -> None:
    """Raise an OSError if the file `path` is not writable, is `source`, or is in the directory `source`."""
    file = Path(path)
    if file.is_dir():
        raise IsADirectoryError(f"Cannot write to {path}: it is a directory, not a file.")
    if source and file.is_file():
        if Path(source).is_dir():
            if any(entry.exists() and file.samefile(entry) for entry in Path(source).iterdir()):
                raise FileExistsError(f"{path} is an input file, since it is in {source}. Choose another output.")
        elif Path(source).exists() and file.samefile(source):
            raise FileExistsError(f"{path} is the input file. Choose another output.")
    if file.is_file() or not file.exists():
        check_output_folder(file.resolve().parent, overwrite=True)


@contextmanager
def lock_directory(path: StrPath) -> Iterator[Path]:
    """Hold a reentrant, exclusive lock on the directory `path`, and yield its absolute path.

    Acquiring the lock recovers an interrupted transaction. A missing directory is created, and is removed if it stays
    empty. In distributed training, only the process that saves may call this.

    Raises:
        FileExistsError: Another process or thread holds the lock.
    """
    check_output_folder(path, overwrite=True)
    directory = Path(path).resolve()
    created = [parent for parent in (directory, *directory.parents) if not parent.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE, blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(f"Another run is writing to {path}. Wait for it, or choose another output.") from None
    is_outermost = lock.lock_counter == 1
    try:
        if is_outermost:
            recover_transaction(directory)
        yield directory
    finally:
        # Unlinking is safe only while the lock is held. On Windows, filelock deletes the file.
        if is_outermost and os.name == "posix":
            (directory / LOCK_FILE).unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            for parent in created:
                parent.rmdir()


@contextmanager
def atomic_file(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path with the same file name, which replaces `path` if the block succeeds."""
    check_output_file(path)
    if Path(path).exists() and not Path(path).is_file():
        # A pipe or a device, such as /dev/stdout, must be written to and not replaced.
        yield Path(path)
        return
    target = Path(path).resolve()
    # The name is deterministic, so that the next write cleans up after a crash.
    staging = target.with_name(f".partial-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}")
    try:
        with lock_directory(staging), create_staging_directory(staging, mode=0o700) as new:
            yield new / target.name
            if target.exists():
                shutil.copymode(target, new / target.name)
            (new / target.name).replace(target)
    finally:
        with suppress(OSError):
            staging.rmdir()
