"""Inject Wiener heads into a newly built stock model."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.models.bert.modeling_bert import BertAttention

from ..attention.caching import cache_key_features
from ..attention.heads import Similarity, WienerHeads, WienerHeadsMixin, get_heads
from ..utils.noise import Dropout
from .custom import build_layer_similarity
from .discovery import calls_attention_interface, find_unsupported_keywords, infer_head_shape
from .families import Family
from .mpnet import MPNetEncoderAdapter


def find_attention_modules(model: nn.Module, family: Family) -> list[Any]:
    """Return the modules that project queries, keys and values and then attend, in execution order."""
    # Select by the parent class, because users may assign any module to `BertAttention.self`.
    if family.model_type == "bert":
        return [module.self for module in model.modules() if isinstance(module, BertAttention)]
    if not family.attention_classes:
        return [module for module in model.modules() if calls_attention_interface(module)]
    return [module for module in model.modules() if type(module).__name__ in family.attention_classes]


def _reject_save(*_: Any, **__: Any) -> None:
    raise ValueError("This part of a Wiener model would be saved as a dot-product model. Save the whole model.")


def _inject_into_derived_model(model: Any, similarity: Similarity | None) -> None:
    config, family = model.config, model.config.family
    if not (attentions := find_attention_modules(model, family)):
        raise ValueError(f"No module of {model.stock_class.__name__} calls Transformers' attention interface.")
    for attention in (each for each in attentions if not hasattr(each, "wiener")):
        shape = (family.get_head_shape or infer_head_shape)(attention)
        attention.wiener = heads = WienerHeads(
            config, build_layer_similarity(similarity, config), config.wiener_gamma, shape
        )
        heads.shifts_phases = False  # In a derived family, the rotary embeddings apply the phase shifts.
        heads.caches_features = bool(config.wiener_cache_features)
        heads.unsupported_keywords = find_unsupported_keywords(attention)
        attention.register_forward_pre_hook(cache_key_features, with_kwargs=True)
    for part in model.modules():
        if (
            isinstance(part, PreTrainedModel)
            and not hasattr(part, "stock_class")
            and find_attention_modules(part, family)
        ):
            part.save_pretrained = _reject_save  # type: ignore[method-assign]


def inject_attention(model: Any, attention_class: type[nn.Module], similarity: Similarity | None) -> None:
    """Give every attention module of `model` Wiener heads.

    Args:
        model: A base model with stock layers and a Wiener `config`.
        attention_class: The class that replaces BERT's attention modules. Other families get a child module instead.
        similarity: A metric or callable that overrides `config.wiener_metric`.
    """
    config, family = model.config, model.config.family
    if family.model_type == "bert":
        for index, layer in enumerate(model.encoder.layer):
            for block in (child for child in layer.children() if isinstance(child, BertAttention)):
                block.self = attention_class(config, build_layer_similarity(similarity, config), config.wiener_gamma)
                block.self.layer_idx, block.self.is_declared_in_config = index, True
    elif family.kind == "derived":
        _inject_into_derived_model(model, similarity)
        return
    else:
        if family.model_type == "mpnet":
            model.encoder = MPNetEncoderAdapter(model.encoder)
        for attention in find_attention_modules(model, family):
            if not hasattr(attention, family.projections[-1]):
                # Checkpoints with the older weight names would not load in later releases.
                raise ValueError(
                    f"{type(attention).__name__} has no `{family.projections[-1]}` in this release of Transformers. "
                    "Upgrade Transformers."
                )
            attention.wiener = WienerHeads(config, build_layer_similarity(similarity, config), config.wiener_gamma)
    cross_attentions = {module for name, module in model.named_modules() if "crossattention" in name}
    for index, attention in enumerate(find_attention_modules(model, family)):
        if not isinstance(heads := get_heads(attention), WienerHeadsMixin):
            continue
        heads.module_index, heads.caches_features = index, config.wiener_cache_features is not False
        heads.shifts_phases &= family.positions != "rotary" and attention not in cross_attentions
        if getattr(attention, "is_causal", False):
            attention.register_forward_pre_hook(cache_key_features, with_kwargs=True)


def replace_dropout_modules(model: nn.Module) -> None:
    """Replace each `nn.Dropout` with the subclass that is faster on a CPU."""
    for parent in model.modules():
        for name, child in list(parent.named_children()):
            if type(child) is nn.Dropout:
                setattr(parent, name, Dropout(child.p))
