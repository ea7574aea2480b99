"""Time on real batches, relative to the stock model with SDPA. Run it on an idle Linux machine.

Texts come from SST-2 (Socher et al., 2013) and IMDB (Maas et al., 2011). Each job runs in a separate process.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from benchmarking import (
    get_resident_megabytes,
    load_texts,
    make_silent_trainer,
    measure_median_seconds,
    measure_peak_megabytes,
    print_header,
    print_row,
)
from transformers.models.bert.modeling_bert import BertSelfAttention

from wiener_bert import WienerSelfAttention, convert_bert, make_bert_model, make_bert_tokenizer, make_model
from wiener_bert.conversion.pretrained import load_stock_model

MODELS = {
    "Reference size": None,
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "bert-base": "google-bert/bert-base-uncased",
    "RoBERTa": "FacebookAI/roberta-base",
}
# (batch size, batch count). A stock base model needs over 20 GB to train on 32 reviews.
BATCHES = {
    ("Reference size", "sst2"): (32, 60),
    ("Reference size", "imdb"): (32, 5),
    ("MiniLM", "sst2"): (32, 10),
    ("MiniLM", "imdb"): (8, 4),
    ("bert-base", "sst2"): (32, 4),
    ("bert-base", "imdb"): (8, 2),
    ("RoBERTa", "sst2"): (32, 4),
    ("RoBERTa", "imdb"): (8, 2),
}
SAMPLE_SIZE = 2048
SHORT_TEXT = "The last half hour is funny, sharp and even moving."
JOBS = {}


def register_subprocess_job(function):
    """Make `function` run in a subprocess. Its arguments and result must be JSON-serializable."""
    JOBS[function.__name__] = function

    @functools.wraps(function)
    def run_in_subprocess(*arguments):
        command = [sys.executable, __file__, "--job", json.dumps([function.__name__, arguments])]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])

    return run_in_subprocess


def synchronize_device(model) -> None:
    if model.device.type == "cuda":
        torch.cuda.synchronize()


def make_model_pair(name: str, head: str = "SequenceClassification") -> list:
    """Return the Wiener model and the stock model, with the same weights."""
    return [make_model(head, attention, pretrained=MODELS[name]) for attention in (WienerSelfAttention, None)]


def sample_batches(
    name: str, dataset_name: str, directory: str | None, is_sorted: bool, size: int, count: int
) -> list[dict]:
    """Return `count` batches at evenly spaced quantiles of length if `is_sorted`, otherwise of padding fraction."""
    tokenizer = make_bert_tokenizer(*filter(None, [MODELS[name]]))
    rows = tokenizer(load_texts(directory, dataset_name, "train", SAMPLE_SIZE), truncation=True, max_length=512)[
        "input_ids"
    ]
    rows = sorted(rows, key=len) if is_sorted else rows
    batches = [
        tokenizer.pad({"input_ids": rows[offset : offset + size]}, return_tensors="pt")
        for offset in range(0, SAMPLE_SIZE, size)
    ]
    if not is_sorted:  # Stratify by padding fraction, so that a few batches are representative.
        batches.sort(key=lambda batch: batch["attention_mask"].float().mean().item())
    selected = [batches[int((index + 0.5) * len(batches) / count)] for index in range(count)]
    return [{**batch, "labels": torch.arange(size) % 2} for batch in selected]


def add_masked_lm_labels(batches: list[dict]) -> list[dict]:
    generator = torch.Generator().manual_seed(0)
    for batch in batches:
        is_masked = (torch.rand(batch["input_ids"].shape, generator=generator) < 0.15) & (batch["attention_mask"] == 1)
        batch["labels"] = batch["input_ids"].masked_fill(~is_masked, -100)
    return batches


def measure_inference_seconds(models: list, batches: list[dict], min_seconds: float = 3.0) -> list[float]:
    """Return each model's median time per batch. The models alternate on every batch."""
    batches = [{key: x.to(models[0].device) for key, x in batch.items() if key != "labels"} for batch in batches]
    rounds = []
    with torch.inference_mode():
        for model in models:
            model.eval()(**{key: x[:2] for key, x in batches[0].items()})
        while not rounds or np.sum(rounds) < min_seconds:
            rounds.append([0.0] * len(models))
            for batch in batches:
                for index, model in enumerate(models):
                    start = time.perf_counter()
                    model(**batch)
                    synchronize_device(model)
                    rounds[-1][index] += time.perf_counter() - start
    return (np.median(rounds, 0) / len(batches)).tolist()


