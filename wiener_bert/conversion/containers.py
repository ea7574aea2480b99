"""Models inside other modules, and models with adapters or quantized weights."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def check_plain_weights(model: nn.Module) -> None:
    """Raise a ValueError that says what to do if `model` has a PEFT adapter or quantized weights."""
    name = type(model).__name__
    if any(hasattr(module, "peft_config") for module in model.modules()):
        raise ValueError(
            f"This {name} has a PEFT adapter. Pass `model.merge_and_unload()` instead, or pass the base model and "
            "then load the adapter with `PeftModel.from_pretrained(result, adapter_directory)`."
        )
    if any(getattr(module, "hf_quantizer", None) for module in model.modules()):
        raise ValueError(
            f"This {name} is quantized. Pass the model without quantization, save the result, and load that with "
            "your `quantization_config`."
        )


def _iter_outermost_models(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _iter_outermost_models(child)


def replace_inner_models(module: nn.Module, transform: Callable[[PreTrainedModel], PreTrainedModel]) -> Any:
    """Return `transform(module)` for a Transformers model, and otherwise a copy with each inner one transformed."""
    if not isinstance(module, nn.Module) or not (models := dict.fromkeys(_iter_outermost_models(module))):
        raise ValueError(f"Expected a Transformers model, or a module that contains one; got {type(module).__name__}.")
    check_plain_weights(module)
    replacements: dict[int, Any] = {}
    for model in models:
        replacements[id(model)] = result = transform(model)
        replacements[id(model.config)] = result.config
    return copy.deepcopy(module, replacements)
