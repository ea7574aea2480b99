"""Run the GPU tests, then time bert-base in bfloat16 relative to the stock model with SDPA, on the same batches.

The weights are random. With `--data` and `--tokenizer` as local directories, this needs no network.
"""

import argparse
import contextlib
import copy
import functools
import gc
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from benchmarking import load_texts, make_silent_trainer, measure_median_seconds, print_header, print_row

from wiener_bert import convert_bert
from wiener_bert.text.column_options import ColumnOptions
from wiener_bert.text.prediction import Predictor
from wiener_bert_cli.main import main as run_command

GPU_TESTS = ["tests/test_gpu.py", "tests/attention/test_triton_kernels.py", "--slow", "-k", "not kernels_compile"]
TEXT_COUNTS = {"sst2": 8192, "imdb": 2048}
# Each workload is (dataset name, batch size, whether texts are sorted by length, batch count).
WORKLOADS = [
    ("sst2", 512, False, 8),
    ("imdb", 128, False, 4),
    ("sst2", 32, False, 16),
    ("imdb", 32, False, 8),
    ("sst2", 32, True, 16),
    ("imdb", 32, True, 8),
    ("imdb", 128, True, 4),
]
SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
COMMAND_STEPS = 100


def compute_flash_attention(module, query, key, value, mask, dropout=0.0, cu_seq_lens_q=None, max_length_q=0, **_):
    """Run PyTorch's built-in FlashAttention-2 on a packed row. The public `varlen_attn` has no dropout."""
    tensors = (x[0].transpose(0, 1) for x in (query, key, value))
    lengths = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    return torch.ops.aten._flash_attention_forward(*tensors, *lengths, dropout, False, False)[0][None], None


class UnpaddedClassifier(transformers.BertForSequenceClassification):
    """Stock BERT with unpadded FlashAttention. Its batches are flattened before the timing starts."""

    def forward(self, input_ids, position_ids, cu_seq_lens_q, max_length_q, labels=None):
        packed = {"cu_seq_lens_q": cu_seq_lens_q, "max_length_q": max_length_q}
        states = self.bert.encoder(self.bert.embeddings(input_ids, position_ids=position_ids), **packed)[0]
        logits = self.classifier(self.dropout(self.bert.pooler(states[0, cu_seq_lens_q[:-1], None])))
        return logits if labels is None else {"loss": torch.nn.functional.cross_entropy(logits, labels)}


def flatten_batch(batch: dict) -> dict:
    mask = batch["attention_mask"].bool()
    return {
        "input_ids": batch["input_ids"][mask][None],
        "position_ids": mask.nonzero()[None, :, 1],
        "cu_seq_lens_q": torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0)).int(),
        "max_length_q": mask.shape[1],
        "labels": batch["labels"],
    }


def copy_model(name: str, model):
    """Return a copy of `model` for Trainer to modify. If `name` is "compiled", compile it per layer to save time."""
    model = copy.deepcopy(model)
    for layer in model.bert.encoder.layer if name == "compiled" else ():
        layer.compile(dynamic=True)
    return model


class StepTimer(transformers.TrainerCallback):
    """Records when each optimizer step has finished on the GPU."""

    end_times: list[float] = []

    def on_train_begin(self, *_, **__):
        self.end_times[:] = [time.perf_counter()]

    def on_step_end(self, *_, **__):
        torch.cuda.synchronize()
        self.end_times.append(time.perf_counter())


