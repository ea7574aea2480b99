"""Small random models of any Transformers model type."""

from typing import Any

import torch
import transformers

from wiener_bert.models.families import get_family
from wiener_bert.models.registry import get_stock_class_names

# Each size is set in every config and sub-config that has an integer field of one of these names.
SIZES = {
    64: "hidden_size d_model n_embd word_embed_proj_dim decoder_hidden_size hidden_dim output_hidden_size",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size intermediate_size_mlp "
    "shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size decoder_intermediate_size",
    16: "head_dim d_kv embedding_size sliding_window sliding_window_size kv_lora_rank q_lora_rank v_head_dim "
    "global_head_dim attention_chunk_size projection_dim num_conv_pos_embeddings",
    8: "qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input",
    4: "num_attention_heads num_heads n_head encoder_attention_heads decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts decoder_num_attention_heads",
    2: "num_hidden_layers num_layers n_layer encoder_layers decoder_layers num_decoder_layers num_key_value_heads "
    "num_experts_per_tok decoder_num_hidden_layers",
    1: "n_group topk_group first_k_dense_replace",
}
HEAD_ORDER = ("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq", "AutoModelForCausalLM", "AutoModel")
MAX_PARAMETER_COUNT = 60_000_000


def make_tiny_config(config_class: Any) -> Any:
    """Return the default config with `SIZES`. Its other fields, such as the vocabulary, keep their values."""
    default = config_class()
    names = {config_class.attribute_map.get(name, name): size for size, text in SIZES.items() for name in text.split()}
    fields = {name: size for name, size in names.items() if type(vars(default).get(name)) is int}
    if "qk_rope_head_dim" in fields:  # Multi-head latent attention does not support grouped key heads.
        fields = {name: size for name, size in fields.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    for name in config_class.sub_configs:
        if (sub_config := getattr(default, name, None)) is not None:
            fields[name] = make_tiny_config(type(sub_config)).to_dict()
    return config_class(**fields)


def build_tiny_model(model_type: str, **changes: Any) -> Any:
    """Return a random model whose query and key weights are large enough for attention to affect its outputs."""
    family = get_family(model_type)
    names, classes = get_stock_class_names(family), family.list_stock_classes()
    name = next((names[auto] for auto in HEAD_ORDER if auto in names), None)
    model_class, config = (
        getattr(transformers, name) if name else classes[0],
        make_tiny_config(family.stock_config_class),
    )
    config.update(changes)
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > MAX_PARAMETER_COUNT:
            raise ValueError(f"The config of {model_type!r} still has {count} parameters.")
    model = model_class(config).eval()
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and any(part in name for part in ("q_proj", "k_proj", "query", "key", "qkv")):
            weight.data.normal_(0, weight.shape[1] ** -0.5)
    return model
