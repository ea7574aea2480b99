"""Closed-form conversion: three gains per head, with which Wiener attention approximates a dot product.

A query becomes the signal `x = [a·q, √ε]`: the attenuated query, then the *carrier*. A key becomes `y = [b·k, 0]`.
The carrier's spectrum is flat at `|X|² = ε`, where the weight `|X|² / (|X|² + ε)²` has its peak `1 / 4ε`, so it is
nearly independent of `a·q`. The logit is then, up to a constant for each query,

    −scale · distance = scale / 4ε · (a·b·⟨q, k⟩ − b²·‖k‖² / 2).

The first term is the original's logit if `scale = 4ε · scaling / (a·b)`. The second, the *key power*, vanishes
with `b / a`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..attention.heads import WienerHeadsMixin
from ..attention.kernels import repeat_heads
from .calibration import Batch, get_token_mask, observe_attention

# The norm of `a·q` divided by the carrier amplitude. The logits' relative error is of this order.
DEFAULT_QUERY_TO_CARRIER_RATIO = 2.0**-7
# In a derived family, heads with logits above REFERENCE_LOGIT get a smaller ratio, to bound their absolute error. Below
# MIN_QUERY_TO_CARRIER_RATIO, float32 rounding would dominate. Built-in families keep the default ratio, which also
# supports float16 ONNX graphs.
REFERENCE_LOGIT, MIN_QUERY_TO_CARRIER_RATIO = 4.0, 2.0**-14
# The key-power term of a key of median norm, in logits.
DEFAULT_KEY_POWER = 2.0**-10


def _compute_median_norms(x: Tensor, batch: Batch) -> Tensor:
    """Reduce `(batch, heads, length, head_size)` to `(heads,)`. The median is robust to the few outlier tokens."""
    return x.float().norm(dim=-1).transpose(1, 2)[get_token_mask(batch, x)].median(0).values.clamp_min(1e-6)


def set_gains(
    converted: Any,
    batch: Batch,
    path: str | None = None,
    query_to_carrier_ratio: float = DEFAULT_QUERY_TO_CARRIER_RATIO,
    key_power: float = DEFAULT_KEY_POWER,
) -> None:
    """Set the query, key and scale gains of all layers in place, in one forward pass.

    Args:
        converted: The Wiener model.
        batch: The inputs on which the query and key norms are measured.
        path: The submodule that takes `batch`. None selects the base model.
        query_to_carrier_ratio: The median norm of `a·q` divided by the carrier amplitude.
        key_power: The key-power term of a key of median norm, in logits.
    """
    bounds_error = (
        converted.config.family.kind == "derived" and query_to_carrier_ratio <= DEFAULT_QUERY_TO_CARRIER_RATIO
    )

    def set_layer_gains(heads: WienerHeadsMixin, query: Tensor, key: Tensor, _: Any) -> None:
        if (shape := (query.shape[1], query.shape[-1])) != (expected := (len(heads.query_gain), heads.head_size)):
            raise ValueError(
                f"An attention module has the head count and size {shape}, but its attributes state {expected}. Pass "
                "`get_head_shape` to `register_family`."
            )
        scaling, key = heads.dot_product_scaling, repeat_heads(key, query)
        epsilon = heads.similarity_function.epsilon  # type: ignore[attr-defined]
        query_norm, key_norm = _compute_median_norms(query, batch), _compute_median_norms(key, batch)
        ratio = torch.full_like(query_norm, query_to_carrier_ratio)
        if bounds_error:
            reduction = (REFERENCE_LOGIT / (scaling * query_norm * key_norm)).clamp_max(1)
            ratio = (ratio * reduction).clamp_min(MIN_QUERY_TO_CARRIER_RATIO)
        a = ratio * math.sqrt(epsilon) / query_norm
        b = 2 * key_power * a / (scaling * key_norm.square())
        heads.query_gain.copy_(a)
        heads.key_gain.copy_(b)
        heads.scale_gain.copy_(4 * epsilon * scaling / (a * b * heads.scaling))

    observe_attention(converted, batch, set_layer_gains, path)
