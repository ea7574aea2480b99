"""Predict every value of a row from all the others, in one pass.

An autoencoder that receives a corrupted value learns to copy it. Here no prediction depends on its own input value:

1. The features are grouped into tokens: an image's patches, or a table's columns.
2. Each token's query is a projection of all the *other* tokens. It attends to those others.
3. A feature's state combines its token's output with the *other* numeric values of that token.
4. A head maps the state to a distribution over the feature's levels or categories.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import initialization

from .blocks import AutoencoderBlock, LearnedPositionEmbedding
from .configuration import AutoencoderConfig

UNUSED_CATEGORY_LOGIT = -1e4
PER_FEATURE_OUTPUTS = ("reconstruction", "surprise", "log_ratio", "excess")


def assign_features_to_tokens(config: AutoencoderConfig) -> Tensor:
    """Return the feature indices of each token, `(tokens, cells)`. Padding cells contain `num_features`."""
    feature_count = config.num_features
    if config.image_shape:
        (height, width), side = config.image_shape, config.patch_side
        grid = functional.pad(
            torch.arange(feature_count).view(height, width), (0, -width % side, 0, -height % side), value=feature_count
        )
        return grid.unfold(0, side, side).unfold(1, side, side).reshape(-1, side**2)
    token_count = min(config.num_tokens, feature_count)
    # Round-robin assignment, because adjacent columns tend to be correlated.
    return (
        functional.pad(torch.arange(feature_count), (0, -feature_count % token_count), value=feature_count)
        .view(-1, token_count)
        .T.contiguous()
    )


def _compute_robust_loss(losses: Tensor, prior_losses: Tensor, outlier_fraction: float) -> Tensor:
    """Compute `−log((1 − f)·p + f·prior)` with `f = outlier_fraction`.

    A gross outlier then has no gradient, so the model does not overfit it.
    """
    return (
        -torch.logaddexp(math.log1p(-outlier_fraction) - losses, math.log(outlier_fraction) - prior_losses)
        if outlier_fraction
        else losses
    )


class BatchedLinear(nn.Module):
    """Independent linear layers: `(layer_count, in_features, batch) -> (layer_count, out_features, batch)`."""

    def __init__(self, layer_count: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(layer_count, out_features, in_features))
        self.bias = nn.Parameter(torch.empty(layer_count, out_features, 1))

    def reset_parameters(self) -> None:
        initialization.normal_(self.weight, std=(3 * self.weight.shape[2]) ** -0.5)
        initialization.zeros_(self.bias)

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return torch.baddbmm(self.bias, self.weight if mask is None else self.weight * mask, inputs)


class MaskedNetwork(nn.Module):
    """The masked decoder. Internally the batch axis is last, because a softmax over a short last axis is slow.

    Args:
        config: The autoencoder's config.
    """

    cells: Tensor
    number_prior: Tensor
    category_prior: Tensor

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("cells", assign_features_to_tokens(config))
        token_count, cells_per_token = self.cells.shape
        counts = config.categories or []
        self.category_features = [feature for feature, count in enumerate(counts) if count]
        self.category_counts = [count for count in counts if count]
        # A missing pixel is imputed as gray. A table has few enough features to add a missing-value indicator for each.
        input_size = config.num_features * (1 if config.image_shape else 2) + sum(counts)
        width, state_size, level_count = config.hidden_size, config.cell_size, config.output_levels
        self.projection = nn.Linear(input_size, token_count * width)
        self.varied = nn.Linear(1, width, bias=False)
        self.positions = LearnedPositionEmbedding(token_count, width)
        self.blocks = nn.ModuleList(
            AutoencoderBlock(config) for _ in range(config.num_hidden_layers if token_count > 1 else 0)
        )
        self.norm = nn.LayerNorm(width)
        self.from_token = BatchedLinear(token_count, width, cells_per_token * state_size)
        self.from_cells = BatchedLinear(token_count, cells_per_token, cells_per_token * state_size)
        self.number_head = BatchedLinear(token_count * cells_per_token, state_size, level_count)
        # A quadratic term couples the level logits of a numeric column, so that smooth relations are learned quickly.
        self.parabola_head = None if config.image_shape else BatchedLinear(token_count * cells_per_token, state_size, 2)
        # Corrupted pixels in a patch can predict each other, so `blind_head` predicts them from other patches only.
        self.blind_head = (
            BatchedLinear(token_count * cells_per_token, state_size, level_count) if config.image_shape else None
        )
        category_shape = len(self.category_counts), max(self.category_counts, default=1)
        self.category_head = (
            BatchedLinear(category_shape[0], state_size, category_shape[1]) if self.category_counts else None
        )
        # The marginal log-probabilities of the levels and categories.
        self.register_buffer(
            "number_prior", torch.full((token_count * cells_per_token, level_count, 1), -math.log(level_count))
        )
        self.register_buffer(
            "category_prior", self._compute_log_frequencies(torch.zeros(*category_shape, 1), self.category_counts)
        )

    @staticmethod
    def _compute_log_frequencies(totals: Tensor, counts: list[int]) -> Tensor:
        is_used = torch.arange(totals.shape[1])[:, None] < torch.tensor(counts).view(-1, 1, 1)
        return (totals + 0.5).log().masked_fill(~is_used, UNUSED_CATEGORY_LOGIT).log_softmax(1)

    @torch.no_grad()
    def fit_priors(self, rows: Tensor) -> None:
        """Estimate the marginal distribution of each feature. Call it before training.

        Args:
            rows: Training rows, `(batch, features)`.
        """
        level_totals = sum(
            self._compute_level_weights(self._gather_cell_values(chunk)).sum(2, keepdim=True)
            for chunk in rows.split(1024)
        )
        self.number_prior.copy_(
            self._compute_log_frequencies(torch.as_tensor(level_totals), [self.config.output_levels])
        )
        category_totals = sum(self._encode_categories(chunk).sum(2, keepdim=True) for chunk in rows.split(1024))
        self.category_prior.copy_(self._compute_log_frequencies(torch.as_tensor(category_totals), self.category_counts))

    def _gather_cell_values(self, rows: Tensor) -> Tensor:
        """Return the numeric values, `(tokens · cells, batch)`, with NaN for categorical features and padding cells."""
        numeric_values = functional.pad(rows.T, (0, 0, 0, 1), value=torch.nan)
        numeric_values[self.category_features] = torch.nan
        return numeric_values[self.cells.flatten()]

    def _compute_level_weights(self, numeric_values: Tensor) -> Tensor:
        """Return `(cells, levels, batch)` weights that interpolate each value between its two nearest levels."""
        levels = torch.arange(self.config.output_levels, device=numeric_values.device)[:, None]
        level_position = (numeric_values.clamp(0, 1) * (len(levels) - 1)).nan_to_num(-1)
        return (level_position[:, None] - levels).abs_().neg_().add_(1).relu_()

    def _encode_categories(self, rows: Tensor) -> Tensor:
        """Return one-hot codes, `(categorical features, max categories, batch)`, all 0 for a missing value."""
        category_indices = torch.arange(self.category_prior.shape[1], device=rows.device)[:, None]
        return (rows.T[self.category_features][:, None] == category_indices).to(rows.dtype)

    def _compute_cell_states(self, rows: Tensor, varied: Tensor, cell_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return two states `(tokens · cells, cell_size, batch)`: without and with the token's other cells."""
        token_count, cells_per_token = self.cells.shape
        # Numeric values are centered, and clamped so that a gross outlier does not distort every other prediction.
        centered = (2 * self._gather_cell_values(rows).clamp(-0.5, 1.5) - 1).nan_to_num()
        parts, token_indices = [centered[cell_indices]], [cell_indices // cells_per_token]
        if not self.config.image_shape:
            parts.append(rows.T.isnan().to(rows.dtype))
            token_indices.append(cell_indices // cells_per_token)
        for feature, count, one_hot in zip(
            self.category_features, self.category_counts, self._encode_categories(rows), strict=True
        ):
            parts.append(2 * one_hot[:count])
            token_indices.append((cell_indices[feature] // cells_per_token).expand(count))
        inputs = torch.cat(parts).T
        is_own = (torch.cat(token_indices) == torch.arange(token_count, device=rows.device)[:, None])[:, None]
        weight = self.projection.weight.view(token_count, -1, inputs.shape[1])
        hidden, token_embeddings = (
            functional.linear(inputs, (weight * mask).flatten(0, 1), self.projection.bias).unflatten(
                1, (token_count, -1)
            )
            for mask in (~is_own, is_own)
        )
        hidden, token_embeddings = (
            (hidden + self.varied(varied)[:, None]).relu(),
            self.positions(token_embeddings.relu()),
        )
        for block in self.blocks:
            hidden = block(hidden, token_embeddings)
        token_states = self.from_token(self.norm(hidden).permute(1, 2, 0))
        is_other = 1 - torch.eye(cells_per_token, dtype=rows.dtype, device=rows.device).repeat_interleave(
            self.config.cell_size, 0
        )
        cell_states = token_states + self.from_cells(centered.view(token_count, cells_per_token, -1), is_other)
        shape = token_count * cells_per_token, self.config.cell_size, len(rows)
        return token_states.relu().view(shape), cell_states.relu().view(shape)

    def forward(self, rows: Tensor, targets: Tensor, varied: Tensor) -> dict[str, Tensor]:
        """Predict each feature from the other features of its row.

        Args:
            rows: Inputs, `(batch, features)`.
            targets: The values to score, `(batch, features)`.
            varied: Flags for augmented rows, `(batch,)`.

        Returns:
            The scalar `loss`, and the `PER_FEATURE_OUTPUTS`, each `(batch, features)`. See `AutoencoderOutput`.
        """
        # The index of each feature in the flattened `cells`.
        cell_indices = self.cells.flatten().argsort(stable=True)[: self.config.num_features]
        token_states, cell_states = self._compute_cell_states(rows, varied.to(rows.dtype)[:, None], cell_indices)
        numeric_values = self._gather_cell_values(targets)
        weights = self._compute_level_weights(numeric_values)
        logits = self.number_head(cell_states) + self.number_prior
        levels = torch.linspace(0, 1, self.config.output_levels, dtype=rows.dtype, device=rows.device)
        if self.parabola_head is not None:
            center, log_precision = self.parabola_head(cell_states).chunk(2, 1)
            logits = logits - (3 * log_precision).clamp_max(6).exp() * (levels[:, None] - 0.5 - center / 2).square()
        log_probs = logits.log_softmax(1)
        head_log_probs = [log_probs]
        if self.blind_head is not None:
            head_log_probs.append((self.blind_head(token_states) + self.number_prior).log_softmax(1))
        losses = torch.stack([-(weights * head).sum(1) for head in head_log_probs])
        prior_losses = -(weights * self.number_prior).sum(1)
        loss = _compute_robust_loss(losses, prior_losses, self.config.wrong_number_share).mean(0).sum()
        with torch.no_grad():
            range_penalty = (numeric_values - numeric_values.clamp(0, 1)).abs().nan_to_num() * len(levels)
            probabilities = [head.exp() for head in head_log_probs]
            entropies = torch.stack(
                [-(probs * head).sum(1) for probs, head in zip(probabilities, head_log_probs, strict=True)]
            )
            numeric_outputs = (
                levels @ probabilities[0],
                (losses + range_penalty).square().mean(0),
                losses[0] - prior_losses,
                (losses - entropies).mean(0) * ~numeric_values.isnan(),
            )
            results = torch.stack(numeric_outputs)[:, cell_indices]
        if self.category_head is not None:
            weights = self._encode_categories(targets)
            states = cell_states[cell_indices[self.category_features]]
            log_probs = (self.category_head(states) + self.category_prior).log_softmax(1)
            losses = -(weights * log_probs).sum(1)
            prior_losses = -(weights * self.category_prior).sum(1)
            loss, log_ratio = (
                loss + _compute_robust_loss(losses, prior_losses, self.config.wrong_category_share).sum(),
                losses - prior_losses,
            )
            excess = losses + (log_probs.exp() * log_probs).sum(1) * weights.sum(1)
            category_outputs = torch.stack([log_probs.argmax(1).to(losses.dtype), losses.square(), log_ratio, excess])
            results[:, self.category_features] = category_outputs.detach().to(results.dtype)
        return {"loss": loss / rows.numel(), **dict(zip(PER_FEATURE_OUTPUTS, results.mT, strict=True))}
