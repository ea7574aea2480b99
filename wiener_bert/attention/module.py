"""BERT's attention module with Wiener heads. It can also be called outside a model."""

from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.models.bert.modeling_bert import BertSelfAttention

from .caching import CACHE_KEYWORDS
from .function import wiener_attention_forward
from .heads import Similarity, WienerHeadsMixin
from .positions import Phases

PastKeyValue: TypeAlias = Cache | tuple[Tensor, Tensor]


class WienerSelfAttention(WienerHeadsMixin, BertSelfAttention):
    """`probs = softmin_j(scale · distance(query_gain · q_i, key_gain · k_j))` in every head.

    A head's scale is its `scale_gain` times `config.wiener_scale`, which defaults to √(head size). The three
    gains are buffers of shape `(heads,)`. `convert_bert` sets them. With `config.wiener_qk_norm`, queries and keys
    are first normalized, and each gain has a learned factor. `config.wiener_relative_positions` adds phase shifts.

    Args:
        config: A BERT or Wiener BERT config.
        similarity_function: A `WienerSimilarityMetric(filter_dim=1, ...)`, or any callable that returns one
            distance per row of `(queries, keys)`. None takes the config's metric, or the defaults.
        gamma: The width of the uniform noise on queries and keys in training.
    """

    # These attributes are inherited from `BertSelfAttention`.
    config: PreTrainedConfig
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    dropout: nn.Dropout
    num_attention_heads: int
    attention_head_size: int
    is_causal: bool
    layer_idx: int | None

    def __init__(
        self, config: PreTrainedConfig, similarity_function: Similarity | None = None, gamma: float = 0.1
    ) -> None:
        super().__init__(config, is_causal=config.is_decoder)
        self.init_heads(config, similarity_function, gamma)
        # Set by a model whose saved config declares Wiener attention.
        self.is_declared_in_config = False
        self.register_state_dict_post_hook(_split_query_weight)
        self.register_load_state_dict_pre_hook(_join_query_weight)

    def transpose_for_scores(self, x: Tensor) -> Tensor:
        """Split a projection into heads.

        Args:
            x: A tensor `(batch, length, all_head_size)`.

        Returns:
            A view `(batch, heads, length, head_size)`.
        """
        return x.view(*x.shape[:-1], self.num_attention_heads, self.attention_head_size).transpose(1, 2)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        head_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        past_key_value: PastKeyValue | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Project the hidden states, and attend.

        Args:
            hidden_states: `(batch, queries, hidden_size)`.
            attention_mask: `(batch, keys)`, `(batch, queries, keys)`, or 4-D and broadcastable to the weights.
            head_mask: `(heads,)`, or broadcastable to the weights. Inside a model, also `(layers, heads)`.
            encoder_hidden_states: `(batch, keys, hidden_size)`, the source of the keys and values in cross-attention.
            encoder_attention_mask: Replaces `attention_mask` in cross-attention.
            past_key_value: A `Cache`, which is updated, or the `(keys, values)` of earlier tokens.
            output_attentions: Defaults to True in a direct call, and to the config's value inside a model.
            kwargs: Transformers' attention keywords, such as the `cu_seq_lens_q` of a packed batch.

        Returns:
            The context `(batch, queries, all_head_size)`, and the weights `(batch, heads, queries, keys)` or None.
        """
        # BERT's layers pass one of these keywords on every call.
        caches = [kwargs[name] for name in CACHE_KEYWORDS if name in kwargs]
        is_in_model, is_cross_attention = bool(caches), encoder_hidden_states is not None
        if output_attentions is None:
            output_attentions = self.config.output_attentions if is_in_model else True
        if past_key_value is None and is_in_model:
            past_key_value = caches[0]
        if is_cross_attention and not is_in_model and encoder_attention_mask is not None:
            attention_mask = encoder_attention_mask
        if head_mask is not None and head_mask.ndim == 2 and is_in_model:
            head_mask = head_mask[self._get_layer_index(is_in_model)]
        if head_mask is not None and head_mask.ndim == 1:
            head_mask = head_mask[:, None, None]

        key_states = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        query = self.transpose_for_scores(self.query(hidden_states))
        key, value = self._project_keys_and_values(key_states, past_key_value, is_cross_attention, is_in_model)
        kwargs |= {
            "dropout": self.dropout.p if self.training else 0.0,
            "is_causal": self.is_causal and not is_cross_attention and kwargs.get("is_causal") is not False,
            "wiener_head_mask": head_mask,
            "wiener_output_attentions": output_attentions,
        }
        if is_cross_attention:  # Relative positions are undefined between two sequences, so disable the phase shifts.
            kwargs["wiener_phases"] = Phases()
        context, probs = wiener_attention_forward(self, query, key, value, attention_mask, **kwargs)
        return context.flatten(2), probs

    def _get_layer_index(self, is_in_model: bool) -> int:
        if self.layer_idx is None and is_in_model:
            raise ValueError("`layer_idx` is None. Set it on an attention module that you assign to a layer yourself.")
        return self.layer_idx or 0

    def _project_keys_and_values(
        self, states: Tensor, past: PastKeyValue | None, is_cross_attention: bool, is_in_model: bool
    ) -> tuple[Tensor, Tensor]:
        if is_cross_attention and isinstance(past, tuple | list):
            return past[0], past[1]
        key, value = self.transpose_for_scores(self.key(states)), self.transpose_for_scores(self.value(states))
        if past is None or is_cross_attention:
            return key, value
        if isinstance(past, tuple | list):
            return torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
        cache = past.self_attention_cache if isinstance(past, EncoderDecoderCache) else past
        return cache.update(key, value, self._get_layer_index(is_in_model))


def _split_query_weight(module: WienerSelfAttention, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """If the saved config will not declare Wiener attention, save one weight in a shape that stock BERT rejects."""
    for name in (f"{prefix}query.weight", f"{prefix}query.base_layer.weight"):
        if name in state and not module.is_declared_in_config:
            state[name] = state[name].unflatten(0, (module.num_attention_heads, -1))


def _join_query_weight(module: WienerSelfAttention, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in (f"{prefix}query.weight", f"{prefix}query.base_layer.weight"):
        if name in state:
            state[name] = state[name].flatten(0, -2)
