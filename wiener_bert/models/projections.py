"""Initialize the query and key projections and the position embeddings of a model trained from scratch."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization

from ..attention.heads import get_heads
from ..attention.positions import MIN_FREQUENCY, compute_phases, shift_phases
from ..utils.internals import is_initialized
from ..utils.tensors import upcast
from .families import Family

# A higher QUERY_KEY_CORRELATION speeds up retrieval tasks, but lowers the accuracy of sentiment classification.
QUERY_KEY_CORRELATION = 0.3
# The norm of a head's initial bias, divided by that of its projection of a normalized hidden state.
BIAS_RATIO = 0.8
# With normalization, the weight scale only sets Adam's effective learning rate. At BERT's scale, the queries of a
# narrow model collapse to one direction. MIN_ROW_NORM is the row norm of PyTorch's default initialization.
MIN_ROW_NORM = 3**-0.5
# The factor is non-zero because DoRA divides by the norm of each weight row.
HIGH_FREQUENCY_BIN_FACTOR = 0.01


def _compute_local_biases(weight: Tensor, heads: Any, is_causal: bool) -> tuple[Tensor, Tensor]:
    """Return query and key biases that initialize each head to attend to the previous or the next token."""
    bin_count = heads.head_size // 2
    # The power of a bin is proportional to its frequency, which narrows the peak.
    power = MIN_FREQUENCY ** (torch.arange(bin_count, device=weight.device) / bin_count)
    amplitudes = (power / power.mean() * 2 * weight.square().sum(1).mean()).sqrt() * BIAS_RATIO
    # Derive `angles` from `weight`, because sampling them would change the initialization of later modules.
    angles = torch.atan2(*weight.sum(1).view(-1, 2, bin_count).unbind(1))
    bias = torch.cat([angles.cos() * amplitudes, angles.sin() * amplitudes], 1)
    is_next = (torch.arange(len(bias), device=weight.device) + heads.module_index) % 2 * (not is_causal)
    phases = compute_phases((1 - 2 * is_next)[None], heads.head_size, weight.dtype)
    return bias.flatten(), shift_phases(bias[None, None], phases).flatten()


@torch.no_grad()
def align_keys_with_queries(attention: nn.Module, family: Family) -> None:
    """Correlate the initial key weights with the query weights, at the same variance. This shortens training.

    With relative positions, the biases also make attention start local.
    """
    projections: list[Any] = [getattr(attention, name, None) for name in family.projections[:2]]
    if len(projections) != 2 or not all(isinstance(projection, nn.Linear) for projection in projections):
        return
    (query, key), heads = projections, get_heads(attention)
    if is_initialized(key.weight):
        return
    if getattr(heads, "has_qk_norm", False):
        factor = (MIN_ROW_NORM / upcast(query.weight).square().sum(1).mean().sqrt()).nan_to_num(posinf=1).clamp_min(1)
        for projection in projections:
            initialization.copy_(projection.weight, projection.weight * factor)
    if query.weight.shape != key.weight.shape:
        return
    independent_weight = (1 - QUERY_KEY_CORRELATION**2) ** 0.5
    initialization.copy_(key.weight, key.weight * independent_weight + query.weight * QUERY_KEY_CORRELATION)
    if getattr(heads, "shifts_phases", False) and query.bias is not None and key.bias is not None:
        biases = _compute_local_biases(upcast(query.weight), heads, getattr(attention, "is_causal", False))
        for projection, bias in zip(projections, biases, strict=True):
            initialization.copy_(projection.bias, bias)


@torch.no_grad()
def initialize_global_attention(attention: nn.Module, family: Family) -> None:
    """Initialize `attention` to be nearly position-independent, so that the classifier's token attends to all."""
    if not getattr(heads := get_heads(attention), "shifts_phases", False):
        return
    projections = [getattr(attention, name) for name in family.projections[:2]]
    for projection in projections:
        if projection.bias is not None:
            initialization.zeros_(projection.bias)
    if len(projections) == 2 and isinstance(query := projections[0], nn.Linear):
        # The first half of the bins rotates by more than 0.01 radians per token.
        bins = torch.arange(query.out_features, device=query.weight.device) % (heads.head_size // 2)
        factors = torch.where(bins < heads.head_size // 4, HIGH_FREQUENCY_BIN_FACTOR, 1.0)
        initialization.copy_(query.weight, query.weight * factors[:, None])


def zero_position_embeddings(base_model: nn.Module) -> None:
    """Zero the absolute position embeddings of a relative-position classifier, to reduce overfitting."""
    table = getattr(getattr(base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, nn.Embedding):
        initialization.zeros_(table.weight)
