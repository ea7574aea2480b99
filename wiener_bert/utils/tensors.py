"""Tensor operations shared by the fast paths."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .internals import is_functorch_active

MAX_CACHED_CONSTANTS = 32


def is_tracing() -> bool:
    """Return whether graph capture or a `torch.func` transform is active, which forbids data-dependent control flow."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_functorch_active()


def is_eager(x: Tensor) -> bool:
    """Return whether `x` is a plain tensor, and not a tracing proxy or a fake tensor."""
    return not is_tracing() and type(x) in (Tensor, nn.Parameter)


def is_eager_cpu(x: Tensor) -> bool:
    """Return whether `x` is a plain CPU tensor, and no tracing is active."""
    return x.is_cpu and is_eager(x)


def has_readable_values(x: Tensor) -> bool:
    """Return whether control flow may depend on the values of `x`. A CUDA graph replays one branch for all values."""
    # In `FakeTensorMode`, `detach` on a real tensor returns a fake tensor.
    if is_tracing() or not is_eager(x.detach()):
        return False
    return x.is_cpu or (x.is_cuda and not torch.cuda.is_current_stream_capturing())


def select_device() -> torch.device:
    """Return the current CUDA device if there is one, and otherwise the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def upcast(x: Tensor) -> Tensor:
    """Return `x` in at least float32."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def disable_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Return a context manager that disables autocast for the device type of `x`."""
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def run_checkpointed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call `function` with activation checkpointing, if gradients are enabled and no tracing is active.

    Args:
        function: The function, which the backward pass calls again to recompute its intermediate tensors.
        *arguments: Its positional arguments.

    Returns:
        `function(*arguments)`.
    """
    if torch.is_grad_enabled() and not is_tracing():
        return checkpoint(function, *arguments, use_reentrant=False)
    return function(*arguments)


def cache_constants(make_arrays: Callable[..., list[Any]]) -> Callable[..., list[Tensor]]:
    """Decorate a function that builds constant arrays, to cache them as tensors per dtype and device.

    Args:
        make_arrays: Maps `*sizes` to a list of NumPy arrays.

    Returns:
        `get_tensors(like, *sizes)`, which returns the arrays as tensors with the dtype and device of `like`.
    """
    cache: dict[tuple[Any, ...], list[Tensor]] = {}

    def make_tensors(like: Tensor, sizes: tuple[Any, ...]) -> list[Tensor]:
        # The cast comes before the transfer, because Apple's MPS has no float64.
        return [torch.as_tensor(array, device="cpu").to(like.dtype).to(like.device) for array in make_arrays(*sizes)]

    @functools.wraps(make_arrays)
    def get_tensors(like: Tensor, *sizes: Any) -> list[Tensor]:
        if not is_eager(like):
            return make_tensors(like, sizes)
        key = (like.dtype, like.device, *sizes)
        if (tensors := cache.get(key)) is None:
            with torch.inference_mode(False):  # Autograd could not use an inference tensor in later training.
                tensors = make_tensors(like, sizes)
            if len(cache) >= MAX_CACHED_CONSTANTS:
                cache.clear()
            if is_eager(tensors[0]):
                cache[key] = tensors
        return tensors

    return get_tensors
