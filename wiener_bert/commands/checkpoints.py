"""Preprocessor files and verification texts, shared by `convert`, `revert` and `export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, PreTrainedTokenizerBase

from ..conversion.inputs import MEDIA_INPUTS, Batch, get_input_names
from ..loading import load_tokenizer, wrap_loading_errors
from ..models.families import get_max_sequence_length
from ..saving.pooling import copy_pooling
from ..tables import TableOptions, read_table
from ..text.column_options import ColumnOptions
from ..text.sources import get_text_file_options

SAMPLE_TEXTS = (
    "The ferry left Lisbon before dawn, and nobody on deck spoke until the fog had lifted.",
    "I expected a dull sequel, but the last half hour is funny, sharp and even moving.",
    "Why does the invoice for March list the same delivery twice?",
    "Marie Curie moved from Warsaw to Paris in 1891 to study physics and mathematics.",
    "Stir the rice for two minutes, add the stock a ladle at a time, and keep the heat low.",
    "The central bank held its rate steady on Thursday, although prices rose faster than it had forecast.",
    "Restart the router. If the light still blinks, the fault is probably on the line.",
    "Bees find their way home by the angle of the sun, even when clouds hide most of the sky.",
)
MAX_CHECKED_TEXTS, MAX_CHECKED_TOKENS = 64, 512
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def read_texts(path: Path, column: str | None, options: TableOptions) -> list[str]:
    """Read the non-missing texts of a file.

    Args:
        path: A table, or a `.txt` file with one text per line.
        column: The text column. None detects it.
        options: The options for reading the file.
    """
    frame = read_table(path, options if column else get_text_file_options(path, options), as_text=True)
    return frame[ColumnOptions(text_column=column).find_text_columns(frame, None)[0]].dropna().tolist()


def sample_texts(texts: Sequence[str]) -> Sequence[str]:
    """Return up to `MAX_CHECKED_TEXTS` of `texts`, evenly spaced."""
    return texts[:: max(len(texts) // MAX_CHECKED_TEXTS, 1)][:MAX_CHECKED_TEXTS]


def check_output_differs_from_source(name: str, output: Path) -> None:
    """Raise a ValueError if `output` is the directory of the source model `name`."""
    if Path(name).exists() and output.exists() and output.samefile(name):
        raise ValueError(f"{output} is the model's own directory. Choose another output.")


def copy_preprocessing(name: str, model: Any, directory: Path) -> PreTrainedTokenizerBase | None:
    """Copy a checkpoint's tokenizer and pooling files, or its image or audio processor.

    Args:
        name: The Hub name or directory of the checkpoint.
        model: The loaded model, whose inputs determine the files to copy.
        directory: The destination.

    Returns:
        The tokenizer if `model` takes only text, and otherwise None.
    """
    if set(get_input_names(model)).isdisjoint(MEDIA_INPUTS):
        (tokenizer := load_tokenizer(name)).save_pretrained(directory)
        copy_pooling(name, directory)
        return tokenizer
    # A local checkpoint may have no processor files.
    if not Path(name).is_dir() or any(Path(name, file).exists() for file in PROCESSOR_FILES):
        with wrap_loading_errors(name):
            AutoProcessor.from_pretrained(name).save_pretrained(directory)
    elif Path(name, "tokenizer_config.json").exists():
        load_tokenizer(name).save_pretrained(directory)
    return None


def make_text_batches(model: Any, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[Batch]:
    """Return one batch per non-blank text. An encoder-decoder also gets the text as `decoder_input_ids`."""
    max_length = min(get_max_sequence_length(model.config), MAX_CHECKED_TOKENS)
    batches = [
        dict(tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt"))
        for text in texts
        if text.strip()
    ]
    if "decoder_input_ids" in get_input_names(model):
        return [batch | {"decoder_input_ids": batch["input_ids"]} for batch in batches]
    return batches
