"""The config fields of Wiener attention, which extend the config of a family."""

import dataclasses
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from transformers import PreTrainedConfig

from ..attention.function import ATTENTION_NAME
from ..attention.heads import get_head_size, get_metric_defaults, is_default_metric
from ..metric.options import WienerOptions
from ..metric.similarity import OPTION_NAMES, WienerSimilarityMetric
from ..saving.checkpoints import PortableConfig, check_format
from ..utils.checks import check_choice, check_number
from ..utils.internals import FixedAttentionConfigMixin
from .discovery import has_phase_shift_layout
from .families import Family

MODEL_FORMAT = 4
# These fields are False in checkpoints that lack them, which are those of format 3 and earlier.
FROM_SCRATCH_FIELDS = ("wiener_qk_norm", "wiener_relative_positions")
# ACTIVATION_GUARD prefixes the saved activation name, so that a stock class fails with this text in its error.
ACTIVATION_GUARD = "this is a Wiener BERT, so import wiener_bert and load it with an Auto class:"
# A derived family saves ATTENTION_GUARD as its `attn_implementation`, for the same purpose.
ATTENTION_GUARD = "Wiener attention (use the WienerBert or Auto classes)"
# These fields describe the source checkpoint, so a derived config does not inherit them.
ORIGIN_FIELDS = ("model_type", "architectures", "_name_or_path", "transformers_version", "auto_map")