def measure_training_seconds(model, batches: list[dict], **arguments) -> float:
    """Return the mean time of a Trainer step, excluding a small first step that initializes the optimizer."""
    end_times = []

    class StepTimer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            synchronize_device(model)
            end_times.append(time.perf_counter())

    rows = [{key: x[:1] for key, x in batches[0].items()}, *batches]
    parts = {"train_dataset": rows, "data_collator": lambda examples: examples[0], "callbacks": [StepTimer]}
    order = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 1, "remove_unused_columns": False}
    with tempfile.TemporaryDirectory() as directory:
        make_silent_trainer(
            model, directory, parts, num_train_epochs=1, use_cpu=model.device.type == "cpu", **order, **arguments
        ).train()
    return (end_times[-1] - end_times[0]) / len(batches)


def measure_inference_and_training(models: list, batches: list[dict]) -> list[list[float]]:
    return [measure_inference_seconds(models, batches), [measure_training_seconds(model, batches) for model in models]]


def format_time_ratio(seconds: list[float]) -> str:
    return f"{seconds[0] / seconds[1]:.2f} of {seconds[1] * 1000:,.0f} ms"


@register_subprocess_job
def time_classifier(name: str, dataset_name: str, directory: str | None, is_sorted: bool):
    batches = sample_batches(name, dataset_name, directory, is_sorted, *BATCHES[name, dataset_name])
    masks = torch.cat([batch["attention_mask"].flatten() for batch in batches])
    return 1 - masks.float().mean().item(), measure_inference_and_training(make_model_pair(name), batches)


def benchmark_classifiers(directory: str | None) -> None:
    print_header("Classifier", "Texts", "Batch", "Order", "Padding", "Inference", "Training")
    for is_sorted in (False, True):
        for (name, dataset_name), (size, _) in BATCHES.items():
            padding, seconds = time_classifier(name, dataset_name, directory, is_sorted)
            print_row(
                name,
                dataset_name,
                size,
                "sorted" if is_sorted else "shuffled",
                f"{padding:.0%}",
                *map(format_time_ratio, seconds),
            )


@register_subprocess_job
def time_tagger(rows: int, length: int):
    ids = torch.randint(2000, 20000, (rows, length), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids % 2}
    return measure_inference_and_training(make_model_pair("bert-base", "TokenClassification"), [batch] * 3)


@register_subprocess_job
def time_masked_lm(name: str, directory: str | None):
    batches = sample_batches(name, "sst2", directory, False, *BATCHES[name, "sst2"])[::3]
    return measure_inference_and_training(make_model_pair(name, "MaskedLM"), add_masked_lm_labels(batches))


def benchmark_other_heads(directory: str | None) -> None:
    print_header("Workload", "Inference", "Training")
    for rows, length in ((4, 128), (1, 512)):
        print_row(
            f"bert-base tagger, {rows} x {length} tokens, no padding",
            *map(format_time_ratio, time_tagger(rows, length)),
        )
    for name in ("Reference size", "MiniLM"):
        print_row(f"{name}, masked LM on SST-2", *map(format_time_ratio, time_masked_lm(name, directory)))


@register_subprocess_job
def time_short_text():
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    from wiener_bert.commands.export import export_checkpoint

    stock, tokenizer = load_stock_model(MODELS["MiniLM"]), make_bert_tokenizer(MODELS["MiniLM"])
    converted, batch = convert_bert(stock), dict(tokenizer(SHORT_TEXT, return_tensors="pt"))
    arrays = {name: x.numpy() for name, x in batch.items()}
    jobs = {"stock": lambda: stock(**batch), "Wiener": lambda: converted(**batch)}
    with tempfile.TemporaryDirectory() as directory:
        converted.save_pretrained(source := f"{directory}/converted")
        tokenizer.save_pretrained(source)
        example = dict(tokenizer([SHORT_TEXT, "Short."], padding=True, return_tensors="pt"))
        axes = {name: {0: "batch", 1: "length"} for name in example}
        torch.onnx.export(stock, kwargs=example, dynamic_shapes=axes, verbose=False).save(f"{directory}/stock.onnx")
        quantize_dynamic(f"{directory}/stock.onnx", f"{directory}/stock8.onnx")
        files = {
            "stock, ONNX Runtime": f"{directory}/stock.onnx",
            "stock, ONNX Runtime, int8": f"{directory}/stock8.onnx",
        }
        for name, int8 in (("Wiener, `export`", False), ("Wiener, `export --int8`", True)):
            export_checkpoint(source, Path(directory, str(int8)), int8)
            files[name] = f"{directory}/{int8}/model.onnx"
        for name, file in files.items():
            jobs[name] = functools.partial(onnxruntime.InferenceSession(file).run, None, arrays)

    def make_repeated_job(run):
        # The threads of an idle ONNX Runtime session busy-wait, which would slow down the job that is timed next.
        def repeat_job() -> None:
            for _ in range(100):
                run()

        return repeat_job

    with torch.inference_mode():
        return {
            name: seconds / 100
            for name, seconds in measure_median_seconds(
                {name: make_repeated_job(run) for name, run in jobs.items()}, min_rounds=5
            ).items()
        }


