"""Plot learning curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .tasks import Task

History = Sequence[dict[str, Any]]  # The type of Trainer's `state.log_history`.


def _extract_curve(history: History, key: str, x_name: str) -> tuple[list[float], list[float]]:
    logs = [log for log in history if key in log]
    return [log[x_name] for log in logs], [log[key] for log in logs]


def _format_axes(axes: Axes, title: str, x_name: str) -> None:
    axes.set(title=title, xlabel=x_name)
    axes.grid(alpha=0.3)


def plot_learning_curve(history: History, task: Task, path: Path) -> None:
    """Plot the losses and validation scores of one run by epoch.

    Args:
        history: Trainer's log history.
        task: The task, whose `baseline_metrics` are plotted.
        path: The image file to write.
    """
    panels = {
        "Training loss": {"loss": "training"},
        "Validation loss": {"eval_loss": "validation"},
        "Validation score": {f"eval_{name}": name for name in task.baseline_metrics},
    }
    # The training loss uses class weights or standardized labels, so each loss has its own axis.
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for key, label in curves.items():
            axes.plot(*_extract_curve(history, key, "epoch"), marker=".", label=label)
        _format_axes(axes, title, "Epoch")
    axes.legend()
    figure.savefig(path, dpi=120)


def plot_comparison(arms: dict[str, list[History]], metric: str, file: BinaryIO) -> None:
    """Plot one faint line per seed and one bold line for the mean of each arm.

    Args:
        arms: The log history of each seed, by arm name.
        metric: The validation metric to plot.
        file: The stream that receives the PNG image.
    """
    panels = {"Training loss": "loss", "Validation loss": "eval_loss", f"Validation {metric}": f"eval_{metric}"}
    figure = Figure(figsize=(4 * len(panels), 3.8), layout="constrained")
    for axes, (title, key) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for arm_index, (arm, histories) in enumerate(arms.items()):
            curves = [dict(zip(*_extract_curve(history, key, "step"), strict=True)) for history in histories]
            for curve in curves:
                axes.plot(list(curve), list(curve.values()), f"C{arm_index}", alpha=0.25, linewidth=0.8)
            steps = [step for step in curves[0] if all(step in curve for curve in curves)]
            means = [np.mean([curve[step] for curve in curves]) for step in steps]
            # Line styles distinguish overlapping curves.
            axes.plot(steps, means, f"C{arm_index}", linestyle=("-", "--", ":", "-.")[arm_index], marker=".", label=arm)
        _format_axes(axes, title, "Step")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(arms), frameon=False)
    figure.savefig(file, format="png", dpi=120)
