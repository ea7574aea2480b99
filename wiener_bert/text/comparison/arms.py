"""The initial models of a comparison. An arm is one attention type."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd
import torch
from transformers import PreTrainedModel, set_seed

from ...conversion.agreement import measure_wiener_share
from ...conversion.converting import convert_bert
from ...saving.contents import move_user_files, write_model_directory
from ..data import Collator, Example, hash_examples
from ..models import ModelOptions
from ..resuming import find_changed_settings, write_json
from ..tasks import Task
from ..tasks.base import drop_labels

logger = logging.getLogger(__name__)

ARMS = {"wiener": "Wiener", "matched-dot": "matched dot product", "dot": "dot product", "none": "no attention"}
DOT_ARMS = ("matched-dot", "dot")
CONVERTED_DIRECTORY = "converted-model"
_CONVERSION_FILE = "conversion.json"
_SHARE_SAMPLE_SIZE, _SHARE_BATCH_SIZE = 64, 8


def build_baseline_model(options: ModelOptions, task: Task, seed: int) -> PreTrainedModel:
    """Build the model with standard dot-product attention, ignoring the `wiener_*` fields of `options`."""
    config = {name: value for name, value in options.config.items() if not name.startswith("wiener_")}
    set_seed(seed)
    return replace(options, config=config).build_model(task, "dot")


def convert_and_cache_model(
    options: ModelOptions, task: Task, train: list[Example], wiener_share: float, seed: int, directory: Path
) -> None:
    """Convert the pretrained model, unless a conversion with the same settings is cached.

    Args:
        options: The model options.
        task: The task.
        train: The training examples, on which the conversion is distilled.
        wiener_share: The target Wiener share.
        seed: The random seed.
        directory: The directory of the converted model.

    Raises:
        ValueError: `options` sets a `wiener_*` field that the conversion determines.
    """
    if reserved_fields := [name for name in options.config if name.startswith("wiener_") and name != "wiener_gamma"]:
        raise ValueError(f"Conversion sets {reserved_fields[0]}, so it cannot be chosen for a pretrained model.")
    settings = asdict(options) | {
        "head": task.head,
        "data": hash_examples(train),
        "wiener_share": wiener_share,
        "seed": seed,
    }
    if (directory / _CONVERSION_FILE).exists() and not find_changed_settings(directory / _CONVERSION_FILE, settings):
        return
    logger.info("Converting %s to a Wiener share of %s", options.pretrained, wiener_share)
    # Decoding the examples gives exactly the training rows, with the same truncation.
    texts = task.tokenizer.batch_decode([example["input_ids"].tolist() for example in train], skip_special_tokens=True)
    texts = pd.Series(texts).sample(frac=1, random_state=seed).tolist()
    baseline = build_baseline_model(options, task, seed)
    if torch.accelerator.is_available():
        baseline.to(torch.accelerator.current_accelerator())
    model = convert_bert(baseline, texts=texts, tokenizer=task.tokenizer, wiener_share=wiener_share)
    if (directory / "config.json").exists() and not (directory / _CONVERSION_FILE).exists():
        move_user_files([directory], directory.parent)  # Preserve a model that `compare` did not write.
    with write_model_directory(directory, overwrite=True) as staging_directory:
        model.save_pretrained(staging_directory)
        task.tokenizer.save_pretrained(staging_directory)
        write_json(staging_directory / _CONVERSION_FILE, settings)


def build_arm_model(
    options: ModelOptions, task: Task, arm: str, seed: int, converted_directory: Path
) -> PreTrainedModel:
    """Build an arm's initial model. For one seed, all arms share the weights that conversion does not change.

    Args:
        options: The model options.
        task: The task.
        arm: A key of `ARMS`.
        seed: The seed of the initialization.
        converted_directory: The output of `convert_and_cache_model`, used only for a pretrained model.
    """
    if options.pretrained and arm in DOT_ARMS:
        return build_baseline_model(options, task, seed)
    set_seed(seed)
    if not options.pretrained:
        model = options.build_model(task, "wiener" if arm == "dot" else arm)
        if arm != "dot":
            return model
        baseline = build_baseline_model(options, task, seed)
        # Copy the Wiener model's weights, because the `wiener_*` fields affect the initial biases.
        baseline.load_state_dict(model.state_dict(), strict=False)
        return baseline
    model = replace(options, pretrained=str(converted_directory)).build_model(task, arm)
    baseline = build_baseline_model(options, task, seed)
    # The checkpoint may lack the head and the pooler, so both are initialized per seed.
    encoder_parameter_ids = {
        id(weight) for name, weight in baseline.base_model.named_parameters() if not name.startswith("pooler.")
    }
    with torch.no_grad():
        for name, weight in baseline.named_parameters():
            if id(weight) not in encoder_parameter_ids:
                model.get_parameter(name).copy_(weight)
    return model


def measure_wiener_share_on_examples(model: PreTrainedModel, examples: list[Example]) -> float:
    """Return the Wiener share of `model` on an evenly spaced sample of `examples`."""
    sample = [
        drop_labels(example)
        for example in examples[:: max(1, len(examples) // _SHARE_SAMPLE_SIZE)][:_SHARE_SAMPLE_SIZE]
    ]
    collate = Collator(model.config, labels_per_token=False)
    batches = [collate(sample[start : start + _SHARE_BATCH_SIZE]) for start in range(0, len(sample), _SHARE_BATCH_SIZE)]
    return measure_wiener_share(
        model, [{name: values.to(model.device) for name, values in batch.items()} for batch in batches]
    )
