"""Store key features in the generation cache, so that each key is transformed once."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, StaticCache

from ..utils.tensors import disable_autocast, upcast
from .features import FeatureSpec, compute_key_features
from .fused.dispatch import has_fused_kernels
from .heads import WienerHeadsMixin, get_heads
from .positions import Phases, shift_phases

# The keywords with which layers pass the cache to their attention module, in different Transformers releases.
CACHE_KEYWORDS = ("cache", "past_key_values")


class _TransformingCache:
    """Wraps a cache for one call of an attention module, and transforms the keys that it adds."""

    def __init__(self, cache: Any, heads: WienerHeadsMixin, phases: Tensor | None) -> None:
        self.cache, self.heads, self.phases = cache, heads, phases

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def _select_features(self, layer_index: int) -> FeatureSpec | None:
        """Return the spec of the features to cache, or None to cache raw keys, as when the cache already has some."""
        if not _can_store_features(self.heads) or type(self.cache) not in (DynamicCache, StaticCache):
            return None
        layers = self.cache.layers[layer_index:][:1]
        if layers and layers[0].is_initialized and layers[0].keys.numel():
            stores_features = layers[0].keys.shape[-1] != self.heads.head_size
        else:
            stores_features = not self.heads.training  # Training adds noise to the keys before the transform.
        return self.heads.get_feature_spec() if stores_features else None

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        spec = self._select_features(layer_idx)
        with disable_autocast(key):
            stored = shift_phases(key, self.phases)
            stored = stored if spec is None else compute_key_features(upcast(stored), spec)
        # Keep features in their own dtype if `key` is float16, whose range they can exceed.
        stored = stored if key.dtype == torch.float16 and spec else stored.to(key.dtype)
        return self.cache.update(stored, value, layer_idx, *args, **kwargs)


def _can_store_features(heads: WienerHeadsMixin) -> bool:
    # The fused kernels recompute all key features faster than an extra launch could cache the new ones.
    return heads.caches_features and not has_fused_kernels(heads.key_gain.device)


def _wrap_cache(cache: Any, heads: WienerHeadsMixin, phases: Tensor | None) -> Any:
    if not isinstance(cache, EncoderDecoderCache):
        return _TransformingCache(cache, heads, phases)
    # Attention modules check `isinstance(cache, EncoderDecoderCache)`. A shallow copy shares `is_updated`.
    wrapper: Any = copy.copy(cache)
    wrapper.self_attention_cache = _TransformingCache(cache.self_attention_cache, heads, phases)
    wrapper.cross_attention_cache = _TransformingCache(cache.cross_attention_cache, heads, None)
    return wrapper


def cache_key_features(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Forward pre-hook that wraps the cache of an attention module. Keys are phase-shifted before caching."""
    for keyword in CACHE_KEYWORDS:
        if (cache := kwargs.get(keyword)) is None:
            continue
        heads = get_heads(module)
        if heads.shifts_phases and (phases := kwargs.get("wiener_phases")) is not None:
            return args, kwargs | {
                keyword: _wrap_cache(cache, heads, phases.key),
                "wiener_phases": Phases(phases.query),
            }
        if _can_store_features(heads):
            return args, kwargs | {keyword: _wrap_cache(cache, heads, None)}
    return None


cache_key_features.is_token_wise = True  # type: ignore[attr-defined]
