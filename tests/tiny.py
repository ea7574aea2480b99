"""Factories for small test models, configs and inputs."""

import dataclasses
import subprocess
import sys
import textwrap

import oracle
import torch
from transformers import AttentionInterface, AttentionMaskInterface, BertConfig, BertTokenizer
from transformers.masking_utils import eager_mask

from wiener_bert.models.families import ALL_FAMILIES
from wiener_bert.models.registry import get_config_class, get_stock_class_names, get_wiener_classes

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "was", "very", "good", "bad", "plot", "and"]
SIZE = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 40,
    # This `initializer_range` is large enough to make the attention probabilities non-uniform.
    "initializer_range": 0.15,
}
NO_NOISE = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "wiener_gamma": 0.0}
PLAIN_DISTANCE = {"wiener_qk_norm": False, "wiener_relative_positions": False}
# `make_family_config` passes only the fields that the family's config class defines.
FAMILY_SIZE = SIZE | {
    "hidden_dim": 32,
    "embedding_size": 16,
    "mlp_ratio": 1,
    "image_size": 12,
    "patch_size": 4,
    "encoder_stride": 4,
    "local_attention": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    **dict.fromkeys(("bos_token_id", "cls_token_id"), 2),
    **dict.fromkeys(("eos_token_id", "sep_token_id"), 3),
}
TEXT_FAMILIES = [family for family in ALL_FAMILIES if family.kind != "vision"]
ENCODERS = [family for family in ALL_FAMILIES if family.kind == "encoder"]

AttentionInterface.register("oracle", oracle.compute_interface_attention)
AttentionMaskInterface.register("oracle", eager_mask)


def get_test_id(subject):
    """Return the pytest id of `subject`, a family or a model class."""
    return getattr(subject, "model_type", None) or subject.__name__


def list_model_classes(families=ALL_FAMILIES):
    return [
        model_class
        for family in families
        for model_class in get_wiener_classes(family).values()
        if hasattr(model_class, "stock_class")
    ]


def get_model_class(family, auto):
    return get_wiener_classes(family)[f"Wiener{get_stock_class_names(family)[auto]}"]


def make_family_config(family, wiener=False, **changes):
    """Return a small config for `family` with dropout disabled: a Wiener config if `wiener`, else a stock config."""
    config_class = get_config_class(family) if wiener else family.stock_config_class
    field_names = {field.name for field in dataclasses.fields(config_class)} | config_class.attribute_map.keys()
    config_kwargs = {name: value for name, value in FAMILY_SIZE.items() if name in field_names}
    config_kwargs |= {
        name: 0.0 for name in field_names if "dropout" in name or "pdrop" in name or name == "wiener_gamma"
    }
    if family.kind != "vision":
        config_kwargs["pad_token_id"] = int(family.model_type == "mpnet")  # MPNet hard-codes padding_idx=1.
    return config_class(**config_kwargs | changes)


def build_model(model_class, wiener=True, **changes):
    """Return a small `model_class` instance in eval mode, or one of its `stock_class` if `wiener` is False."""
    family = model_class.config_class.family
    changes |= {"is_decoder": True} if model_class.task == "CausalLM" and family.kind == "encoder" else {}
    return (model_class if wiener else model_class.stock_class)(make_family_config(family, wiener, **changes)).eval()


def make_inputs(model_class, mask=None, labels=False):
    """Return forward kwargs for `model_class`, with targets if `labels`. `mask` must have an even row count."""
    family, task = model_class.config_class.family, model_class.task
    if family.kind == "vision":
        inputs = {"pixel_values": torch.randn(4, 3, 12, 12)}
        if labels and task == "MaskedImageModeling":
            return inputs | {"bool_masked_pos": (torch.arange(9) % 2 == 0).expand(4, -1)}
        return inputs | ({"labels": torch.arange(4) % 2} if labels and task else {})
    mask = make_batch(4)["attention_mask"] if mask is None else mask
    input_ids = torch.randint(5, len(WORDS), mask.shape).where(mask == 1, int(family.model_type == "mpnet"))
    inputs, row_indices = {"input_ids": input_ids, "attention_mask": mask}, torch.arange(len(mask))
    if task == "MultipleChoice":
        inputs, row_indices = (
            {name: x.view(-1, 2, x.shape[1]) for name, x in inputs.items()},
            row_indices[: len(row_indices) // 2],
        )
    if not labels or not task:
        return inputs
    if task == "QuestionAnswering":
        return inputs | {"start_positions": row_indices % 2, "end_positions": row_indices % 3}
    if task in ("SequenceClassification", "MultipleChoice", "NextSentencePrediction"):
        return inputs | {"labels": row_indices % 2}
    if (task, family.model_type) == ("PreTraining", "electra"):
        return inputs | {"labels": input_ids % 2}
    inputs["labels"] = (input_ids % 2).masked_fill((mask == 0) | (input_ids % 3 == 0), -100)
    return inputs | ({"next_sentence_label": row_indices % 2} if task == "PreTraining" else {})


def get_gradients(model):
    """Return the gradients of the parameters that also exist in the stock model."""
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None and "log_gains" not in name}


def make_tokenizer():
    return BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, model_max_length=40)


def make_stock_config(**changes):
    return BertConfig(**SIZE | changes)


def make_batch(rows=3, length=9):
    """Return `input_ids` and `attention_mask` of shape `(rows, length)`, where row i ends in i padding tokens."""
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
    return {"input_ids": torch.randint(5, len(WORDS), (rows, length)) * mask, "attention_mask": mask}


def make_examples(count=8):
    return [{"input_ids": torch.randint(5, len(WORDS), (6,)), "labels": index % 2} for index in range(count)]


def run_in_subprocess(code, *arguments, **options):
    """Run `code` in a Python subprocess, assert that its exit code is 0, and return its stdout."""
    # Garbage collection would take a tenth of the import time.
    command = [sys.executable, "-c", "import gc; gc.disable()\n" + textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
