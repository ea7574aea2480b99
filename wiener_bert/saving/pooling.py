"""The sentence-transformers files that define how token embeddings are pooled."""

import json
import logging
import shutil
from http import HTTPStatus
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from safetensors.torch import save_file

from .names import POOLING_FILES, POOLING_MODULE_FILES
from .transaction import create_parent

logger = logging.getLogger(__name__)

WEIGHTLESS_MODULES = ("Pooling", "Normalize", "Dropout", "SpladePooling", "LogitScore")


def _read_module_types(modules_file: Path) -> dict[str, str]:
    """Return the class name of each module in `modules.json` that has a subdirectory, keyed by that subdirectory."""
    try:
        types = {Path(module["path"]).name: module.get("type", "") for module in json.loads(modules_file.read_bytes())}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{modules_file} is not a list of sentence-transformers modules ({error}).") from error
    return {path: module_type.rpartition(".")[2] for path, module_type in types.items() if path.strip(".")}


def list_pooling_names(modules_file: Path) -> list[str]:
    """Return the candidate pooling file paths for the modules listed in `modules_file`."""
    paths = _read_module_types(modules_file)
    return [*POOLING_FILES, *(f"{path}/{name}" for path in paths for name in POOLING_MODULE_FILES)]


def copy_pooling(name: str, directory: Path, revision: str | None = None) -> None:
    """Copy the pooling files of the model `name`, a directory or a Hub repository, to `directory`.

    Without them, sentence-transformers would fall back to its default pooling. Pickled weights become safetensors.
    """
    if (
        not Path(name).is_dir()
        and is_offline_mode()
        and try_to_load_from_cache(name, "modules.json", revision=revision) is None
    ):
        logger.warning(
            "Offline mode is on, and the cache does not record whether %s has pooling files, so none were copied. "
            "If it is a sentence-transformers model, do this again online.",
            name,
        )
        return
    if (modules_file := _fetch_file(name, revision, "modules.json")) is None:
        return
    for file_name in list_pooling_names(modules_file):
        if file := _fetch_file(name, revision, file_name):
            shutil.copyfile(file, create_parent(directory / file_name))
    for path, module_type in _read_module_types(modules_file).items():
        weights_file = directory / path / "model.safetensors"
        if module_type in WEIGHTLESS_MODULES or weights_file.exists():
            continue
        if (pickle_file := _fetch_file(name, revision, f"{path}/pytorch_model.bin")) is None:
            raise ValueError(f"The sentence-transformers module {path} of {name} has no weights file to copy.")
        weights = torch.load(pickle_file, map_location="cpu", weights_only=True)
        save_file({key: tensor.contiguous() for key, tensor in weights.items()}, create_parent(weights_file))


def _fetch_file(name: str, revision: str | None, file_name: str) -> Path | None:
    """Return the local path of a file of `name`, or None if it does not exist. A Hub outage raises an OSError."""
    if Path(name).is_dir():
        return Path(name, file_name) if Path(name, file_name).is_file() else None
    try:
        return Path(hf_hub_download(name, file_name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        # A mirror may answer 404 without the Hub's error code. The cache also records missing files.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == HTTPStatus.NOT_FOUND or try_to_load_from_cache(name, file_name, revision=revision) is not None:
            return None
        raise OSError(
            f"The Hub could not be reached for {file_name} of {name}, which may define its pooling. Try again later."
        ) from error
