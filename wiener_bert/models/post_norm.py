"""Run the layers of an allowlisted post-norm encoder, such as BERT, by calling their token-wise submodules directly.

Unlike the stock layer classes, this can compute the last layer for selected tokens only. It also avoids their Python
overhead, which bounds the speed of short texts and of small batches on a GPU.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..attention.heads import get_head_size, get_heads
from ..attention.packing import PackedBatch
from ..attention.paths import compute_attention
from ..attention.positions import Phases, compute_phases
from ..utils.internals import get_checkpoint_function, get_children, get_descendant, get_parameters
from ..utils.noise import Dropout
from .families import Family


class TokenSelection(NamedTuple):
    """The packed tokens for which the last layer computes an output."""

    indices: Tensor
    packed: PackedBatch
    """The sequence boundaries, with only the selected tokens as queries."""


@functools.cache
def _get_submodule_paths(family: Family) -> list[list[str] | None]:
    assert family.layout is not None
    projections = [f"{family.layout.attention}.{name}" for name in family.projections]
    return [None if path is None else path.split(".") for path in (*projections, *family.layout)]


def _get_submodules(layer: nn.Module, paths: list[list[str] | None]) -> list[Any]:
    return [path and get_descendant(layer, path) for path in paths]


def _call_module(module: Any, x: Tensor) -> Tensor:
    """Return `module(x)` for a module without hooks, avoiding the attribute lookups that dominate short inputs."""
    module_class, parameters = type(module), get_parameters(module)
    # `parameters` is empty in a `DataParallel` replica, whose weights are plain attributes.
    if module_class is nn.Linear and len(parameters) == 2:
        return functional.linear(x, parameters["weight"], parameters["bias"])
    if module_class is nn.LayerNorm and len(parameters) == 2:
        return torch.layer_norm(x, module.normalized_shape, parameters["weight"], parameters["bias"], module.eps)
    return x if module_class is Dropout and not module.training else module.forward(x)


def _add_residual_and_normalize(update: Tensor, residual: Tensor, dropout: Any, norm: Any) -> Tensor:
    return _call_module(norm, (update if dropout is None else _call_module(dropout, update)) + residual)


def _apply_activation(activation: Any, projection: Any, states: Tensor) -> Tensor:
    states = _call_module(projection, states)
    # Apply GELU in place: on a CPU, allocating a second tensor of this size costs as much as computing it.
    if (
        type(projection) is nn.Linear
        and states.is_cpu
        and not states.requires_grad
        and getattr(activation, "act", None) is functional.gelu
    ):
        return torch.ops.aten.gelu_.default(states)
    return _call_module(activation, states)


def _run_layer(
    states: Tensor,
    submodules: list[Any],
    mask: Tensor | None,
    packed: PackedBatch | None,
    selection: TokenSelection | None,
    phases: Tensor | None,
    position_bias: Callable[[int], Tensor] | None,
) -> Tensor:
    *projections, attention, attention_output, attention_dropout, attention_norm = submodules[:7]
    intermediate, activation, output, output_dropout, output_norm = submodules[7:]
    heads = get_heads(attention)
    residual = states if selection is None else states.index_select(1, selection.indices)
    # A position bias requires consecutive queries, so it disables query pruning.
    prunes_queries = selection is not None and position_bias is None
    if states.is_cuda and torch.is_autocast_enabled("cuda") and type(projections[1]) is nn.Linear:
        # Cast `states` once, because autocast would create and save a copy for each projection.
        states = states.to(torch.get_autocast_dtype("cuda"))
    query, key, value = [
        _call_module(projection, x).view(*x.shape[:2], -1, heads.head_size).transpose(1, 2)
        for projection, x in zip(projections, (residual if prunes_queries else states, states, states), strict=True)
    ]
    query_phases = phases
    if phases is not None and selection is not None and prunes_queries:
        query_phases = phases.index_select(1, selection.indices)
    context, _ = compute_attention(
        heads,
        query,
        key,
        value,
        mask,
        attention.dropout.p if attention.training else 0.0,
        packed=selection.packed if selection is not None and prunes_queries else packed,
        phases=None if phases is None else Phases(query_phases, phases),
        position_bias=position_bias,
    )
    if selection is not None and not prunes_queries:
        context = context.index_select(1, selection.indices)
    states = _add_residual_and_normalize(
        _call_module(attention_output, context.flatten(2)), residual, attention_dropout, attention_norm
    )
    update = _call_module(output, _apply_activation(activation, intermediate, states))
    return _add_residual_and_normalize(update, states, output_dropout, output_norm)


def run_post_norm_layers(
    model: Any,
    states: Tensor,
    mask: Tensor | None,
    packed: PackedBatch | None = None,
    selection: TokenSelection | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Compute what the stock encoder of `model` computes.

    Args:
        model: An allowlisted base model whose family has a `layout`.
        states: The embeddings `(batch, length, hidden_size)`.
        mask: The 4-D attention mask.
        packed: The sequence boundaries, if `states` is one packed row.
        selection: The packed tokens to return. None returns all.
        positions: The position ids `(batch or 1, length)`, if the model has relative positions.

    Returns:
        `(batch, length, hidden_size)`, or `(1, selected tokens, hidden_size)`.
    """
    family = model.config_class.family
    encoder, paths = get_children(model)[family.encoder_name], _get_submodule_paths(family)
    position_bias = None
    if family.model_type == "mpnet":
        position_bias = functools.cache(functools.partial(encoder.compute_position_bias, device=states.device))
    phases = None if positions is None else compute_phases(positions, get_head_size(model.config), states.dtype)
    layers = list(encoder.layer)
    for index, layer in enumerate(layers):
        run_layer = functools.partial(
            _run_layer,
            submodules=_get_submodules(layer, paths),
            mask=mask,
            packed=packed,
            selection=selection if index == len(layers) - 1 else None,
            phases=phases,
            position_bias=position_bias,
        )
        checkpoint = get_checkpoint_function(layer)
        states = run_layer(states) if checkpoint is None else checkpoint(run_layer, states)
    return states if layers or selection is None else states.index_select(1, selection.indices)
