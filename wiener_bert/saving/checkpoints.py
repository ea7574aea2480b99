"""Base classes of saved models and configs: format versions and bundled code."""

import os
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel

from .bundle import build_bundle
from .checksums import verify_checksums
from .publishing import ConfigPublishingMixin, ModelPublishingMixin


def check_format(version: object, max_version: int, subject: str) -> None:
    """Raise a ValueError unless `version` is an integer from 1 to `max_version`."""
    if not isinstance(version, int) or not 1 <= version <= max_version:
        raise ValueError(
            f"This {subject} has format version {version!r}, and this release of wiener_bert reads up to "
            f"version {max_version}. Upgrade wiener_bert."
        )


def _convert_numpy_scalars(value: Any) -> Any:
    if isinstance(value, dict):
        return {_convert_numpy_scalars(key): _convert_numpy_scalars(each) for key, each in value.items()}
    return value.item() if isinstance(value, np.generic) else value


class PortableConfig(ConfigPublishingMixin, PreTrainedConfig):
    """A config whose checkpoint loads with `trust_remote_code=True`.

    Transformers' own mechanism lists only the saved head in `auto_map`, and copies the module of a user's subclass.
    """

    auto_classes: ClassVar[dict[str, str]] = {}
    # Appended to the error for a checkpoint of another `model_type`.
    load_hint: ClassVar[str] = ""

    def __post_init__(self, **kwargs: Any) -> None:
        if (actual := kwargs.pop("model_type", self.model_type)) != self.model_type:
            raise ValueError(f"This checkpoint is a {actual!r} model, not a {self.model_type!r} one. {self.load_hint}")
        super().__post_init__(**kwargs)
        self.check_settings()

    def check_settings(self) -> None:
        """Validate the fields. Models call this again, since overrides in `from_pretrained` bypass the constructor."""

    def to_dict(self) -> dict[str, Any]:
        return _convert_numpy_scalars(super().to_dict()) | {"auto_map": dict(self.auto_classes)}


class PortableModel(ModelPublishingMixin, PreTrainedModel):
    """A model that is saved with its code, and that refuses checkpoints with other weight names."""

    # The file that defines the model. Each checkpoint bundles it with its imports.
    source_file: ClassVar[str]
    model_tags = ["wiener-bert"]
    # The loss is a mean, so Trainer must divide it under gradient accumulation.
    accepts_loss_kwargs = False

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, loading_info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        # For an adapter, `name_or_path` is its base model.
        verify_checksums(model.config.name_or_path, **kwargs)
        model._check_loaded_keys({*loading_info["missing_keys"]}, {*loading_info["unexpected_keys"]})
        return (model, loading_info) if output_loading_info else model

    def _check_loaded_keys(self, missing: set[str], unexpected: set[str]) -> None:
        if differing := sorted(missing | unexpected):
            raise ValueError(f"This checkpoint was trained with other settings: its weights differ in {differing[0]}.")

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Any] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        directory = Path(save_directory)
        # Transformers removes entries from the dict as it writes them.
        super().save_pretrained(save_directory, is_main_process, state_dict and dict(state_dict), **kwargs)
        if not is_main_process:
            return
        module = self.config.auto_classes["AutoConfig"].partition(".")[0]
        (directory / f"{module}.py").write_text(build_bundle(Path(self.source_file)), encoding="utf-8")
        # Transformers deletes old shards, but not an old single file, which it would load instead of the new shards.
        if (
            any(directory.glob("model-?????-of-?????.safetensors"))
            and not kwargs.get("variant")
            and not hasattr(self, "peft_config")
        ):
            (directory / "model.safetensors").unlink(missing_ok=True)
        if push_to_hub and self.should_save_on_this_rank(is_main_process):
            self.push_to_hub(kwargs.pop("repo_id", directory.name), state_dict=state_dict, **kwargs)
