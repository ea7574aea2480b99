"""Masked language modeling."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from ...saving.checkpoints import PortableModel
from ..data import IGNORE_INDEX, Example, tokenize_texts
from .base import (
    Batch,
    Output,
    Outputs,
    Targets,
    Task,
    check_finite,
    compute_logits,
    compute_token_loss,
    group_token_outputs,
    round_probabilities,
)

# BERT's masking scheme. Masked positions that get neither [MASK] nor a random token keep their token.
MASKING_FRACTION, MASK_TOKEN_FRACTION, RANDOM_TOKEN_FRACTION = 0.15, 0.8, 0.1


def _supports_labeled_logits(model: Any) -> bool:
    """Return whether `model` takes `labeled_logits_only`. Stock models and derived families do not."""
    return isinstance(model, PortableModel) and model.config.family.kind != "derived"


def _compute_masked_logits(model: PreTrainedModel, batch: Batch) -> Tensor:
    """Return `(masked tokens, vocabulary)` logits. The output projection skips all other positions."""
    if _supports_labeled_logits(model):
        return model(**batch, labeled_logits_only=True).logits.float()
    is_masked = batch["labels"] != IGNORE_INDEX
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][is_masked]):
        return compute_logits(model, batch)


class MaskedLM(Task):
    """Predicts masked tokens from their context."""

    name = "masked-lm"
    head = "MaskedLM"
    has_labels = False
    labels_per_token = True
    metrics = ("loss", "perplexity", "accuracy")
    baseline_metrics = ("accuracy",)

    def __init__(self, classes: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> None:
        if tokenizer.mask_token_id is None:
            raise ValueError(f"The tokenizer of {tokenizer.name_or_path} has no mask token, which masked LM needs.")
        super().__init__([], tokenizer)
        self.mask_id = tokenizer.mask_token_id
        self.is_regular_token = np.ones(len(tokenizer), bool)
        self.is_regular_token[tokenizer.all_special_ids] = False
        self.regular_token_ids = np.flatnonzero(self.is_regular_token)

    @classmethod
    def find_classes(cls, labels: pd.Series, label_names: Sequence[str]) -> list[str]:
        return []

    def encode_labeled_rows(self, texts: pd.DataFrame, labels: pd.Series, label_names: Sequence[str]) -> list[Example]:
        examples = [
            example
            for example in tokenize_texts(texts, self.tokenizer)
            if self.is_regular_token[example["input_ids"]].any()
        ]
        if not examples:
            raise ValueError("The texts contain no token from the tokenizer's vocabulary.")
        return examples

    def encode_unlabeled_rows(self, texts: pd.DataFrame) -> list[Example]:
        examples = tokenize_texts(texts, self.tokenizer)
        if not any(self.mask_id in example["input_ids"] for example in examples):
            raise ValueError(f"No text contains the mask token {self.tokenizer.mask_token}.")
        # These labels only select the positions to predict.
        return [
            example | {"labels": np.where(example["input_ids"] == self.mask_id, 0, IGNORE_INDEX)}
            for example in examples
        ]

    def _mask_tokens(self, input_ids: np.ndarray, is_token: np.ndarray | bool, seed: Sequence[int]) -> Example:
        """Mask at least one token per row of `input_ids`, as a function of `input_ids` and `seed` only."""
        generator = np.random.default_rng([*seed, zlib.crc32(input_ids.tobytes())])
        is_maskable = self.is_regular_token[input_ids] & is_token
        ranks = np.where(is_maskable, generator.random(input_ids.shape), 2).argsort(-1).argsort(-1)
        is_masked = ranks < (MASKING_FRACTION * is_maskable.sum(-1, keepdims=True)).round().clip(1)
        uniform_samples = generator.random(input_ids.shape)
        random_ids = generator.choice(self.regular_token_ids, input_ids.shape)
        corrupted_ids = np.select(
            [uniform_samples < MASK_TOKEN_FRACTION, uniform_samples < MASK_TOKEN_FRACTION + RANDOM_TOKEN_FRACTION],
            [self.mask_id, random_ids],
            input_ids,
        )
        return {
            "input_ids": np.where(is_masked, corrupted_ids, input_ids),
            "labels": np.where(is_masked, input_ids, IGNORE_INDEX),
        }

    def compute_loss(self, model: Any, batch: Batch, arguments: TrainingArguments, step: int) -> Tensor:
        input_ids, is_token = batch["input_ids"], batch["attention_mask"].bool()
        # The global generator is avoided, because its state depends on the attention type.
        masked_batch = self._mask_tokens(input_ids.cpu().numpy(), is_token.cpu().numpy(), [arguments.seed, step])
        batch = batch | {name: torch.from_numpy(values).to(input_ids.device) for name, values in masked_batch.items()}
        if _supports_labeled_logits(getattr(model, "module", model)):
            return model(**batch, labeled_logits_only=True).loss
        if not isinstance(model, PreTrainedModel):  # A multi-device wrapper does not expose the output embeddings.
            return model(**batch).loss
        return functional.cross_entropy(
            _compute_masked_logits(model, batch), batch["labels"][batch["labels"] != IGNORE_INDEX]
        )

    def prepare_evaluation(self, examples: list[Example]) -> list[Example]:
        """Mask each example deterministically, independently of its index and of the seed."""
        return [example | self._mask_tokens(example["input_ids"], True, []) for example in examples]

    def compute_outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        is_masked = batch["labels"] != IGNORE_INDEX
        log_probabilities = _compute_masked_logits(model, batch).log_softmax(-1)
        losses = functional.nll_loss(log_probabilities, batch["labels"][is_masked], reduction="none")
        max_log_probabilities, predicted_ids = log_probabilities.max(-1)
        return group_token_outputs(predicted_ids, max_log_probabilities.exp(), check_finite(losses), is_masked)

    def get_targets(self, examples: Sequence[Example]) -> Targets:
        return [labels[labels != IGNORE_INDEX] for labels in super().get_targets(examples)]

    def compute_loss_metrics(self, outputs: Outputs) -> dict[str, float]:
        loss = compute_token_loss(outputs)
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def compute_baseline(self, targets: Targets) -> tuple[Any, Outputs]:
        mode = int(np.bincount(np.concatenate(targets)).argmax())
        outputs = [Output(np.full(len(row), mode)) for row in targets]
        return self.tokenizer.convert_ids_to_tokens(mode), outputs

    def format_predictions(self, outputs: Outputs, texts: pd.DataFrame) -> dict[str, Any]:
        decode = self.tokenizer.decode
        return {
            "prediction": [[decode([int(token_id)]).strip() for token_id in output.labels] for output in outputs],
            "probability": [round_probabilities(output.probabilities) for output in outputs],
        }
