"""Scale the key-power term to a requested Wiener share, and compensate for its linear part with the biases."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..attention.heads import WienerHeadsMixin, get_heads
from ..models.injection import find_attention_modules
from .agreement import measure_wiener_share
from .calibration import Batch, get_token_mask, observe_attention

MAX_CORRECTIONS, WIENER_SHARE_TOLERANCE = 12, 0.01
# The ridge term, as a fraction of the keys' mean variance. The keys of a few texts may be rank-deficient.
RIDGE_FRACTION = 1e-3
QUERY_INDEX, KEY_INDEX = 0, 1


def _get_projection_biases(model: Any, projection_index: int) -> dict[WienerHeadsMixin, Tensor]:
    """Return the query or key bias of each layer. The result is empty for fused, rotary and derived families."""
    family = model.config.family
    if len(family.projections) < 3 or family.positions == "rotary" or family.kind == "derived":
        return {}
    layers = {
        get_heads(attention): getattr(attention, family.projections[projection_index])
        for attention in find_attention_modules(model, family)
    }
    return {heads: layer.bias for heads, layer in layers.items() if layer.bias is not None}


def center_keys(model: Any, batch: Batch) -> None:
    """Shift each head's mean key to zero through the key bias, in place.

    Dot-product attention is invariant to this shift. It prevents a constant key offset, whose power is exactly linear
    in the keys, from counting toward the Wiener share.

    Args:
        model: The Wiener model.
        batch: The inputs on which the mean keys are measured.
    """
    biases = _get_projection_biases(model, KEY_INDEX)

    def center_layer_keys(heads: WienerHeadsMixin, query: Tensor, key: Tensor, _: Any) -> None:
        if heads in biases:
            biases[heads].sub_(key.transpose(1, 2)[get_token_mask(batch, key)].mean(0).flatten())

    observe_attention(model, batch, center_layer_keys)


class _KeyPowerRegression:
    """An observer that fits `‖k‖² ≈ ⟨slope, k⟩` for each head, among the keys that each query attends to."""

    def __init__(self, model: Any, sample_batches: Sequence[Batch]) -> None:
        self.covariances: dict[WienerHeadsMixin, Tensor] = {}
        for self.batch in sample_batches:
            observe_attention(model, self.batch, self)

    def __call__(self, heads: WienerHeadsMixin, query: Tensor, key: Tensor, bias: Tensor | float) -> None:
        logits = heads.compute_logits(*heads.compute_features(query, key)) + bias
        probs = logits.softmax(-1) * get_token_mask(self.batch, query)[:, None, :, None]
        terms = torch.cat([key, key.square().sum(-1, keepdim=True)], -1)
        means = probs @ terms
        covariance = (terms * probs.sum(2)[..., None]).mT @ terms - means.mT @ means
        self.covariances[heads] = covariance.sum(0) + self.covariances.get(heads, 0)

    def compute_slopes(self, heads: WienerHeadsMixin) -> Tensor:
        """Return the ridge regression slopes, `(heads, head_size)`."""
        key_covariance, power_covariance = self.covariances[heads][:, :-1].split([heads.head_size, 1], -1)
        ridge = RIDGE_FRACTION * key_covariance.diagonal(0, 1, 2).mean(1).clamp_min(1e-6)[:, None].expand(
            -1, heads.head_size
        )
        return torch.linalg.solve(key_covariance + ridge.diag_embed(), power_covariance)[..., 0]


@torch.no_grad()
def set_wiener_share(model: Any, sample_batches: Sequence[Batch], requested: float) -> None:
    """Scale all heads' key power by one factor, in place, to reach the `requested` Wiener share.

    The Wiener share grows at most linearly with that factor, so a correction does not overshoot.

    A logit is proportional to `⟨q, k⟩ − weight · ‖k‖²`. As `weight` grows, each query is shifted along the slope of
    `‖k‖²`, so that only the part of the power that is nonlinear in the key changes the attention.

    Args:
        model: The Wiener model.
        sample_batches: The inputs on which the Wiener share is measured.
        requested: The Wiener share to reach.
    """
    biases = _get_projection_biases(model, QUERY_INDEX)
    regression = _KeyPowerRegression(model, sample_batches if biases else [])
    for _ in range(MAX_CORRECTIONS):
        measured = measure_wiener_share(model, sample_batches)
        if abs(measured / requested - 1) < WIENER_SHARE_TOLERANCE or not measured:
            return
        factor = requested / measured
        for heads in model.get_wiener_heads():
            if heads in biases:
                weight = heads.key_gain / heads.query_gain / 2
                biases[heads].add_((regression.compute_slopes(heads) * weight[:, None]).flatten(), alpha=factor - 1)
            heads.key_gain.mul_(factor)
            heads.scale_gain.div_(factor)
