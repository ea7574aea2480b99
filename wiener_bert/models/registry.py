"""Derive the Wiener config and model classes of each family, and register them with Transformers and PEFT.

Each stock class gets a subclass with the prefix `Wiener`, such as `WienerRobertaForMaskedLM`.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.models.bert.modeling_bert import BertLayer, BertSelfAttention
from transformers.utils import ModelOutput
from transformers.utils.output_capturing import OutputRecorder

from ..utils.internals import get_auto_class_table
from .accumulation import TOKEN_TASKS
from .adapters import register_peft_targets
from .base_models import run_base_model_forward
from .calls import Arguments, StockForward
from .configuration import WienerConfig
from .discovery import computes_shared_loss
from .families import ALL_FAMILIES, Family, get_family, registered_families
from .pretrained import WienerModelBase, WienerPreTrainedModel
from .resume_guard import register_guard_conversion
from .task_heads import run_task_model_forward

# The name of the module in a checkpoint that holds this code.
BUNDLE_NAME = "modeling_wiener_bert"
# A class that several Auto classes return has the task of the first one.
PRIMARY_AUTO_NAMES = ("AutoModel", "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForSeq2SeqLM")
AUTO_NAMES = sorted(
    (name for name in modeling_auto.__all__ if name.startswith(("AutoModel", "AutoBackbone"))),
    key=lambda name: (*PRIMARY_AUTO_NAMES, name).index(name),
)
# One class implements both self-attention and cross-attention in BERT, so the recorders select by module name.
BERT_RECORDERS = {
    "hidden_states": BertLayer,
    "attentions": OutputRecorder(BertSelfAttention, index=1, layer_name=".attention"),
    "cross_attentions": OutputRecorder(BertSelfAttention, index=1, layer_name=".crossattention"),
}


def get_stock_class_names(family: Family) -> dict[str, str]:
    """Return the name of the stock class for each Auto class that supports `family`."""
    class_names, results = [each.__name__ for each in family.list_stock_classes()], {}
    for auto in AUTO_NAMES:
        names = get_auto_class_table(getattr(transformers, auto)).get(family.model_type, ())
        candidates = [name for name in ([names] if isinstance(names, str) else names) if name in class_names]
        # User-defined classes are not in the Auto mappings, so match them by their name suffix.
        candidates += [
            name
            for name in class_names
            if family.model_classes and name.endswith(auto.removeprefix("AutoModel") or "Model")
        ]
        if candidates:
            results[auto] = candidates[0]
    return results


@functools.cache
def get_config_class(family: Family) -> Any:
    """Return the Wiener config class of `family`."""
    name = f"Wiener{family.prefix}Config"
    auto_classes = {auto: f"{BUNDLE_NAME}.Wiener{stock}" for auto, stock in get_stock_class_names(family).items()}
    attributes = {
        "__module__": __name__,
        "__doc__": WienerConfig.__doc__,
        "family": family,
        "model_type": family.wiener_type,
        "auto_classes": {"AutoConfig": f"{BUNDLE_NAME}.{name}", **auto_classes},
    }
    return type(name, (WienerConfig, family.stock_config_class), attributes)


def _wrap_forward(
    stock_forward: StockForward, run: Callable[[Any, StockForward, Arguments], ModelOutput]
) -> Callable[..., Any]:
    """Return a `forward` that calls `run`. It has the stock signature, which Trainer and the exporters inspect."""
    parameters = list(inspect.signature(stock_forward).parameters.values())[1:]
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

    @functools.wraps(stock_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names) or any(name in kwargs for name in names[: len(args)]):
            raise TypeError(f"{type(self).__name__} takes each of these once, in this order: {', '.join(names)}.")
        arguments = {name: value for name, value in zip(names, args, strict=False)} | kwargs  # noqa: C416
        return_dict = self.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
        output = run(self, stock_forward, arguments | {"return_dict": True})
        return output if return_dict else output.to_tuple()

    # accelerate's `unwrap_model` follows `__wrapped__`, and would install the stock `forward`.
    del forward.__wrapped__
    forward.__signature__ = inspect.signature(stock_forward)  # type: ignore[attr-defined]
    return forward


def _get_class_attributes(stock: Any, auto: str, family: Family) -> dict[str, Any]:
    is_base_model = auto in ("AutoModel", "AutoBackbone")
    task = "" if is_base_model else auto.removeprefix("AutoModelFor")
    attributes = {"__doc__": f"`{stock.__name__}` with Wiener attention.", "stock_class": stock, "task": task}
    # These heads divide their loss by `num_items_in_batch`. Trainer divides other losses by the batch count.
    if family.kind == "derived":
        divides_loss = task in ("CausalLM", "ImageTextToText") and computes_shared_loss(stock)
        return attributes | {"accepts_loss_kwargs": getattr(stock, "accepts_loss_kwargs", True) and divides_loss}
    return attributes | {
        "accepts_loss_kwargs": task in (*TOKEN_TASKS, "CausalLM"),
        "forward": _wrap_forward(stock.forward, run_base_model_forward if is_base_model else run_task_model_forward),
    }


@functools.cache
def get_wiener_classes(family: Family) -> dict[str, Any]:
    """Return the Wiener model classes of `family` by name, including `Wiener…PreTrainedModel` for custom heads.

    The first call registers them with the Auto classes, the checkpoint loader and PEFT.
    """
    shared = {"__module__": __name__, "config_class": get_config_class(family), "source_file": __file__}
    shared |= {"_can_record_outputs": BERT_RECORDERS} if family.model_type == "bert" else {}
    stock_base = getattr(family.import_stock_module(), f"{family.prefix}PreTrainedModel", PreTrainedModel)
    base_name, stock_names = f"Wiener{family.prefix}PreTrainedModel", get_stock_class_names(family)
    classes: dict[str, Any] = {base_name: type(base_name, (WienerPreTrainedModel, stock_base), shared)}
    for stock in family.list_stock_classes():
        auto = next((auto for auto, name in stock_names.items() if name == stock.__name__), "Other")
        bases = WienerModelBase, *([classes[base_name]] if issubclass(stock, stock_base) else []), stock
        name = f"Wiener{stock.__name__}"
        classes[name] = type(name, bases, shared | _get_class_attributes(stock, auto, family))
    for model_class in classes.values():
        model_class.base_class = classes.get(f"Wiener{stock_names.get('AutoModel')}")
    for auto, name in stock_names.items():
        getattr(transformers, auto).register(get_config_class(family), classes[f"Wiener{name}"])
    # The speech recognition pipeline calls `generate` only for the class names in this mapping.
    if name := stock_names.get("AutoModelForSpeechSeq2Seq", ""):
        get_auto_class_table(transformers.AutoModelForSpeechSeq2Seq)[family.wiener_type] = f"Wiener{name}"
    register_guard_conversion(family)
    register_peft_targets(family)
    return classes


def get_wiener_class(stock_class: type, family: Family) -> Any:
    """Return the Wiener subclass of `stock_class`, or None if that is not a stock class of `family`."""
    model_class = get_wiener_classes(family).get(f"Wiener{stock_class.__name__}")
    return model_class if getattr(model_class, "stock_class", None) is stock_class else None


def _iter_possible_families(stock_name: str) -> Iterator[Family]:
    yield from (x for x in (*registered_families.values(), *ALL_FAMILIES) if stock_name.startswith(x.prefix))
    stock_class = getattr(transformers, stock_name, None)
    if model_type := getattr(getattr(stock_class, "config_class", stock_class), "model_type", None):
        with contextlib.suppress(ValueError):
            yield get_family(model_type)


def __getattr__(name: str) -> Any:
    """Resolve a class name, as pickle and `trust_remote_code=True` do."""
    for family in _iter_possible_families(name.removeprefix("Wiener")) if name.startswith("Wiener") else ():
        classes = get_wiener_classes(family) | {get_config_class(family).__name__: get_config_class(family)}
        if name in classes:
            return classes[name]
    raise AttributeError(f"There is no Wiener class {name!r}.")
