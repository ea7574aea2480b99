"""Load complete checkpoints of the supported families, and reject other models."""

import copy
import os
from typing import Any

from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ..attention.heads import GAINS
from ..models.configuration import WienerConfig
from ..models.families import get_family
from ..models.pretrained import build_from_weights
from ..models.registry import get_stock_class_names, get_wiener_classes
from ..saving.checksums import verify_checksums
from ..utils.internals import copy_gradient_checkpointing

Checkpoint = str | os.PathLike[str]


class UnsupportedModelError(ValueError):
    """The checkpoint was read successfully, but does not support the requested operation."""


def read_config(name: Checkpoint) -> PreTrainedConfig:
    """Read the config of a stock or Wiener model. An unsupported family raises `UnsupportedModelError`.

    Args:
        name: A Hub name or a local directory.

    Returns:
        The config.
    """
    fields = PreTrainedConfig.get_config_dict(name)[0]
    try:
        get_family(fields.get("model_type"))
    except ValueError as error:
        raise UnsupportedModelError(f"{name}: {error}" if fields else f"{name} contains no config.json.") from error
    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_complete_model(model_class: Any, name: Checkpoint, **arguments: Any) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Load a model. Missing weights raise `UnsupportedModelError`, except for a head, a pooler or a mask token.

    Args:
        model_class: The class whose `from_pretrained` is called.
        name: A Hub name or a local directory.
        **arguments: Further arguments of `from_pretrained`.

    Returns:
        The model and its loading info.
    """
    model, loading_info = model_class.from_pretrained(name, output_loading_info=True, **arguments)
    if not isinstance(model.config, WienerConfig):  # A Wiener model verifies its checksums in `from_pretrained`.
        verify_checksums(name, **arguments)
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    missing = sorted(key for key in loading_info["missing_keys"] if key.startswith(prefix))
    if missing := [
        key for key in missing if "pooler." not in key and not key.endswith(("mask_token", "masked_spec_embed"))
    ]:
        raise UnsupportedModelError(f"{name} lacks {len(missing)} weights of this model, such as {missing[0]}.")
    return model, loading_info


def load_stock_model(name: Checkpoint) -> PreTrainedModel:
    """Load a stock checkpoint with the head that it was saved with.

    Args:
        name: A Hub name or a local directory.

    Returns:
        The dot-product model.
    """
    config = read_config(name)
    if isinstance(config, WienerConfig):
        raise UnsupportedModelError(f"{name} has Wiener attention already.")
    if getattr(config, "quantization_config", None):
        raise UnsupportedModelError(f"{name} is quantized. Convert the checkpoint without quantization.")
    family = get_family(config.model_type)
    classes = {stock.__name__: stock for stock in family.list_stock_classes()}
    architecture = (config.architectures or [get_stock_class_names(family).get("AutoModel")])[0]
    if architecture not in classes:
        raise UnsupportedModelError(
            f"{name} is a {architecture}, whose head would be lost. Convertible classes: {', '.join(classes)}."
        )
    model, loading_info = load_complete_model(classes[architecture], name)
    # Google's checkpoints declare `BertForMaskedLM`, but also contain a pooler and the next-sentence head.
    if architecture == "BertForMaskedLM" and "cls.seq_relationship.weight" in loading_info["unexpected_keys"]:
        return load_complete_model(classes["BertForPreTraining"], name)[0]
    return model


def load_wiener_model(name: Checkpoint, **arguments: Any) -> Any:
    """Load a Wiener checkpoint with the head that it was saved with.

    Args:
        name: A Hub name or a local directory.
        **arguments: Further arguments of `from_pretrained`.
    """
    config = read_config(name)
    if not isinstance(config, WienerConfig):
        raise UnsupportedModelError(f"{name} is not a Wiener model. Run `wiener-bert convert` on it first.")
    architecture = (config.architectures or [""])[0]
    if (model_class := get_wiener_classes(config.family).get(architecture)) is None:
        raise UnsupportedModelError(f"{name} is a {architecture}, whose head would be lost. Load it in Python.")
    return load_complete_model(model_class, name, **arguments)[0]


def rebuild_model(model_class: type, config: Any, source: PreTrainedModel, **custom: Any) -> PreTrainedModel:
    """Build a new model with a copy of the weights of `source`, but without its loading metadata.

    Args:
        model_class: The class of the new model.
        config: The config of the new model.
        source: The model that provides the weights and their `requires_grad` flags.
        **custom: The custom callables for the constructor.

    Returns:
        The new model.
    """
    weights = copy.deepcopy(source.state_dict(keep_vars=True))  # A single `deepcopy` preserves weight tying.
    model = build_from_weights(source, model_class, config, weights, **custom)
    if mismatched_keys := sorted(
        name for name in weights.keys() ^ model.state_dict().keys() if not name.endswith((*GAINS, "log_gains"))
    ):
        raise ValueError(
            f"This {type(source).__name__} differs from the stock one in {', '.join(mismatched_keys[:3])}."
        )
    trainable = {name: parameter.requires_grad for name, parameter in source.named_parameters()}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trainable.get(name, True))
    copy_gradient_checkpointing(source, model)
    return model
