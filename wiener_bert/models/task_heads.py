"""The `forward` of a model with a task head, which computes only the positions that the stock head reads."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import MaskedLMOutput
from transformers.utils import ModelOutput

from ..attention.packing import PackedBatch
from .accumulation import IGNORE_INDEX, TOKEN_TASKS, rescale_token_loss
from .base_models import check_sequence_length
from .calls import TOKEN_ARGUMENTS, Arguments, ModelProxy, StockForward, get_tokens
from .families import is_text_encoder
from .flattened import get_key_mask, pad_flattened_batch, resolve_packed_batch
from .unpadding import (
    apply_pooler,
    can_skip_work,
    copy_indices_to_device,
    copy_masks_to_host,
    encode_first_tokens,
    encode_packed_batch,
    encode_unpadded_batch,
    encode_without_padding,
    find_computed_tokens,
    has_implicit_sequences,
    scatter_tokens,
    select_first_tokens,
)

SEQUENCE_TASKS = ("SequenceClassification", "NextSentencePrediction", "MultipleChoice")
LABEL_ARGUMENTS = ("labels", "next_sentence_label")


def _reads_first_token(config: Any, task: str) -> bool:
    if task == "MultipleChoice":  # ModernBERT reads the first unmasked token, and ELECTRA has a pooling option.
        return not hasattr(config, "classifier_pooling") and getattr(config, "summary_type", "first") == "first"
    return task in SEQUENCE_TASKS and getattr(config, "classifier_pooling", "cls") == "cls"


def _ignores_padding(config: Any, task: str) -> bool:
    """Return whether the head of `task` ignores padded positions. Question answering normalizes over all of them."""
    has_masked_pooling = task in SEQUENCE_TASKS and hasattr(config, "classifier_pooling")
    return task in (*TOKEN_TASKS, "PreTraining") or has_masked_pooling or _reads_first_token(config, task)


def _get_encoder_arguments(task: str, arguments: Arguments) -> Arguments:
    """Return the arguments that the stock head would pass to its base model."""
    arguments = {name: value for name, value in arguments.items() if name not in LABEL_ARGUMENTS}
    for name in (*TOKEN_ARGUMENTS, "attention_mask") if task == "MultipleChoice" else ():
        if (x := arguments.get(name)) is not None:
            arguments[name] = x.flatten(0, -3 if name == "inputs_embeds" else -2)
    return arguments


def _run_with_encoder(
    model: Any, forward: StockForward, arguments: Arguments, encoder: Callable[..., ModelOutput]
) -> ModelOutput:
    return forward(ModelProxy(model, **{model.base_model_prefix: encoder}), **arguments)


def _run_on_encoder_output(model: Any, forward: StockForward, arguments: Arguments, output: ModelOutput) -> ModelOutput:
    return _run_with_encoder(model, forward, arguments, lambda *_, **__: output)


def _run_padded_batch(
    model: Any, forward: StockForward, arguments: Arguments, labeled_logits_only: bool
) -> ModelOutput:
    keeps_padding = {"wiener_keep_padding": True} if model.config.wiener_skip_work == "padding" else {}
    if not keeps_padding and not labeled_logits_only:
        return forward(model, **arguments)
    labels: Any = arguments.get("labels")

    def run_encoder(*args: Any, **kwargs: Any) -> ModelOutput:
        output = model.base_model(*args, **kwargs, **keeps_padding)
        if labeled_logits_only:
            output.last_hidden_state = output.last_hidden_state[labels != IGNORE_INDEX]
        return output

    head_arguments = arguments | {"labels": labels[labels != IGNORE_INDEX]} if labeled_logits_only else arguments
    return _run_with_encoder(model, forward, head_arguments, run_encoder)


def _compute_masked_lm_loss(model: Any, logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the loss as the stock head does. DistilBERT and ModernBERT let the user replace the function."""
    if model.config_class.family.model_type == "modernbert":
        return model.loss_function(logits, labels, vocab_size=model.config.vocab_size)
    return getattr(model, "mlm_loss_fct", functional.cross_entropy)(logits, labels)


def _needs_stock_masked_lm_head(model: Any) -> bool:
    """Return whether the stock head must run: ModernBERT's sparse prediction, or DistilBERT's per-position loss."""
    returns_token_losses = getattr(getattr(model, "mlm_loss_fct", None), "reduction", None) == "none"
    return returns_token_losses or getattr(model, "sparse_prediction", False)


