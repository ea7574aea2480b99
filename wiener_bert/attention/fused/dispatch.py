"""Dispatch supported calls to the Triton kernels. In a checkpoint's code, `unavailable.py` replaces this module."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import torch
from torch import Tensor

from ...utils.internals import is_functorch_active
from ...utils.tensors import is_eager
from ..features import FeatureSpec
from ..masks import AttentionPattern
from ..packing import PackedBatch
from ..positions import Phases
from .self_test import TOLERANCES, check_kernels

logger = logging.getLogger(__name__)

MIN_CAPABILITY = (8, 0)
MAX_KERNEL_WIDTH = 128

# Caches whether `check_kernels` passed, keyed by its arguments.
_self_test_results: dict[tuple[object, ...], bool] = {}


@functools.cache
def _is_supported_device(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip is not None or find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= MIN_CAPABILITY


@torch.compiler.assume_constant_result
def has_fused_kernels(device: torch.device) -> bool:
    """Return whether Triton is installed, and `device` is an NVIDIA GPU of compute capability 8.0 or later."""
    return _is_supported_device(device)


@torch.compiler.assume_constant_result
def _passes_self_test(
    device: torch.device, dtype: torch.dtype, head_count: int, needs_backward: bool, *spec: object
) -> bool:
    arguments = device, dtype, FeatureSpec._make(spec), head_count, needs_backward
    if arguments not in _self_test_results:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        # A new thread inherits no autocast, inference mode, tracing or activation checkpointing from the caller.
        with ThreadPoolExecutor(1) as executor:
            error = executor.submit(check_kernels, *arguments).exception()
        _self_test_results[arguments] = error is None
        if error is not None:
            logger.warning(
                f"The Triton kernels of Wiener attention failed their self-test on {device} in {dtype}, so the slower "
                f"PyTorch path is used: {type(error).__name__}: {error}"
            )
    return _self_test_results[arguments]


def _is_supported_mask(mask: Tensor, query: Tensor, key: Tensor, packed: PackedBatch | None) -> bool:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.ndim != 4 or mask.shape[1] != 1:
        return False
    has_query_dim = mask.shape[2] == 1 or (packed is None and mask.shape[2] == query.shape[2])
    return has_query_dim and mask.shape[3] == key.shape[2] and (mask.shape[0] == 1 or mask.shape[0] == query.shape[0])


def _has_32_bit_offsets(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Return whether the offsets within one batch row fit in the 32-bit integers that the kernels use."""
    token_stride = max(query.shape[1] * MAX_KERNEL_WIDTH, key.stride(2), value.stride(2))
    is_mask_small = not isinstance(mask, Tensor) or mask.shape[-2:].numel() < 2**31
    return is_mask_small and max(query.shape[2], key.shape[2]) * token_stride < 2**31


def can_use_fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    packed: PackedBatch | None,
    pattern: AttentionPattern,
    spec: FeatureSpec,
    gains: list[Tensor],
    log_gains: Tensor | None,
) -> bool:
    """Return whether `compute_fused_attention` supports these arguments, on a device with `has_fused_kernels`."""
    if torch.compiler.is_compiling():
        if torch.compiler.is_exporting() or is_functorch_active():
            return False
    elif not is_eager(query) or not _has_32_bit_offsets(query, key, value, mask):
        return False
    if (
        value.dtype not in TOLERANCES
        or not key.shape[3] == value.shape[3] == spec.head_size
        or key.shape[0] != query.shape[0]
    ):
        return False
    if spec.head_size > MAX_KERNEL_WIDTH or spec.bin_count > MAX_KERNEL_WIDTH or pattern.position_bias is not None:
        return False
    if any(gain.requires_grad or gain.dtype != torch.float32 for gain in gains):
        return False
    if spec.is_normalized and not spec.has_coefficients:
        return False
    if mask is not None and not _is_supported_mask(mask, query, key, packed):
        return False
    needs_backward = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (query, key, value, log_gains)
    )
    return _passes_self_test(query.device, value.dtype, gains[0].shape[0], needs_backward, *spec)


def _prepare_operand(x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x if x.dtype == dtype else x.to(dtype)  # Under autocast, rotary embeddings return float32 queries and keys.
    return x if x.stride(-1) == 1 else x.contiguous()


def compute_fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    packed: PackedBatch | None,
    pattern: AttentionPattern,
    spec: FeatureSpec,
    gains: list[Tensor],
    log_gains: Tensor | None,
    phases: Phases | None,
    scaling: float,
    dropout_p: float,
) -> Tensor:
    """Compute the features and the attention in two launches. See `compute_attention` for the arguments.

    Returns:
        The context `(batch, queries, heads, head_size)`.
    """
    cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k = packed or (None, None, query.shape[2], key.shape[2])
    return torch.ops.wiener_bert.attention.default(
        *[_prepare_operand(x, value.dtype) for x in (query, key, value)],
        *gains,
        log_gains,
        *[x if x is None else x.to(query.device, torch.float32) for x in phases or Phases()],
        mask if mask is None else _prepare_operand(mask, torch.bool),
        cu_seq_lens_q,
        cu_seq_lens_k,
        torch.randint(2**31, (1,), device=query.device) if dropout_p else None,
        max_length_q,
        max_length_k,
        spec.filter_length,
        spec.epsilon,
        spec.has_carrier,
        spec.has_coefficients,
        scaling,
        dropout_p,
        pattern.is_causal,
        pattern.sliding_window or 0,
    )[0]
