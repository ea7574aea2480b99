"""The layers that all autoencoder variants use."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import BertConfig
from transformers.models.bert.modeling_bert import BertCrossAttention

from ...attention.module import WienerSelfAttention
from .configuration import AutoencoderConfig


class LearnedPositionEmbedding(nn.Module):
    """Adds a learned vector per position to tokens `(batch, token_count, hidden_size)`.

    Args:
        token_count: The number of positions.
        hidden_size: The width of a token.
    """

    def __init__(self, token_count: int, hidden_size: int) -> None:
        super().__init__()
        self.offsets = nn.Parameter(torch.empty(token_count, hidden_size))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.offsets


class AutoencoderBlock(nn.Module):
    """A Transformer block: Wiener or dot-product attention, then a feed-forward network.

    Args:
        config: The autoencoder's config.
    """

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        attention_config = BertConfig(
            hidden_size=width,
            num_attention_heads=config.num_attention_heads,
            attention_probs_dropout_prob=config.dropout,
            attn_implementation="sdpa",
        )
        is_wiener = config.attention == "wiener"
        self.attention = (
            WienerSelfAttention(attention_config, gamma=0.0) if is_wiener else BertCrossAttention(attention_config)
        )
        self.attention.is_declared_in_config = True  # type: ignore[assignment]
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, config.intermediate_size),
            nn.ReLU(),
            nn.Dropout(config.dropout),
            nn.Linear(config.intermediate_size, width),
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.dropout = nn.Dropout(config.dropout)
        self.norm_first = config.norm_first

    def _apply_attention(self, tokens: Tensor, key_states: Tensor | None) -> Tensor:
        mask = None
        if key_states is not None:
            mask = ~torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)[None, None]
        keys = tokens if key_states is None else key_states
        context, _ = self.attention(tokens, attention_mask=mask, encoder_hidden_states=keys, output_attentions=False)
        return self.mix(context)

    def forward(self, tokens: Tensor, key_states: Tensor | None = None) -> Tensor:
        """Apply the block.

        Args:
            tokens: Hidden states, `(batch, tokens, hidden_size)`.
            key_states: The source of keys and values, in the same shape. Token `i` attends to every index except `i`.
                None selects unmasked self-attention.

        Returns:
            The new hidden states, `(batch, tokens, hidden_size)`.
        """
        sublayers: list[Callable[[Tensor], Tensor]] = [
            lambda states: self._apply_attention(states, key_states),
            self.feed_forward,
        ]
        for sublayer, norm in zip(sublayers, self.norms, strict=True):
            if self.norm_first:
                tokens = tokens + self.dropout(sublayer(norm(tokens)))
            else:
                tokens = norm(tokens + self.dropout(sublayer(tokens)))
        return tokens
