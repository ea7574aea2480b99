"""Benchmark start-up, text commands and detector scaling against baselines. Run it on an idle Linux machine."""

import argparse
import contextlib
import functools
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarking import (
    get_resident_megabytes,
    load_named_split,
    load_texts,
    measure_median_seconds,
    measure_peak_megabytes,
    print_header,
    print_row,
)
from sentence_transformers import SentenceTransformer
from transformers import pipeline

from wiener_bert import AnomalyDetector, make_bert_model, make_bert_tokenizer
from wiener_bert.anomaly.encoders import PhotoEncoder, TextEncoder
from wiener_bert_cli.main import main as run_command

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def compare_times(name: str, baseline_name: str, job, run_baseline, min_rounds: int = 3) -> None:
    times = measure_median_seconds({"wiener": job, "baseline": run_baseline}, min_seconds=1, min_rounds=min_rounds)
    print_row(name, f"{times['wiener']:.3g}", baseline_name, f"{times['wiener'] / times['baseline']:.2f}")


def make_python_job(*arguments: str):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def make_command_job(*arguments: object):
    def run_without_output() -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            run_command([*map(str, arguments), "--traceback"])

    return run_without_output


def benchmark_startup() -> None:
    stock = make_python_job("-c", "from transformers import BertModel")
    compare_times(
        "`import wiener_bert`", "importing `BertModel`", make_python_job("-c", "import wiener_bert"), stock, 2
    )
    compare_times(
        "`wiener-bert --help`",
        "starting Python",
        make_python_job("-m", "wiener_bert_cli", "--help"),
        make_python_job("-c", ""),
    )


def benchmark_text_interfaces(directory: Path, data_directory: str | None) -> None:
    tokenizer = make_bert_tokenizer(MINILM)
    sentences = load_named_split(data_directory, "sst2", "train").shuffle(seed=1)[:600]
    texts = sentences.get("text") or sentences["sentence"]
    pd.DataFrame({"text": texts, "label": sentences["label"]}).to_csv(directory / "sentences.csv", index=False)
    pd.DataFrame({"text": load_texts(data_directory, "imdb", "test", 60)}).to_csv(
        directory / "reviews.csv", index=False
    )
    models = {"wiener": make_bert_model(pretrained=MINILM), "dot": make_bert_model(None, pretrained=MINILM)}
    for name, model in models.items():
        model.save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)
    pipelines = [pipeline("text-classification", model, tokenizer=tokenizer) for model in models.values()]
    for count, size in [(1, 1), (256, 32)]:
        jobs = (functools.partial(run, texts[:count], batch_size=size) for run in pipelines)
        compare_times(f"`pipeline`, MiniLM, {count} texts, batch size {size}", "stock MiniLM", *jobs)
    encoders = [SentenceTransformer(str(directory / name), device="cpu") for name in models]
    for skip_work in (True, "padding"):
        encoders[0][0].auto_model.config.wiener_skip_work = skip_work
        jobs = (functools.partial(each.encode, texts[:256]) for each in encoders)
        compare_times(f"sentence-transformers, 256 sentences, `wiener_skip_work={skip_work!r}`", "stock MiniLM", *jobs)
    for file, size in (("sentences.csv", "600 sentences"), ("reviews.csv", "60 reviews")):
        jobs = (make_command_job("predict", directory / name, directory / file) for name in models)
        compare_times(f"`predict`, MiniLM, {size}", "stock MiniLM", *jobs, min_rounds=1)
    train = ["train", directory / "sentences.csv", "--output", directory / "trained", "--overwrite"]
    for name, flags in {
        "reference size": ["--max_steps", 60],
        "reference size, masked LM": ["--max_steps", 20, "--task", "masked-lm"],
        "MiniLM": ["--max_steps", 10, "--pretrained", MINILM],
    }.items():
        jobs = (make_command_job(*train, *flags, "--attention", attention) for attention in models)
        compare_times(f"`train`, {name}, {flags[1]} steps", "`--attention dot`", *jobs, min_rounds=1)


