"""The metric's speed against naive implementations: forward and backward passes, and nearest-neighbour search."""

import functools

import torch
from benchmarking import (
    compute_naive_fft_distance,
    compute_per_pair_distance,
    measure_median_seconds,
    print_header,
    print_row,
)
from transformers import BertConfig

from wiener_bert import WienerSelfAttention, WienerSimilarityMetric
from wiener_bert.attention.heads import METRIC_DEFAULTS

FFT_SHAPES = [
    (1, (32, 64)),
    (1, (4096, 256)),
    (1, (32, 16000)),
    (2, (32, 1, 8, 8)),
    (2, (64, 1, 28, 28)),
    (2, (8, 3, 224, 224)),
    (3, (8, 8, 8, 8)),
    (3, (2, 48, 48, 48)),
]
DIRECT_SHAPES = [(1, (4, 64)), (1, (256, 64)), (1, (8, 512)), (2, (64, 1, 8, 8)), (2, (4, 1, 16, 20))]


def compute_dense_inverse_distance(x: torch.Tensor, y: torch.Tensor, axis_count: int) -> torch.Tensor:
    """Compute the direct method's distance with one convolution matrix and one inverse per sample."""
    helper, distances = WienerSimilarityMetric(), []
    for source, target in zip(x.view(-1, *x.shape[-axis_count:]), y.view(-1, *x.shape[-axis_count:]), strict=True):
        Z = helper.make_toeplitz(source) if axis_count == 1 else helper.make_doubly_block(source)
        normal = Z.T @ Z + 1e-4 * source.square().sum() * torch.eye(Z.shape[1])
        v = normal.inverse() @ (Z.T @ helper.pad_signal(target, [3 * n - 2 for n in source.shape]).flatten())
        distances.append((v - helper.make_delta(v.shape)).square().sum() / 2)
    return torch.stack(distances)


def benchmark_method(name: str, shapes: list, baseline) -> None:
    print_header(name, "Naive, ms", "Speed-up")
    for axis_count, shape in shapes:
        signals = [torch.randn(shape, requires_grad=True) for _ in range(2)]
        metric = WienerSimilarityMetric(name, axis_count, mode="forward", reduction="none")
        functions = {"naive": functools.partial(baseline, axis_count=axis_count), "fast": metric}
        torch.testing.assert_close(*(each(*signals).flatten() for each in functions.values()), rtol=0.01, atol=0)
        jobs = {key: lambda f=f, x=signals: torch.autograd.grad(f(*x).sum(), x) for key, f in functions.items()}
        naive_seconds, fast_seconds = measure_median_seconds(jobs, min_seconds=1).values()
        print_row(f"{axis_count}-D, {shape}", f"{naive_seconds * 1e3:.1f}", f"{naive_seconds / fast_seconds:.1f}")


def make_layer_job(is_training: bool, similarity):
    layer = WienerSelfAttention(BertConfig(), similarity).train(is_training)
    states = torch.randn(1, 128, 768, requires_grad=is_training)

    def run_layer() -> None:
        with torch.set_grad_enabled(is_training):
            context = layer(states, output_attentions=False)[0]
        if is_training:
            context.sum().backward()

    return run_layer


def benchmark_attention() -> None:
    print_header("Attention, 12 heads, 128 tokens, speed-up over per-pair FFTs", "Inference", "Training")
    cases = [{"penalty_function": "gaussian"}, {"penalty_function": "gaussian", "std": 0.4}]
    for options in [*cases, {"clamp_min": 0.0}, {"corr_norm": "rms"}, {"method": "direct"}]:
        metric = WienerSimilarityMetric(**METRIC_DEFAULTS | options)
        baseline, ratios = functools.partial(compute_per_pair_distance, weights=metric.make_penalty((127,))), []
        for is_training in (False, True):
            jobs = {"naive": make_layer_job(is_training, baseline), "fast": make_layer_job(is_training, metric)}
            naive_seconds, fast_seconds = measure_median_seconds(jobs, min_seconds=1, min_rounds=2).values()
            ratios.append(f"{naive_seconds / fast_seconds:.1f}")
        print_row(options, *ratios)


def benchmark_search() -> None:
    queries, corpus = torch.randn(1000, 384), torch.randn(100_000, 384)

    def search_by_cosine() -> list:
        unit_queries, unit_corpus = (torch.nn.functional.normalize(x) for x in (queries, corpus))
        return [(rows @ unit_corpus.T).topk(10) for rows in unit_queries.split(64)]

    jobs = {"cosine": search_by_cosine}
    for mode in ("reverse", "forward"):
        jobs[mode] = functools.partial(WienerSimilarityMetric(filter_dim=1, mode=mode).nearest, queries, corpus, 10)
    times = measure_median_seconds(jobs)
    print_header("10 nearest of 100,000 for 1,000 queries", "Seconds", "Ratio")
    for name, seconds in times.items():
        print_row(name, f"{seconds:.2f}", f"{seconds / times['cosine']:.2f}")


if __name__ == "__main__":
    benchmark_method("fft", FFT_SHAPES, functools.partial(compute_naive_fft_distance, epsilon=1e-4))
    benchmark_method("direct", DIRECT_SHAPES, compute_dense_inverse_distance)
    benchmark_attention()
    benchmark_search()
