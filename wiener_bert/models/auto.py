"""Register Wiener models and user-defined families with the Auto classes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedModel

from ..utils.internals import add_config_resolver
from .families import FAMILIES, WIENER_PREFIX, Family, define_family, get_family, registered_families
from .registry import get_config_class, get_wiener_classes


def _register_classes(family: Family) -> None:
    get_wiener_classes(family)
    AutoConfig.register(family.wiener_type, get_config_class(family))


def _register_model_type(model_type: Any) -> bool:
    if not isinstance(model_type, str) or not model_type.startswith(WIENER_PREFIX):
        return False
    try:
        family = get_family(model_type)
    except ValueError:
        return False
    _register_classes(family)
    return family.wiener_type == model_type


def register_auto_classes() -> None:
    """Register the built-in families now, and derived ones lazily, because importing all of them takes a minute."""
    add_config_resolver(_register_model_type)
    for family in FAMILIES.values():
        _register_classes(family)


def register_family(
    *model_classes: type[PreTrainedModel],
    make_inputs: Callable[[Any], dict[str, Tensor]] | None = None,
    get_head_shape: Callable[[nn.Module], tuple[int, int]] | None = None,
) -> None:
    """Support an architecture that automatic conversion cannot handle. It must call Transformers' attention interface.

    Call this in every process that converts or loads such a model.

    Args:
        *model_classes: The stock classes, which share one `config_class` with a `model_type`. Names that end in
            `Model`, `ForCausalLM` and so on are registered with the corresponding Auto class.
        make_inputs: Maps a stock model to keyword arguments of its `forward`, on which a conversion is calibrated and
            checked. None selects synthetic tokens, images or audio.
        get_head_shape: Maps an attention module to the count and the size of its query heads. None reads attributes
            such as `num_heads` and `head_dim`.
    """
    config_classes = {getattr(each, "config_class", None) for each in model_classes}
    if len(config_classes) != 1 or not getattr(config_class := config_classes.pop(), "model_type", None):
        raise ValueError(f"`model_classes` must share one `config_class` with a `model_type`; got {model_classes}.")
    options = {"model_classes": model_classes, "make_inputs": make_inputs, "get_head_shape": get_head_shape}
    if (family := define_family(config_class, **options)).model_type in FAMILIES:
        raise ValueError(f"The model type {family.model_type!r} is built in. Give your config its own `model_type`.")
    registered_families[family.model_type] = family
    _register_classes(family)
