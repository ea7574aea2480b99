"""Compare Wiener and dot-product attention with `wiener-bert compare` on six tasks.

The data are IMDB (Maas et al., 2011), SST-2 (Socher et al., 2013), STS-B (Cer et al., 2017) and two synthetic tasks.
"""

import argparse
import json
import random
import re
import shlex
from collections import Counter
from pathlib import Path

import pandas as pd
import recall_task
import torch
from benchmarking import load_named_split, load_texts
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from wiener_bert_cli.main import main as run_command

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
PRETRAINED = f"--pretrained {MINILM} --attention wiener dot --learning_rate 1e-4"
TYPO_FRACTION = 0.3
VOCABULARY_SIZE, SEQUENCE_LENGTH = 2048, 32


def train_tokenizer(texts: list[str], model: models.Model, trainer_class: type, size: int) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace("<br />", " "), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
    trainer = trainer_class(vocab_size=size, special_tokens=[*special.values()], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def train_subword_tokenizer(texts: list[str]) -> PreTrainedTokenizerFast:
    return train_tokenizer(texts, models.BPE(unk_token="[UNK]"), trainers.BpeTrainer, VOCABULARY_SIZE)


def save_tokenizer(tokenizer: PreTrainedTokenizerFast, directory: Path) -> str:
    tokenizer.save_pretrained(directory / "tokenizer")
    return shlex.quote(str(directory / "tokenizer"))


def prepare_recall(data_directory: str | None, directory: Path) -> tuple[str, dict]:
    batch = recall_task.make_batch(40_000, torch.Generator().manual_seed(0))
    text, types = (
        [" ".join(map(str, row)) for row in batch[name].tolist()] for name in ("input_ids", "token_type_ids")
    )
    pd.DataFrame({"text": text, "types": types, "label": batch["labels"]}).to_parquet(directory / "train.parquet")
    tokenizer = train_tokenizer(text[:100], models.WordLevel(unk_token="[UNK]"), trainers.WordLevelTrainer, 40)
    flags = f"--tokenizer {save_tokenizer(tokenizer, directory)} --token-type-column types"
    flags += " --validation-fraction 0.025"
    flags += " --max_steps 200 --eval_steps 20 --per_device_train_batch_size 64 --lr_scheduler_type constant"
    config = {
        "type_vocab_size": recall_task.VALUE_COUNT + 1,
        "num_attention_heads": 1,
        "intermediate_size": 64,
        **NO_DROPOUT,
    }
    return f"{flags} --metric_for_best_model accuracy", config


def prepare_masked_lm(data_directory: str | None, directory: Path) -> tuple[str, dict]:
    """Write sequences of 24 words, which are truncated to `SEQUENCE_LENGTH` tokens."""
    for split, count in (("train", 8_000), ("test", 400)):
        words = re.findall(
            r"\w+|[.,!?]", " ".join(load_texts(data_directory, "imdb", split, count)).replace("<br />", " ")
        )
        texts = [" ".join(words[start : start + 24]) for start in range(0, len(words), 24)]
        pd.DataFrame({"text": texts}).to_parquet(directory / f"{split}.parquet")
        if split == "train":
            tokenizer = save_tokenizer(train_subword_tokenizer(texts), directory)
    flags = f"--task masked-lm --tokenizer {tokenizer} --max-length {SEQUENCE_LENGTH} --validation-fraction 0.005"
    return f"{flags} --max_steps 1000 --metric loss", {"num_hidden_layers": 2, "intermediate_size": 128}


def prepare_conjunction(data_directory: str | None, directory: Path) -> tuple[str, dict]:
    """Write a task in which 7% of the rows contain all of three keywords, and the others at most two."""
    generator = random.Random(1000)
    counts = Counter(re.findall("[a-z]{4,}", " ".join(load_texts(data_directory, "imdb", "train", 200))))
    words = [word for word, _ in counts.most_common(100)]
    generator.shuffle(words)
    for split, row_count in (("train", 900), ("test", 3000)):
        rows = []
        for _ in range(row_count):
            is_rare, text = generator.random() < 0.07, generator.choices(words[3:], k=generator.randint(6, 14))
            text += generator.sample(words[:3], 3 if is_rare else generator.randint(0, 2))
            rows.append({"text": " ".join(generator.sample(text, len(text))), "label": "rare" if is_rare else "other"})
        pd.DataFrame(rows).to_parquet(directory / f"{split}.parquet")
    return "", {}


def prepare_imdb(data_directory: str | None, directory: Path) -> tuple[str, dict]:
    load_named_split(data_directory, "imdb", "train").to_parquet(directory / "train.parquet")
    load_named_split(data_directory, "imdb", "test").shuffle(seed=0).select(range(10_000)).to_parquet(
        directory / "test.parquet"
    )
    flags = "--max-length 256 --num_train_epochs 1 --eval_steps 176 --metric_for_best_model accuracy"
    return flags, {"num_attention_heads": 1, "intermediate_size": 64, "attention_probs_dropout_prob": 0.0}


def add_typos(text: str, generator: random.Random) -> str:
    """Swap two adjacent letters in `TYPO_FRACTION` of the words with at least four letters."""

    def swap_letters(match: re.Match) -> str:
        word, index = match[0], generator.randrange(1, len(match[0]) - 1)
        return (
            word[:index] + word[index + 1] + word[index] + word[index + 2 :]
            if generator.random() < TYPO_FRACTION
            else word
        )

    return re.sub("[a-z]{4,}", swap_letters, text)


def prepare_sst2(data_directory: str | None, directory: Path) -> tuple[str, dict]:
    for split in ("train", "validation"):
        rows = (
            load_named_split(data_directory, "sst2", split)
            .to_pandas()
            .rename(columns={"sentence": "text"})[["text", "label"]]
        )
        rows.to_parquet(directory / f"{split}.parquet")
    generator = random.Random(0)
    rows.assign(text=[add_typos(text, generator) for text in rows["text"]]).to_parquet(directory / "typos.parquet")
    flags = f"{PRETRAINED} --test {shlex.quote(str(directory / 'typos.parquet'))} --validation-fraction 0.01"
    return f"{flags} --max_steps 200 --eval_steps 200 --metric_for_best_model accuracy", {}


def prepare_stsb(data_directory: str | None, directory: Path) -> tuple[str, dict]:
    """Split STS-B's validation set into 800 training, 100 validation and 600 test pairs."""
    rows = (
        load_named_split(data_directory, "stsb", "validation")
        .shuffle(seed=0)
        .to_pandas()
        .rename(columns={"score": "label"})
    )
    for split, part in (("train", rows[:800]), ("validation", rows[800:900]), ("test", rows[900:])):
        part.to_parquet(directory / f"{split}.parquet")
    flags = f"{PRETRAINED} --task regression --num_train_epochs 2 --per_device_train_batch_size 16"
    return f"{flags} --metric_for_best_model spearman", {}


def main() -> None:
    tasks = {
        task.__name__.removeprefix("prepare_").replace("_", "-"): task
        for task in (prepare_recall, prepare_masked_lm, prepare_conjunction, prepare_imdb, prepare_sst2, prepare_stsb)
    }
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `wiener-bert compare`.")
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", help="a directory with imdb/, sst2/ and stsb/ (default: the Hub)")
    parser.add_argument("--output", type=Path, default=Path("results"))
    parser.add_argument("--config", type=json.loads, default={}, help="further config fields, as JSON")
    args, extra_flags = parser.parse_known_args()
    directory = args.output / args.task / "data"
    directory.mkdir(parents=True, exist_ok=True)
    flags, config = tasks[args.task](args.data, directory)
    output, config = args.output / args.task / "comparison", json.dumps(config | args.config)
    raise SystemExit(
        run_command(
            [
                "compare",
                str(directory),
                "--output",
                str(output),
                "--model-config",
                config,
                *shlex.split(flags),
                *extra_flags,
            ]
        )
    )


if __name__ == "__main__":
    main()
