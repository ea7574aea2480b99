"""Build the detector's autoencoder, and train it to predict each value from the others."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..models.autoencoder.configuration import AutoencoderConfig
from ..models.autoencoder.modeling import TransformerAutoencoder
from ..training.isolation import isolate_random_state, train_in_isolation
from ..utils.tensors import select_device
from .columns.schema import Schema

BATCH_SIZE = 128
# TABLE_SIZES maps a maximum feature count to (num_tokens, cell_size, output_levels). Wider rows get a smaller network
# to bound the training time.
MAX_NARROW_FEATURES = 256
TABLE_SIZES = {12: (12, 16, 12), 32: (6, 16, 12), MAX_NARROW_FEATURES: (4, 8, 8), math.inf: (4, 4, 8)}
# TABLE_EPOCHS is low because the autoencoder overfits tables, outliers included.
IMAGE_EPOCHS, TABLE_EPOCHS, MIN_STEPS = 50, 15, 60
WARP_STD = 0.06
MAX_MASKED_FRACTION = 0.4


def make_config(schema: Schema, attention: str, changes: dict[str, Any]) -> AutoencoderConfig:
    features = len(schema.input_columns)
    settings: dict[str, Any] = {"num_features": features, "attention": attention, "loss": "likelihood"}
    # Only the bottleneck decoders support other losses.
    settings["decoder"] = "dense" if "loss" in changes else "masked"
    if schema.image_shape:
        settings |= {"image_shape": schema.image_shape, "patch_size": math.ceil(max(schema.image_shape) / 4)}
        settings |= {
            "cell_size": 32 if features <= MAX_NARROW_FEATURES else 8,
            "input_noise": 0.15,
            "wrong_number_share": 0.05,
        }
    else:
        tokens, cell_size, levels = next(
            sizes for max_features, sizes in TABLE_SIZES.items() if features <= max_features
        )
        settings |= {"num_tokens": tokens, "cell_size": cell_size, "output_levels": levels}
        settings |= {
            "categories": [count for column in schema.columns for count in column.category_counts],
            "hidden_size": 32,
            "intermediate_size": 64,
        }
        settings |= {"num_attention_heads": 2}
        settings |= {"input_noise": 0.02, "wrong_number_share": 0.02, "wrong_category_share": 0.25}
    return AutoencoderConfig(**settings | changes)


def choose_step_count(config: AutoencoderConfig, row_count: int) -> int:
    max_steps = 1000 if config.image_shape and config.num_features <= MAX_NARROW_FEATURES else 300
    epochs = IMAGE_EPOCHS if config.image_shape else TABLE_EPOCHS
    return min(max(epochs * row_count // BATCH_SIZE, MIN_STEPS), max_steps)


def _warp_images(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    images = rows.view(-1, 1, *shape)
    transforms = torch.eye(2, 3) + WARP_STD * torch.randn(len(rows), 2, 3)
    grid = functional.affine_grid(transforms.to(rows.device), list(images.shape), False)
    return functional.grid_sample(images, grid, "bicubic", align_corners=False).flatten(1).clamp(0, 1)


class _AutoencoderLoss(nn.Module):
    """The training loss. Half of each batch of images is slightly warped, and some inputs of a table are masked."""

    def __init__(self, model: TransformerAutoencoder, rows: Tensor) -> None:
        super().__init__()
        self.model, self.rows = model, rows

    def forward(self, indices: Tensor) -> tuple[Tensor]:
        # `self.rows` may be on the CPU, so only the batch is moved to the device.
        rows = self.rows[indices.cpu()].to(indices.device)
        batch_position = torch.arange(len(indices), device=indices.device) / len(indices)
        if shape := self.model.config.image_shape:
            varied = batch_position < 1 / 2
            rows[varied] = _warp_images(rows[varied], shape)
            return (self.model(rows, varied=varied).loss,)
        is_masked = torch.rand_like(rows) < MAX_MASKED_FRACTION * batch_position[:, None]
        return (self.model(rows.masked_fill(is_masked, torch.nan), rows).loss,)


def train_autoencoder(config: AutoencoderConfig, rows: Tensor, steps: int | None, seed: int) -> TransformerAutoencoder:
    steps = steps or choose_step_count(config, len(rows))
    device = select_device()  # `select_device` initializes CUDA, so that the CUDA generator's state is restored too.
    with isolate_random_state(), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        model, rows = TransformerAutoencoder(config), rows.clone()
        if config.decoder == "masked":
            model.masked.fit_priors(rows)
        train_in_isolation(
            _AutoencoderLoss(model, rows),
            range(steps * BATCH_SIZE),
            lambda draws: {"indices": torch.tensor(draws) % len(rows)},
            device=device,
            seed=seed,
            max_steps=steps,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=6e-3,
            warmup_steps=steps // 10,
            adam_beta2=0.98,
            weight_decay=0.1,
            max_grad_norm=0,
        )
    # Scores are computed on the CPU, so that a saved detector gives the same ones on every machine.
    return model.cpu().eval()