def benchmark_detector_scaling() -> None:
    print_header("Detector", "Fit, s", "Rows scored per second", "Peak resident memory, MB")
    generator = np.random.default_rng(0)
    for count, shape in [(100_000, None), (100_000, (8, 8)), (1_000_000, None)]:
        rows = generator.normal(size=(count, 8)) @ generator.normal(size=(8, 64))
        start = time.perf_counter()
        detector = AnomalyDetector(image_shape=shape).fit(rows)
        fitted = time.perf_counter()
        detector.decision_function(rows[:100_000])
        rate = 100_000 / (time.perf_counter() - fitted)
        name = f"{count:,} {'images of 8x8' if shape else 'rows of 64 numbers'}"
        print_row(name, f"{fitted - start:.0f}", f"{rate:,.0f}", f"{get_resident_megabytes():.0f}")


def benchmark_detect(directory: Path) -> None:
    from pyod.models.knn import KNN

    for count in (500, 50_000):
        file = directory / f"{count}.csv"
        pd.DataFrame(np.random.default_rng(0).normal(size=(count, 20))).add_prefix("x").to_csv(file, index=False)
        job = make_command_job("detect", file, "--output", directory / "scores.csv")
        compare_times(
            f"`detect`, {count:,} x 20", "pandas and PyOD's KNN", job, lambda f=file: KNN().fit(pd.read_csv(f)), 1
        )


def benchmark_encoded_files(directory: Path, data_directory: str | None) -> None:
    """Time `detect` against a baseline that encodes the same files with the same model and fits PyOD's KNN."""
    from PIL import Image
    from pyod.models.knn import KNN
    from sentence_transformers import SentenceTransformer
    from sklearn.datasets import load_sample_images

    def compare_single_run(name: str, baseline_name: str, job, run_baseline) -> None:
        start = time.perf_counter()
        megabytes = measure_peak_megabytes(job)
        job_end = time.perf_counter()
        run_baseline()
        ratio = (job_end - start) / (time.perf_counter() - job_end)
        print_row(name, f"{job_end - start:.0f}", baseline_name, f"{ratio:.2f}", f"{megabytes:.0f}")

    texts = load_texts(data_directory, "sst2", "train", 10_000)
    pd.DataFrame({"text": texts}).to_csv(directory / "texts.csv", index=False)
    compare_single_run(
        "`detect`, 10,000 short texts",
        "sentence-transformers and KNN",
        make_command_job("detect", directory / "texts.csv"),
        lambda: KNN().fit(SentenceTransformer(TextEncoder.default_name).encode(texts)),
    )
    sample_images, generator = load_sample_images().images, np.random.default_rng(0)
    for count in (100, 1000):
        (photos := directory / str(count)).mkdir()
        for index, (left, top) in enumerate(generator.integers(0, 200, (count, 2)).tolist()):
            crop = Image.fromarray(sample_images[index % 2]).crop((left, top, left + 300, top + 225))
            crop.resize((1600, 1200)).save(photos / f"{index}.jpg")

        def run_baseline(photos: Path = photos) -> None:
            encode = pipeline("image-feature-extraction", PhotoEncoder.default_name, pool=True)
            KNN().fit(np.array([encode(str(file))[0] for file in photos.iterdir()]))

        compare_single_run(
            f"`detect`, {count:,} photographs of 1600x1200",
            "`pipeline` and KNN",
            make_command_job("detect", photos),
            run_baseline,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["interfaces", "detect", "scale"])
    parser.add_argument("--data", help="a directory with imdb/ and sst2/ (default: the Hub)")
    args = parser.parse_args()
    if args.part == "scale":
        return benchmark_detector_scaling()
    print_header("Workload", "Seconds", "Baseline", "Ratio", "MB above idle")
    with tempfile.TemporaryDirectory() as directory:
        if args.part == "detect":
            benchmark_detect(Path(directory))
            benchmark_encoded_files(Path(directory), args.data)
        else:
            benchmark_startup()
            benchmark_text_interfaces(Path(directory), args.data)


if __name__ == "__main__":
    main()
