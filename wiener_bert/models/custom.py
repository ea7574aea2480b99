"""Custom similarities, penalties and attention classes. A checkpoint records their names, but not their code."""

import copy
from typing import Any, NamedTuple

import torch
from torch import nn

from ..attention.heads import Similarity, WienerHeads, get_distance_scale, is_exact_metric_type
from ..attention.module import WienerSelfAttention
from ..metric.similarity import WienerSimilarityMetric
from ..utils.internals import mark_initialized
from .configuration import WienerConfig

# Maps each role to the name of the argument that passes its custom callable.
CUSTOM_ARGUMENTS = {"attention": "wiener_attention", "similarity": "wiener_similarity", "penalty": "wiener_similarity"}


class AttentionDescription(NamedTuple):
    options: dict[str, Any] | None
    """The JSON-serializable options of the metric, if it is a plain `WienerSimilarityMetric`."""
    custom: dict[str, str]
    """The names of the custom callables, by role."""


def _describe_attention(attention_class: type, similarity: Any) -> AttentionDescription:
    options, custom = None, {}
    if attention_class not in (WienerSelfAttention, WienerHeads):
        custom["attention"] = attention_class
    if is_exact_metric_type(similarity):
        options = dict(vars(similarity.get_options()))
        if callable(options["penalty_function"]):
            custom["penalty"], options["penalty_function"] = options["penalty_function"], None
    elif similarity is not None:
        custom["similarity"] = similarity
    names = {role: getattr(function, "__name__", type(function).__name__) for role, function in custom.items()}
    return AttentionDescription(options, names)


def record_custom_callables(config: WienerConfig, attention_class: type, similarity: Any) -> WienerConfig:
    """Return `config`, or a copy that records the custom callables. Raise if a recorded callable is not passed."""
    options, custom = _describe_attention(attention_class, similarity)
    if "attention" in custom and config.family.model_type != "bert":
        raise ValueError(f"Only BERT takes a `wiener_attention` class; got model type {config.family.model_type!r}.")
    for role, name in config.wiener_custom.items():
        if custom.get(role) != name:
            raise ValueError(
                f"This model uses a custom {role}, `{name}`, whose code is not in the checkpoint. Pass it with "
                f"`from_pretrained(..., {CUSTOM_ARGUMENTS[role]}=...)`. If it has been renamed, also pass "
                "`wiener_custom={}`."
            )
    if config.wiener_custom and options not in (None, config.wiener_metric):
        raise ValueError(f"`wiener_similarity` must have the options that were saved: {config.wiener_metric}.")
    if options or custom:
        config = copy.deepcopy(config)  # Another model may share the config.
        config.wiener_custom, config.wiener_metric = custom, options or config.wiener_metric
        is_stock_module = isinstance(attention_class, type) and issubclass(attention_class, WienerSelfAttention)
        if similarity is not None or not is_stock_module:
            config.apply_defaults(similarity.get_options() if options and is_stock_module else None)
    config.check_settings()
    return config


def matches_config(heads: Any, config: WienerConfig) -> bool:
    """Return whether `config` describes the current state of `heads`."""
    options, custom = _describe_attention(type(heads), getattr(heads, "similarity_function", None))
    if "attention" in custom:  # The settings of a custom attention class cannot be compared with `config`.
        return custom["attention"] == config.wiener_custom.get("attention")
    has_same_metric = options in (None, config.wiener_metric) and custom == config.wiener_custom
    actual = heads.scaling, heads.has_carrier, heads.has_qk_norm, heads.has_relative_positions
    expected = (
        get_distance_scale(config, heads.head_size),
        config.wiener_carrier,
        config.wiener_qk_norm,
        config.wiener_relative_positions,
    )
    return has_same_metric and actual == expected


def build_layer_similarity(similarity: Similarity | None, config: WienerConfig) -> Similarity:
    """Return the similarity for one layer. A module is copied, because it may hold parameters or stored filters."""
    if similarity is None:
        return WienerSimilarityMetric(**config.wiener_metric)
    if isinstance(similarity, nn.Module):
        similarity = copy.deepcopy(similarity)
        mark_initialized(similarity)
    return similarity


@torch.no_grad()
def restore_nonpersistent_buffers(loaded: nn.Module, reference: nn.Module) -> None:
    """Copy non-persistent buffers from `reference`. Transformers leaves them uninitialized in unknown classes."""
    persistent_names = reference.state_dict().keys()
    for name, buffer in reference.named_buffers():
        if name not in persistent_names:
            loaded.get_buffer(name).copy_(buffer)
