"""Decide whether a model consists only of modules whose results are unaffected by unpadding.

Packing concatenates all texts into one row, and pruning drops tokens. Both are safe only if each module has a known
type, its stock position, unpatched methods and no hooks. Any other model runs on the padded batch.
"""

import functools
import inspect
import itertools
import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch import nn

from ..attention.heads import WienerHeads, is_exact_metric_type
from ..attention.module import WienerSelfAttention
from ..utils.internals import get_children, has_global_hooks, has_user_hooks, list_descendants
from ..utils.noise import Dropout
from .families import is_text_encoder

# Maps each composite module class to its child classes by name. None matches any token-wise module.
ModuleStructure: TypeAlias = dict[type, dict[str, type | None]]

TOKEN_WISE_CLASSES = {
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, Dropout),
    *(nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU),
    *(nn.Sequential, nn.ModuleDict, nn.ParameterDict),
}
# PEFT is optional, so its classes are listed by name. These wrappers hold a module and its trainable copies.
WRAPPER_CLASS_NAMES = ("peft.utils.other.ModulesToSaveWrapper", "torch.nn.modules.container.ModuleDict")
# Layers that quantize activations are absent: their scales depend on the other tokens, padding included.
TOKEN_WISE_CLASS_NAMES = (
    *WRAPPER_CLASS_NAMES,
    "peft.tuners.lora.layer.Linear",
    "peft.tuners.lora.layer.Embedding",
    "peft.tuners.lora.dora.DoraLinearLayer",
    "peft.tuners.lora.bnb.Linear4bit",
    "peft.tuners.adalora.layer.SVDLinear",
    "peft.tuners.ia3.layer.Linear",
    "peft.tuners.loha.layer.Linear",
    "peft.tuners.lokr.layer.Linear",
    "peft.tuners.vera.layer.Linear",
    "peft.tuners._buffer_dict.BufferDict",
    "bitsandbytes.nn.modules.Linear4bit",
)
# The methods that run during the forward pass of a stock module.
FORWARD_METHOD_NAMES = ("forward", "feed_forward_chunk", "ff_chunk")
# Transformers wraps some methods with a decorator from `kernels`.
ALLOWLISTED_PACKAGES = ("torch", "transformers", "kernels", "peft", "bitsandbytes", __name__.partition(".")[0])
# Instances of these classes are token-wise only with certain settings.
CONFIGURABLE_CLASSES = {nn.LayerNorm, WienerHeads, WienerSelfAttention}

# Caches the signatures of the module trees that match their stock structure.
_matching_signatures: set[tuple[Any, ...]] = set()


def _get_qualified_name(module_class: type) -> str:
    return f"{module_class.__module__}.{module_class.__name__}"


def _is_token_wise(module_class: type) -> bool:
    return (
        module_class in TOKEN_WISE_CLASSES
        or module_class.__module__ == "transformers.activations"
        or _get_qualified_name(module_class) in TOKEN_WISE_CLASS_NAMES
    )


@functools.lru_cache(maxsize=256)
def _is_library_function(function: Any) -> bool:
    """Return whether a function and all of its wrappers are defined in `ALLOWLISTED_PACKAGES`.

    It reads `__globals__`, because `functools.wraps` copies `__module__` to a monkeypatch.
    """
    if (
        not inspect.isfunction(function)
        or function.__globals__["__name__"].partition(".")[0] not in ALLOWLISTED_PACKAGES
    ):
        return False
    return not hasattr(function, "__wrapped__") or _is_library_function(function.__wrapped__)


def _has_library_methods(module_class: type) -> bool:
    methods = (getattr(module_class, name, None) for name in FORWARD_METHOD_NAMES)
    return all(method is None or _is_library_function(method) for method in methods)


def record_structure(model: nn.Module) -> ModuleStructure:
    """Return the structure of a newly built `model`. A `ModuleList` has one entry, named "", for all of its items."""
    return {
        type(module): {
            "" if type(module) is nn.ModuleList else name: None if _is_token_wise(type(child)) else type(child)
            for name, child in get_children(module).items()
        }
        for module in model.modules()
        if not _is_token_wise(type(module))
    }


def _matches_structure(module: Any, expected_class: type | None, structure: ModuleStructure, is_head: bool) -> bool:
    if module is None:  # An optional child, such as the pooler, may be None.
        return True
    module_class, children = type(module), get_children(module)
    # `run_post_norm_layers` needs the stock paths, so only a composite module of the head may be wrapped.
    is_wrapper = is_head and _get_qualified_name(module_class) in WRAPPER_CLASS_NAMES
    if expected_class is None or is_wrapper:
        return _is_token_wise(module_class) and all(
            _matches_structure(child, expected_class, structure, is_head) for child in children.values()
        )
    if module_class is not expected_class:
        return False
    expected = structure[module_class]
    expected = dict.fromkeys(children, expected.get("")) if module_class is nn.ModuleList else expected
    return children.keys() == expected.keys() and all(
        _matches_structure(child, expected[name], structure, is_head) for name, child in children.items()
    )


def _has_stock_structure(model: Any, names: Iterable[str], signature: tuple[Any, ...]) -> bool:
    if signature not in _matching_signatures:
        structure, children = model.stock_structure, get_children(model)
        for name in names:
            is_head = bool(model.task) and name != model.base_model_prefix
            if not _matches_structure(children[name], structure[type(model)][name], structure, is_head):
                return False
        _matching_signatures.add(signature)
    return True


def _is_observable(module: Any) -> bool:
    """Return whether an instance of `CONFIGURABLE_CLASSES` has settings that could expose unpadding."""
    if type(module) is nn.LayerNorm:
        return len(module.normalized_shape) > 1
    metric = get_children(module).get("similarity_function")
    return not is_exact_metric_type(metric) or bool(metric.store_filters) or module.observer is not None


@torch.compiler.assume_constant_result
def is_allowlisted(model: Any) -> bool:
    """Return whether every module that the stock `forward` of `model` calls is on the allowlist.

    Hooks on `model` itself, and a subclass of a task model, see only inputs and outputs, so they are allowed. This
    runs on every forward pass, so it uses built-in iterators in place of Python loops where it can.
    """
    children, expected = get_children(model), model.stock_structure.get(type(model))
    if expected is None or not expected.keys() <= children.keys() or has_global_hooks():
        return False
    if not model.task and (type(model) is not model.base_class or len(children) != len(expected)):
        return False
    modules, child_names = list_descendants([children[name] for name in expected])
    classes = tuple(map(type, modules))
    # The classes and the child names, in breadth-first order, determine the module tree.
    if not _has_stock_structure(model, expected, (type(model), *expected, classes, child_names)):
        return False
    attributes = list(map(vars, modules))
    return not (
        has_user_hooks(attributes)
        or any(any(map(operator.contains, attributes, itertools.repeat(name))) for name in FORWARD_METHOD_NAMES)
        or (is_text_encoder(model.config) and any(map(dict.get, attributes, itertools.repeat("is_causal"))))
        or any(map(_is_observable, itertools.compress(modules, map(CONFIGURABLE_CLASSES.__contains__, classes))))
        or not all(map(_has_library_methods, set(classes)))
    )
