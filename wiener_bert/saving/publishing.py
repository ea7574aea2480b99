"""Cards and uploads of saved models. In a checkpoint's code, `standalone.py` replaces this module."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..utils.internals import has_loaded_adapter
from .cards import build_model_card
from .names import CARD_FILE
from .transaction import list_file_names
from .upload import create_repo, upload_files

UPLOAD_OPTIONS = ("token", "revision", "create_pr", "commit_message", "commit_description")


def _upload_saved_copy(subject: Any, repo_id: str, build_card: Callable[[str], str], options: dict[str, Any]) -> Any:
    """Upload what `subject.save_pretrained` writes.

    Transformers' own upload leaves old weights in the repository, and treats an outage as a missing card.
    """
    upload_options = {name: options.pop(name) for name in UPLOAD_OPTIONS if name in options}
    # Before saving, which is slow for a large model, so that a public repository or a bad token fails early.
    repo_id = create_repo(repo_id, options.pop("private", None), upload_options.get("token"))
    with tempfile.TemporaryDirectory() as directory:
        subject.save_pretrained(directory, **options)
        files = {name: Path(directory, name) for name in list_file_names(Path(directory))}
        return upload_files(files, repo_id, build_card(repo_id), **upload_options)


class ConfigPublishingMixin:
    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)  # type: ignore[misc]
        Path(save_directory, CARD_FILE).write_text(build_model_card(self), encoding="utf-8")
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Upload the config, and leave the README of the repository unchanged."""
        return _upload_saved_copy(self, repo_id, lambda _: "", options)


class ModelPublishingMixin:
    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Upload the model with its code and a card in one commit, or only its adapter if it has one.

        Args:
            repo_id: The repository, which is created if it does not exist.
            **options: `private`, `token`, `revision`, `create_pr`, `commit_message`, `commit_description`, `tags`,
                and arguments of `save_pretrained`.

        Returns:
            The `CommitInfo` of the upload.

        Raises:
            ValueError: `private` is True and the repository is public.
            OSError: The upload failed.
        """
        return self.push_wrapper_to_hub(self, repo_id, **options)

    def push_wrapper_to_hub(
        self: Any, wrapper: Any, repo_id: str, *, tags: str | list[str] | None = None, **options: Any
    ) -> Any:
        """Upload what `wrapper.save_pretrained` writes. `wrapper` is this model, or a `PeftModel` that contains it."""
        tags = [*self.model_tags, *([tags] if isinstance(tags, str) else tags or [])]
        kind = "adapter" if wrapper is not self or has_loaded_adapter(self) else "model"
        build_card = functools.partial(build_model_card, self.config, kind=kind, tags=tags)
        return _upload_saved_copy(wrapper, repo_id, build_card, options)
