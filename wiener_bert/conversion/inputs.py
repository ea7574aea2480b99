"""Synthetic inputs for any model, chosen by the signature of its `forward` and by its config."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..models.families import get_max_sequence_length

# A small batch suffices: conversion uses only its query and key norms, and is accurate over a wide range of norms.
TEXT_BATCH_SIZE, SEQUENCE_LENGTH = 4, 64
NOISE_RESOLUTION, DEFAULT_IMAGE_SIZE = 8, 224
AUDIO_SAMPLE_COUNT, AUDIO_FRAME_COUNT = 16_000, 100
MEDIA_INPUTS = ("pixel_values", "pixel_values_videos", "input_features", "input_values", "grid_thw")
PATCH_GRID = (1, 4, 4)

Batch = dict[str, Tensor]


def get_input_names(model: Any) -> list[str]:
    """Return the names of the token, image and audio inputs that `model` takes."""
    parameters = inspect.signature(model.forward).parameters
    return [name for name in ("input_ids", *MEDIA_INPUTS, "decoder_input_ids") if name in parameters]


def _find_field(config: Any, *names: str) -> Any:
    """Return the first of `names` that `config` or one of its sub-configs sets."""
    configs = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    return next((x for name in names for each in configs if (x := getattr(each, name, None)) is not None), None)


def _make_token_ids(config: Any, row_count: int, generator: torch.Generator) -> Tensor:
    text_config = config.get_text_config()
    length = min(
        SEQUENCE_LENGTH,
        get_max_sequence_length(text_config),
        _find_field(config, "max_target_positions") or SEQUENCE_LENGTH,
    )
    ids = torch.arange(text_config.vocab_size, device="cpu")
    # Exclude image, video and audio placeholder tokens, which require a matching media input.
    placeholders = [
        x for name, x in vars(config).items() if name.startswith(("image_token", "video_token", "audio_token"))
    ]
    ids = ids[~torch.isin(ids, torch.tensor([x for x in placeholders if isinstance(x, int)], device="cpu"))]
    return ids[torch.randint(len(ids), (row_count, length), generator=generator, device="cpu")]


def _make_images(config: Any, row_count: int, generator: torch.Generator) -> Tensor:
    size = _find_field(config, "image_size") or DEFAULT_IMAGE_SIZE
    frame_count = _find_field(config, "num_frames", "frames_per_clip")
    shape = row_count * (frame_count or 1), _find_field(config, "num_channels") or 3, NOISE_RESOLUTION, NOISE_RESOLUTION
    images = functional.interpolate(torch.randn(shape, generator=generator, device="cpu"), size, mode="bilinear")
    return images.unflatten(0, (row_count, frame_count)) if frame_count else images


def _get_audio_shape(config: Any, name: str) -> tuple[int, ...]:
    bin_count = _find_field(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    if bin_count is None:
        return (AUDIO_SAMPLE_COUNT,)
    if (
        name == "input_features"
        and (position_count := _find_field(config, "max_source_positions"))
        and hasattr(config, "num_mel_bins")
    ):
        return bin_count, 2 * position_count  # Whisper's encoder downsamples by 2 and has a fixed input length.
    return (name == "input_values" and _find_field(config, "max_length")) or AUDIO_FRAME_COUNT, bin_count


def make_synthetic_batch(model: Any, seed: int = 0, names: list[str] | None = None) -> Batch:
    """Generate deterministic CPU inputs: random tokens, images of upsampled Gaussian noise, and white noise.

    Args:
        model: A Transformers model.
        seed: The seed of a local generator.
        names: The inputs to generate. None selects all that the model takes.
    """
    config, generator = model.config, torch.Generator("cpu").manual_seed(seed)
    names, batch = get_input_names(model) if names is None else names, {}
    row_count = 1 if set(names) & set(MEDIA_INPUTS) else TEXT_BATCH_SIZE
    if "grid_thw" in names:  # The vision tower of Qwen2-VL and its successors takes a list of flattened patches.
        patch_width = 3 * (_find_field(config, "temporal_patch_size") or 1) * config.patch_size**2
        patches = torch.randn(math.prod(PATCH_GRID), patch_width, generator=generator, device="cpu")
        first_name = next(iter(inspect.signature(model.forward).parameters))
        return {first_name: patches, "grid_thw": torch.tensor([PATCH_GRID], device="cpu")}
    for name in names:
        if name.endswith("input_ids"):
            batch[name] = _make_token_ids(config, row_count, generator)
        elif name.startswith("pixel_values"):
            batch[name] = _make_images(config, row_count, generator)
        else:
            batch[name] = torch.randn(row_count, *_get_audio_shape(config, name), generator=generator, device="cpu")
    if "input_ids" in batch:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if getattr(config, "add_cross_attention", False):
        shape = row_count, NOISE_RESOLUTION, config.hidden_size
        batch["encoder_hidden_states"] = torch.randn(shape, generator=generator, device="cpu")
    return batch


def iter_input_choices(model: Any) -> Iterator[list[str]]:
    """Yield sets of input names to try: all, and then only the tokens, which a multimodal decoder accepts alone."""
    names = get_input_names(model)
    yield names
    if (token_names := [name for name in names if name not in MEDIA_INPUTS]) and token_names != names:
        yield token_names
