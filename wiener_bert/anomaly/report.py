"""Plots of a detector's scores, and of the small images that it finds anomalous."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .detector import AnomalyDetector
from .inputs import convert_to_frame


def plot_scores(scores: np.ndarray, threshold: float) -> Figure:
    """Return a histogram of `scores`, with a line at `threshold`."""
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.hist(scores, bins=60, log=True, color="#4878a8")
    axes.axvline(threshold, color="#c03030", linestyle="--", label=f"threshold {threshold:.3g}")
    axes.set(xlabel="score", ylabel="rows")
    axes.legend()
    return figure


def plot_images(detector: AnomalyDetector, rows: Any, titles: list[str] | None = None) -> Figure:
    """Return a figure with one column per small grayscale image in `rows`: the input, its prediction and its scores."""
    scorer = detector.scorer_
    encoded = scorer.run_autoencoder(scorer.schema.encode_frame(scorer.schema.align_frame(convert_to_frame(rows))))
    layers = {
        "input": encoded.inputs,
        "expected": encoded.prediction.reconstruction,
        "score": scorer.score_cells(encoded),
    }
    figure = Figure(figsize=(1.2 * len(encoded) + 0.4, 3.9), layout="constrained")
    panels = figure.subplots(3, len(encoded), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for line, (name, images) in zip(panels, layers.items(), strict=True):
        style = {"cmap": "Reds"} if name == "score" else {"cmap": "gray_r", "vmax": 1}
        for axes, image in zip(line, np.asarray(images), strict=True):
            axes.imshow(image.reshape(scorer.schema.image_shape or ()), vmin=0, **style)
        line[0].set_ylabel(name, fontsize=9)
    for axes, title in zip(panels[0], titles or [], strict=False):
        axes.set_title(title, fontsize=9)
    return figure
