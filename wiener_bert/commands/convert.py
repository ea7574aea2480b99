"""Convert a checkpoint into a directory, and check the result against the original."""

from pathlib import Path

from ..conversion.agreement import Agreement, measure_agreement
from ..conversion.converting import convert_bert
from ..conversion.inputs import get_input_names, make_synthetic_batch
from ..conversion.pretrained import load_stock_model
from ..conversion.probes import find_probes
from ..loading import wrap_loading_errors
from ..plots import plot_attention_pair
from ..saving.contents import write_model_directory
from .checkpoints import SAMPLE_TEXTS, check_output_differs_from_source, copy_preprocessing, make_text_batches

MAX_HELD_OUT_TEXTS = 64


def _hold_out_texts(texts: list[str] | None) -> tuple[list[str] | None, list[str]]:
    """Return the calibration texts and a held-out tenth, which is evenly spaced because `texts` may be sorted."""
    if not texts or not (held_out_count := min(len(texts) // 10, MAX_HELD_OUT_TEXTS)):
        return texts, list(SAMPLE_TEXTS)
    stride = len(texts) // held_out_count
    return [text for index, text in enumerate(texts) if index % stride or index >= stride * held_out_count], texts[
        ::stride
    ][:held_out_count]


def convert_checkpoint(
    name: str, output: Path, texts: list[str] | None = None, overwrite: bool = False, wiener_share: float | None = None
) -> Agreement:
    """Write the converted model, its tokenizer or processor, and for a single layer stack `attention.png`.

    Args:
        name: The Hub name or directory of the original model.
        output: The output directory.
        texts: The texts for calibration and distillation.
        overwrite: Whether to replace a model in `output`.
        wiener_share: The target Wiener share, which requires `texts`.

    Returns:
        The agreement with the original on a held-out tenth of `texts`, or else on built-in sentences or synthetic
        inputs.

    Raises:
        FileExistsError: `output` is not empty and `overwrite` is False.
        ValueError: `output` is the model's directory, or the model cannot be loaded or converted.
    """
    check_output_differs_from_source(name, output)
    with write_model_directory(output, overwrite) as directory:
        with wrap_loading_errors(name):
            original = load_stock_model(name)
        tokenizer, (texts, held_out_texts) = copy_preprocessing(name, original, directory), _hold_out_texts(texts)
        converted = convert_bert(original, texts=texts, tokenizer=tokenizer, wiener_share=wiener_share)
        converted.save_pretrained(directory)
        if get_input_names(original) in (["input_ids"], ["pixel_values"]) and not original.config.sub_configs:
            plot_attention_pair(original, converted, tokenizer, SAMPLE_TEXTS[0]).savefig(directory / "attention.png")
        if tokenizer is not None:
            return measure_agreement(original, converted, make_text_batches(original, tokenizer, held_out_texts))
        probe = find_probes(original)[0]
        input_names = [input_name for input_name in get_input_names(original) if input_name in probe.batch]
        return measure_agreement(original, converted, [make_synthetic_batch(original, 1, input_names)])
