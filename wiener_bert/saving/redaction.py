"""Remove the local paths that PEFT and Trainer write into files before those are uploaded."""

import json
import logging
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

logger = logging.getLogger(__name__)

# The field of each file that may be a relative path. Absolute paths are removed from all fields.
PATH_FIELDS = {"adapter_config.json": "base_model_name_or_path", "trainer_state.json": "best_model_checkpoint"}


def is_hub_name(name: Any) -> bool:
    """Return whether `name` has the form of a repository name and is not an existing path."""
    return isinstance(name, str) and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not os.path.exists(name)


def _remove_absolute_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_absolute_paths(each) for key, each in value.items()}
    is_absolute = isinstance(value, str) and (value.startswith("/") or PureWindowsPath(value).is_absolute())
    return None if is_absolute else value


def redact_file(file: Path) -> Path | bytes:
    """Return the content of `file` with null in place of local paths if it is in `PATH_FIELDS`, or else `file`."""
    if (field := PATH_FIELDS.get(file.name)) is None:
        return file
    fields = json.loads(file.read_bytes())
    if file.name == "trainer_state.json":
        fields[field] = None
    elif fields.get(field) and not is_hub_name(fields[field]):
        fields[field] = None
        logger.warning(
            "The base model is a local directory, so the uploaded adapter does not name it. Load the adapter with "
            "`PeftModel.from_pretrained(base_model, repo_id)`, or train it on a base model loaded from the Hub."
        )
    return json.dumps(_remove_absolute_paths(fields), indent=2).encode()


def redact_card_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return card `metadata` without a local path as `base_model` or in PEFT's `base_model:adapter:` tag."""
    redacted = {key: value for key, value in metadata.items() if value is not None}
    if isinstance(redacted.get("base_model"), str) and not is_hub_name(redacted["base_model"]):
        del redacted["base_model"]
    if tags := redacted.get("tags"):
        redacted["tags"] = [
            tag
            for tag in ([tags] if isinstance(tags, str) else tags)
            if not str(tag).startswith("base_model:") or is_hub_name(tag.split(":", 2)[-1])
        ]
    return redacted
