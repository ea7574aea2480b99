"""Replaces `bundle.py` and `publishing.py` in a checkpoint's code, which has no cards and uses Transformers' upload."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from .visibility import create_checked_repo


def build_bundle(entry_file: Path) -> str:
    """Return the text of `entry_file`, which is a bundle already."""
    return entry_file.read_text(encoding="utf-8")


class ConfigPublishingMixin:
    def push_to_hub(self, repo_id: str, state_dict: object = None, **options: Any) -> Any:
        """Upload to `repo_id`. `state_dict` is ignored, because `super().push_to_hub` saves `self.state_dict()`."""
        repo_id = create_checked_repo(repo_id, options.get("private"), options.get("token"))
        api = HfApi(token=options.get("token"))
        # If this download failed in Transformers' method, that would upload a cached or a blank card over this one.
        if "README.md" in api.list_repo_files(repo_id):
            api.hf_hub_download(repo_id, "README.md", force_download=True)
        return super().push_to_hub(repo_id, **options)  # type: ignore[misc]


class ModelPublishingMixin(ConfigPublishingMixin):
    pass
