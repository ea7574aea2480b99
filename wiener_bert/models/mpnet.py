"""Adapters that reuse MPNet's weights and call Transformers' attention interface, which MPNet does not."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ..attention.function import wiener_attention_forward
from ..attention.masks import combine_masks


class MPNetAttentionAdapter(nn.Module):
    """Replaces `MPNetSelfAttention`. The position bias is part of `attention_mask`."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o, self.dropout = stock.q, stock.k, stock.v, stock.o, stock.dropout
        self.head_size = stock.attention_head_size

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        position_bias: None = None,
        output_attentions: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = (
            projection(hidden_states).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for projection in (self.q, self.k, self.v)
        )
        dropout_p = self.dropout.p if self.training else 0.0
        context, probs = wiener_attention_forward(
            self, query, key, value, attention_mask, dropout_p, wiener_output_attentions=output_attentions
        )
        return self.o(context.flatten(2)), probs


class MPNetEncoderAdapter(nn.Module):
    """Replaces `MPNetEncoder`, which would copy the position bias for each row of the batch."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.layer, self.relative_attention_bias = stock.layer, stock.relative_attention_bias
        self.relative_position_bucket = stock.relative_position_bucket
        for layer in self.layer:
            layer.attention.attn = MPNetAttentionAdapter(layer.attention.attn)

    def compute_position_bias(self, length: int, device: torch.device) -> Tensor:
        """Return the additive bias `(1, heads, length, length)`."""
        positions = torch.arange(length, device=device)
        buckets = self.relative_position_bucket(positions - positions[:, None])
        return self.relative_attention_bias(buckets).permute(2, 0, 1).contiguous()[None]

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
        **_: Any,
    ) -> BaseModelOutput:
        mask = combine_masks(attention_mask, self.compute_position_bias(hidden_states.shape[1], hidden_states.device))
        all_states, all_probs = [hidden_states], []
        for layer in self.layer:
            hidden_states, probs = layer(hidden_states, mask, output_attentions=output_attentions)
            all_states += [hidden_states] if output_hidden_states else []
            all_probs.append(probs)
        return BaseModelOutput(
            last_hidden_state=hidden_states,
            hidden_states=tuple(all_states) if output_hidden_states else None,
            attentions=tuple(all_probs) if output_attentions else None,
        )
