"""The file names of a saved model or detector."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

# A plain Trainer writes its own README.md, so the card is saved under this name too.
CARD_FILE = "WIENER.md"
DETECTOR_FILE, TENSORS_FILE, REFERENCE_FILE = "detector.json", "detector.safetensors", "reference_rows.safetensors"
DETECTOR_FILES = (DETECTOR_FILE, TENSORS_FILE, REFERENCE_FILE)
WEIGHT_FILES = ("model.safetensors", "model-?????-of-?????.safetensors")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
ONNX_FILES = ("model.onnx", "model.onnx.data")
REPORT_FILES = ("metrics.json", "learning_curve.png", "attention.png")
POOLING_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
POOLING_MODULE_FILES = ("config.json", "model.safetensors")

_MODEL_FILES = (
    *WEIGHT_FILES,
    "model.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "modeling_wiener_*.py",
    CARD_FILE,
)
_PROCESSOR_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
)
_VOCABULARY_FILES = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "bpe.codes",
    "dict.txt",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
)
# Release 0.1 saved its code as one file for each of these modules, beside a configuration file.
_SPLIT_CONFIGURATIONS = ("configuration_wiener_bert.py", "configuration_wiener_autoencoder.py")
_SPLIT_MODULES = (
    "attention",
    "cards",
    "checkpoints",
    "dense_blocks",
    "distance",
    "features",
    "filters",
    "kernels",
    "loss",
    "masks",
    "metric",
    "noise",
    "options",
    "pairwise",
    "penalties",
    "products",
    "selection",
    "spectra",
    "tensor_ops",
    "tiled_attention",
    "toeplitz",
)


def filter_names(names: Iterable[str], patterns: Iterable[str]) -> set[str]:
    """Return the `names` that match one of the glob `patterns`."""
    return {name for pattern in patterns for name in names if fnmatchcase(name, pattern)}


def has_split_code(names: set[str]) -> bool:
    """Return whether `names` has the layout of release 0.1, with one file per module."""
    return not names.isdisjoint(_SPLIT_CONFIGURATIONS)


def select_model_files(names: set[str]) -> set[str]:
    """Return the subset of `names` that are weight, config, code or model card files."""
    split_code = [*_SPLIT_CONFIGURATIONS, *(f"wiener_{module}.py" for module in _SPLIT_MODULES)]
    return filter_names(names, [*_MODEL_FILES, *(split_code if has_split_code(names) else [])])


def select_processor_files(names: set[str]) -> set[str]:
    """Return the `names` that belong to a tokenizer or an image processor."""
    # If tokenizer.json exists, vocab.txt is not read and may be an unrelated user file.
    reads_vocabulary = "tokenizer_config.json" in names and "tokenizer.json" not in names
    return filter_names(names, _PROCESSOR_FILES + (_VOCABULARY_FILES if reads_vocabulary else ()))