def _run_masked_lm(model: Any, forward: StockForward, arguments: Arguments, labeled_logits_only: bool) -> ModelOutput:
    """Run the encoder and the masked-LM head on packed tokens, because the head dominates a small model's cost."""
    encoder_arguments, labels = _get_encoder_arguments(model.task, arguments), arguments.get("labels")
    key_mask, is_labeled = copy_masks_to_host(arguments, None if labels is None else labels != IGNORE_INDEX)
    is_computed = find_computed_tokens(key_mask | is_labeled)
    is_selected = is_labeled if labeled_logits_only else None
    output = encode_unpadded_batch(model.base_model, encoder_arguments, key_mask, is_computed, is_selected)
    logits = _run_on_encoder_output(model, forward, encoder_arguments, output).logits
    logits = logits.squeeze(0) if labeled_logits_only else scatter_tokens(logits, is_computed)
    if labels is None:
        return MaskedLMOutput(logits=logits)
    (indices,) = copy_indices_to_device([np.flatnonzero(is_labeled)], logits.device)
    # The loss is computed from the returned logits, so that it has a gradient with respect to them.
    labeled_logits = logits if labeled_logits_only else logits.flatten(0, 1).index_select(0, indices)
    return MaskedLMOutput(_compute_masked_lm_loss(model, labeled_logits, labels.flatten()[indices]), logits)


def _run_flattened_classifier(
    model: Any, forward: StockForward, arguments: Arguments, packed: PackedBatch
) -> ModelOutput:
    """Return one row of logits per sequence. The stock head would read the first sequence only."""
    encoder_arguments = _get_encoder_arguments(model.task, arguments)
    reads_first_token = is_text_encoder(model.config) and _reads_first_token(model.config, model.task)
    if not (reads_first_token and can_skip_work(model, encoder_arguments)):
        return run_task_model_forward(model, forward, pad_flattened_batch(model.config, arguments, packed))
    selection = select_first_tokens(packed, arguments["position_ids"].shape[1])
    encoder_arguments["attention_mask"] = get_key_mask(arguments)
    output = encode_packed_batch(model.base_model, encoder_arguments, packed, selection)
    output = apply_pooler(model.base_model, output, output.last_hidden_state.transpose(0, 1))
    return _run_on_encoder_output(model, forward, arguments, output)


def _run_text_encoder_head(
    model: Any, forward: StockForward, arguments: Arguments, labeled_logits_only: bool
) -> ModelOutput:
    config, task = model.config, model.task
    # The base model handles a flattened batch. MPNet's heads forward only `position_ids`, so those are added here.
    if arguments.get("cu_seq_lens_q") is not None:
        if config.family.model_type == "mpnet":
            resolve_packed_batch(config, arguments)
        return _run_padded_batch(model, forward, arguments, labeled_logits_only)
    encoder_arguments = _get_encoder_arguments(task, arguments)
    if (
        not _ignores_padding(config, task)
        or has_implicit_sequences(arguments)
        or not can_skip_work(model, encoder_arguments)
    ):
        return _run_padded_batch(model, forward, arguments, labeled_logits_only)

    check_sequence_length(config, encoder_arguments)
    if _reads_first_token(config, task):
        return _run_on_encoder_output(
            model, forward, arguments, encode_first_tokens(model.base_model, encoder_arguments)
        )
    # ELECTRA's discriminator ignores the labels at padded positions, whatever their value.
    has_token_labels = task not in SEQUENCE_TASKS and (task, config.family.model_type) != ("PreTraining", "electra")
    labels, tokens = arguments.get("labels") if has_token_labels else None, get_tokens(encoder_arguments)
    if labels is not None and labels.shape != tokens.shape[:2]:  # type: ignore[union-attr]
        return _run_padded_batch(model, forward, arguments, labeled_logits_only)
    if task == "MaskedLM" and not torch.compiler.is_compiling():
        if labeled_logits_only or not _needs_stock_masked_lm_head(model):
            return _run_masked_lm(model, forward, arguments, labeled_logits_only)
    elif labeled_logits_only:
        return _run_padded_batch(model, forward, arguments, labeled_logits_only)
    output = encode_without_padding(
        model.base_model, encoder_arguments, None if labels is None else labels != IGNORE_INDEX
    )
    return _run_on_encoder_output(model, forward, arguments, output)


def run_task_model_forward(model: Any, forward: StockForward, arguments: Arguments) -> ModelOutput:
    """Return `forward(model, **arguments)`. Token and masked-LM logits at padded positions may have other values.

    Two arguments are handled here. `num_items_in_batch` is the label count of an optimizer step, as Trainer passes
    it. With `labeled_logits_only=True`, a masked LM returns logits of shape `(labeled tokens, vocab_size)`.
    """
    num_items_in_batch = arguments.pop("num_items_in_batch", None) if model.task in TOKEN_TASKS else None
    labeled_logits_only = arguments.pop("labeled_logits_only", False)
    if labeled_logits_only and (model.task != "MaskedLM" or arguments.get("labels") is None):
        raise ValueError(f"`labeled_logits_only=True` needs a masked LM and `labels`; got a {type(model).__name__}.")
    if model.task == "SequenceClassification" and (packed := resolve_packed_batch(model.config, arguments)):
        return _run_flattened_classifier(model, forward, arguments, packed)
    run = _run_text_encoder_head if is_text_encoder(model.config) else _run_padded_batch
    output = run(model, forward, arguments, labeled_logits_only)
    if num_items_in_batch is None or output.get("loss") is None:
        return output
    return rescale_token_loss(output, arguments["labels"], num_items_in_batch)
