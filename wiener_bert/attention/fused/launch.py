"""Allocate the buffers of the Triton kernels, choose their tiles, and launch them."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..features import FeatureSpec, build_fourier_terms
from .attention_kernel import (
    FORWARD,
    KEY_BACKWARD,
    KEY_MASK,
    NO_MASK,
    PAIR_MASK,
    QUERY_BACKWARD,
    compute_attention_kernel,
)
from .coefficient_kernel import compute_coefficient_features_kernel
from .feature_kernel import BIN_CHUNK, compute_features_kernel
from .operators import KernelInputs

MIN_TILE_SIZE = 16


class TileConfig(NamedTuple):
    block: int
    step: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = 255
    """The register limit per thread. With None, the assembler may spill registers to increase occupancy."""

    def get_options(self) -> dict[str, int | None]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, "maxnreg": self.maxnreg}


# Keys are (element size, whether the head size or bin count exceeds 64). Values are the tiles of the forward pass, the
# two backward passes and the feature kernel. They fit the 99 KB of shared memory of sm_86, and spill no registers in
# bfloat16.
TILE_CONFIGS = {
    (2, False): (TileConfig(64, 32, 4, 2), TileConfig(64, 16, 4, 2), TileConfig(32, 32, 4, 2), TileConfig(64, 0, 4, 1)),
    (2, True): (TileConfig(64, 32, 8, 2), TileConfig(32, 32, 8, 2), TileConfig(32, 16, 8, 2), TileConfig(16, 0, 4, 1)),
    (4, False): (TileConfig(64, 32, 4, 1), TileConfig(32, 32, 4, 1), TileConfig(32, 32, 4, 1), TileConfig(32, 0, 4, 1)),
    (4, True): (TileConfig(16, 32, 4, 1), TileConfig(16, 16, 4, 1), TileConfig(16, 16, 4, 1), TileConfig(16, 0, 4, 1)),
}
# The matrix instructions of sm_90 read their operands from shared memory, which leaves registers for larger tiles.
HOPPER_TILE_CONFIGS = TILE_CONFIGS | {
    (2, False): (*(TileConfig(64, step, 4, 2, None) for step in (64, 32, 32)), TileConfig(64, 0, 4, 1, None)),
}


class KernelSetup(NamedTuple):
    basis: Tensor | None
    """The Fourier basis of `feature_kernel.py`, or None if the heads hold Fourier coefficients."""
    size_block: int
    bin_count: int
    """The stored width of `weights` and `power`."""
    bin_block: int
    tiles: tuple[TileConfig, ...]


class Features(NamedTuple):
    linear: Tensor
    weights: Tensor
    power: Tensor
    key: Tensor
    """`(batch, key heads, keys, head_size)`: the input keys, or the shifted and normalized Fourier coefficients."""


def _round_to_tile_size(size: int) -> int:
    return max(1 << (size - 1).bit_length(), MIN_TILE_SIZE)


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


# Entries are never evicted, because a CUDA graph may hold the address of `basis`.
@functools.cache
def _get_setup(spec: FeatureSpec, element_size: int, device: torch.device) -> KernelSetup:
    size_block, bin_count = _round_to_tile_size(spec.head_size), spec.bin_count + -spec.bin_count % BIN_CHUNK.value
    basis = None if spec.has_coefficients else _build_basis(spec, size_block, bin_count).to(device)
    tiles = (HOPPER_TILE_CONFIGS if _is_hopper(device) else TILE_CONFIGS)[element_size, max(size_block, bin_count) > 64]
    return KernelSetup(basis, size_block, bin_count, _round_to_tile_size(bin_count), tiles)


def _build_basis(spec: FeatureSpec, size_block: int, bin_count: int) -> Tensor:
    matrix, carrier, bin_weights = build_fourier_terms(spec)
    waves = np.pad(matrix.reshape(2, -1, spec.head_size), [(0, 0), (0, 0), (0, size_block - spec.head_size)])
    rows = np.concatenate([waves[0].T, waves[1].T, carrier.reshape(2, -1), bin_weights[: spec.bin_count].T])
    return torch.from_numpy(np.ascontiguousarray(np.pad(rows, [(0, 0), (0, bin_count - spec.bin_count)]), np.float32))


def _allocate_features(inputs: KernelInputs, setup: KernelSetup, needs_key: bool) -> Features:
    query, key = inputs.query, inputs.key
    (batch_size, head_count, query_length, head_size), (_, key_head_count, key_length, _) = query.shape, key.shape
    # `weights` can underflow float16, and `power` can overflow it.
    dtype = torch.bfloat16 if query.dtype == torch.float16 else query.dtype
    return Features(
        query.new_empty((batch_size, query_length, head_count, head_size)),
        query.new_empty((batch_size, query_length, head_count, setup.bin_count), dtype=dtype),
        query.new_empty((batch_size, key_length, key_head_count, setup.bin_count), dtype=dtype),
        key.new_empty((batch_size, key_length, key_head_count, head_size)).transpose(1, 2) if needs_key else key,
    )


def _get_precision(x: Tensor) -> str:
    """Return the `input_precision` of `tl.dot`. Three TensorFloat-32 products approximate float32 accuracy."""
    return "tf32x3" if x.dtype == torch.float32 else "tf32"


def _get_batch_stride(x: Tensor | None) -> int:
    return 0 if x is None or x.shape[0] == 1 else x.stride(0)


def _launch_features(inputs: KernelInputs, setup: KernelSetup, features: Features, is_backward: bool) -> Tensor | None:
    """Launch the feature kernel. With `is_backward`, `features` holds gradients; return the `log_gains` gradient."""
    query, key, tile = inputs.query, inputs.key, setup.tiles[-1]
    (batch_size, head_count, query_length, head_size), (_, key_head_count, key_length, _) = query.shape, key.shape
    grid = -(-batch_size * max(query_length, key_length) // tile.block), head_count + key_head_count
    gains = inputs.query_gain, inputs.key_gain, inputs.scale_gain
    sizes = batch_size, query_length, key_length, *query.stride()[:3], *key.stride()[:3]
    scalars = inputs.scaling, inputs.epsilon, *sizes
    if not inputs.has_coefficients:
        compute_features_kernel[grid](
            query, key, *features[:3], features.key if is_backward else None, setup.basis, *gains, *scalars,
            head_count, key_head_count, head_size, setup.size_block, setup.bin_count, tile.block,
            _get_precision(query), is_backward, **tile.get_options(),
        )  # fmt: skip
        return None
    partial_sums, phases = None, (inputs.query_phases, inputs.key_phases)
    if is_backward and inputs.log_gains is not None:
        block_count = -(-batch_size * query_length // tile.block)
        partial_sums = query.new_empty((block_count, 3, head_count), dtype=torch.float32)
    compute_coefficient_features_kernel[grid](
        query, key, *features, *phases, *gains, inputs.log_gains, partial_sums, *scalars,
        *map(_get_batch_stride, phases), head_count, key_head_count, head_size // 2, setup.bin_count, setup.bin_block,
        tile.block, is_backward, **tile.get_options() | {"num_warps": 8},
    )  # fmt: skip
    return partial_sums


def _launch_attention(
    attention_pass: Any, inputs: KernelInputs, setup: KernelSetup, features: Features, *buffers: Tensor | None
) -> None:
    """Launch the attention kernel. `buffers` are its arguments from `output_ptr` to `value_grad_ptr`."""
    query, key, value, mask, tile = (
        inputs.query,
        features.key,
        inputs.value,
        inputs.mask,
        setup.tiles[attention_pass.value],
    )
    (batch_size, head_count, query_length, head_size), (_, key_head_count, key_length, _) = query.shape, key.shape
    owns_keys = attention_pass is KEY_BACKWARD
    max_length = inputs.max_length_k if owns_keys else inputs.max_length_q
    block = MIN_TILE_SIZE if max_length == 1 else tile.block
    block_count = -(-max_length // block)
    sequence_count = batch_size if inputs.cu_seq_lens_q is None else inputs.cu_seq_lens_q.shape[0] - 1
    mask_type, mask_strides = NO_MASK, (0, 0)
    if mask is not None:
        mask_strides = _get_batch_stride(mask), mask.stride(2) * (mask.shape[2] > 1)
        mask_type = PAIR_MASK if mask_strides[1] else KEY_MASK
    compute_attention_kernel[(block_count * (key_head_count if owns_keys else head_count) * sequence_count,)](
        features.linear, features.weights, key, features.power, value, *buffers,
        inputs.cu_seq_lens_q, inputs.cu_seq_lens_k, mask, inputs.seed, inputs.dropout_p,
        query_length, key_length, block_count, *mask_strides, inputs.sliding_window,
        *key.stride()[:3], *value.stride()[:3],
        head_count, key_head_count, head_size, setup.size_block, setup.bin_count, setup.bin_block, block, tile.step,
        _get_precision(query), mask_type.value, inputs.is_causal, inputs.sliding_window > 0, attention_pass.value,
        **tile.get_options(),
    )  # fmt: skip


def _compute_features(inputs: KernelInputs) -> tuple[KernelSetup, Features]:
    spec = FeatureSpec(
        inputs.query.shape[3],
        inputs.filter_length,
        inputs.epsilon,
        inputs.has_carrier,
        has_coefficients=inputs.has_coefficients,
    )
    setup = _get_setup(spec, inputs.query.element_size(), inputs.query.device)
    features = _allocate_features(inputs, setup, needs_key=inputs.has_coefficients)
    _launch_features(inputs, setup, features, is_backward=False)
    return setup, features


def run_forward(inputs: KernelInputs) -> tuple[Tensor, Tensor]:
    """Return the context `(batch, queries, heads, head_size)` and its `logsumexp` `(batch, queries, heads)`."""
    setup, features = _compute_features(inputs)
    output = torch.empty_like(features.linear)
    logsumexp = output.new_empty(output.shape[:3], dtype=torch.float32)
    _launch_attention(FORWARD, inputs, setup, features, output, logsumexp, None, None, None, None, None)
    return output, logsumexp


def run_backward(inputs: KernelInputs, output: Tensor, logsumexp: Tensor, output_grad: Tensor) -> list[Tensor]:
    """Return the gradients of the queries, keys and values, as `(batch, length, heads, head_size)`, and of `log_gains`.

    The features are recomputed, so that training saves the same tensors as dot-product attention.
    """
    setup, features = _compute_features(inputs)
    grads = _allocate_features(inputs, setup, needs_key=True)
    key_grad = grads.key.transpose(1, 2)
    value_grad = torch.empty_like(key_grad)
    shared = output, logsumexp, output_grad.contiguous(), torch.empty_like(logsumexp)
    _launch_attention(QUERY_BACKWARD, inputs, setup, features, *shared, grads.linear, grads.weights, None)
    _launch_attention(KEY_BACKWARD, inputs, setup, features, *shared, key_grad, grads.power, value_grad)
    partial_sums = _launch_features(inputs, setup, grads, is_backward=True)
    log_gains_grad = [] if partial_sums is None else [partial_sums.sum(0).to(inputs.log_gains)]  # type: ignore[arg-type]
    return [grads.linear, key_grad, value_grad, *log_gains_grad]
