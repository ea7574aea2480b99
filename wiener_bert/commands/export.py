"""Write a model for ONNX Runtime, and check the result against the model."""

import contextlib
import logging
import math
import sys
import tempfile
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..conversion.inputs import Batch, get_input_names, make_synthetic_batch
from ..conversion.pretrained import load_wiener_model, read_config
from ..loading import wrap_loading_errors
from ..models.families import get_max_sequence_length
from ..models.sentence_head import SentenceHead
from ..saving.contents import write_model_directory
from .checkpoints import (
    MAX_CHECKED_TOKENS,
    SAMPLE_TEXTS,
    check_output_differs_from_source,
    copy_preprocessing,
    sample_texts,
)

logger = logging.getLogger(__name__)

ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
ONNX_FILE = "model.onnx"
CHECK_BATCH_SIZE = 8
# The maximum relative error. int8 quantization of a stock encoder causes an error of up to 0.25.
MAX_ERROR, MAX_INT8_ERROR = 0.01, 0.35


class ExportCheck(NamedTuple):
    """The agreement between the ONNX graph and the PyTorch model.

    Attributes:
        error: The norm of the output difference, divided by the norm of the model's centered outputs.
        cosine: The cosine similarity of the centered outputs.
        same_predictions: The fraction of unchanged top-1 predictions, or None if the output is not logits.
    """

    error: float
    cosine: float
    same_predictions: float | None


class _NamedOutputs(nn.Module):
    """Returns the model's output tensors as a tuple, including the output of any `sentence_head`."""

    def __init__(self, model: Any, example: Batch, sentence_head: SentenceHead | None) -> None:
        super().__init__()
        self.model, self.input_names, self.sentence_head = model, list(example), sentence_head
        self.output_names = list(self._compute_outputs(example))

    def _compute_outputs(self, batch: Batch) -> Batch:
        outputs = {
            name: value for name, value in self.model(**batch, return_dict=True).items() if isinstance(value, Tensor)
        }
        if self.sentence_head is not None:
            outputs["sentence_embedding"] = self.sentence_head(outputs["last_hidden_state"], batch["attention_mask"])
        return outputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._compute_outputs(dict(zip(self.input_names, inputs, strict=True))).values())


def check_onnx_installed() -> None:
    """Import the packages of the optional extra `onnx`.

    Raises:
        ImportError: One of them is missing. The message gives the install command.
    """
    for package in ONNX_PACKAGES:
        try:
            import_module(package)
        except ImportError as error:
            raise ImportError(
                f'Exporting requires the package {package} ({error}). Run: pip install "wiener-bert[onnx]"'
            ) from error


def _load_exportable_model(name: str) -> Any:
    with wrap_loading_errors(name):
        config_overrides = {"use_cache": False} if hasattr(read_config(name), "use_cache") else {}
        model = load_wiener_model(name, dtype=torch.float32, **config_overrides)
    has_one_input = get_input_names(model) in (["input_ids"], ["pixel_values"])
    if not has_one_input or model.task == "MultipleChoice" or type(model).__name__.endswith("Backbone"):
        raise ValueError(f"{name} is a {type(model).__name__}. Export it in Python, with `torch.onnx.export`.")
    return model


def _load_sentence_head(model: Any, directory: Path) -> SentenceHead | None:
    if model.task or not (directory / "modules.json").exists():
        return None
    try:
        if not (head := SentenceHead(directory)).includes_prompt:
            raise NotImplementedError("pooling that excludes the prompt, whose length is not an input of the graph")
        return head
    except NotImplementedError as error:
        logger.warning("The export has no `sentence_embedding` output, because the model has %s.", error)
        return None


