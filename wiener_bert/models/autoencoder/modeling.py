"""A Transformer autoencoder for small images and for the rows of a table."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import initialization
from transformers.utils import ModelOutput

from ...attention.heads import GAINS
from ...metric.loss import WienerLoss
from ...saving.checkpoints import PortableModel
from .blocks import AutoencoderBlock, LearnedPositionEmbedding
from .configuration import AutoencoderConfig
from .masked import PER_FEATURE_OUTPUTS, MaskedNetwork

STEM_CHANNELS = 16
# With the metric's default `epsilon`, the lowest-power frequencies of a target would dominate the loss.
WIENER_LOSS_EPSILON = 1.0


@dataclass
class AutoencoderOutput(ModelOutput):
    """The output of `TransformerAutoencoder`.

    `surprise`, `log_ratio` and `excess` are anomaly scores in the shape of the input, and are 0 for a missing value.
    Below, p is the probability that the masked decoder assigns to a value. With a bottleneck, all three are the
    squared error.

    Args:
        loss: The scalar training loss.
        reconstruction: The predicted values, in the shape of the input.
        variance: The predicted variance, in the shape of the input, for a bottleneck with `loss="likelihood"`.
        latent: The bottleneck, `(batch, latent_size)`.
        encoding: The flattened encoder output, `(batch, tokens · hidden_size)`.
        surprise: (log p)², with a penalty for a numeric value outside [0, 1].
        log_ratio: log(prior / p): how much less likely the value is given the rest of its row.
        excess: −log p minus its expected value, the entropy of the prediction.
    """

    loss: Tensor | None = None
    reconstruction: Tensor | None = None
    variance: Tensor | None = None
    latent: Tensor | None = None
    encoding: Tensor | None = None
    surprise: Tensor | None = None
    log_ratio: Tensor | None = None
    excess: Tensor | None = None


class LevelTokenEmbedding(nn.Module):
    """One token per feature: its level's embedding, plus a sinusoidal position."""

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        self.token_count = config.num_features
        self.embedding = nn.Embedding(config.levels or 0, config.hidden_size)

    def forward(self, values: Tensor, is_missing: Tensor) -> Tensor:
        if (is_missing | (values < 0) | (values > 1)).any():
            raise ValueError("With `levels`, every input must be a number from 0 to 1: divide by the highest level.")
        levels, width = self.embedding.weight.shape
        channel, position = (torch.arange(size, device=values.device) for size in (width, self.token_count))
        angle = position[:, None] * 10000 ** (-(channel // 2 * 2) / width)
        sinusoids = torch.where(channel % 2 == 0, angle.sin(), angle.cos()).to(values.dtype)
        return self.embedding((values * (levels - 1)).round().long()) + sinusoids


class PatchTokenEmbedding(nn.Module):
    """One token per patch, after a small convolution that captures edges across patch borders."""

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        self.height, self.width = config.image_shape or ()
        self.patch_side = config.patch_side
        self.token_count = math.ceil(self.height / self.patch_side) * math.ceil(self.width / self.patch_side)
        self.stem = nn.Conv2d(2, STEM_CHANNELS, 3, padding=1)
        self.projection = nn.Linear(STEM_CHANNELS * self.patch_side**2, config.hidden_size)
        self.positions = LearnedPositionEmbedding(self.token_count, config.hidden_size)

    def forward(self, values: Tensor, is_missing: Tensor) -> Tensor:
        channels = torch.stack([2 * values - 0.5, is_missing.to(values.dtype)], -1).view(-1, self.height, self.width, 2)
        channels = functional.pad(channels, (0, 0, 0, -self.width % self.patch_side, 0, -self.height % self.patch_side))
        feature_maps = self.stem(channels.permute(0, 3, 1, 2)).relu().permute(0, 2, 3, 1)
        patches = feature_maps.unflatten(2, (-1, self.patch_side)).unflatten(1, (-1, self.patch_side)).transpose(2, 3)
        return self.positions(self.projection(patches.flatten(3).flatten(1, 2)))


class RowTokenEmbedding(nn.Module):
    """`num_tokens` learned projections of the entire row, so that the cost is not quadratic in `num_features`."""

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        self.token_count = config.num_tokens
        self.projection = nn.Linear(2 * config.num_features, self.token_count * config.hidden_size)

    def forward(self, values: Tensor, is_missing: Tensor) -> Tensor:
        return self.projection(torch.cat([values, is_missing.to(values.dtype)], 1)).unflatten(1, (self.token_count, -1))


def _build_transformer_stack(config: AutoencoderConfig) -> nn.Sequential:
    final_norm = nn.LayerNorm(config.hidden_size) if config.norm_first else nn.Identity()
    return nn.Sequential(*(AutoencoderBlock(config) for _ in range(config.num_hidden_layers)), final_norm, nn.Flatten())


def _build_autoencoder_decoder(config: AutoencoderConfig, token_count: int, output_size: int) -> nn.Sequential:
    if config.decoder == "transformer":
        width = token_count * config.hidden_size
        expansion_layers = nn.Linear(config.latent_size, width), nn.Unflatten(1, (token_count, config.hidden_size))
        return nn.Sequential(*expansion_layers, _build_transformer_stack(config), nn.Linear(width, output_size))
    if not config.decoder_size:
        return nn.Sequential(nn.Tanh(), nn.Linear(config.latent_size, output_size))
    hidden_size = config.decoder_size
    return nn.Sequential(nn.Linear(config.latent_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, output_size))


class TransformerAutoencoder(PortableModel):
    """Reconstructs rows from a bottleneck, or each value from the others. `Trainer` trains it on `{"inputs": row}`.

    Inputs are numeric values in [0, 1] and category indices. A bottleneck also accepts standardized values.
    NaN marks a missing value, which the model imputes.

    Args:
        config: The architecture and the loss.
    """

    config: AutoencoderConfig
    config_class = AutoencoderConfig
    source_file = __file__
    base_model_prefix = "autoencoder"
    main_input_name = "inputs"
    _keep_in_fp32_modules_strict = list(GAINS)

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__(config)
        config.check_settings()
        if config.decoder == "masked":
            self.masked = MaskedNetwork(config)
        else:
            self.tokens = (
                LevelTokenEmbedding
                if config.levels
                else PatchTokenEmbedding
                if config.image_shape
                else RowTokenEmbedding
            )(config)
            self.encoder = _build_transformer_stack(config)
            self.bottleneck = nn.Linear(self.tokens.token_count * config.hidden_size, config.latent_size)
            moment_count = 2 if config.loss == "likelihood" else 1
            self.decoder = _build_autoencoder_decoder(
                config, self.tokens.token_count, moment_count * config.num_features
            )
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        # Use PyTorch's default initialization, because BERT's scale is far too small for a network this narrow.
        if isinstance(module, LearnedPositionEmbedding):
            initialization.normal_(module.offsets, std=0.02)
        elif hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]

    def forward(
        self, inputs: Tensor, targets: Tensor | None = None, return_loss: bool = True, varied: Tensor | None = None
    ) -> AutoencoderOutput:
        """Reconstruct `inputs`.

        Args:
            inputs: `(batch, features)` or `(batch, height, width)`.
            targets: The values to score, in the shape of `inputs`. None selects `inputs`.
            return_loss: Whether the output includes `loss`.
            varied: `(batch,)` flags for rows that are synthetic augmentations of real rows. The masked decoder trains
                on them without modeling them as normal data.

        Returns:
            The reconstruction, the anomaly scores and the loss.
        """
        if inputs.ndim < 2 or inputs.shape[1:].numel() != self.config.num_features:
            raise ValueError(f"`inputs` must be (batch, {self.config.num_features}); got {tuple(inputs.shape)}.")
        # `self.dtype` fails in a `DataParallel` replica, whose weights are not registered as parameters.
        layer = self.masked.projection if self.config.decoder == "masked" else self.bottleneck
        rows = inputs.flatten(1).to(layer.weight.dtype)
        target_rows = rows if targets is None else targets.reshape(rows.shape).to(rows.dtype)
        if self.training and self.config.input_noise:
            is_numeric = rows.new_tensor(self.config.categories or [0]) == 0
            rows = rows + self.config.input_noise * torch.randn_like(rows) * is_numeric
        if self.config.decoder == "masked":
            output = AutoencoderOutput(
                **self.masked(rows, target_rows, rows.new_zeros(len(rows)) if varied is None else varied)
            )
        else:
            output = self._reconstruct_from_bottleneck(rows, target_rows, return_loss)
        reshaped = {
            name: output[name].reshape(inputs.shape) for name in (*PER_FEATURE_OUTPUTS, "variance") if name in output
        }
        return AutoencoderOutput(**{**output, **reshaped, "loss": output.loss if return_loss else None})

    def _reconstruct_from_bottleneck(self, rows: Tensor, targets: Tensor, return_loss: bool) -> AutoencoderOutput:
        # A category index is rescaled to [0, 1] and treated as numeric.
        max_category_index = (rows.new_tensor(self.config.categories or [0]) - 1).clamp_min(1)
        rows, targets, is_missing = rows / max_category_index, targets / max_category_index, rows.isnan()
        encoding = self.encoder(self.tokens(rows.masked_fill(is_missing, 0.0), is_missing))
        latent = self.bottleneck(encoding)
        mean, variance = self.decoder(latent), None
        if self.config.loss == "likelihood":
            mean, raw_variance = mean.chunk(2, 1)
            variance = functional.softplus(raw_variance - 2) + self.config.min_variance
        loss = self._compute_reconstruction_loss(mean, variance, targets) if return_loss else None
        errors = (mean - targets).detach().square().nan_to_num()
        return AutoencoderOutput(loss, mean * max_category_index, variance, latent, encoding, errors, errors, errors)

    def _compute_reconstruction_loss(self, mean: Tensor, variance: Tensor | None, targets: Tensor) -> Tensor:
        is_missing = targets.isnan()
        targets = torch.where(is_missing, mean.detach(), targets)
        if variance is not None:
            return ((mean - targets).square() / variance + variance.log()).masked_fill(is_missing, 0.0).mean() / 2
        if self.config.loss == "mse":
            return functional.mse_loss(mean, targets)
        shape = (-1, 1, *self.config.image_shape) if self.config.image_shape else (len(mean), -1)
        loss = WienerLoss(filter_dim=len(shape) // 2, epsilon=WIENER_LOSS_EPSILON)
        return loss(mean.reshape(shape), targets.reshape(shape))
