"""Write the stock checkpoint of a converted model, and check it against that model."""

from pathlib import Path

from ..conversion.pretrained import load_wiener_model
from ..conversion.reverting import build_stock_model
from ..loading import wrap_loading_errors
from ..saving.contents import write_model_directory
from .checkpoints import (
    SAMPLE_TEXTS,
    check_output_differs_from_source,
    copy_preprocessing,
    make_text_batches,
    sample_texts,
)


def revert_checkpoint(name: str, output: Path, texts: list[str] | None = None, overwrite: bool = False) -> float:
    """Write the stock model with its tokenizer and pooling files.

    Args:
        name: The Hub name or directory of the converted model.
        output: The output directory.
        texts: The texts on which the outputs are compared. The default is a few built-in sentences.
        overwrite: Whether to replace a model in `output`.

    Returns:
        The minimum cosine similarity of the two models' outputs, on `texts` and on synthetic inputs.

    Raises:
        FileExistsError: `output` is not empty and `overwrite` is False.
        ValueError: `output` is the model's directory, or the outputs differ. Nothing is written.
    """
    check_output_differs_from_source(name, output)
    with write_model_directory(output, overwrite) as directory:
        with wrap_loading_errors(name):
            model = load_wiener_model(name)
        tokenizer = copy_preprocessing(name, model, directory)
        sample = sample_texts(texts or SAMPLE_TEXTS)
        stock_model, cosine = build_stock_model(model, make_text_batches(model, tokenizer, sample) if tokenizer else [])
        stock_model.save_pretrained(directory)
    return cosine