def _make_check_batches(tokenizer: Any, texts: Sequence[str], max_length: int) -> list[Batch]:
    """Return padded batches of `texts`, then one short and one long unpadded text."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = list(sample_texts([text for text in texts if text.strip()]))
    groups = [texts[start : start + CHECK_BATCH_SIZE] for start in range(0, len(texts), CHECK_BATCH_SIZE)]
    groups = [list(SAMPLE_TEXTS[:2]), *groups, [SAMPLE_TEXTS[2]], [" ".join(SAMPLE_TEXTS)]]
    options = {
        "padding": True,
        "truncation": True,
        "max_length": min(max_length, MAX_CHECKED_TOKENS),
        "return_tensors": "pt",
    }
    return [dict(tokenizer(group, **options)) for group in groups]


def _remove_inferred_shapes(file: Path) -> None:
    """Delete the graph's `value_info`, which contradicts the weights that ONNX Runtime 1.28's quantizer transposes."""
    import onnx

    model = onnx.load(file, load_external_data=False)
    del model.graph.value_info[:]
    onnx.save(model, file)


def _write_onnx(graph: _NamedOutputs, example: Batch, file: Path) -> None:
    axes = {0: "batch"} if "pixel_values" in example else {0: "batch", 1: "length"}
    # The exporter logs a warning for each operator of an optional package that is not installed.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
        program = torch.onnx.export(
            graph,
            tuple(example.values()),
            input_names=graph.input_names,
            output_names=graph.output_names,
            dynamic_shapes=(tuple(axes for _ in example),),
            verbose=False,
        )
    assert program is not None
    program.save(file)


def _flatten_output(output: Tensor, batch: Batch, is_per_token: bool) -> Tensor:
    output = output[batch["attention_mask"] != 0] if is_per_token and "attention_mask" in batch else output
    return output.flatten(0, -2).double() if output.ndim > 1 else output[:, None].double()


def _compare_outputs(expected: Tensor, actual: Tensor, is_logits: bool) -> ExportCheck:
    """Compare the outputs after centering, because a large constant offset would reduce the relative error."""
    if is_logits:
        match_fraction = (expected.argmax(1) == actual.argmax(1)).double().mean().item()
        expected, actual = expected - expected.mean(1, keepdim=True), actual - actual.mean(1, keepdim=True)
    else:
        match_fraction, expected, actual = None, expected - expected.mean(0), actual - expected.mean(0)
    cosine = torch.cosine_similarity(expected.flatten(), actual.flatten(), dim=0).item()
    return ExportCheck(((actual - expected).norm() / expected.norm()).item(), cosine, match_fraction)


def _verify_export(graph: _NamedOutputs, file: Path, batches: list[Batch]) -> ExportCheck:
    """Run `batches` through ONNX Runtime, and return the check of the output with the largest error."""
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    expected_outputs = [graph(*batch.values()) for batch in batches]
    actual_outputs = [session.run(None, {name: values.numpy() for name, values in batch.items()}) for batch in batches]
    checks = []
    for index, name in enumerate(graph.output_names):
        is_per_token = expected_outputs[0][index].ndim == 3 or name in ("start_logits", "end_logits")
        is_per_token |= type(graph.model).__name__.endswith("ElectraForPreTraining")
        expected, actual = (
            torch.cat(
                [
                    _flatten_output(torch.as_tensor(values[index]), batch, is_per_token)
                    for values, batch in zip(outputs, batches, strict=True)
                ]
            )
            for outputs in (expected_outputs, actual_outputs)
        )
        checks.append(_compare_outputs(expected, actual, is_logits=name.endswith("logits") and expected.shape[1] > 1))
    return max(checks, key=lambda check: math.inf if math.isnan(check.error) else check.error)


@torch.no_grad()
def export_checkpoint(
    name: str, output: Path, int8: bool = False, texts: Sequence[str] | None = None, overwrite: bool = False
) -> ExportCheck:
    """Write `model.onnx`, the config and the tokenizer or processor.

    Args:
        name: The Hub name or directory of the Wiener model.
        output: The output directory.
        int8: Whether to quantize the weights of the linear layers to 8 bits.
        texts: The texts on which the outputs are compared. The default is a few built-in sentences.
        overwrite: Whether to replace an export in `output`.

    Returns:
        The agreement between the export and the model.

    Raises:
        ImportError: The extra `onnx` is not installed.
        FileExistsError: `output` is not empty and `overwrite` is False.
        ValueError: `output` is the model's directory, the model is unsupported, or the error exceeds the tolerance.
            Nothing is written.
    """
    check_onnx_installed()
    from onnxruntime.quantization import quantize_dynamic

    check_output_differs_from_source(name, output)
    with write_model_directory(output, overwrite) as directory:
        model = _load_exportable_model(name)
        if (tokenizer := copy_preprocessing(name, model, directory)) is None:
            images = torch.cat([make_synthetic_batch(model, seed)["pixel_values"] for seed in range(3)])
            batches = [{"pixel_values": images[:2]}, {"pixel_values": images[2:]}]
        else:
            batches = _make_check_batches(tokenizer, texts or SAMPLE_TEXTS, get_max_sequence_length(model.config))
        graph = _NamedOutputs(model, batches[0], _load_sentence_head(model, directory)).eval()
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            float_file = Path(temporary_directory if int8 else directory, ONNX_FILE)
            _write_onnx(graph, batches[0], float_file)
            if int8:
                _remove_inferred_shapes(float_file)
                quantize_dynamic(
                    float_file,
                    directory / ONNX_FILE,
                    op_types_to_quantize=["MatMul"],
                    per_channel=True,
                    reduce_range=True,
                )
        check, max_error = _verify_export(graph, directory / ONNX_FILE, batches), MAX_INT8_ERROR if int8 else MAX_ERROR
        if not check.error <= max_error:
            raise ValueError(
                f"The export has a relative error of {check.error:.2%}, above the tolerance of {max_error:.1%}. "
                f"Nothing was written.{' Export it without `int8`.' if int8 else ''}"
            )
        model.config.save_pretrained(directory)
    return check
