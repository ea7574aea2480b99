"""The families of Transformers models that support Wiener attention.

Most families are derived from the model's code. Built-in families are those with faster code paths, an adapter, or an
older saved format.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

WIENER_PREFIX = "wiener-"
# The length limit of a model without a position table, such as T5.
DEFAULT_MAX_LENGTH = 512
# The name suffixes of normalization weights. Nearly every model has at least one match.
NORM_WEIGHT_NAMES = ("norm.weight", "Norm.weight", "norm1.weight", "ln_1.weight", "layernorm_before.weight")
_PROJ_NAMES = ("q_proj", "k_proj", "v_proj")


class PostNormLayout(NamedTuple):
    """The paths from a post-norm encoder layer to its submodules. The defaults are BERT's."""

    attention: str = "attention.self"
    attention_output: str = "attention.output.dense"
    attention_output_dropout: str | None = "attention.output.dropout"
    attention_norm: str = "attention.output.LayerNorm"
    intermediate: str = "intermediate.dense"
    activation: str = "intermediate.intermediate_act_fn"
    output: str = "output.dense"
    output_dropout: str = "output.dropout"
    output_norm: str = "output.LayerNorm"


@dataclass(frozen=True)
class Family:
    model_type: str
    """The stock `model_type`. The Wiener `model_type` adds `WIENER_PREFIX`."""
    prefix: str
    """The prefix of the stock class names."""
    kind: Literal["encoder", "decoder", "vision", "derived"] = "derived"
    """Text encoders support unpadding. A derived family runs the stock `forward` of every module."""
    attention_classes: tuple[str, ...] = ()
    """The names of the attention module classes. Empty selects all that call Transformers' attention interface."""
    projections: tuple[str, ...] = _PROJ_NAMES
    """The attribute names of the query, key and value projections, or the one name of a fused projection."""
    activation_field: str | None = "hidden_act"
    """The config field whose saved value stops stock classes from loading a Wiener checkpoint."""
    guard_weights: tuple[str, ...] = ("embeddings.LayerNorm.weight",)
    """The name suffixes of the 1-D weights whose saved shape stops stock models from resuming a Wiener checkpoint."""
    encoder_name: str = "encoder"
    """With `layout`: the child of the base model that holds the layers, in its child `layer`."""
    layout: PostNormLayout | None = None
    positions: Literal["absolute", "absolute after padding", "rotary"] = "absolute"
    """With "absolute after padding", positions start at `pad_token_id + 1`, as in RoBERTa."""
    model_classes: tuple[type[PreTrainedModel], ...] = ()
    """`model_classes`, `make_inputs` and `get_head_shape` are the arguments of `register_family`."""
    make_inputs: Callable[[Any], dict[str, Tensor]] | None = None
    get_head_shape: Callable[[nn.Module], tuple[int, int]] | None = None

    @property
    def wiener_type(self) -> str:
        return WIENER_PREFIX + self.model_type

    @property
    def stock_config_class(self) -> Any:
        return self.model_classes[0].config_class if self.model_classes else CONFIG_MAPPING[self.model_type]

    def import_stock_module(self) -> ModuleType:
        """Return the module that defines the stock model classes."""
        if self.model_classes:
            return sys.modules[self.model_classes[0].__module__]
        return import_module(self.stock_config_class.__module__.replace(".configuration_", ".modeling_"))

    def list_stock_classes(self) -> list[Any]:
        """Return the stock model classes that take the family's config."""
        if self.model_classes:
            return list(self.model_classes)
        module, config_class = self.import_stock_module(), self.stock_config_class
        exported = [getattr(module, name) for name in module.__all__ if not name.endswith("PreTrainedModel")]
        return [each for each in exported if getattr(each, "config_class", None) is config_class]


def _define_bert_variant(
    model_type: str, prefix: str, positions: Literal["absolute", "absolute after padding"]
) -> Family:
    classes, projections = (f"{prefix}SelfAttention", f"{prefix}CrossAttention"), ("query", "key", "value")
    return Family(model_type, prefix, "encoder", classes, projections, layout=PostNormLayout(), positions=positions)


