"""Protect the user's files in the output directories of `train` and `compare`."""

from collections.abc import Iterable
from pathlib import Path


def check_inputs_outside(inputs: Iterable[str | None], directory: Path) -> None:
    """Check that no input lies in a directory whose contents the command replaces or deletes.

    Args:
        inputs: Local paths or Hub names. None is ignored.
        directory: The directory to be replaced or deleted.

    Raises:
        ValueError: An input is `directory` or lies below it.
    """
    for path in (Path(name) for name in inputs if name):
        if path.exists() and path.resolve().is_relative_to(directory.resolve()):
            raise ValueError(f"The input {path} is in {directory}, which this run replaces. Choose another `output`.")
