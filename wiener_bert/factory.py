"""Factory functions for a Wiener model with a task head, and for its tokenizer."""

import copy
import dataclasses
import logging
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from .attention.heads import Similarity
from .attention.module import WienerSelfAttention
from .conversion.converting import build_converted_model
from .conversion.pretrained import Checkpoint, UnsupportedModelError, load_complete_model, read_config, rebuild_model
from .models.accumulation import patch_gradient_accumulation
from .models.configuration import WienerConfig
from .models.families import FAMILIES, Family, get_family, get_position_offset
from .models.pretrained import build_from_weights, get_constructor_options
from .models.registry import get_config_class, get_stock_class_names, get_wiener_classes
from .models.resume_guard import reject_wiener_weights
from .utils.checks import check_choice, check_count

logger = logging.getLogger(__name__)

REFERENCE_SIZE = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 3072}
HEADS = ("SequenceClassification", "TokenClassification", "MaskedLM")


def make_bert_model(
    wiener_attention: type[nn.Module] | None = WienerSelfAttention,
    wiener_similarity: Similarity | None = None,
    num_labels: int | None = None,
    gamma: float | None = None,
    *,
    pretrained: Checkpoint | None = None,
    **config: Any,
) -> PreTrainedModel:
    """Build a sequence classifier with Wiener attention in every layer: a small untrained BERT, or from a checkpoint.

    Args:
        wiener_attention: The attention class. None gives the stock dot-product model, with the same initialization.
        wiener_similarity: A 1-D metric, or a callable that returns one distance per row. None selects the defaults.
        num_labels: The number of classes; 1 means regression. `id2label` also sets it. None keeps a pretrained
            classifier unchanged, and otherwise means 2.
        gamma: The width of the noise on queries and keys in training. None means 0.1 from scratch and 0 if converted.
        pretrained: The Hub name or directory of a Wiener model, or of a text model to convert.
        **config: Any field of the Wiener config. A larger `max_position_embeddings` extends a pretrained model.

    Returns:
        The sequence classifier.
    """
    head = "SequenceClassification"
    return make_model(head, wiener_attention, wiener_similarity, num_labels, gamma, pretrained=pretrained, **config)


def make_model(
    head: str,
    wiener_attention: type[nn.Module] | None = WienerSelfAttention,
    wiener_similarity: Similarity | None = None,
    num_labels: int | None = None,
    gamma: float | None = None,
    *,
    pretrained: Checkpoint | None = None,
    **config: Any,
) -> PreTrainedModel:
    """Build a model like `make_bert_model`, with a choice of task head.

    Args:
        head: `"SequenceClassification"`, `"TokenClassification"` or `"MaskedLM"`.
        wiener_attention: The attention class. None gives the stock dot-product model.
        wiener_similarity: A 1-D metric, or a callable that returns one distance per row. None selects the defaults.
        num_labels: The number of classes, as in `make_bert_model`.
        gamma: The width of the noise on queries and keys in training, as in `make_bert_model`.
        pretrained: The Hub name or directory of a Wiener model, or of a text model to convert.
        **config: Any field of the Wiener config.

    Returns:
        The model with that head.
    """
    check_choice("head", head, HEADS)
    num_labels = _resolve_num_labels(num_labels, config)
    is_wiener = wiener_attention is not None
    if not is_wiener and wiener_similarity is not None:
        raise ValueError("`wiener_attention=None` is dot-product attention, which takes no `wiener_similarity`.")
    custom = {"wiener_attention": wiener_attention, "wiener_similarity": wiener_similarity} if is_wiener else {}
    config |= {"wiener_gamma": gamma} if is_wiener and gamma is not None else {}
    saved_config = None if pretrained is None else read_config(pretrained)
    family = FAMILIES["bert"] if saved_config is None else get_family(saved_config.model_type)
    if f"AutoModelFor{head}" not in get_stock_class_names(family):
        raise UnsupportedModelError(f"{pretrained} is a {family.model_type!r} model, which has no {head} head.")
    _check_config_fields(get_config_class(family) if is_wiener else family.stock_config_class, config)

    if pretrained is None:
        model = _build_from_scratch(head, num_labels or 2, config, custom)
    else:
        model = _build_from_checkpoint(head, pretrained, saved_config, num_labels, config, custom)
    if not is_wiener:
        patch_gradient_accumulation(model, head)
        model.register_load_state_dict_pre_hook(reject_wiener_weights)
    return model


def _resolve_num_labels(num_labels: int | None, config: dict[str, Any]) -> int | None:
    if num_labels is not None:
        check_count("num_labels", num_labels)
    if (id2label := config.get("id2label")) is None:
        return num_labels
    if num_labels not in (None, len(id2label)):
        raise ValueError(f"`num_labels` is {num_labels}, but `id2label` has {len(id2label)} labels.")
    config.setdefault("label2id", {label: int(index) for index, label in id2label.items()})
    return len(id2label)


def _check_config_fields(config_class: Any, config: dict[str, Any]) -> None:
    known_fields = {field.name for field in dataclasses.fields(config_class)} | config_class.attribute_map.keys()
    if unknown := sorted(config.keys() - known_fields - {"output_attentions", "attn_implementation"}):
        raise ValueError(f"{config_class.__name__} has no field {', '.join(map(repr, unknown))}.")


def _get_model_class(family: Family, auto_class_name: str) -> Any:
    return get_wiener_classes(family)[f"Wiener{get_stock_class_names(family)[auto_class_name]}"]


