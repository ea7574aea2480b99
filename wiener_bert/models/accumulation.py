"""Scale per-token losses so that gradient accumulation gives the gradient of one larger batch."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

IGNORE_INDEX = -100
# The stock loss of these tasks is a mean over the labeled tokens of one batch.
TOKEN_TASKS = ("TokenClassification", "MaskedLM")


def rescale_token_loss(output: ModelOutput, labels: Tensor, num_items_in_batch: Any) -> ModelOutput:
    """Turn `output.loss` from a mean over `labels` into a sum divided by the label count of the optimizer step."""
    label_count = (labels != IGNORE_INDEX).sum()
    output["loss"] = torch.where(label_count > 0, output["loss"] * (label_count / num_items_in_batch), 0.0)
    return output


def patch_gradient_accumulation(stock_model: Any, task: str) -> None:
    """Make a stock model accumulate gradients as the Wiener model for `task` does.

    Trainer assumes that any `forward` with `**kwargs` divides by `num_items_in_batch`, which these heads do not.
    """
    stock_model.accepts_loss_kwargs = task in TOKEN_TASKS
    if task in TOKEN_TASKS:
        stock_model.register_forward_pre_hook(_rename_label_count, with_kwargs=True)
        stock_model.register_forward_hook(_apply_label_count, with_kwargs=True)


def _rename_label_count(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Hide `num_items_in_batch` from `forward`, because some families would divide the loss by it a second time."""
    return args, {"step_label_count" if name == "num_items_in_batch" else name: value for name, value in kwargs.items()}


def _apply_label_count(_: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    label_count = kwargs.get("step_label_count")
    return output if label_count is None else rescale_token_loss(output, kwargs["labels"], label_count)
