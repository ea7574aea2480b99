"""A Trainer that uploads only the model's files."""

import functools
import logging
import re
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import Trainer
from transformers.trainer import TRAINING_ARGS_NAME

from ..saving.card_merging import append_block_checksums, is_user_written, join_card, merge_cards, read_card, split_card
from ..saving.cards import build_model_card
from ..saving.contents import list_loadable_files
from ..saving.names import ADAPTER_FILES, CARD_FILE, filter_names, select_model_files, select_processor_files
from ..saving.redaction import is_hub_name
from ..saving.transaction import list_file_names
from ..saving.upload import create_repo, upload_files
from ..utils.internals import TrainerInternalsMixin

logger = logging.getLogger(__name__)

TIMING_SUFFIXES = ("runtime", "second", "time")


class WienerTrainer(TrainerInternalsMixin, Trainer):
    """A `Trainer` whose uploads contain no token, no local path and no unrelated file.

    It uploads the model or adapter with its code, tokenizer and card, and checkpoints if `hub_strategy` requests them.
    It does not save `training_args.bin`, a pickle that contains local paths and `hub_token`.

    Args:
        *args: The arguments of `Trainer`.
        **kwargs: The keyword arguments of `Trainer`.

    Raises:
        ValueError: `push_to_hub` and `hub_private_repo` are set, and the repository is public.
    """

    def on_model_saved(self, output_directory: str) -> None:
        """Delete `training_args.bin` after each save.

        Args:
            output_directory: The directory to which the model was saved.
        """
        Path(output_directory, TRAINING_ARGS_NAME).unlink(missing_ok=True)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository if it does not exist, and check its visibility.

        Args:
            token: Overrides `hub_token`.
            private: Overrides `hub_private_repo`.
        """
        if self.is_world_process_zero():
            name = self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name
            private = self.args.hub_private_repo if private is None else private
            self.hub_model_id: str = create_repo(name, private, token or self.args.hub_token)

    def _find_saved_files(self, directory: str) -> dict[str, Path]:
        """Return the model's files in `directory`, which may also contain data, logs and previous models."""
        names = list_loadable_files(Path(directory))
        # PEFT saves each adapter but the default one in a subdirectory.
        adapter_paths = [
            name if adapter == "default" else f"{adapter}/{name}"
            for adapter in getattr(self.accelerator.unwrap_model(self.model), "peft_config", {})
            for name in ADAPTER_FILES
        ]
        adapter_files = {path for path in adapter_paths if Path(directory, path).is_file()}
        if adapter_paths and not adapter_files:  # `add_adapter` of Transformers uses no subdirectory.
            adapter_files = filter_names(names, ADAPTER_FILES)
        model_files = adapter_files or select_model_files(names)
        return {name: Path(directory, name) for name in model_files | select_processor_files(names)}

    def _build_card(self, files: dict[str, Path]) -> str:
        """Return the Wiener card, or "" for an adapter or a stock model, which get the card of `Trainer`."""
        config: Any = getattr(self.accelerator.unwrap_model(self.model), "config", None)
        if CARD_FILE not in files or not hasattr(config, "auto_classes"):
            return ""
        last_log: dict[str, Any] = next((log for log in reversed(self.state.log_history) if "eval_loss" in log), {})
        metrics = {name: value for name, value in last_log.items() if not name.endswith(TIMING_SUFFIXES)}
        return build_model_card(config, self.hub_model_id, metrics)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write README.md in the output directory, preserving user text and metadata.

        Args:
            *args: The arguments of `Trainer.create_model_card`.
            **kwargs: Its keyword arguments, such as `license` and `tags`.
        """
        readme = Path(self.args.output_dir, "README.md")
        if not self.is_world_process_zero() or is_user_written(previous_card := read_card(readme)):
            return
        card = self._build_card(self._find_saved_files(self.args.output_dir))
        source_name = getattr(getattr(self.model, "config", None), "name_or_path", "")
        if len(args) < 5 and kwargs.get("finetuned_from") is None and (card or not is_hub_name(source_name)):
            kwargs["finetuned_from"] = ""  # Otherwise `Trainer` uses `source_name`.
        super().create_model_card(*args, **kwargs)
        # The signature replaces the comment with which `Trainer` marks its card as generated.
        trainer_card = re.sub(r"(?s)<!--.*?-->\s*", "", read_card(readme), count=1)
        card = card or append_block_checksums(trainer_card)
        trainer_metadata = join_card(split_card(trainer_card)[0], "")
        readme.write_text(merge_cards(card, previous_card, trainer_metadata), encoding="utf-8")

    def push_checkpoint(self, checkpoint_directory: str) -> None:
        """Upload the model, and the training state if `hub_strategy` requests it. A failure is only logged.

        Args:
            checkpoint_directory: The directory of the checkpoint to upload.
        """
        self.accelerator.wait_for_everyone()  # Each process writes its own RNG state.
        if not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        checkpoint, files = Path(checkpoint_directory), self._find_saved_files(checkpoint_directory)
        prefix = {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint.name}.get(self.args.hub_strategy.value)
        if prefix:
            # PEFT writes a README.md with the path of the base model.
            names = set(list_file_names(checkpoint)) - {"README.md", TRAINING_ARGS_NAME}
            files |= {f"{prefix}/{name}": checkpoint / name for name in names}
        try:
            self.init_hf_repo()  # The visibility may have changed since the last upload.
            upload_files(
                files,
                self.hub_model_id,
                self._build_card(files),
                replace_directory=prefix,
                token=self.args.hub_token,
                revision=self.args.hub_revision,
                commit_message=f"Training in progress, step {self.state.global_step}",
            )
        except (OSError, ValueError) as error:
            logger.warning("%s Training continues.", error)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_fields: Any,
    ) -> Any:
        """Save the model and upload it with its tokenizer and card. Other files in the output directory are skipped.

        Args:
            commit_message: The commit's summary.
            blocking: Whether to wait for the upload.
            token: Overrides `hub_token`.
            revision: Overrides `hub_revision`.
            private: Overrides `hub_private_repo`.
            **card_fields: Arguments of `create_model_card`.

        Returns:
            The `CommitInfo`, or a `Future` of it if `blocking` is False. None in all processes but the main one.

        Raises:
            ValueError: A private upload is requested and the repository is public.
            OSError: The upload failed.
        """
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        # Every process takes part. Saving comes first, so that a Hub error cannot lose the trained model.
        self.save_without_pushing()
        if not self.is_world_process_zero():
            return None
        self.init_hf_repo(token, private)
        tags = card_fields.pop("tags", None) or []
        tags = {*([tags] if isinstance(tags, str) else tags), *(getattr(self.model, "model_tags", None) or [])}
        self.create_model_card(**{"model_name": self.hub_model_id.split("/")[-1], "tags": sorted(tags)} | card_fields)
        files = self._find_saved_files(self.args.output_dir) | {"README.md": Path(self.args.output_dir, "README.md")}
        upload = functools.partial(
            upload_files,
            files,
            self.hub_model_id,
            self._build_card(files),
            token=token or self.args.hub_token,
            revision=revision or self.args.hub_revision,
            commit_message=commit_message,
        )
        return upload() if blocking else HfApi().run_as_future(upload)
