"""Revert a converted model to the stock model."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..models.pretrained import WienerPreTrainedModel
from .containers import check_plain_weights, replace_inner_models
from .converting import get_min_cosine
from .inputs import Batch
from .pretrained import rebuild_model
from .probes import Probe, find_probes, measure_min_cosine


def build_stock_model(model: Any, batches: Sequence[Batch] = ()) -> tuple[PreTrainedModel, float]:
    """Return the stock model with the weights of `model`, and the lowest cosine of their outputs.

    Args:
        model: A Wiener model.
        batches: Inputs of its base model, on which the two are compared as well as on synthetic inputs.
    """
    name = type(model).__name__
    if not isinstance(model, WienerPreTrainedModel):
        raise ValueError(f"This {name} has no Wiener attention, so there is nothing to revert.")
    if "stock_class" not in vars(type(model)):
        raise ValueError(
            f"{name} is a custom class, and has no stock equivalent. Revert its base model, or save it and load it "
            "with an Auto class first."
        )
    check_plain_weights(model)
    model_class: Any = type(model)
    stock = rebuild_model(model_class.stock_class, model.config.to_stock(), model)
    base_path = "" if stock.base_model is stock else stock.base_model_prefix
    cosine = measure_min_cosine(stock, model, [*find_probes(stock), *(Probe(base_path, batch) for batch in batches)])
    # Also require `wiener_carrier`: an undertrained model from scratch can pass the cosine check with any attention.
    if not cosine >= get_min_cosine(model) or not model.config.wiener_carrier:
        origin = "" if model.config.wiener_carrier else ", and it was not converted from a dot-product model"
        raise ValueError(
            f"This {name} depends on the Wiener terms of its attention: with a dot product, its outputs have a cosine "
            f"of {cosine:.4f} with its own (the minimum is {get_min_cosine(model)}){origin}."
        )
    return stock, cosine


def revert_model(model: nn.Module) -> Any:
    """Return the stock Transformers model of a converted one, which may have been fine-tuned since.

    Args:
        model: A Wiener model, or a module that contains one, such as a `SentenceTransformer`. It is not modified.

    Returns:
        The dot-product model, with a copy of the weights.

    Raises:
        ValueError: If the outputs of the two models differ on synthetic inputs. The message has their cosine.
    """
    return replace_inner_models(model, lambda inner: build_stock_model(inner)[0])