class WienerConfig(FixedAttentionConfigMixin, PortableConfig):
    """The base class of `WienerBertConfig` and the configs of the other families.

    Args:
        wiener_metric: Options of `WienerSimilarityMetric`, which override `filter_dim=1, mode="forward", epsilon=1.0`.
        wiener_scale: The factor on distances in the softmin. None means √(head size).
        wiener_gamma: The width of the uniform noise on queries and keys in training.
        wiener_carrier: Whether the sample √epsilon is appended to each query. Conversion sets it.
        wiener_qk_norm: Whether queries and keys are normalized before the distance, with learned gains.
        wiener_relative_positions: Whether positions are encoded as phase shifts, so that the distance depends on
            offsets only. For both fields, None means True with the default metric, an even head size and no carrier.
        wiener_skip_work: With True, a text encoder skips only work that no caller can observe. With "padding", a base
            model also skips padding, and returns zeros there. With False, nothing is skipped.
        wiener_cache_features: Whether a generation cache stores the features of keys. None means True for the
            families in the table. Conversion of another family sets it if the model passes cached keys on unchanged.
        wiener_custom: The names of the custom callables, by role. The model sets this.
        wiener_base_model: The Hub name of the model that was converted, if any.
        wiener_format: The version of the saved format.
    """

    family: ClassVar[Family]
    attention_name = ATTENTION_NAME
    load_hint: ClassVar[str] = "Convert a stock model with `make_bert_model(pretrained=...)` or `convert_bert`."

    wiener_metric: dict[str, Any] = dataclasses.field(default_factory=dict)
    wiener_scale: float | None = None
    wiener_gamma: float = 0.1
    wiener_carrier: bool = False
    wiener_qk_norm: bool | None = None
    wiener_relative_positions: bool | None = None
    wiener_skip_work: bool | Literal["padding"] = True
    wiener_cache_features: bool | None = None
    wiener_custom: dict[str, str] = dataclasses.field(default_factory=dict)
    wiener_base_model: str | None = None
    wiener_format: int = MODEL_FORMAT

    def check_settings(self) -> None:
        """Validate the `wiener_*` fields."""
        check_format(self.wiener_format, MODEL_FORMAT, "model")
        if self.wiener_scale is not None:
            check_number("wiener_scale", self.wiener_scale, at_least=0)
        check_number("wiener_gamma", self.wiener_gamma, at_least=0)
        check_choice("wiener_carrier", self.wiener_carrier, (False, True))
        check_choice("wiener_skip_work", self.wiener_skip_work, (False, True, "padding"))
        if not isinstance(self.wiener_metric, dict) or not set(self.wiener_metric) <= set(OPTION_NAMES):
            raise ValueError(
                f"`wiener_metric` must be a dict with keys among {', '.join(OPTION_NAMES)}; got {self.wiener_metric!r}."
            )
        if callable(self.wiener_metric.get("penalty_function")):
            raise ValueError(
                "`wiener_metric` must be JSON-serializable. Pass a metric with a custom penalty as `wiener_similarity`."
            )
        if unset_fields := [name for name in FROM_SCRATCH_FIELDS if getattr(self, name) is None]:
            self.defaulted_fields = unset_fields
            options = WienerSimilarityMetric(**get_metric_defaults(True) | self.wiener_metric).get_options()
            self.apply_defaults(options if self.wiener_format >= 4 else None)
        for name in FROM_SCRATCH_FIELDS:
            check_choice(name, getattr(self, name), (False, True))
        self.wiener_format = MODEL_FORMAT
        defaults = get_metric_defaults(bool(self.wiener_relative_positions))
        self.wiener_metric = dataclasses.asdict(WienerSimilarityMetric(**defaults | self.wiener_metric).get_options())
        if self.family.kind == "derived" and self.wiener_relative_positions and not self._has_phase_shifts():
            raise ValueError(
                f"`wiener_relative_positions=True` is not supported for the model type {self.family.model_type!r}: it "
                "needs rotary embeddings over both halves of each head."
            )
        if (field := self.family.activation_field) is None:
            return
        if not isinstance(activation := getattr(self, field), str):
            raise ValueError(
                f"`{field}` must be the name of an activation, so that it can be saved; got {activation!r}."
            )
        setattr(self, field, activation.removeprefix(ACTIVATION_GUARD))

    def _has_phase_shifts(self) -> bool:
        return self.family.kind != "derived" or has_phase_shift_layout(self.family.import_stock_module(), self)

    def apply_defaults(self, options: WienerOptions | None) -> None:
        """Set `wiener_qk_norm` and `wiener_relative_positions`, if they were not given.

        Args:
            options: The metric's options, or None for custom attention.
        """
        is_supported = options is not None and is_default_metric(options) and options.filter_scale == 1
        is_supported = is_supported and not self.wiener_carrier and self._has_phase_shifts()
        for name in getattr(self, "defaulted_fields", ()):
            setattr(self, name, is_supported and get_head_size(self) % 2 == 0)

    def validate(self) -> None:
        """Call `check_settings`, as Transformers' validation hook."""
        self.check_settings()

    def to_dict(self) -> dict[str, Any]:
        """Return all fields, with the activation name prefixed so that stock classes reject it."""
        field = self.family.activation_field
        fields = {name: value for name, value in super().to_dict().items() if name != "defaulted_fields"}
        # Omit a local `name_or_path`, which PEFT would publish in an adapter's card.
        if self.name_or_path and Path(self.name_or_path).is_dir():
            del fields["_name_or_path"]
        return fields if field is None else fields | {field: ACTIVATION_GUARD + getattr(self, field)}

    def to_diff_dict(self) -> dict[str, Any]:
        """Return the fields to save in `config.json`."""
        fields = super().to_diff_dict()
        # Guard the sub-configs too, because the class of a submodel reads only its sub-config.
        if self.family.activation_field is None:
            for each in (fields, *(fields.get(name) or {} for name in self.sub_configs)):
                each["attn_implementation"] = ATTENTION_GUARD
        return fields

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Build a config from saved fields.

        Args:
            config_dict: The fields. `wiener_qk_norm` and `wiener_relative_positions` are False if they are missing.
            **kwargs: Further arguments of `PreTrainedConfig.from_dict`.

        Returns:
            The config.
        """
        return super().from_dict(dict.fromkeys(FROM_SCRATCH_FIELDS, False) | config_dict, **kwargs)

    @classmethod
    def from_stock(cls, config: PreTrainedConfig, **overrides: Any) -> Self:
        """Build a Wiener config from a stock config.

        Args:
            config: The stock config.
            **overrides: Fields to set.

        Returns:
            A config with the sizes and labels of `config`, and without its `ORIGIN_FIELDS`.
        """
        return cls(**{name: value for name, value in config.to_dict().items() if name not in ORIGIN_FIELDS} | overrides)

    def to_stock(self, **overrides: Any) -> PreTrainedConfig:
        """Build the stock config of the family.

        Args:
            **overrides: Fields to set.

        Returns:
            A stock config with the same sizes and labels.
        """
        dropped = (*ORIGIN_FIELDS, "output_attentions")
        fields = {name: value for name, value in self.to_dict().items() if not name.startswith(("wiener_", *dropped))}
        if (field := self.family.activation_field) is not None:
            fields[field] = getattr(self, field)
        return self.family.stock_config_class(**fields | overrides)
