"""Training from pretrained checkpoints of families other than BERT."""

import json

import pandas as pd
import pytest
from text_helpers import make_reviews, run_command
from transformers import AutoConfig, AutoModel, AutoTokenizer, GPT2Tokenizer

TINY_CONFIG = {"vocab_size": 13, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_checkpoint(directory, model_type, tokenizer, **config):
    AutoModel.from_config(AutoConfig.for_model(model_type, **TINY_CONFIG | config)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def test_max_length_extends_position_embeddings(input_files, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(input_files.tokenizer)
    config = {"max_position_embeddings": 13, "pad_token_id": 0, "intermediate_size": 16}
    flags = ["--pretrained", save_checkpoint(tmp_path / "pretrained", "roberta", tokenizer, **config), "--max_steps", 1]
    data = tmp_path / "rows.csv"
    make_reviews(20).assign(text="good " * 50).to_csv(data, index=False)
    for name, extra_flags, expected_length in [("same", [], 12), ("longer", ["--max-length", 30], 30)]:
        run_command("train", data, "--output", tmp_path / name, *flags, *extra_flags)
        assert AutoTokenizer.from_pretrained(tmp_path / name).model_max_length == expected_length
        assert AutoConfig.from_pretrained(tmp_path / name).max_position_embeddings == expected_length + 1


def test_decoder_without_pad_token_is_batch_invariant(tmp_path):
    tokenizer = GPT2Tokenizer(vocab={"<|endoftext|>": 0, "a": 1, "b": 2}, merges=[])
    flags = [
        "--pretrained",
        save_checkpoint(tmp_path / "pretrained", "gpt2", tokenizer),
        "--max_steps",
        2,
        "--learning_rate",
        0.01,
    ]
    rows = pd.DataFrame({"text": ["ab", "", "babab", "a"] * 5, "score": [1.5, 2, 3, 4] * 5})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    rows[:1].to_csv(tmp_path / "one.csv", index=False)
    run_command("train", tmp_path / "rows.csv", "--output", tmp_path / "model", *flags)
    first_rows = []
    for name in ("rows.csv", "one.csv"):
        run_command("predict", tmp_path / "model", tmp_path / name, "--output", tmp_path / "out.jsonl")
        first_rows.append(json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0]))
    assert first_rows[0]["prediction"] == pytest.approx(first_rows[1]["prediction"], abs=1e-5)
