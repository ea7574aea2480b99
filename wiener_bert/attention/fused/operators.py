"""The kernels as PyTorch custom operators, with autograd and with shape functions for `torch.compile`."""

import functools
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor


class KernelInputs(NamedTuple):
    """The arguments of `wiener_bert::attention`. Each tensor has stride 1 in its last dimension."""

    query: Tensor
    """`(batch, heads, queries, head_size)`."""
    key: Tensor
    """`(batch, key heads, keys, head_size)`, like `value`."""
    value: Tensor
    query_gain: Tensor
    key_gain: Tensor
    scale_gain: Tensor
    log_gains: Tensor | None
    """`(3, heads)`. If set, queries and keys are normalized. Like the phases, it requires `has_coefficients`."""
    query_phases: Tensor | None
    key_phases: Tensor | None
    mask: Tensor | None
    """Boolean `(batch or 1, 1, queries or 1, keys)`."""
    cu_seq_lens_q: Tensor | None
    cu_seq_lens_k: Tensor | None
    seed: Tensor | None
    """The dropout seed, or None. It is a tensor so that each CUDA graph replay uses a new value."""
    max_length_q: int
    max_length_k: int
    filter_length: int
    epsilon: float
    has_carrier: bool
    has_coefficients: bool
    scaling: float
    dropout_p: float
    is_causal: bool
    sliding_window: int
    """0 means no window."""


TENSOR_COUNT = KernelInputs._fields.index("max_length_q")
LOG_GAINS_INDEX = KernelInputs._fields.index("log_gains")
_INPUT_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor query_gain, Tensor key_gain, Tensor scale_gain, "
    "Tensor? log_gains, Tensor? query_phases, Tensor? key_phases, Tensor? mask, "
    "Tensor? cu_seq_lens_q, Tensor? cu_seq_lens_k, Tensor? seed, SymInt max_length_q, SymInt max_length_k, "
    "int filter_length, float epsilon, bool has_carrier, bool has_coefficients, float scaling, float dropout_p, "
    "bool is_causal, int sliding_window"
)
# `torch.library.custom_op` would add validation overhead to every call, and small batches are CPU-bound.
torch.library.define("wiener_bert::attention", f"({_INPUT_SCHEMA}) -> (Tensor, Tensor)")
torch.library.define(
    "wiener_bert::attention_backward",
    f"(Tensor output, Tensor logsumexp, Tensor output_grad, {_INPUT_SCHEMA}) -> Tensor[]",
)


@functools.cache
def import_launcher() -> Any:
    """Import `launch.py`, and with it Triton."""
    return import_module(".launch", __package__)


@torch.library.impl("wiener_bert::attention", "default")
def _run_forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    with torch.cuda.device_of(inputs[0]):  # Triton launches on the current device.
        return import_launcher().run_forward(KernelInputs(*inputs))


@torch.library.impl("wiener_bert::attention_backward", "default")
def _run_backward(output: Tensor, logsumexp: Tensor, output_grad: Tensor, *inputs: Any) -> list[Tensor]:
    with torch.cuda.device_of(output):
        return import_launcher().run_backward(KernelInputs(*inputs), output, logsumexp, output_grad)


def _allocate_transposed_tensor(x: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[2], x.shape[1], x.shape[3]))


@torch.library.register_fake("wiener_bert::attention")
def _allocate_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    output = _allocate_transposed_tensor(query)
    return output, output.new_empty(output.shape[:3], dtype=torch.float32)


@torch.library.register_fake("wiener_bert::attention_backward")
def _allocate_gradients(output: Tensor, logsumexp: Tensor, output_grad: Tensor, *inputs: Any) -> list[Tensor]:
    log_gains = inputs[LOG_GAINS_INDEX]
    return [
        *map(_allocate_transposed_tensor, inputs[:3]),
        *([] if log_gains is None else [torch.empty_like(log_gains)]),
    ]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSOR_COUNT])
    ctx.options = inputs[TENSOR_COUNT:]
    ctx.set_materialize_grads(False)  # `logsumexp` has no gradient.


def _compute_gradients(ctx: Any, output_grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    output, logsumexp, *tensors = ctx.saved_tensors
    grads = torch.ops.wiener_bert.attention_backward.default(output, logsumexp, output_grad, *tensors, *ctx.options)
    results = [grad.transpose(1, 2) for grad in grads[:3]] + [None] * (len(KernelInputs._fields) - 3)
    results[LOG_GAINS_INDEX] = grads[3] if len(grads) > 3 else None
    return tuple(results)


torch.library.register_autograd("wiener_bert::attention", _compute_gradients, setup_context=_save_for_backward)