def benchmark_serving(_: str | None) -> None:
    seconds = time_short_text()
    print_header("One short text through MiniLM", "ms", "Over stock in PyTorch")
    for name, job_seconds in seconds.items():
        print_row(name, f"{job_seconds * 1000:.2f}", f"{job_seconds / seconds['stock']:.2f}")


@register_subprocess_job
def measure_memory_growth(is_wiener: bool):
    model = make_bert_model(WienerSelfAttention if is_wiener else None, pretrained=MODELS["MiniLM"]).eval()
    with torch.inference_mode():
        model(torch.ones(1, 8, dtype=torch.long))
        before = get_resident_megabytes("VmRSS")
        for length in np.random.default_rng(0).permutation(np.arange(8, 508))[:200]:
            model(torch.ones(1, int(length), dtype=torch.long))
    return get_resident_megabytes("VmRSS") - before


@register_subprocess_job
def measure_training_peak(is_wiener: bool, name: str, head: str, rows: int, length: int):
    model = make_model(head, WienerSelfAttention if is_wiener else None, pretrained=MODELS[name]).train()
    ids = torch.randint(2000, 20000, (rows, length))
    labels = ids % 2 if head == "TokenClassification" else ids[:, 0] % 2
    model(ids[:1, :8], labels=labels[:1, :8] if labels.ndim == 2 else labels[:1]).loss.backward()
    return measure_peak_megabytes(lambda: model(ids, labels=labels).loss.backward())


@register_subprocess_job
def measure_long_layer_peak(is_training: bool):
    module = WienerSelfAttention(transformers.BertConfig()).train(is_training)
    states = torch.randn(1, 8192, 768, requires_grad=is_training)

    def run_layer() -> None:
        with torch.set_grad_enabled(is_training):
            context = module(states, output_attentions=False)[0]
        if is_training:
            context.sum().backward()

    return measure_peak_megabytes(run_layer)


def benchmark_memory(_: str | None) -> None:
    print_header("Memory above idle, MB", "Wiener", "Stock")
    print_row(
        "MiniLM after 200 calls of different lengths", *(f"{measure_memory_growth(each):.0f}" for each in (True, False))
    )
    for name, head, rows, length in (
        ("MiniLM", "SequenceClassification", 32, 32),
        ("bert-base", "TokenClassification", 4, 128),
    ):
        peaks = (measure_training_peak(each, name, head, rows, length) for each in (True, False))
        print_row(f"Training {name}, {rows} x {length} tokens, no padding", *(f"{peak:.0f}" for peak in peaks))
    for phase, is_training in (("inference", False), ("training", True)):
        print_row(f"One base-sized layer at 8,192 tokens, {phase}", f"{measure_long_layer_peak(is_training):.0f}", "")


@register_subprocess_job
def time_layer(length: int, is_training: bool):
    config = transformers.BertConfig(attn_implementation="sdpa")
    states = torch.randn(1, length, 768, requires_grad=is_training)

    def make_layer_job(module):
        module.train(is_training)

        def run_layer() -> None:
            with torch.set_grad_enabled(is_training):
                context = module(states, output_attentions=False)[0]
            if is_training:
                context.sum().backward()

        return run_layer

    return [
        *measure_median_seconds(
            {"wiener": make_layer_job(WienerSelfAttention(config)), "stock": make_layer_job(BertSelfAttention(config))},
            1,
        ).values()
    ]


def benchmark_layers(_: str | None) -> None:
    print_header("One attention layer from scratch, tokens", "Inference", "Training")
    for length in (128, 2048):
        print_row(f"{length:,}", *(format_time_ratio(time_layer(length, is_training)) for is_training in (False, True)))


def main() -> None:
    parts = {
        part.__name__.removeprefix("benchmark_"): part
        for part in (
            benchmark_classifiers,
            benchmark_other_heads,
            benchmark_serving,
            benchmark_memory,
            benchmark_layers,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--data", help="a directory with imdb/ and sst2/ (default: the Hub)")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(JOBS[args.job[0]](*args.job[1])))
        return
    for name in args.parts or parts:
        parts[name](args.data)


if __name__ == "__main__":
    main()
