"""The heads of one attention layer: their metric, their gains, and the logits that these define."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, initialization

from ..metric.features import compute_pair_features
from ..metric.options import WienerOptions
from ..metric.pairwise import compute_in_blocks
from ..metric.similarity import OPTION_NAMES, WienerSimilarityMetric
from ..metric.spectra import MATRIX_MAX_LENGTH, compute_filter_shape
from ..utils.checks import check_number
from ..utils.internals import Float32BuffersMixin, get_buffers, get_children
from ..utils.noise import add_noise
from ..utils.tensors import is_eager_cpu, is_tracing, run_checkpointed, upcast
from .features import (
    LOG_GAIN_FACTOR,
    FeatureSpec,
    compute_head_factors,
    compute_key_features,
    compute_query_features,
    normalize_vectors,
)
from .kernels import (
    repeat_heads,
)
from .positions import synthesize_signals

Similarity = Callable[[Tensor, Tensor], Tensor]
# (query head count, head size)
HeadShape = tuple[int, int]

METRIC_DEFAULTS: dict[str, Any] = {"filter_dim": 1, "mode": "forward", "epsilon": 1.0}
GAINS = ("query_gain", "key_gain", "scale_gain")
# With `wiener_qk_norm`: the initial mean power of a bin, as a fraction of epsilon, and the initial `scale_gain`.
NORMALIZED_POWER, NORMALIZED_SCALE_GAIN = 0.3, 18.0
# For queries with at least RECOMPUTE_MIN_ELEMENTS elements, the features use activation checkpointing.
RECOMPUTE_MIN_ELEMENTS = 2**18

_get_option_values = operator.attrgetter(*OPTION_NAMES)


def is_exact_metric_type(similarity: object) -> TypeGuard[WienerSimilarityMetric]:
    """Return whether the options of `similarity` describe it fully. A subclass is treated as any other callable."""
    return type(similarity) is WienerSimilarityMetric


def get_head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def get_distance_scale(config: PreTrainedConfig, head_size: int | None = None) -> float:
    """Return `config.wiener_scale`, or its default √(head size)."""
    scale = getattr(config, "wiener_scale", None)
    return math.sqrt(head_size or get_head_size(config)) if scale is None else scale


def get_heads(attention: nn.Module) -> Any:
    """Return the module with the metric and the gains: the child `wiener`, or in BERT `attention` itself."""
    return get_children(attention).get("wiener", attention)


def get_metric_defaults(has_relative_positions: bool) -> dict[str, Any]:
    """Return the options that override the defaults of `WienerSimilarityMetric` in attention."""
    return METRIC_DEFAULTS | ({"filter_scale": 1} if has_relative_positions else {})


def is_default_metric(options: WienerOptions) -> bool:
    """Return whether `options` equal the defaults of attention, apart from `epsilon` and `filter_scale`."""
    return options.is_factorizable and options.squared and options.mode == "forward" and not options.rel_epsilon


def _check_relative_positions(similarity: Similarity, head_size: int, has_carrier: bool) -> None:
    """Raise a ValueError for zero padding, a carrier or a linear convolution, which break shift invariance."""
    is_circular = isinstance(similarity, WienerSimilarityMetric) and similarity.method == "fft"
    if not is_circular or similarity.filter_scale != 1 or has_carrier or head_size % 2:  # type: ignore[attr-defined]
        raise ValueError(
            '`wiener_relative_positions=True` needs a Wiener metric with `method="fft"` and `filter_scale=1`, an even '
            f"head size and no carrier; got {similarity!r}, head size {head_size} and `wiener_carrier={has_carrier}`."
        )


def _select_features(
    options: WienerOptions, head_size: int, has_carrier: bool, is_normalized: bool, has_coefficients: bool
) -> tuple[bool, FeatureSpec | None]:
    """Return whether the logits are inner products of features, and a spec if `features.py` can compute those."""
    has_features = options.is_factorizable and options.squared and not options.store_filters
    (filter_length,) = compute_filter_shape([head_size + has_carrier], options.filter_scale)
    spec = FeatureSpec(head_size, filter_length, options.epsilon, has_carrier, is_normalized, has_coefficients)
    has_spec = has_features and is_default_metric(options) and filter_length <= MATRIX_MAX_LENGTH
    return has_features, spec if has_spec else None


# Validating the options on every call would add several percent to the latency of a short text.
@functools.lru_cache(maxsize=64)
def _select_features_cached(option_values: tuple[Any, ...], *settings: Any) -> tuple[bool, FeatureSpec | None]:
    return _select_features(WienerOptions(*option_values), *settings)


class WienerHeadsMixin(Float32BuffersMixin):
    """`probs = softmin_j(scaling · scale_gain · distance(query_gain · q_i, key_gain · k_j))` in every head.

    The three gains are buffers of shape `(heads,)`. Conversion sets them. With `has_qk_norm`, queries and keys are
    first scaled to unit norm, and each gain has a learned factor. With a carrier, the sample √epsilon is appended to
    each query, and 0 to each key. With `has_relative_positions`, queries and keys are Fourier coefficients.

    Queries, keys and values are `(batch, heads, length, head_size)`. Keys and values may have fewer heads.
    """

    # A 16-bit dtype would round the gains, or overflow.
    float32_buffer_names = GAINS
    query_gain: Tensor
    key_gain: Tensor
    scale_gain: Tensor
    # `(3, heads)` with `has_qk_norm`, in the order of `GAINS`. See `LOG_GAIN_FACTOR`.
    log_gains: Tensor | None
    # The index of this module among the attention modules of its model.
    module_index = 0
    # The attention keywords that this package does not implement, and for which it raises an error.
    unsupported_keywords: frozenset[str] = frozenset()
    # Whether a generation cache may store the features of keys.
    caches_features = True
    # The stock model's factor on dot products, recorded while there is an observer.
    dot_product_scaling: float
    # The cache key and the result of the last `compute_head_factors` call.
    cached_factors: tuple[Any, tuple[Tensor, Tensor]] | None = None
    # If set, `compute_attention` first calls it with `(self, query, key, bias)`, where the bias may be 0.0.
    observer: Callable[["WienerHeadsMixin", Tensor, Tensor, Tensor | float], None] | None = None

    def init_heads(
        self, config: PreTrainedConfig, similarity: Similarity | None, gamma: float, shape: HeadShape | None = None
    ) -> None:
        """Set the metric and the gains, with the arguments of `WienerSelfAttention`. `shape` overrides `config`."""
        head_count, self.head_size = shape or (config.num_attention_heads, get_head_size(config))
        self.has_qk_norm = getattr(config, "wiener_qk_norm", False)
        self.has_relative_positions = getattr(config, "wiener_relative_positions", False)
        # Set to False in cross-attention, and in families whose rotary embeddings apply the phase shifts.
        self.shifts_phases = self.has_relative_positions
        if similarity is None:
            options = get_metric_defaults(self.has_relative_positions) | (getattr(config, "wiener_metric", None) or {})
            similarity = WienerSimilarityMetric(**options)
        if not callable(similarity):
            raise ValueError(f"`similarity_function` must be a callable or None; got {similarity!r}.")
        if isinstance(similarity, WienerSimilarityMetric) and similarity.filter_dim != 1:
            raise ValueError(
                "Queries and keys are vectors, so attention needs `WienerSimilarityMetric(filter_dim=1, ...)`; "
                f"got `filter_dim={similarity.filter_dim}`."
            )
        check_number("gamma", gamma, at_least=0)
        self.similarity_function = similarity
        self.gamma = gamma
        self.scaling = get_distance_scale(config, self.head_size)
        self.has_carrier = getattr(config, "wiener_carrier", False)
        if self.has_carrier and not isinstance(similarity, WienerSimilarityMetric):
            raise ValueError(f"`wiener_carrier=True` needs the `epsilon` of a Wiener metric; got {similarity!r}.")
        if self.has_relative_positions:
            _check_relative_positions(similarity, self.head_size, self.has_carrier)
        for name, gain in self._get_initial_gains().items():
            self.register_buffer(name, upcast(torch.empty(head_count)).fill_(gain))
        log_gains = nn.Parameter(torch.zeros(len(GAINS), head_count)) if self.has_qk_norm else None
        self.register_parameter("log_gains", log_gains)

    def _get_initial_gains(self) -> dict[str, float]:
        if not self.has_qk_norm:
            return dict.fromkeys(GAINS, 1.0)
        norm = math.sqrt(NORMALIZED_POWER * getattr(self.similarity_function, "epsilon", 1.0))
        return dict(zip(GAINS, (norm, norm, NORMALIZED_SCALE_GAIN), strict=True))

    def reset_gains(self) -> None:
        """Initialize the gains that were not loaded from a checkpoint."""
        for name, gain in self._get_initial_gains().items():
            initialization.constant_(getattr(self, name), gain)
        if self.log_gains is not None:
            initialization.zeros_(self.log_gains)

    def extra_repr(self) -> str:
        return (
            f"scale={self.scaling:.4g}, gamma={self.gamma}, carrier={self.has_carrier}, qk_norm={self.has_qk_norm}, "
            f"relative_positions={self.has_relative_positions}"
        )

    def build_signals(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs of the distance: queries and keys after the noise, the norm, the gains and the carrier."""
        query, key = self.add_training_noise(query), self.add_training_noise(key)
        if self.has_qk_norm:
            query, key = normalize_vectors(query), normalize_vectors(key)
        query_gain, key_gain, _ = (gain.to(query.dtype)[:, None, None] for gain in self.compute_gains())
        query, key = query * query_gain, repeat_heads(key, query) * key_gain
        if self.has_relative_positions:
            return synthesize_signals(query), synthesize_signals(key)
        if not self.has_carrier:
            return query, key
        amplitude = math.sqrt(self.similarity_function.epsilon)  # type: ignore[attr-defined]
        return functional.pad(query, (0, 1), value=amplitude), functional.pad(key, (0, 1))

    def add_training_noise(self, x: Tensor) -> Tensor:
        """Return `x`, with uniform noise of width `gamma` in training mode."""
        return add_noise(x, self.gamma) if self.training else x

    def get_gains(self) -> list[Tensor]:
        """Return the three gains without their learned factors."""
        # `get_buffers` is faster than attribute access, but omits a gain that was replaced with a parameter.
        buffers = get_buffers(self)
        return [buffers[name] if name in buffers else getattr(self, name) for name in GAINS]

    def compute_gains(self) -> list[Tensor]:
        """Return the three gains, `(heads,)` each, with their learned factors."""
        if not self.has_qk_norm:
            return self.get_gains()
        return list(torch.stack(self.get_gains()) * (upcast(self.log_gains) * LOG_GAIN_FACTOR).exp())  # type: ignore[arg-type]

    def _get_feature_mode(self) -> tuple[bool, FeatureSpec | None]:
        metric = get_children(self).get("similarity_function")
        if not is_exact_metric_type(metric) or callable(metric.penalty_function):
            return False, None
        settings = self.head_size, self.has_carrier, self.has_qk_norm, self.has_relative_positions
        if is_tracing():
            has_features, spec = _select_features(metric.get_options(), *settings)
        else:
            has_features, spec = _select_features_cached(_get_option_values(metric), *settings)
        return has_features, spec if type(self).build_signals is WienerHeadsMixin.build_signals else None

    def get_feature_spec(self) -> FeatureSpec | None:
        """Return the spec of the features if the metric is of the default type, whose key features have no gain."""
        return self._get_feature_mode()[1]

    def _get_head_factors(self, spec: FeatureSpec, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return the result of `compute_head_factors`, cached in CPU inference to avoid per-operator overhead."""
        key = None
        if is_eager_cpu(query) and not torch.is_grad_enabled():
            tensors = [*self.get_gains(), *([self.log_gains] if self.has_qk_norm else [])]
            key = spec, self.scaling, query.dtype, [x.tolist() for x in tensors]  # type: ignore[union-attr]
            if (cached := self.cached_factors) is not None and cached[0] == key:
                return cached[1]
        factors = compute_head_factors(spec, [gain.to(query.dtype) for gain in self.compute_gains()], self.scaling)
        if key is not None:
            self.cached_factors = key, (factors[0].clone(), factors[1])
        return factors

    def compute_features(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, bool]:
        """Compute the per-token terms of the distance.

        Returns:
            `(query features, key features, True)` if the logits are their inner products, and otherwise
            `(query signals, key signals, False)`. The tensors are `(batch, heads, length, width)`, in at least float32.
        """
        query, key = upcast(query), upcast(key)
        has_features, spec = self._get_feature_mode()
        # The transposes restore the memory layout `(batch, length, heads, head_size)`, which needs no copy.
        if spec is not None:
            is_large = query.requires_grad and is_eager_cpu(query) and query.numel() >= RECOMPUTE_MIN_ELEMENTS
            run: Callable[..., Tensor] = run_checkpointed if is_large else _call_function
            query = self.add_training_noise(query).transpose(1, 2)
            query = run(compute_query_features, query, spec, *self._get_head_factors(spec, query)).transpose(1, 2)
            if key.shape[-1] == self.head_size:  # A `key` wider than `head_size` already holds cached features.
                key = run(compute_key_features, self.add_training_noise(key).transpose(1, 2), spec).transpose(1, 2)
            return query, key, True
        query, key = self.build_signals(query, key)
        if not has_features:
            return query, key, False
        options = self.similarity_function.get_options()  # type: ignore[attr-defined]
        query, key = query.transpose(1, 2), key.transpose(1, 2)
        scale = self.compute_gains()[2].to(query.dtype)[:, None] * self.scaling
        query, key = compute_pair_features(query, key, options, scale / -2, per_row=False)
        return query.transpose(1, 2), key.transpose(1, 2), True

    def compute_logits(self, query: Tensor, key: Tensor, are_features: bool) -> Tensor:
        """Compute the per-pair terms of the distance from the results of `compute_features`.

        Returns:
            `−scale · distance`, up to a constant per query: `(batch, heads, queries, keys)`.
        """
        if are_features:
            return query @ repeat_heads(key, query).mT
        similarity = self.similarity_function
        if is_exact_metric_type(similarity):
            distances = similarity.pairwise(query, key)
        else:
            compute_block = functools.partial(_compute_custom_distances, similarity)
            distances = compute_in_blocks(compute_block, query, key, key.shape[2:].numel())
        return distances * (self.compute_gains()[2].to(query.dtype)[:, None, None] * -self.scaling)


class WienerHeads(WienerHeadsMixin):
    """The child named `wiener` that holds the metric and the gains of a stock attention module."""

    def __init__(
        self, config: PreTrainedConfig, similarity: Similarity | None, gamma: float, shape: HeadShape | None = None
    ) -> None:
        super().__init__()
        self.init_heads(config, similarity, gamma, shape)


def _call_function(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return function(*arguments)


def _compute_custom_distances(similarity: Similarity, query: Tensor, key: Tensor) -> Tensor:
    queries, keys = torch.broadcast_tensors(query[:, :, None], key[:, None])
    distances = similarity(queries.flatten(0, 2), keys.flatten(0, 2))
    if distances.numel() != keys.shape[:3].numel():
        raise ValueError(
            f"`similarity_function` must return one distance for each of its {keys.shape[:3].numel()} rows; "
            f"got shape {tuple(distances.shape)}."
        )
    return distances.reshape(keys.shape[:3])
