"""Replace several files of a directory atomically.

The staging directory contains `new`, the files to commit, and `old`, the files that they replace. Each target first
becomes a symlink through `live`, which points to `old`. The commit point is the rename that points `live` to `new`.
`recover_transaction` then replaces the symlinks with regular files.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING_DIRECTORY = ".wiener-partial"


def list_file_names(directory: Path) -> list[str]:
    """Return the sorted relative paths of the files in `directory` and its subdirectories."""
    return sorted(file.relative_to(directory).as_posix() for file in directory.rglob("*") if not file.is_dir())


@contextmanager
def create_staging_directory(directory: Path, mode: int = 0o777) -> Iterator[Path]:
    """Yield the empty directory `new` of a transaction on the locked `directory`. Exit discards uncommitted files."""
    new = directory / STAGING_DIRECTORY / "new"
    new.mkdir(mode, parents=True)
    try:
        yield new
    finally:
        recover_transaction(directory)


def commit_transaction(directory: Path, remove: Iterable[str] = ()) -> None:
    """Commit the staged files and delete those in `remove`. Call this inside `create_staging_directory`."""
    staging = directory / STAGING_DIRECTORY
    names = sorted({*list_file_names(staging / "new"), *(name for name in remove if (directory / name).is_file())})
    for name in names:
        if (directory / name).is_dir():
            raise IsADirectoryError(f"Cannot write to {directory / name}: it is a directory, not a file.")
    existing = [name for name in names if (directory / name).exists()]
    if _link_old_files(directory, existing):
        for name in names:
            file = create_parent(directory / name)
            _replace_with_symlink(file, os.path.relpath(staging / "live" / name, file.parent.resolve()), staging)
        _replace_with_symlink(staging / "live", "new", staging)
    else:
        # Not atomic, but old and new files never mix, and `recover_transaction` restores missing files after a crash.
        for name in existing:
            (directory / name).replace(create_parent(staging / "old" / name))
        (staging / "new").rename(staging / "live")


def recover_transaction(directory: Path) -> None:
    """Complete a committed transaction or roll back an uncommitted one, and delete the staging directory."""
    staging = directory / STAGING_DIRECTORY
    if not staging.exists():
        return
    selected = (staging / "live").resolve() if (staging / "live").exists() else staging / "old"
    for name in list_file_names(selected):
        (selected / name).replace(create_parent(directory / name))
    for name in list_file_names(staging / "old") + list_file_names(staging / "new"):
        file = directory / name
        if file.is_symlink() and STAGING_DIRECTORY in file.readlink().parts:
            file.unlink()
        with suppress(OSError):
            os.removedirs(file.parent)  # Only subdirectories that are now empty.
    # Delete `old` before `live`: otherwise a crash here would cause a rollback.
    if (staging / "old").exists():
        shutil.rmtree(staging / "old")
    shutil.rmtree(staging)


def _link_old_files(directory: Path, names: list[str]) -> bool:
    """Hard-link `names` into `old`. Return False without link support, as on Windows, FAT and some network drives."""
    if os.name != "posix":
        return False
    old = directory / STAGING_DIRECTORY / "old"
    old.mkdir()
    try:
        for name in names:
            create_parent(old / name).hardlink_to((directory / name).resolve())
        old.with_name("live").symlink_to("old")
    except OSError:
        shutil.rmtree(old)
        return False
    return True


def _replace_with_symlink(file: Path, destination: str, staging: Path) -> None:
    (staging / "link").symlink_to(destination)
    (staging / "link").replace(file)


def create_parent(file: Path) -> Path:
    """Create the parent directories of `file`, and return `file`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
