"""Build the initial model and the tokenizer of a run."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers import BertConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..attention.module import WienerSelfAttention
from ..factory import make_model
from ..loading import load_config, load_tokenizer, set_tokenizer_max_length, wrap_loading_errors
from ..models.families import get_max_sequence_length
from ..saving.cards import SIZE_FIELDS
from .labels import get_class_names, match_labels
from .matched_dot import MatchedDotAttention
from .tasks import Tagging, Task, infer_task_from_config

# A single head averages the attended tokens, so it cannot detect the co-occurrence of several words.
CLASSIFIER_SIZE = {"num_attention_heads": 8, "intermediate_size": 256}
# Normalized logits are bounded by the scale, and √(head size) is too low for such small heads to select one word.
CLASSIFIER_SCALE = 6.0
ATTENTION_CLASSES = {
    "wiener": WienerSelfAttention,
    "matched-dot": MatchedDotAttention,
    "dot": None,
    "none": WienerSelfAttention,
}


@dataclass(frozen=True)
class ModelOptions:
    """The initial model and its tokenizer.

    Attributes:
        pretrained: The Hub name or directory of a checkpoint. None initializes a new model.
        tokenizer: The Hub name or directory of a tokenizer. The default is `pretrained`, or else bert-base-uncased.
        max_length: The truncation length in tokens. The default is the model's limit.
        config: Keyword arguments of `make_model`.
    """

    pretrained: str | None = None
    tokenizer: str | None = None
    max_length: int | None = None
    config: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def _base_config(self) -> PreTrainedConfig:
        return load_config(self.pretrained) if self.pretrained else BertConfig()

    def load_tokenizer(self, task: type[Task]) -> PreTrainedTokenizerBase:
        """Load the tokenizer, configured for `task` and for right padding."""
        # Tagging prefixes every word with a space, so a pipeline must also prefix the first word.
        options = {"add_prefix_space": True} if task is Tagging else {}
        tokenizer = load_tokenizer(self.tokenizer or self.pretrained or "google-bert/bert-base-uncased", **options)
        if tokenizer.pad_token is None and tokenizer.eos_token is not None:
            tokenizer.pad_token = tokenizer.eos_token
        # `padding_side` is saved with the tokenizer, so that a pipeline pads as in training.
        tokenizer.padding_side = "right"
        return tokenizer

    def sort_classes_by_pretrained_head(self, classes: list[str]) -> list[str]:
        """Return `classes` in the order of the pretrained head if it has the same classes, and otherwise unchanged."""
        saved_classes = get_class_names(self._base_config) if self.pretrained else []
        saved_indices = match_labels(classes, saved_classes)
        if not len(classes) == len(saved_classes) == len(set(saved_indices.values())):
            return classes
        return sorted(classes, key=saved_indices.__getitem__)

    def has_trained_head(self, task: Task) -> bool:
        """Return whether the pretrained checkpoint has a head for `task`."""
        return bool(self.pretrained) and infer_task_from_config(self._base_config) is type(task)

    def build_model(self, task: Task, attention: str) -> PreTrainedModel:
        """Build a float32 model, and set the truncation length of the task's tokenizer.

        Args:
            task: The task, which determines the head.
            attention: A key of `ATTENTION_CLASSES`.

        Raises:
            ValueError: The options are invalid, or the tokenizer exceeds the model's vocabulary.
        """
        tokenizer = task.tokenizer
        config = self._get_size_overrides(tokenizer) | self.config
        if not self.pretrained and task.head == "SequenceClassification" and not config.keys() & set(SIZE_FIELDS):
            config = CLASSIFIER_SIZE | ({} if attention == "dot" else {"wiener_scale": CLASSIFIER_SCALE}) | config
        if task.classes:
            config["id2label"] = dict(enumerate(task.classes))
            config["label2id"] = {name: index for index, name in enumerate(task.classes)}
        if attention == "none":
            config["wiener_scale"] = 0.0
        with wrap_loading_errors(self.pretrained) if self.pretrained else nullcontext():
            model = make_model(task.head, ATTENTION_CLASSES[attention], pretrained=self.pretrained, **config)
        if len(tokenizer) > model.config.vocab_size:
            raise ValueError(
                f"The tokenizer has {len(tokenizer)} tokens, but `vocab_size` is {model.config.vocab_size}."
            )
        model.config.problem_type = task.problem_type
        # A decoder uses `pad_token_id` to locate the last token of each text.
        model.config.pad_token_id = tokenizer.pad_token_id
        # An increased `max_position_embeddings` also raises the truncation length.
        is_extended = self.config.get("max_position_embeddings", 0) > getattr(
            self._base_config, "max_position_embeddings", 0
        )
        set_tokenizer_max_length(
            tokenizer, model, self.max_length or (get_max_sequence_length(model.config) if is_extended else None)
        )
        return model.float()

    def _get_size_overrides(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
        overrides = {} if self.pretrained else {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
        missing_positions = (self.max_length or 0) - get_max_sequence_length(self._base_config)
        if missing_positions > 0 and hasattr(self._base_config, "max_position_embeddings"):
            overrides["max_position_embeddings"] = self._base_config.max_position_embeddings + missing_positions
        return overrides
