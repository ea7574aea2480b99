"""Call the stock `forward` of a model with named arguments, and with some of its submodules substituted."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor
from transformers.utils import ModelOutput

# The keyword arguments of a `forward` call.
Arguments: TypeAlias = dict[str, Any]
StockForward: TypeAlias = Callable[..., ModelOutput]

# The inputs with the leading dimensions `(batch, length)`.
TOKEN_ARGUMENTS = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")


class ModelProxy:
    """A proxy for `self` in a stock `forward`, which overrides attributes without modifying the model."""

    def __init__(self, model: Any, /, **overrides: Any) -> None:
        self.proxied_model = model
        for name, value in overrides.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.proxied_model, name)


def get_tokens(arguments: Arguments) -> Tensor | None:
    """Return `input_ids` or `inputs_embeds`, whichever is given."""
    return arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]


def get_option(model: Any, arguments: Arguments, name: str) -> Any:
    """Return the argument `name`, which defaults to the config field of that name."""
    return getattr(model.config, name, None) if arguments.get(name) is None else arguments[name]
