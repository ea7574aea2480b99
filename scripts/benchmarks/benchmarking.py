"""Data, timing, memory and table helpers shared by the benchmarks."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import torch
import transformers

# The environment variables apply to child processes. This process has already imported both libraries.
os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()

HUB_NAMES = {"imdb": "stanfordnlp/imdb", "stsb": "sentence-transformers/stsb", "sst2": "stanfordnlp/sst2"}


def load_splits(source: str, *splits: str) -> datasets.DatasetDict:
    """Load `splits` from a Hub dataset, or from a directory of `SPLIT.parquet` files."""
    if Path(source).is_dir():
        return datasets.DatasetDict(
            {name: datasets.Dataset.from_parquet(f"{source}/{name}.parquet") for name in splits}
        )
    return datasets.DatasetDict({name: datasets.load_dataset(source, split=name) for name in splits})


def load_named_split(directory: str | None, name: str, split: str) -> datasets.Dataset:
    """Load a split of a dataset in `HUB_NAMES`, from the Hub or from `directory/name/split.parquet`."""
    return load_splits(f"{directory}/{name}" if directory else HUB_NAMES[name], split)[split]


def load_texts(directory: str | None, name: str, split: str, count: int) -> list[str]:
    rows = load_named_split(directory, name, split).shuffle(seed=0)[:count]
    return rows.get("text") or rows["sentence"]


def compute_accuracy(prediction: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": float((prediction.predictions.argmax(1) == prediction.label_ids).mean())}


def make_silent_trainer(
    model: Any, directory: str, trainer_options: dict[str, Any], **arguments: Any
) -> transformers.Trainer:
    """Return a Trainer with a default batch size of 32 and no console output."""
    defaults = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 64, "save_strategy": "no"}
    settings = transformers.TrainingArguments(
        directory, disable_tqdm=True, report_to="none", dataloader_pin_memory=False, **defaults | arguments
    )
    trainer = transformers.Trainer(model, settings, **trainer_options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def measure_median_seconds(
    jobs: dict[str, Callable[[], object]], min_seconds: float = 2.0, min_rounds: int = 3
) -> dict[str, float]:
    """Return each job's median time. After one warm-up each, the jobs alternate until both minimums are reached."""
    for job in jobs.values():
        job()
    times: dict[str, list[float]] = {name: [] for name in jobs}
    deadline = time.perf_counter() + min_seconds
    while min_rounds > 0 or time.perf_counter() < deadline:
        min_rounds -= 1
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def get_resident_megabytes(field: str = "VmHWM") -> float:
    """Return this process's peak (`VmHWM`) or current (`VmRSS`) resident memory. Linux only."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def measure_peak_megabytes(job: Callable[[], object]) -> float:
    """Return the peak increase in resident memory while `job` runs. Linux with glibc only."""
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    idle_megabytes = get_resident_megabytes("VmRSS")
    job()
    return get_resident_megabytes() - idle_megabytes


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def format_mean_and_range(values: Iterable[float], digits: int = 3) -> str:
    values = list(values)
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def compute_naive_fft_distance(
    x: torch.Tensor, y: torch.Tensor, axis_count: int, epsilon: float, weights: torch.Tensor | float = 1.0
) -> torch.Tensor:
    """Compute the baseline distance: build each pair's filter with complex FFTs, and compare it with the impulse."""
    shape, dims = [2 * n - 1 for n in x.shape[-axis_count:]], list(range(-axis_count, 0))
    source, target = torch.fft.fftn(x, shape, dims), torch.fft.fftn(y, shape, dims)
    spectrum = (source.conj() * target + epsilon) / (source.conj() * source + epsilon)
    delta = torch.zeros(shape)
    delta[tuple(n // 2 for n in shape)] = 1
    return (weights * (torch.fft.fftshift(torch.fft.ifftn(spectrum, dim=dims).real, dims) - delta)).square().sum(
        dims
    ) / 2


def compute_per_pair_distance(
    queries: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor | float = 1.0
) -> torch.Tensor:
    return compute_naive_fft_distance(queries.float(), keys.float(), 1, 1.0, weights)
