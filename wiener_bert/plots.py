"""Plots of Wiener filters and attention. Each function returns a figure and opens no window."""

import copy
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .conversion.calibration import observe_attention, prepare_inputs, use_eval_mode
from .conversion.inputs import Batch, make_synthetic_batch
from .metric.similarity import WienerSimilarityMetric
from .models.families import get_max_sequence_length
from .utils.checks import check_count

MAX_TOKENS_SHOWN = 64


def plot_filter(recon: Tensor, target: Tensor, metric: WienerSimilarityMetric | None = None) -> Figure:
    """Plot two signals or images, and the Wiener filter between them.

    Args:
        recon: A signal `(n,)` or an image `(height, width)`.
        target: A tensor of the same shape.
        metric: The metric whose options define the filter. None selects the defaults.

    Returns:
        The figure.
    """
    if recon.ndim not in (1, 2):
        raise ValueError(f"`recon` must be a signal (n,) or an image (height, width); got {tuple(recon.shape)}.")
    options = (metric or WienerSimilarityMetric()).get_options(filter_dim=recon.ndim, store_filters="unorm")
    metric = WienerSimilarityMetric(**vars(options))
    signals = [torch.as_tensor(x).detach().cpu() for x in (recon, target)]
    distance = metric(*(x[None] if x.ndim == 1 else x[None, None] for x in signals)).item()
    assert metric.filters is not None
    taps = metric.filters.reshape(metric.filters.shape[-recon.ndim :])

    figure = Figure(figsize=(10, 3), layout="constrained")
    *signal_axes, filter_axes = figure.subplots(1, 3, width_ratios=[1, 1, 3 - recon.ndim])
    for axes, signal, title in zip(signal_axes, signals, ("recon", "target"), strict=True):
        axes.set_title(title)
        if signal.ndim == 1:
            axes.plot(signal.float())
        else:
            axes.imshow(signal.float().numpy(), cmap="gray_r")
    filter_axes.set(title=f"Wiener filter (distance {distance:.3g})", xlabel="lag")
    height, width = (size / 2 for size in torch.atleast_2d(taps).shape)
    if taps.ndim == 1:
        filter_axes.stem(torch.arange(len(taps)) - len(taps) // 2, taps, markerfmt=".", basefmt=" ")
    else:
        peak = taps.abs().max().item()
        filter_axes.imshow(taps.numpy(), cmap="RdBu_r", vmin=-peak, vmax=peak, extent=(-width, width, height, -height))
    return figure


def _tokenize_text(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[Batch, list[str]]:
    max_length = min(get_max_sequence_length(model.config), MAX_TOKENS_SHOWN)
    batch = dict(tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt"))
    if not batch["input_ids"].numel():
        raise ValueError("`text` has no tokens.")
    return batch, [tokenizer.decode([token]).strip() for token in batch["input_ids"][0]]


def _compute_attention(model: PreTrainedModel, batch: Batch, layer: int) -> Tensor:
    """Return the attention probabilities `(heads, queries, keys)` of `layer` for the first row of `batch`."""
    with use_eval_mode(model):
        output = model.base_model(**prepare_inputs(model, batch), output_attentions=True, return_dict=True)
    return output.attentions[layer][0].float().cpu()


def _draw_attention(axes: Axes, probs: Tensor, tokens: list[str] | None, title: str, max_probability: float) -> Any:
    image = axes.imshow(probs.numpy(), vmin=0, vmax=max_probability, cmap="Blues", aspect="auto")
    axes.set(title=title, xlabel="key", ylabel="query")
    if tokens:
        axes.set_xticks(range(len(tokens)), tokens, rotation=90, parse_math=False)
        axes.set_yticks(range(len(tokens)), tokens, parse_math=False)
    return image


def plot_attention_pair(
    original: PreTrainedModel,
    converted: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    text: str,
    layer: int = 0,
) -> Figure:
    """Plot one layer's attention, averaged over heads, before and after conversion.

    Args:
        original: The stock model.
        converted: Its conversion.
        tokenizer: The models' tokenizer. With None, a synthetic input replaces `text`.
        text: The input, which is truncated to at most 64 tokens.
        layer: The layer index.

    Returns:
        The figure.
    """
    batch, tokens = _tokenize_text(original, tokenizer, text) if tokenizer else (make_synthetic_batch(original), None)
    # Only the eager kernel gives a stock model's probabilities. The copy shares the original's weights.
    eager = copy.deepcopy(original, {id(parameter): parameter for parameter in original.parameters()})
    eager.set_attn_implementation("eager")
    maps = [_compute_attention(model, batch, layer).mean(0) for model in (eager, converted)]

    figure = Figure(figsize=(11, 5.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, probs, title in zip(panels, maps, ("Original (dot product)", "Converted (Wiener)"), strict=True):
        image = _draw_attention(axes, probs, tokens, title, maps[0].max().item())
        axes.label_outer()
    figure.colorbar(image, ax=panels, shrink=0.7, label=f"attention in layer {layer}, mean of heads")
    return figure


def _compute_filter_residuals(model: Any, batch: Batch, layer: int, head: int, pairs: list[tuple[int, int]]) -> Tensor:
    """Return `v − δ` for each pair of a query and a key."""
    layer_heads = model.get_wiener_heads()[layer]
    signals: list[Tensor] = []

    def record_signals(heads: Any, query: Tensor, key: Tensor, _: Any) -> None:
        if heads is layer_heads:
            signals.extend(x[0, head].cpu() for x in heads.build_signals(query.double(), key.double()))

    observe_attention(model, batch, record_signals)
    metric = WienerSimilarityMetric(**vars(layer_heads.similarity_function.get_options(store_filters="unorm")))
    queries, keys = zip(*pairs, strict=True)
    metric(signals[0][list(queries)], signals[1][list(keys)])
    assert metric.filters is not None
    return metric.filters - metric.make_delta(metric.filters.shape[1:])


def plot_head(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    layer: int,
    head: int,
    pairs: list[tuple[int, int]] | None = None,
) -> Figure:
    """Plot one head's attention, and the Wiener filters of selected query-key pairs.

    Args:
        model: A Wiener text model whose heads use a `WienerSimilarityMetric`.
        tokenizer: The model's tokenizer.
        text: The input, which is truncated to at most 64 tokens.
        layer: The layer index.
        head: The head index.
        pairs: Token indices `(query, key)`. None selects the pair of distinct non-special tokens with the highest
            attention, and that query's pair with the lowest.

    Returns:
        The figure.
    """
    all_heads = model.get_wiener_heads() if hasattr(model, "get_wiener_heads") else []
    if not all_heads or not isinstance(all_heads[0].similarity_function, WienerSimilarityMetric):
        raise ValueError(f"`plot_head` needs a model whose heads use a Wiener metric; got {type(model).__name__}.")
    for name, index, count in (("layer", layer, len(all_heads)), ("head", head, model.config.num_attention_heads)):
        check_count(name, index, at_least=-count)
        if index >= count:
            raise ValueError(f"`{name}` must be an index from 0 to {count - 1}; got {index}.")
    batch, tokens = _tokenize_text(model, tokenizer, text)
    probs = _compute_attention(model, batch, layer)[head]
    pairs = pairs or _select_default_pairs(probs, batch["input_ids"][0], tokenizer)
    if any(not 0 <= position < len(tokens) for pair in pairs for position in pair):
        raise ValueError(f"`pairs` must contain token indices from 0 to {len(tokens) - 1}; got {pairs}.")
    residuals = _compute_filter_residuals(model, batch, layer, head, pairs)

    figure = Figure(figsize=(12, max(5.2, 1.6 * len(pairs))), layout="constrained")
    grid = figure.add_gridspec(1, 2)
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    map_axes = left.subplots()
    left.colorbar(
        _draw_attention(map_axes, probs, tokens, f"Layer {layer}, head {head}", probs.max().item()), shrink=0.7
    )
    panels = right.subplots(len(pairs), sharex=True, sharey=True, squeeze=False)[:, 0]
    for number, (axes, (query, key), residual) in enumerate(zip(panels, pairs, residuals, strict=True), start=1):
        color = f"C{number}"
        map_axes.plot(key, query, marker="s", markersize=13, fillstyle="none", color=color, markeredgewidth=2)
        axes.stem(torch.arange(len(residual)) - len(residual) // 2, residual, linefmt=color, markerfmt=" ", basefmt=" ")
        title = f"{tokens[query]} → {tokens[key]}: attention {probs[query, key]:.2f}"
        axes.set_title(f"{title}, distance {residual.square().sum() / 2:.4g}", parse_math=False)
        axes.set_ylabel("filter − impulse")
    panels[-1].set_xlabel("lag")
    return figure


def _select_default_pairs(probs: Tensor, ids: Tensor, tokenizer: PreTrainedTokenizerBase) -> list[tuple[int, int]]:
    is_word = ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))
    is_word_pair = is_word[:, None] & is_word & ~torch.eye(len(ids), dtype=torch.bool) & (probs > 0)
    query, top_key = divmod(int((probs + is_word_pair).argmax()), len(ids))
    return [(query, top_key), (query, int((probs[query] - 2 * is_word_pair[query] + (probs[query] == 0)).argmin()))]
