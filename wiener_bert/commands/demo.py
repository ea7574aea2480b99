"""Classification and anomaly detection on scikit-learn's bundled digits (Alpaydin and Kaynak, 1998)."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from transformers import default_data_collator

from ..anomaly.detector import AnomalyDetector
from ..anomaly.report import plot_images
from ..factory import make_bert_model
from ..training.isolation import isolate_random_state, train_in_isolation

IMAGE_SIZE, PLOTTED_IMAGE_COUNT = 8, 8
GRID_SIZE, PATTERN_COUNT, BINARIZATION_THRESHOLD = IMAGE_SIZE // 2, 16, 7
CLASSIFIER_STEPS = 1500
CLASSIFIER_CONFIG: dict[str, Any] = {
    "vocab_size": 1 + GRID_SIZE**2 * PATTERN_COUNT,
    "pad_token_id": None,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "hidden_dropout_prob": 0.2,
    "initializer_range": 0.1,
}


def tokenize_images(images: np.ndarray) -> torch.Tensor:
    """Return a class token (0), then one token per 2x2 patch that encodes its index and its binarized pixels."""
    bits = (torch.tensor(images) >= BINARIZATION_THRESHOLD).long().view(-1, GRID_SIZE, 2, GRID_SIZE, 2).transpose(2, 3)
    patterns = bits.reshape(-1, GRID_SIZE**2, 4) @ torch.tensor([1, 2, 4, 8])
    return torch.nn.functional.pad(1 + torch.arange(GRID_SIZE**2) * PATTERN_COUNT + patterns, (1, 0))


def _plot_attention(images: np.ndarray, predictions: torch.Tensor, attention: torch.Tensor) -> Figure:
    figure = Figure(figsize=(1.2 * PLOTTED_IMAGE_COUNT + 0.4, 2.9), layout="constrained")
    image_axes, attention_axes = figure.subplots(2, PLOTTED_IMAGE_COUNT, subplot_kw={"xticks": [], "yticks": []})
    for index in range(PLOTTED_IMAGE_COUNT):
        image_axes[index].imshow(images[index].reshape(IMAGE_SIZE, IMAGE_SIZE), cmap="gray_r")
        image_axes[index].set_title(f"predicted {predictions[index]}", fontsize=9)
        attention_axes[index].imshow(attention[index].reshape(GRID_SIZE, GRID_SIZE).numpy(), cmap="Blues", vmin=0)
    image_axes[0].set_ylabel("held-out digit", fontsize=9)
    attention_axes[0].set_ylabel("Wiener attention", fontsize=9)
    return figure


def classify_digits(output_directory: Path, steps: int | None = None) -> float:
    """Train a Wiener BERT, save it and a plot of its attention, and return its held-out accuracy."""
    images, labels = load_digits(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(images, labels, stratify=labels, random_state=0)
    with isolate_random_state():
        torch.manual_seed(0)
        model = make_bert_model(num_labels=10, **CLASSIFIER_CONFIG)
    rows = [
        {"input_ids": ids, "labels": int(label)}
        for ids, label in zip(tokenize_images(train), train_labels, strict=True)
    ]
    steps = steps or CLASSIFIER_STEPS
    schedule = {"max_steps": steps, "warmup_steps": steps // 10, "learning_rate": 2e-3}
    train_in_isolation(model, rows, default_data_collator, model.device, per_device_train_batch_size=32, **schedule)
    with torch.no_grad():
        output = model.eval()(tokenize_images(test), output_attentions=True)
    predictions = output.logits.argmax(1)
    model.save_pretrained(output_directory / "classifier")
    _plot_attention(test, predictions, output.attentions[-1][:, :, 0, 1:].mean(1)).savefig(
        output_directory / "attention.png"
    )
    return float((predictions.numpy() == test_labels).mean())


def find_anomalous_digits(output_directory: Path, steps: int | None = None) -> list[tuple[int, int, float]]:
    """Fit a detector, save it and a plot of the top anomalies, and return their indices, labels and scores."""
    images, labels = load_digits(return_X_y=True)
    detector = AnomalyDetector(image_shape=(IMAGE_SIZE, IMAGE_SIZE), steps=steps).fit(images)
    detector.save_pretrained(output_directory / "detector")
    top_indices = (-detector.decision_scores_).argsort(stable=True)[:PLOTTED_IMAGE_COUNT]
    titles = [f"{index}: labelled {labels[index]}" for index in top_indices]
    plot_images(detector, images[top_indices], titles).savefig(output_directory / "oddest_digits.png")
    return [(index, labels[index], float(detector.decision_scores_[index])) for index in top_indices]
