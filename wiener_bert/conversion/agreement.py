"""Measure a converted model's agreement with the original, and its deviation from dot-product attention."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..attention.heads import WienerHeadsMixin
from ..attention.kernels import repeat_heads
from .calibration import Batch, get_token_mask, observe_attention, prepare_inputs, run_model, use_eval_mode
from .probes import compute_cosines

ARGMAX_TASKS = (
    "MaskedLM",
    "PreTraining",
    "CausalLM",
    "Seq2SeqLM",
    "SpeechSeq2Seq",
    "CTC",
    "SequenceClassification",
    "TokenClassification",
    "ImageClassification",
)


class Agreement(NamedTuple):
    """The agreement between a converted model and the original.

    Args:
        cosine: The mean cosine similarity of the last hidden states, or of all outputs if the model has none.
        wiener_share: The result of `measure_wiener_share`.
        same_predictions: The fraction of top-1 predictions that are unchanged, or None if the head predicts no labels.
    """

    cosine: float
    wiener_share: float
    same_predictions: float | None


class WienerShareMeter:
    """An observer that records the Wiener share for each layer and non-padding token.

    Args:
        batch: The model inputs that are being observed.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.variation_distances: list[Tensor] = []

    def __call__(self, heads: WienerHeadsMixin, query: Tensor, key: Tensor, bias: Tensor | float) -> None:
        if heads.get_feature_spec() is None:
            raise ValueError("The Wiener share is defined only for the default metric type.")
        head_size = heads.head_size
        query, key, _ = heads.compute_features(query, key)
        key = repeat_heads(key, query)
        # A key's features are its power spectrum, then the key itself.
        logits_without_power = query[..., -head_size:] @ key[..., -head_size:].mT + bias
        logits = logits_without_power + query[..., :-head_size] @ key[..., :-head_size].mT
        distances = (logits.softmax(-1) - logits_without_power.softmax(-1)).abs().sum(-1) / 2
        self.variation_distances.append(distances.mean(1)[get_token_mask(self.batch, query)])


def measure_wiener_share(model: Any, batches: Sequence[Batch]) -> float:
    """Measure the fraction of attention mass that moves if the key-power term `⟨w, |K|²⟩` is removed from the logits.

    Args:
        model: A Wiener model with the default kind of metric.
        batches: Model inputs, which may contain padding.

    Returns:
        The total variation distance, averaged over layers, heads and non-padding tokens. It is 0 for a dot product.
    """
    meters = [WienerShareMeter(batch) for batch in batches]
    for meter in meters:
        observe_attention(model, meter.batch, meter)
    return torch.cat([distances for meter in meters for distances in meter.variation_distances]).mean().item()


def _predict_labels(model: PreTrainedModel, task: str, batch: Batch) -> Tensor | None:
    if task == "QuestionAnswering":
        output = model(**batch)
        return torch.cat([output.start_logits.argmax(-1), output.end_logits.argmax(-1)])
    if task not in ARGMAX_TASKS or (task.endswith("Classification") and model.config.num_labels < 2):
        return None
    logits = model(**batch, return_dict=False)[0]
    # ELECTRA's discriminator gives one logit per token.
    return (logits > 0 if task == "PreTraining" and logits.ndim == 2 else logits.argmax(-1)).flatten()


def measure_agreement(original: PreTrainedModel, converted: Any, batches: Sequence[Batch]) -> Agreement:
    """Compare the outputs of a converted model with those of the original.

    Args:
        original: The stock model.
        converted: The Wiener model that was converted from it.
        batches: Model inputs without padding.

    Returns:
        The agreement over all of `batches`.
    """
    cosines, matches = [], []
    with use_eval_mode(original), use_eval_mode(converted):
        for batch in (prepare_inputs(converted, batch) for batch in batches):
            outputs = [run_model(model.base_model, batch) for model in (original, converted)]
            cosines += [x.flatten() for x in compute_cosines([getattr(x, "last_hidden_state", x) for x in outputs])]
            original_labels, converted_labels = (
                _predict_labels(model, converted.task, batch) for model in (original, converted)
            )
            if original_labels is not None and converted_labels is not None:
                matches.append((original_labels == converted_labels).float())
    same_predictions = torch.cat(matches).mean().item() if matches else None
    return Agreement(torch.cat(cosines).mean().item(), measure_wiener_share(converted, batches), same_predictions)
