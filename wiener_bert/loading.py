"""Load models and tokenizers, with error messages that name the checkpoint and the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from .conversion.pretrained import UnsupportedModelError
from .models.families import get_max_sequence_length
from .saving.checkpoints import PortableModel
from .saving.checksums import verify_checksums


@contextmanager
def wrap_loading_errors(name: str) -> Iterator[None]:
    """Re-raise loading errors with a message that names the model and the cause.

    Args:
        name: The Hub name or directory that is loaded inside the context.
    """
    try:
        yield
    except UnsupportedModelError:
        raise
    except SafetensorError as error:
        raise ValueError(f"The weights in {name} are truncated or corrupted ({error}).") from error
    except (OSError, ValueError) as error:
        if Path(name).is_dir():
            raise ValueError(f"Cannot load {name}: {error}") from error
        raise OSError(f"{name} is not a directory, and could not be loaded from the Hub: {error}") from error


def load_tokenizer(name: str, **options: Any) -> PreTrainedTokenizerBase:
    """Load a tokenizer. A checkpoint without a vocabulary raises `ValueError`.

    Args:
        name: A Hub name or a local directory.
        **options: Further arguments of `AutoTokenizer.from_pretrained`.

    Returns:
        The tokenizer.
    """
    with wrap_loading_errors(name):
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    # Without vocabulary files, `from_pretrained` succeeds, but the tokenizer maps every word to the unknown token.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    return tokenizer


def set_tokenizer_max_length(
    tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel, max_length: int | None
) -> None:
    """Set the truncation length `tokenizer.model_max_length`, which is saved with the tokenizer.

    Args:
        tokenizer: The tokenizer to modify.
        model: The model, whose maximum sequence length is the upper bound.
        max_length: The length in tokens. None selects the smaller of the tokenizer's and the model's limits.
    """
    max_allowed = get_max_sequence_length(model.config)
    min_allowed = tokenizer.num_special_tokens_to_add(pair=True) + 2
    if max_length is not None and not min_allowed <= max_length <= max_allowed:
        raise ValueError(f"The maximum length must be between {min_allowed} and {max_allowed} tokens for this model.")
    tokenizer.model_max_length = max_length or min(tokenizer.model_max_length, max_allowed)


def load_config(name: str) -> PreTrainedConfig:
    """Load a config without running remote code.

    Args:
        name: A Hub name or a local directory.

    Returns:
        The config.
    """
    with wrap_loading_errors(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_trained_model(name: str, head: str, device: str | None = None) -> PreTrainedModel:
    """Load a model with a trained head. Missing weights raise `ValueError`.

    Args:
        name: A Hub name or a local directory.
        head: The suffix of the Auto class, such as `"TokenClassification"`.
        device: The target device. None selects the accelerator if one is available, and otherwise the CPU.

    Returns:
        The model on that device.
    """
    with wrap_loading_errors(name):
        model, loading_info = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
            name, output_loading_info=True, trust_remote_code=False
        )
    if not isinstance(model, PortableModel):  # A Wiener model verifies its checksums in `from_pretrained`.
        verify_checksums(name)
    if missing := sorted(loading_info["missing_keys"]):
        raise ValueError(
            f"{name} is not a trained classifier or language model: it lacks {missing[0]}. Run `wiener-bert train`."
        )
    return model.to(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
