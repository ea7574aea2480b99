"""Replay the encoder layers as CUDA graphs, to remove the kernel launch overhead that dominates small batches.

A graph has fixed shapes, so a packed batch is padded to a size bucket with extra sequences of zeros. All graphs share
one memory pool, so each backward pass must run before the next forward pass. Only this package's training and inference
loops guarantee that order, so only they enable the graphs.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..attention.fused.dispatch import has_fused_kernels
from ..attention.packing import PackedBatch
from ..utils.internals import get_checkpoint_function
from .allowlist import is_allowlisted
from .post_norm import TokenSelection, run_post_norm_layers

# Token counts are rounded up by less than an eighth, or to a multiple of `MIN_TOKEN_STEP`.
BUCKETS_PER_OCTAVE, MIN_TOKEN_STEP = 8, 128
MIN_LENGTH_BUCKET = 64
# MAX_GRAPH_COUNT bounds the host and driver memory that graphs hold outside the pool.
MAX_GRAPH_COUNT = 64


def _round_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _compute_token_granularity(token_count: int) -> int:
    return max(_round_to_power_of_two(token_count) // (2 * BUCKETS_PER_OCTAVE), MIN_TOKEN_STEP)


def _round_token_count(token_count: int) -> int:
    return token_count + -token_count % _compute_token_granularity(token_count)


def _extend_offsets(cu_seq_lens: Tensor, total: int, padded_total: int, sequence_count: int, max_length: int) -> Tensor:
    """Append sequences of up to `max_length` tokens until `padded_total` is reached, and then empty ones."""
    filler_count = sequence_count + 1 - cu_seq_lens.shape[0]
    ends = torch.arange(
        total + max_length, total + max_length * (filler_count + 1), max_length, device=cu_seq_lens.device
    )
    return torch.cat([cu_seq_lens, ends.clamp_max(padded_total)])


def pad_to_bucket(
    states: Tensor, packed: PackedBatch, selection: TokenSelection | None, positions: Tensor | None
) -> tuple[list[Tensor], int, int]:
    """Pad a packed batch to its size bucket. The added sequences affect no output or gradient of the others.

    Returns:
        The arguments of `BucketLayers.forward`: its tensors, `max_length` and `max_query_length`.
    """
    token_count, max_length = states.shape[1], max(_round_to_power_of_two(packed.max_length_k), MIN_LENGTH_BUCKET)
    padded_count, row_count = _round_token_count(token_count), _round_to_power_of_two(packed.cu_seq_lens_k.shape[0] - 1)
    sequence_count = row_count - (-_compute_token_granularity(token_count) // max_length)
    tensors = [
        functional.pad(states, (0, 0, 0, padded_count - token_count)),
        _extend_offsets(packed.cu_seq_lens_k, token_count, padded_count, sequence_count, max_length),
    ]
    if positions is not None:
        tensors.append(functional.pad(positions, (0, padded_count - token_count)))
    if selection is None:
        return tensors, max_length, max_length
    query_count = selection.indices.shape[0]
    has_one_query_per_row = selection.packed.max_length_q == 1 and query_count == packed.cu_seq_lens_k.shape[0] - 1
    padded_count, max_query_length = (
        (row_count, 1) if has_one_query_per_row else (_round_token_count(query_count), max_length)
    )
    tensors += [
        functional.pad(selection.indices, (0, padded_count - query_count)),
        _extend_offsets(selection.packed.cu_seq_lens_q, query_count, padded_count, sequence_count, max_query_length),
    ]
    return tensors, max_length, max_query_length


class BucketLayers(nn.Module):
    """The layers of a base model as a function of tensors, for one pair of length bounds."""

    def __init__(self, model: Any, max_length: int, max_query_length: int) -> None:
        super().__init__()
        self.encoder = getattr(model, model.config_class.family.encoder_name)
        self.run_layers = functools.partial(run_post_norm_layers, model)
        self.max_length, self.max_query_length = max_length, max_query_length
        self.takes_positions = model.config.wiener_relative_positions

    def forward(self, states: Tensor, cu_seq_lens: Tensor, *indices: Tensor) -> Tensor:
        """Run the layers. `indices` holds any positions, then the indices and offsets of any `TokenSelection`."""
        positions, queries = (indices[0], indices[1:]) if self.takes_positions else (None, indices)
        packed, selection = PackedBatch(cu_seq_lens, cu_seq_lens, self.max_length, self.max_length), None
        if queries:
            selection = TokenSelection(
                queries[0], PackedBatch(queries[1], cu_seq_lens, self.max_query_length, self.max_length)
            )
        return self.run_layers(states, None, packed, selection, positions)


class _CapturedLayers:
    """The forward graph of one bucket, its backward graph if gradients are enabled, and their static tensors."""

    def __init__(self, runner: "GraphRunner", layers: BucketLayers, tensors: list[Tensor]) -> None:
        self.runner, self.inputs = runner, [x.detach().clone() for x in tensors]
        needs_backward = torch.is_grad_enabled()
        # Use new leaf tensors, because the gradient accumulators of the parameters belong to another stream.
        leaves = {name: x.detach().requires_grad_(needs_backward) for name, x in layers.named_parameters()}
        arguments = self.inputs[0].detach().requires_grad_(needs_backward), *self.inputs[1:]
        autocast = {"dtype": torch.get_autocast_dtype("cuda"), "enabled": torch.is_autocast_enabled("cuda")}
        with torch.autocast("cuda", cache_enabled=False, **autocast):  # type: ignore[arg-type]
            self.forward_graph, output = runner.capture_graph(
                lambda: torch.func.functional_call(layers, leaves, arguments)
            )
        self.output = output.detach()
        if not needs_backward:
            return
        self.output_grad = torch.empty_like(self.output)

        def compute_gradients() -> Tensor:
            states_grad, *grads = torch.autograd.grad(output, [arguments[0], *leaves.values()], self.output_grad)
            torch.cat([grad.flatten() for grad in grads], out=runner.parameter_grads)
            return states_grad

        with torch.autocast("cuda", enabled=False):
            self.backward_graph, self.states_grad = runner.capture_graph(compute_gradients)

    def replay_forward(self, tensors: list[Tensor]) -> Tensor:
        for static, x in zip(self.inputs, tensors, strict=True):
            static.copy_(x)
        self.forward_graph.replay()
        self.runner.replay_count += 1
        return self.output.clone()


class _ReplayWithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: _CapturedLayers, indices: list[Tensor], states: Tensor, *_: Tensor) -> Tensor:
        output = captured.replay_forward([states, *indices])
        ctx.captured, ctx.replay_count = captured, captured.runner.replay_count
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        captured, runner = ctx.captured, ctx.captured.runner
        if ctx.replay_count != runner.replay_count:
            raise RuntimeError("Another CUDA graph replay has overwritten the activations of this backward pass.")
        captured.output_grad.copy_(output_grad)
        captured.backward_graph.replay()
        runner.replay_count += 1
        # Clone `parameter_grads`, which the next replay overwrites, so that gradients can accumulate.
        grads = runner.parameter_grads.clone().split([x.numel() for x in runner.parameters])
        grads = [grad if x.ndim == 1 else grad.view(x.shape) for grad, x in zip(grads, runner.parameters, strict=True)]
        return None, None, captured.states_grad.clone(), *grads


class GraphRunner:
    """Replaces `run_post_norm_layers` for one base model. A bucket runs eagerly once, and is then captured."""

    def __init__(self, model: Any) -> None:
        self.encoder = getattr(model, model.config_class.family.encoder_name)
        self.parameters = list(self.encoder.parameters())
        self.device = self.parameters[0].device
        self.is_trainable = all(x.requires_grad and x.dtype == self.parameters[0].dtype for x in self.parameters)
        self.stream, self.pool = torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()
        # None marks a bucket that has run eagerly, which compiles its kernels.
        self.buckets: dict[tuple[Any, ...], _CapturedLayers | None] = {}
        self.replay_count = 0

    @functools.cached_property
    def parameter_grads(self) -> Tensor:
        """The buffer to which every backward graph writes."""
        return self.parameters[0].new_empty(sum(x.numel() for x in self.parameters))

    def capture_graph(self, function: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Capture a graph without `torch.cuda.graph`, which empties the allocator's cache and is slower than a step."""
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        return graph, result

    def _can_capture_graph(self) -> bool:
        """Return whether the graph count is below `MAX_GRAPH_COUNT`, and free memory exceeds twice the reserved."""
        has_memory = torch.cuda.mem_get_info(self.device)[0] > 2 * torch.cuda.memory_reserved(self.device)
        return has_memory and sum(captured is not None for captured in self.buckets.values()) < MAX_GRAPH_COUNT

    def __call__(
        self,
        model: Any,
        states: Tensor,
        mask: Tensor | None,
        packed: PackedBatch | None,
        selection: TokenSelection | None,
        positions: Tensor | None,
    ) -> Tensor:
        needs_backward = torch.is_grad_enabled()
        can_train = self.is_trainable and not any(map(get_checkpoint_function, self.encoder.layer))
        if packed is None or mask is not None or (needs_backward and not can_train):
            return run_post_norm_layers(model, states, mask, packed, selection, positions)
        tensors, *max_lengths = pad_to_bucket(states, packed, selection, positions)
        modes = needs_backward, self.encoder.training, torch.is_autocast_enabled("cuda"), states.dtype
        key = *modes, *max_lengths, *(x.shape for x in tensors)
        with torch.cuda.device(self.device):
            if self.buckets.get(key, False) is None and self._can_capture_graph():
                if needs_backward:
                    # Allocate `parameter_grads` before the capture, so that it is outside the graph's memory pool.
                    self.parameter_grads.zero_()
                self.buckets[key] = _CapturedLayers(self, BucketLayers(model, *max_lengths), tensors)
            if (captured := self.buckets.setdefault(key, None)) is None:
                output = BucketLayers(model, *max_lengths)(*tensors)
            elif needs_backward:
                output = _ReplayWithBackward.apply(captured, tensors[1:], tensors[0], *self.parameters)
            else:
                output = captured.replay_forward(tensors)
        return output[:, : states.shape[1] if selection is None else selection.indices.shape[0]]


def _supports_graphs(model: Any) -> bool:
    family = getattr(model.config, "family", None)
    if family is None or family.layout is None or family.model_type == "mpnet" or not has_fused_kernels(model.device):
        return False
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not is_distributed and is_allowlisted(model) and all(x.get_feature_spec() for x in model.get_wiener_heads())


@contextmanager
def use_cuda_graphs(model: Any, is_enabled: bool = True) -> Iterator[None]:
    """Run the layers of `model` as CUDA graphs within this context. Its weights must not be reallocated.

    Graphs require a post-norm Wiener encoder without a position bias, the Triton kernels, and a single process. Other
    models run unchanged.
    """
    base_model = model.base_model
    if not is_enabled or not _supports_graphs(model):
        yield
        return
    base_model.layer_runner = runner = GraphRunner(base_model)
    try:
        yield
    finally:
        del base_model.layer_runner
        runner.buckets.clear()
