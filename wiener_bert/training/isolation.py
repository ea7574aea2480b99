"""Run Trainer inside a library call: no files, no output on stdout, and no change to global state."""

import os
import random
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import nn
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainingArguments

from ..utils.internals import get_shared_state

# The variables by which accelerate detects that it is one rank of a launched job, and reads its settings.
LAUNCHER_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "ACCELERATE_",
    "PMI_",
    "OMPI_",
    "MV2_",
    "MPI_",
)

# The generators, accelerate's state and the environment are global, so threads take turns.
_global_state_lock = threading.RLock()


@contextmanager
def isolate_random_state() -> Iterator[None]:
    """Restore Python's, NumPy's and PyTorch's global generators, which Trainer seeds. Other threads wait."""
    with _global_state_lock:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        # Reading a CUDA generator would initialize CUDA. Until then it has only a seed, which follows the CPU's.
        is_initialized = torch.cuda.is_initialized()
        try:
            with torch.random.fork_rng(range(torch.cuda.device_count() if is_initialized else 0)):
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if not is_initialized:
                torch.cuda.manual_seed_all(torch.initial_seed())


@contextmanager
def _disable_distributed_state() -> Iterator[None]:
    """Hide the caller's job from a new Trainer, which would wait for its other ranks, and reset its device."""
    states = [get_shared_state(each) for each in (AcceleratorState, PartialState, GradientState)]
    before = [dict(state) for state in states]
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(LAUNCHER_VARIABLES)}
    try:
        for state in states:
            state.clear()
        yield
    finally:
        for name in [name for name in os.environ if name.startswith(LAUNCHER_VARIABLES)]:
            del os.environ[name]
        os.environ.update(hidden)
        for state, previous in zip(states, before, strict=True):
            state.clear()
            state.update(previous)


class _SilentProgressCallback(ProgressCallback):
    def on_log(self, *_: Any, **__: Any) -> None:
        """The base class prints each log to stdout."""


class _SingleDeviceArguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        # Trainer would replicate the model on every visible GPU, and multiply the batch size.
        return min(super().n_gpu, 1)


def train_in_isolation(
    model: nn.Module, dataset: Any, collate: Callable[[Any], Any], device: torch.device, **arguments: Any
) -> None:
    """Train `model` in place. `arguments` are Trainer's; a terminal gets a progress bar."""
    # Trainer shuffles with a generator on the CPU, whatever the default device is.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with tempfile.TemporaryDirectory() as directory, on_cpu, isolate_random_state(), _disable_distributed_state():
        settings = _SingleDeviceArguments(
            directory,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            **arguments,
        )
        trainer = Trainer(
            model, settings, collate, dataset, callbacks=[_SilentProgressCallback] if sys.stderr.isatty() else None
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
