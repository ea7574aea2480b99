"""Upload the directory of a saved model or detector."""

import json
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from .atomic import StrPath
from .cards import build_model_card
from .checkpoints import PortableConfig
from .checksums import record_checksum, verify_checksums
from .contents import find_managed_files, find_model_files
from .manifest import MANIFEST_FILE, format_manifest
from .names import (
    DETECTOR_FILE,
    ONNX_FILES,
    REFERENCE_FILE,
    REPORT_FILES,
    TENSORS_FILE,
    WEIGHT_FILES,
    filter_names,
    has_split_code,
)
from .upload import create_repo, upload_files


def _find_extra_files(directory: Path, model_files: set[str]) -> set[str]:
    """Return the names of the generated reports, and of the ONNX files if `model_files` has no weights."""
    is_unrecorded_release = has_split_code(model_files) and not (directory / MANIFEST_FILE).exists()
    reports = set(REPORT_FILES) if is_unrecorded_release else filter_names(find_managed_files(directory), REPORT_FILES)
    export = () if filter_names(model_files, WEIGHT_FILES) else ONNX_FILES
    return {name for name in (*reports, *export) if (directory / name).is_file()}


def _check_no_training_data(files: dict[str, Path]) -> None:
    description = json.loads(files[DETECTOR_FILE].read_text())
    if description["format"] >= 3:
        column_names = description["private_columns"]
    else:
        columns = description["encoder" if description["format"] == 1 else "schema"].get("columns", [])
        column_names = [column["name"] for column in columns if column.get("keys")]
    private_data = ["training rows"] if REFERENCE_FILE in files else []
    private_data += [f"values of the column {name!r}" for name in column_names]
    if private_data:
        raise ValueError(
            f"An upload of this detector would publish {', '.join(private_data)}. To allow that, pass "
            '`include_rows=True`. A detector with `scoring="reconstruction"` stores no rows of a table.'
        )


def _copy_without_scores(tensors_file: Path, copy: Path) -> Path:
    tensors = load_file(tensors_file)
    save_file(tensors | {name: tensors[name].new_empty(0) for name in ("training_scores", "held_out_scores")}, copy)
    record_checksum(copy)
    return copy


def push_directory(directory: StrPath, repo_id: str, *, include_rows: bool = False, **options: Any) -> str:
    """Upload a saved model or detector in one commit.

    Args:
        directory: The directory of the model or detector. It is not modified.
        repo_id: The repository, which is created if it does not exist.
        include_rows: Whether to publish a detector's training rows, column values and scores.
        **options: `private`, `token`, `revision`, `create_pr`, `commit_message` and `commit_description`.

    Returns:
        The URL of the commit.

    Raises:
        FileNotFoundError: `directory` contains no complete model or detector.
        ValueError: The model is corrupted or is a stock model, the detector contains training data and
            `include_rows` is False, or `private` is True and the repository is public.
        OSError: The upload failed.
    """
    directory = Path(directory)
    if not (model_files := find_model_files(directory)):
        raise FileNotFoundError(f"{directory} contains no saved model: it needs config.json and model.safetensors.")
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if not isinstance(config, PortableConfig):
        raise ValueError(
            f"{directory} contains a {config.model_type!r} model, not a wiener_bert model. Use `hf upload` for it."
        )
    verify_checksums(directory)
    # An allowlist, because `directory` may also contain data, or Trainer's pickled arguments with a token.
    files = {name: directory / name for name in model_files | _find_extra_files(directory, model_files)}
    metrics = json.loads(files["metrics.json"].read_bytes()) if "metrics.json" in files else None
    kind = "detector" if DETECTOR_FILE in files else "onnx" if "model.onnx" in files else "model"

    with tempfile.TemporaryDirectory() as temporary_directory:
        if not include_rows and filter_names(files, [DETECTOR_FILE, TENSORS_FILE, REFERENCE_FILE]):
            if missing := sorted({DETECTOR_FILE, TENSORS_FILE} - model_files):
                raise FileNotFoundError(f"{directory} is not a complete detector: it has no {missing[0]}.")
            _check_no_training_data(files)
            files[TENSORS_FILE] = _copy_without_scores(files[TENSORS_FILE], Path(temporary_directory, TENSORS_FILE))
        Path(temporary_directory, MANIFEST_FILE).write_text(format_manifest(files, model_files), encoding="utf-8")
        files[MANIFEST_FILE] = Path(temporary_directory, MANIFEST_FILE)
        if (directory / "README.md").is_file():
            files["README.md"] = directory / "README.md"
        repo_id = create_repo(repo_id, options.pop("private", None), options.get("token"))
        return str(upload_files(files, repo_id, build_model_card(config, repo_id, metrics, kind), **options))
