"""The manifest: the list of files that this package wrote to a directory or a repository."""

import hashlib
import json
from pathlib import Path, PureWindowsPath

MANIFEST_FILE = "wiener_files.json"


def compute_sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def format_manifest(files: dict[str, Path], model_files: set[str]) -> str:
    """Return the JSON that maps each name to its SHA-256, or to null for `model_files`, which users may edit."""
    digests = {name: None if name in model_files else compute_sha256(file) for name, file in sorted(files.items())}
    return json.dumps({"files": digests}, indent=1) + "\n"


def read_manifest(file: Path) -> dict[str, str | None]:
    """Return the SHA-256 of each listed file by name. An invalid manifest raises a ValueError."""
    try:
        digests = dict(json.loads(file.read_bytes())["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is corrupted ({error}). Delete it, and try again.") from error
    for name in digests:
        path = PureWindowsPath(name)  # `PureWindowsPath` parses both path separators.
        if path.anchor or ".." in path.parts:
            raise ValueError(
                f"{file} names {name}, which is outside its directory. Delete the manifest, and try again."
            )
    return digests
