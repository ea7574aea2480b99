"""Run a model on calibration inputs, and observe its queries and keys."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..attention.heads import WienerHeadsMixin
from .inputs import Batch

Observer = Callable[[WienerHeadsMixin, Tensor, Tensor, Tensor | float], None]


def make_padded_batch(token_ids: Sequence[Sequence[int]]) -> Batch:
    """Right-pad token sequences into one CPU batch.

    Args:
        token_ids: The token IDs of each text.

    Returns:
        `input_ids` and `attention_mask`, both `(batch, length)`.
    """
    rows = [torch.tensor(row, dtype=torch.long, device="cpu") for row in token_ids]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1)
    return {"input_ids": ids.clamp_min(0), "attention_mask": (ids >= 0).long()}


def prepare_inputs(model: PreTrainedModel, batch: Batch) -> Batch:
    """Move a batch to the model's device, and cast floating-point inputs to its dtype.

    Args:
        model: The model that receives the inputs.
        batch: Model inputs.

    Returns:
        A new batch, without `labels`.
    """
    inputs = {name: x.to(model.device) for name, x in batch.items() if name != "labels"}
    return {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Enter evaluation mode and disable gradients. On exit, restore each submodule's `training` flag.

    Args:
        model: The model to switch.
    """
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def attach_observer(model: Any, observer: Observer) -> Iterator[None]:
    """Attach `observer` to every attention layer for the duration of the context.

    Args:
        model: A Wiener model.
        observer: Called with each layer's heads, queries, keys and bias, before attention is computed.
    """
    all_heads = model.get_wiener_heads()
    for heads in all_heads:
        heads.observer = observer
    try:
        yield
    finally:
        for heads in all_heads:
            del heads.observer


def run_model(model: Any, batch: Batch, **options: Any) -> Any:
    """Run `model` on `batch`, with further arguments in `options`, and by default without a key-value cache."""
    parameters = inspect.signature(model.forward).parameters
    defaults = {"use_cache": False} if "use_cache" in parameters else {}
    defaults |= {"return_dict": True} if not model.config.return_dict else {}
    # LayerDrop and masked autoencoders sample in evaluation mode too. `fork_rng` makes each call use the same samples.
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        return model(**prepare_inputs(model, batch), **defaults | options)


def observe_attention(model: Any, batch: Batch, observer: Observer, path: str | None = None) -> None:
    """Run one forward pass in evaluation mode, with `observer` attached.

    Args:
        model: A Wiener model.
        batch: Model inputs.
        observer: Called with each layer's heads, queries, keys and bias, before attention is computed.
        path: The submodule that takes `batch`. None selects the base model.
    """
    with use_eval_mode(model), attach_observer(model, observer):
        run_model(model.base_model if path is None else model.get_submodule(path), batch)


def get_token_mask(batch: Batch, like: Tensor) -> Tensor:
    """Return the mask of non-padding tokens.

    Args:
        batch: Model inputs. Without an `attention_mask` for these tokens, none is padding.
        like: A tensor `(batch, heads, length, ...)` on the result's device.

    Returns:
        A boolean tensor, `(batch, length)`.
    """
    all_true = torch.ones(like.shape[0], like.shape[2], dtype=torch.bool, device=like.device)
    mask = batch.get("attention_mask", all_true)
    return mask.to(like.device) != 0 if mask.shape == all_true.shape else all_true
