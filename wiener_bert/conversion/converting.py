"""Convert a stock model to the corresponding Wiener model class."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..attention.heads import WienerHeadsMixin
from ..models.configuration import FROM_SCRATCH_FIELDS
from ..models.families import Family, get_family, get_max_sequence_length
from ..models.injection import find_attention_modules
from ..models.pretrained import WienerPreTrainedModel
from ..models.registry import get_config_class, get_wiener_class
from ..utils.checks import check_number
from .calibration import make_padded_batch
from .containers import replace_inner_models
from .gains import set_gains
from .inputs import Batch, get_input_names
from .pretrained import rebuild_model
from .probes import Probe, compute_min_cosine, find_probes, measure_min_cosine, run_cached_step

CALIBRATION_TEXT_COUNT = 4
# Longer texts are truncated for calibration and distillation, whose cost is quadratic in the length.
MAX_TEXT_TOKENS = 512
MAX_WIENER_SHARE = 0.5
# MIN_16_BIT_COSINE is lower because rounding error accumulates across layers.
MIN_COSINE, MIN_16_BIT_COSINE = 0.998, 0.98


def get_hub_name(name_or_path: str) -> str | None:
    """Return `name_or_path`, or None if it is a local path, which must not leak into a config or model card."""
    path = Path(name_or_path)
    is_hub_name = name_or_path and not path.exists() and len(path.parts) <= 2 and name_or_path[0].isalnum()
    return name_or_path if is_hub_name else None


def _get_convertible_family(model: PreTrainedModel) -> Family:
    name = type(model).__name__
    if isinstance(model, WienerPreTrainedModel):
        raise ValueError(f"This {name} has Wiener attention already.")
    family = get_family(model.config.model_type)
    if get_wiener_class(type(model), family) is None:
        parents = [each.__name__ for each in type(model).__mro__ if each in family.list_stock_classes()]
        raise ValueError(
            f"{name} is not one of Transformers' {family.prefix} classes. Derive it from "
            f"`wiener_bert.Wiener{(*parents, f'{family.prefix}PreTrainedModel')[0]}` instead, with "
            f"`Wiener{family.prefix}Model` in place of any `{family.prefix}Model` that it builds, and load a converted "
            "checkpoint with its `from_pretrained`."
        )
    for attention in find_attention_modules(model, family) if family.attention_classes else ():
        if type(attention).__name__ not in family.attention_classes:
            raise ValueError(f"This model's attention was replaced by {type(attention).__name__}.")
    return family


def get_min_cosine(model: PreTrainedModel) -> float:
    """Return the minimum cosine similarity at which two outputs in the dtype of `model` count as equal."""
    return MIN_COSINE if model.dtype.itemsize >= 4 else MIN_16_BIT_COSINE


def _set_feature_caching(converted: Any, is_enabled: bool) -> None:
    converted.config.wiener_cache_features = is_enabled
    for heads in converted.get_wiener_heads():
        heads.caches_features = is_enabled


def _measure_cached_cosine(model: PreTrainedModel, converted: Any, probe: Probe) -> float:
    """Return the output cosine of one cached generation step, and enable feature caching if it is accurate."""
    try:
        expected = run_cached_step(model, probe)
    except Exception:  # Some models need further inputs with a cache, which only `generate` provides.
        expected = None
    if expected is None:
        return 1.0
    _set_feature_caching(converted, True)
    with contextlib.suppress(RuntimeError, ValueError, TypeError):
        if (cosine := compute_min_cosine([expected, run_cached_step(converted, probe)])) >= get_min_cosine(model):
            return cosine
    _set_feature_caching(converted, False)
    return compute_min_cosine([expected, run_cached_step(converted, probe)])


def _calibrate_and_verify_model(model: PreTrainedModel, converted: Any, batch: Batch | None) -> None:
    probes, name = find_probes(model), type(model).__name__
    try:
        for path, synthetic_batch in reversed(probes):
            set_gains(converted, synthetic_batch, path)
        if batch is not None:
            set_gains(converted, batch)
        cosine = measure_min_cosine(model, converted, probes)
        if converted.config.family.kind == "derived":
            cosine = min(cosine, _measure_cached_cosine(model, converted, probes[0]))
    except (RuntimeError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"{name} does not run with Wiener attention ({type(error).__name__}: {error}).") from error
    if not cosine >= get_min_cosine(model):
        raise ValueError(
            f"The conversion of this {name} disagrees with it: their outputs have a cosine of {cosine:.4f}, and the "
            f"minimum is {get_min_cosine(model)}. It may have hooks, or attention that is more than a dot product."
        )


def _tokenize_texts(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase | None, model: Any) -> list[list[int]]:
    config = model.config
    if (names := get_input_names(model.base_model)) != ["input_ids"]:
        raise ValueError(f"A {config.model_type!r} model takes {', '.join(names)}, so it is converted without `texts`.")
    if tokenizer is None:
        raise ValueError("Conversion with `texts` needs the model's `tokenizer`.")
    text_list = [] if isinstance(texts, str) else list(texts)
    if not text_list or not all(isinstance(text, str) for text in text_list):
        raise ValueError("`texts` must be a sequence of one or more strings.")
    token_ids = tokenizer(text_list, truncation=True, max_length=min(get_max_sequence_length(config), MAX_TEXT_TOKENS))[
        "input_ids"
    ]
    if not (token_ids := [ids for ids in token_ids if ids]):
        raise ValueError("`texts` contains only empty strings.")
    return token_ids


def build_converted_model(
    model: PreTrainedModel, batch: Batch | None = None, custom: dict[str, Any] | None = None, **settings: Any
) -> Any:
    """Convert a stock model in closed form, without distillation.

    Args:
        model: The stock model, which is not modified.
        batch: Inputs of the base model on which the gains are calibrated. None selects synthetic inputs.
        custom: The custom callables for the Wiener model's constructor.
        **settings: Wiener config fields.

    Returns:
        The Wiener model.
    """
    family = _get_convertible_family(model)
    defaults = {"wiener_gamma": 0.0, "wiener_carrier": True, "wiener_base_model": get_hub_name(model.name_or_path)}
    if requested := [name for name in FROM_SCRATCH_FIELDS if settings.get(name)]:
        raise ValueError(f"`{requested[0]}=True` would change a pretrained model. It is for models from scratch.")
    # `filter_scale=1` halves the transform length, and the closed form holds for any length.
    metric = {"wiener_metric": {"filter_scale": 1} | settings.get("wiener_metric", {})}
    config = get_config_class(family).from_stock(model.config, **defaults | settings | metric)
    converted = rebuild_model(get_wiener_class(type(model), family), config, model, **custom or {})
    heads = converted.get_wiener_heads()[0]
    if not (
        isinstance(heads, WienerHeadsMixin) and heads.get_feature_spec() and heads.has_carrier and heads.scaling > 0
    ):
        raise ValueError(
            "A pretrained model converts only to Wiener attention with the default metric (`epsilon` and "
            "`filter_scale` may differ) and a positive scale. Train other kinds of attention from scratch."
        )
    _calibrate_and_verify_model(model, converted, batch)
    # TRL loads its tokenizer and reference model from `config.name_or_path`. Adapters use `converted.name_or_path`.
    converted.config.name_or_path = model.config.name_or_path
    return converted


def convert_bert(
    model: nn.Module,
    *,
    texts: Sequence[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    wiener_share: float | None = None,
) -> Any:
    """Convert a model to a Wiener model that approximates its dot-product attention, and check the result.

    Args:
        model: A stock model, or a module that contains one, such as a `SentenceTransformer`. Neither it nor the global
            random state is modified.
        texts: The texts on which the gains are calibrated. None selects synthetic inputs.
        tokenizer: The model's tokenizer, required with `texts`.
        wiener_share: The fraction of attention that should depend on the key-power term, up to 0.5. If set, the query
            and key projections are trained on `texts` to preserve the outputs of `model`.

    Returns:
        The Wiener model, initialized with a copy of the weights of `model`.
    """
    return replace_inner_models(model, lambda inner: _convert_model(inner, texts, tokenizer, wiener_share))


def _convert_model(
    model: PreTrainedModel,
    texts: Sequence[str] | None,
    tokenizer: PreTrainedTokenizerBase | None,
    wiener_share: float | None,
) -> PreTrainedModel:
    family = _get_convertible_family(model)
    if wiener_share is not None:
        check_number("wiener_share", wiener_share, above=0)
        if wiener_share > MAX_WIENER_SHARE or texts is None:
            raise ValueError(f"`wiener_share` needs `texts`, and can be up to {MAX_WIENER_SHARE}; got {wiener_share}.")
        if not all(hasattr(each, family.projections[0]) for each in find_attention_modules(model, family)):
            raise ValueError(f"`wiener_share` trains `q_proj` and `k_proj`, which a {family.model_type!r} model lacks.")
    if texts is None:
        return build_converted_model(model)
    token_ids = _tokenize_texts(texts, tokenizer, model)
    calibration_batch = make_padded_batch(
        token_ids[:: max(len(token_ids) // CALIBRATION_TEXT_COUNT, 1)][:CALIBRATION_TEXT_COUNT]
    )
    converted = build_converted_model(model, calibration_batch)
    if wiener_share is not None:
        from .distillation import distill_attention  # Imported lazily, because Trainer is slow to import.

        distill_attention(converted, token_ids, wiener_share)
    return converted