class Benchmark:
    def __init__(self, data_directory: str | None, tokenizer_name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
        self.texts = {name: load_texts(data_directory, name, "train", count) for name, count in TEXT_COUNTS.items()}
        with torch.device("cuda"):
            self.stock = transformers.BertForSequenceClassification(transformers.BertConfig())
        self.wiener = convert_bert(self.stock)

    @functools.cache  # noqa: B019
    def tokenize_texts(self, name: str) -> list[list[int]]:
        return self.tokenizer(self.texts[name], truncation=True, max_length=512)["input_ids"]

    def make_batches(self, name: str, batch_size: int, is_sorted: bool, batch_count: int) -> list[dict]:
        rows = sorted(self.tokenize_texts(name), key=len) if is_sorted else self.tokenize_texts(name)
        starts = [
            int((index + 0.5) * (len(rows) // batch_size) / batch_count) * batch_size for index in range(batch_count)
        ]
        batches = [self.tokenizer.pad({"input_ids": rows[i : i + batch_size]}, return_tensors="pt") for i in starts]
        return [{**batch, "labels": torch.arange(batch_size) % 2} for batch in batches]

    @staticmethod
    def make_inference_job(model, batches: list[dict]):
        batches = [
            {name: x.cuda() if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}
            for batch in batches
        ]

        @torch.inference_mode()
        def run_batches() -> None:
            for batch in batches:
                model(**batch)
            torch.cuda.synchronize()

        return run_batches

    @staticmethod
    def measure_training(model, batches: list[dict]) -> tuple[float, int]:
        """Return the seconds per step through Trainer after a first pass over `batches`, and the peak memory."""
        parts = {"train_dataset": batches, "data_collator": lambda rows: rows[0], "callbacks": [StepTimer]}
        order = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 1}
        with tempfile.TemporaryDirectory() as directory:
            trainer = make_silent_trainer(
                model, directory, parts, num_train_epochs=3, bf16=True, remove_unused_columns=False, **order
            )
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            idle_memory = torch.cuda.memory_allocated()
            trainer.train()
            peak_memory = torch.cuda.max_memory_allocated() - idle_memory
        return np.diff(StepTimer.end_times).reshape(3, -1)[1:].min(0).mean(), peak_memory

    def compare_models(self, models: dict, workloads: list) -> None:
        """Print the ratios of each model to the first, which is the stock model."""
        half_models = {name: copy_model(name, model).bfloat16().eval() for name, model in models.items()}
        print_header("Texts", "Batch", "Padding", "Model", "Inference", "Training", "Training memory")
        for workload in workloads:
            padded = self.make_batches(*workload)
            batches = {name: [*map(flatten_batch, padded)] if name == "unpadded" else padded for name in models}
            jobs = {name: self.make_inference_job(model, batches[name]) for name, model in half_models.items()}
            inference = measure_median_seconds(jobs, min_seconds=0.7)
            training = {
                name: self.measure_training(copy_model(name, model), batches[name]) for name, model in models.items()
            }
            padding = 1 - torch.cat([batch["attention_mask"].flatten() for batch in padded]).float().mean()
            label = workload[0] + ", sorted" * workload[2], workload[1], f"{padding:.0%}"
            results = {name: np.array([inference[name] / len(padded), *training[name]]) for name in models}
            stock = results.pop("stock")
            print_row(
                *label, "stock", f"{stock[0] * 1e3:.1f} ms", f"{stock[1] * 1e3:.1f} ms", f"{stock[2] / 1e6:,.0f} MB"
            )
            for name, values in results.items():
                print_row(*label, name, *(f"{ratio:.2f}" for ratio in values / stock))

    def time_classifiers(self) -> None:
        self.compare_models({"stock": self.stock, "Wiener": self.wiener}, WORKLOADS)

    def time_baselines(self) -> None:
        transformers.AttentionInterface.register("unpadded", compute_flash_attention)
        with torch.device("cuda"):
            unpadded = UnpaddedClassifier(transformers.BertConfig(attn_implementation="unpadded"))
        self.compare_models({"stock": self.stock, "unpadded": unpadded, "compiled": self.stock}, WORKLOADS[:4])

    def time_commands(self) -> None:
        """Time the text commands. The `predict` time excludes tokenization, and includes sorting and batching."""
        print_header("Texts", "Command", "Stock", "Wiener", "With `--cuda-graphs`")
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            for name, model in (("dot", self.stock), ("wiener", self.wiener)):
                copy.deepcopy(model).bfloat16().save_pretrained(name)
                self.tokenizer.save_pretrained(name)
            arms = [("dot", False), ("wiener", False), ("wiener", True)]
            predictors = [
                Predictor.from_pretrained(name, ColumnOptions(), cuda_graphs=uses_graphs) for name, uses_graphs in arms
            ]
            for data, texts in self.texts.items():
                frame = pd.DataFrame({"text": texts, "label": np.arange(len(texts)) % 2})
                examples = predictors[0].reader.encode_unlabeled_rows(frame[["text"]])
                jobs = [functools.partial(predictor.compute_outputs, examples) for predictor in predictors]
                jobs.append(
                    self.make_inference_job(predictors[0].model, self.make_batches(data, 32, False, len(texts) // 32))
                )
                stock, *wiener, script = measure_median_seconds(dict(enumerate(jobs)), 0, 2).values()
                for label, seconds in (("over shuffled batches of 32", script), ("over `predict`", stock)):
                    print_row(data, f"`predict`, {label}", f"{seconds:.2f} s", *(f"{x / seconds:.2f}" for x in wiener))
                frame.to_parquet("rows.parquet")
                step_seconds = np.array([self.time_train_command(*arm) for arm in arms])
                for label, start in (("all steps", 0), ("second half", COMMAND_STEPS // 2)):
                    stock, *wiener = step_seconds[:, start:].mean(1)
                    print_row(data, f"`train`, {label}", f"{stock * 1e3:.1f} ms", *(f"{x / stock:.2f}" for x in wiener))

    @staticmethod
    def time_train_command(attention: str, uses_graphs: bool) -> np.ndarray:
        flags = f"--pretrained {attention} --attention {attention} --max_steps {COMMAND_STEPS} --output trained"
        flags += " --overwrite --eval_strategy no --save_strategy no --validation-fraction 0.01 --traceback"
        transformers.trainer.DEFAULT_CALLBACKS.append(StepTimer)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            run_command(["train", "rows.parquet", *flags.split(), *["--cuda-graphs"] * uses_graphs])
        transformers.trainer.DEFAULT_CALLBACKS.remove(StepTimer)
        return np.diff(StepTimer.end_times)

    def time_generation(self) -> None:
        with torch.device("cuda"):
            stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2_135M)).bfloat16().eval()
        models, token_count = {"stock": stock, "Wiener": convert_bert(stock)}, 32
        options = {"min_new_tokens": token_count, "max_new_tokens": token_count, "do_sample": False, "pad_token_id": 0}
        print_header("SmolLM2-135M, prompt tokens", "Stock, per token", "Ratio")
        for length in (32, 512):
            prompt = torch.randint(3, 40000, (1, length), device="cuda")
            seconds = measure_median_seconds(
                {name: functools.partial(x.generate, prompt, **options) for name, x in models.items()}, 0
            )
            print_row(
                length, f"{seconds['stock'] / token_count * 1e3:.1f} ms", f"{seconds['Wiener'] / seconds['stock']:.2f}"
            )


def main() -> None:
    part_names = ["tests", "classifiers", "commands", "generation", "peers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(part_names)} (default: all)")
    parser.add_argument("--data", help="a directory with imdb/ and sst2/ (default: the Hub)")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased", help="a Hub name or a directory")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(message="Skipped: there is no CUDA device.\n")
    parts, exit_status = args.parts or part_names, 0
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__, "and Transformers", transformers.__version__)
    if "tests" in parts:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", "auto", "--maxprocesses", "12", *GPU_TESTS]
        exit_status = subprocess.run(command, cwd=Path(__file__).parents[2]).returncode
    benchmark = Benchmark(args.data, args.tokenizer)
    for name in parts:
        if name != "tests":
            getattr(benchmark, "time_baselines" if name == "peers" else f"time_{name}")()
    sys.exit(exit_status)


if __name__ == "__main__":
    main()