ALL_FAMILIES = (
    _define_bert_variant("bert", "Bert", "absolute"),
    _define_bert_variant("roberta", "Roberta", "absolute after padding"),
    _define_bert_variant("xlm-roberta", "XLMRoberta", "absolute after padding"),
    _define_bert_variant("electra", "Electra", "absolute"),
    Family(
        "distilbert",
        "DistilBert",
        "encoder",
        ("DistilBertSelfAttention",),
        ("q_lin", "k_lin", "v_lin"),
        activation_field="activation",
        encoder_name="transformer",
        layout=PostNormLayout(
            attention="attention",
            attention_output="attention.out_lin",
            attention_output_dropout=None,
            attention_norm="sa_layer_norm",
            intermediate="ffn.lin1",
            activation="ffn.activation",
            output="ffn.lin2",
            output_dropout="ffn.dropout",
            output_norm="output_layer_norm",
        ),
    ),
    Family(
        "mpnet",
        "MPNet",
        "encoder",
        ("MPNetSelfAttention", "MPNetAttentionAdapter"),
        ("q", "k", "v"),
        layout=PostNormLayout("attention.attn", "attention.attn.o", "attention.dropout", "attention.LayerNorm"),
        positions="absolute after padding",
    ),
    Family(
        "modernbert",
        "ModernBert",
        "encoder",
        ("ModernBertAttention",),
        ("Wqkv",),
        activation_field="hidden_activation",
        guard_weights=("final_norm.weight",),
        positions="rotary",
    ),
    Family("vit", "ViT", "vision", ("ViTAttention",), _PROJ_NAMES, guard_weights=("layernorm.weight",)),
    Family("dinov2", "Dinov2", "vision", ("Dinov2Attention",), _PROJ_NAMES, guard_weights=("layernorm.weight",)),
    Family("gpt2", "GPT2", "decoder", ("GPT2Attention",), ("c_attn",), "activation_function", ("ln_f.weight",)),
    Family(
        "llama",
        "Llama",
        "decoder",
        ("LlamaAttention",),
        _PROJ_NAMES,
        guard_weights=("norm.weight",),
        positions="rotary",
    ),
)
FAMILIES = {family.model_type: family for family in ALL_FAMILIES}


# The results of `register_family`, by stock model type.
registered_families: dict[str, Family] = {}


def define_family(config_class: Any, **options: Any) -> Family:
    """Return the derived family of the stock `config_class`, with `options` as further fields."""
    prefix = config_class.__name__.removesuffix("Config")
    return Family(config_class.model_type, prefix, activation_field=None, guard_weights=NORM_WEIGHT_NAMES, **options)


@functools.cache
def _derive_family(model_type: str) -> Family:
    config_class = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else None  # noqa: SIM401
    if config_class is None or not config_class.__module__.startswith("transformers."):
        raise ValueError(
            f"Transformers has no model type {model_type!r}. For a custom type, call `register_family` first."
        )
    family = define_family(config_class)
    has_module = find_spec(config_class.__module__.replace(".configuration_", ".modeling_")) is not None
    if not has_module or not (
        hasattr(family.import_stock_module(), "ALL_ATTENTION_FUNCTIONS") or config_class.sub_configs
    ):
        raise ValueError(
            f"A model of type {model_type!r} cannot have Wiener attention, because it does not call Transformers' "
            "attention interface."
        )
    return family


def get_family(model_type: str | None) -> Family:
    """Return the family of a stock or Wiener `model_type`, or raise a ValueError."""
    stock_type = str(model_type).removeprefix(WIENER_PREFIX)
    return registered_families.get(stock_type) or FAMILIES.get(stock_type) or _derive_family(stock_type)


def is_text_encoder(config: PreTrainedConfig) -> bool:
    """Return whether a Wiener `config` describes a text model with bidirectional attention."""
    return config.family.kind == "encoder" and not getattr(config, "is_decoder", False)


def get_position_offset(config: PreTrainedConfig) -> int:
    """Return the position id of the first token of a text."""
    has_offset = _has_padding_position_offset(config.model_type.removeprefix(WIENER_PREFIX))
    return (config.pad_token_id or 0) + 1 if has_offset else 0


def get_max_sequence_length(config: PreTrainedConfig) -> int:
    """Return the maximum token count of an input of a text model."""
    position_count = getattr(config, "max_position_embeddings", None) or DEFAULT_MAX_LENGTH
    return position_count - get_position_offset(config)


def _has_padding_position_offset(model_type: str) -> bool:
    if model_type in FAMILIES:
        return FAMILIES[model_type].positions == "absolute after padding"
    try:
        definitions = vars(get_family(model_type).import_stock_module()).values()
    except ValueError:
        return False
    return any(isinstance(each, type) and hasattr(each, "create_position_ids_from_input_ids") for each in definitions)
