"""Tiny data and helpers for the tests of the text commands."""

import contextlib
import io
import os
import random

import pandas as pd
import pytest
from safetensors.torch import load_file
from transformers import TrainerState

from wiener_bert_cli.main import main

FILLER_WORDS = ["the", "film", "was", "very", "plot", "and"]
SENTIMENT_WORDS = {"neg": "bad", "pos": "good"}
TINY_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 16}


def make_reviews(row_count, seed=0):
    rng = random.Random(seed)
    labels = [["pos", "neg"][row % 2] for row in range(row_count)]
    texts = [" ".join([SENTIMENT_WORDS[label], *rng.choices(FILLER_WORDS, k=rng.randrange(8))]) for label in labels]
    return pd.DataFrame({"text": texts, "label": labels})


def run_command(*arguments):
    """Run a command that must succeed, and return its standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, arguments), "--traceback"]) == 0
    return output.getvalue()


def load_weights(directory):
    return load_file(directory / "model.safetensors")


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir() if file.is_file()}


@contextlib.contextmanager
def interrupt_checkpoint_save(step):
    """Raise KeyboardInterrupt at `step`, leaving the last file of the checkpoint truncated."""
    save = TrainerState.save_to_json

    def save_checkpoint_and_interrupt(state, path):
        save(state, path)
        if state.global_step == step:
            os.truncate(path, 20)
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainerState, "save_to_json", save_checkpoint_and_interrupt)
        yield