def _build_from_scratch(head: str, num_labels: int, fields: dict[str, Any], custom: dict[str, Any]) -> PreTrainedModel:
    family, fields = FAMILIES["bert"], REFERENCE_SIZE | fields | {"num_labels": num_labels}
    wiener_model = _get_model_class(family, f"AutoModelFor{head}")(get_config_class(family)(**fields), **custom)
    # The baseline takes the weights of the Wiener model, so that a seed gives both the same initialization.
    return (
        wiener_model
        if custom
        else rebuild_model(wiener_model.stock_class, family.stock_config_class(**fields), wiener_model)
    )


def _build_from_checkpoint(
    head: str,
    name: Checkpoint,
    saved_config: Any,
    num_labels: int | None,
    fields: dict[str, Any],
    custom: dict[str, Any],
) -> PreTrainedModel:
    if not isinstance(saved_config, WienerConfig):
        settings = {field: fields.pop(field) for field in list(fields) if field.startswith("wiener_")}
        stock = _load_with_head(head, name, saved_config, num_labels, fields, {})
        return build_converted_model(stock, custom=custom, **settings) if custom else stock
    if not custom:
        raise UnsupportedModelError(f"{name} is a Wiener model, whose weights are invalid for dot-product attention.")
    model = _load_with_head(head, name, saved_config, num_labels, fields, custom)
    overridable_fields = [
        field for field in vars(model.config) if field.startswith(("wiener_", "max_position", "n_positions"))
    ]
    if any(getattr(model.config, field) != getattr(saved_config, field) for field in overridable_fields):
        # Clear `name_or_path`: an adapter would record it as its base model, and reload with the checkpoint's
        # attention.
        model.name_or_path = model.config.name_or_path = ""
    return model


def _load_with_head(
    head: str,
    name: Checkpoint,
    saved_config: Any,
    num_labels: int | None,
    fields: dict[str, Any],
    custom: dict[str, Any],
) -> PreTrainedModel:
    """Load the checkpoint's base model, with its saved head if that is compatible, and otherwise with a new one."""
    family = get_family(saved_config.model_type)
    base_class, model_class = _get_model_class(family, "AutoModel"), _get_model_class(family, f"AutoModelFor{head}")
    if not isinstance(saved_config, WienerConfig):
        base_class, model_class = base_class.stock_class, model_class.stock_class
    saved_count = getattr(saved_config, "max_position_embeddings", None)
    if (position_count := fields.pop("max_position_embeddings", saved_count)) != saved_count:
        check_count("max_position_embeddings", position_count, at_least=get_position_offset(saved_config) + 1)
        if family.kind == "derived":
            raise ValueError(f"`max_position_embeddings` cannot be changed for a {family.model_type!r} model.")
    architecture = "".join(saved_config.architectures or [])
    # Sequence, token and multiple-choice heads have the same weight names, so one would load as another.
    has_other_head = architecture.endswith(("Classification", "MultipleChoice")) and not architecture.endswith(head)

    if head == "MaskedLM" or (num_labels in (None, saved_config.num_labels) and not has_other_head):
        model, _ = load_complete_model(model_class, name, **fields, **custom)
    else:
        if architecture.endswith(head):
            logger.warning(
                f"{name} has a classifier with {saved_config.num_labels} outputs, and gets an untrained one with "
                f"{num_labels}. To keep it, omit `num_labels`."
            )
        label_config = PreTrainedConfig(num_labels=num_labels or 2)
        new_head_fields = {"id2label": label_config.id2label, "label2id": label_config.label2id, "problem_type": None}
        base, _ = load_complete_model(base_class, name, **new_head_fields | fields, **custom)
        model = model_class(copy.deepcopy(base.config), **custom).eval()
        # `model.to` would also round the rotary frequency buffers, so cast only the parameters.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(base.dtype)
        has_pooler = get_constructor_options(model.base_model).get("add_pooling_layer", False)
        weights = {key: x for key, x in base.state_dict().items() if has_pooler or not key.startswith("pooler.")}
        model.base_model.load_state_dict(weights)
    return _resize_positions(model, position_count, custom)


def _resize_positions(model: PreTrainedModel, position_count: int | None, custom: dict[str, Any]) -> PreTrainedModel:
    """Build a new model with `position_count` positions. New position embeddings repeat the trained ones."""
    config, weights = copy.deepcopy(model.config), model.state_dict(keep_vars=True)
    trained_count, offset = getattr(config, "max_position_embeddings", None), get_position_offset(config)
    if position_count is None or trained_count is None or position_count == trained_count:
        return build_from_weights(model, type(model), config, weights, **custom)
    config.max_position_embeddings = position_count
    for name, table in weights.items():
        if name.endswith(("position_embeddings.weight", "wpe.weight")):
            indices = torch.arange(position_count, device=table.device)
            weights[name] = table.detach()[
                indices.where(indices < trained_count, (indices - offset) % (trained_count - offset) + offset)
            ]
    return build_from_weights(model, type(model), config, weights, **custom)


def make_bert_tokenizer(name: Checkpoint = "google-bert/bert-base-uncased") -> PreTrainedTokenizerBase:
    """Load a tokenizer.

    Args:
        name: A Hub name or a local directory. The default matches the vocabulary of the reference size, and of few
            other models.

    Returns:
        The tokenizer.
    """
    return AutoTokenizer.from_pretrained(name)
