"""AUROC of the detector on digits, photographs and texts, with baselines and ablations.

DATA contains `optdigits/`, `adbench/`, `pictures/`, `tables/`, `sst2/` and `stsb/`, as docs/benchmarks.md lists them.
"""

import argparse
import io
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import anomaly_tasks as tasks
import numpy as np
import pandas as pd
import torch
import transformers
from benchmarking import make_silent_trainer, print_header, print_row
from PIL import Image
from pyod.models.iforest import IForest
from pyod.models.knn import KNN
from pyod.models.lof import LOF
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score
from sklearn.mixture import GaussianMixture

from wiener_bert import AnomalyDetector, AutoencoderConfig, TransformerAutoencoder
from wiener_bert.anomaly.checks.autoencoder import Reconstruction
from wiener_bert.anomaly.checks.groups import concatenate_features
from wiener_bert.anomaly.checks.images import STATISTIC_WEIGHTS, ImageOutliers
from wiener_bert.anomaly.encoders import cache_embeddings
from wiener_bert.anomaly.inputs import convert_to_frame

RARE_GROUP = "Rare group"
IMAGE_SHAPE = (8, 8)
ABLATION_TASKS = ("Corruption", "Other corruptions", "Subtle damage")

Scores = dict[str, np.ndarray]


def load_protocols(data_directory: Path) -> dict[str, list[tasks.Task]]:
    train, test = (tasks.load_optdigits(data_directory / f"optdigits/optdigits.{part}") for part in ("tra", "tes"))
    return {
        "Corruption": list(tasks.iter_corruption_tasks(train, test)),
        "Other corruptions": list(tasks.iter_other_corruption_tasks(train, test)),
        "Subtle damage": list(tasks.iter_subtle_corruption_tasks(train, test)),
        "Contaminated": list(tasks.iter_contaminated_tasks(train)),
        "Novel digit": list(tasks.iter_novel_digit_tasks(train, test)),
        "One class": list(tasks.iter_one_class_tasks(train, test)),
        RARE_GROUP: list(tasks.iter_rare_group_tasks(data_directory / "adbench/26_optdigits.npz")),
    }


def fit_baselines(train: np.ndarray, protocol: str, seed: int) -> Callable[[np.ndarray], Scores]:
    rows = train.astype(np.float64) / 16
    baselines = {
        "Nearest neighbour": KNN(n_neighbors=len(rows) // 20 if protocol == RARE_GROUP else 1),
        "LOF": LOF(),
        "Isolation forest": IForest(random_state=seed),
    }
    for baseline in baselines.values():
        baseline.fit(rows)
    mixture = GaussianMixture(max(len(rows) // 100, 1), reg_covar=0.01, random_state=seed).fit(rows)

    def compute_scores(test: np.ndarray) -> Scores:
        new = test.astype(np.float64) / 16
        scores_by_method = {
            name: p.decision_scores_ if test is train else p.decision_function(new) for name, p in baselines.items()
        }
        return scores_by_method | {"Gaussian mixture": -mixture.score_samples(new)}

    return compute_scores


def compute_image_scores(detector: AnomalyDetector, images: np.ndarray) -> Scores:
    """Return the scores of the detector, of its autoencoder alone, and of the detector without the autoencoder."""
    scorer, check = detector.scorer_, detector.scorer_.checks[0]
    rows = scorer.run_autoencoder(scorer.schema.encode_frame(convert_to_frame(images)))
    autoencoder_only = replace(scorer, checks=[Reconstruction()], scoring="reconstruction")
    scores = {"Detector": scorer.score_rows(rows), "Its autoencoder alone": autoencoder_only.score_rows(rows)}
    if isinstance(check, ImageOutliers):
        statistics = check.standardize_statistics(scorer.schema, rows)
        scores["Without the autoencoder"] = logsumexp(
            statistics[:, : list(STATISTIC_WEIGHTS).index("surprise")], axis=1
        )
    return scores


def fit_detector(train: np.ndarray, protocol: str, seed: int, **settings) -> Callable[[np.ndarray], Scores]:
    settings = {"scoring": "rare_group" if protocol == RARE_GROUP else "auto"} | settings
    return partial(
        compute_image_scores, AnomalyDetector(image_shape=IMAGE_SHAPE, random_state=seed, **settings).fit(train)
    )


def fit_classic_autoencoder(train: np.ndarray, protocol: str, seed: int, **changes) -> Callable[[np.ndarray], Scores]:
    """Train with the classic hyperparameters: 100 rows, SGD at 0.01, batches of 2, 20 epochs."""
    transformers.set_seed(seed)
    model = TransformerAutoencoder(AutoencoderConfig.classic(**changes))
    parts = {"train_dataset": [{"inputs": row} for row in torch.tensor(train[:100] / 16)]}
    hyperparameters = {"optim": "sgd", "learning_rate": 0.01, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    with tempfile.TemporaryDirectory() as directory:
        make_silent_trainer(
            model, directory, parts, per_device_train_batch_size=2, num_train_epochs=20, **hyperparameters
        ).train()

    @torch.no_grad()
    def compute_scores(test: np.ndarray) -> Scores:
        rows = torch.tensor(test / 16)
        return {"Detector": (model.eval()(rows).reconstruction - rows).square().mean(1)}

    return compute_scores


def measure_auroc(
    fit: Callable, selected: dict[str, list[tasks.Task]], seed_count: int, **settings
) -> tuple[dict, float]:
    """Return the mean AUROC by method and protocol, and the maximum fit time. Tasks with one `train_x` share a fit."""
    results, max_fit_seconds = defaultdict(lambda: defaultdict(list)), 0.0
    protocol_tasks = [(protocol, task) for protocol, group in selected.items() for task in group]
    for seed in range(seed_count):
        for _, shared in groupby(protocol_tasks, lambda entry: id(entry[1].train_x)):
            shared = list(shared)
            start = time.perf_counter()
            compute_scores = fit(shared[0][1].train_x, shared[0][0], seed, **settings)
            max_fit_seconds = max(max_fit_seconds, time.perf_counter() - start)
            for protocol, task in shared:
                for name, scores in compute_scores(task.test_x).items():
                    results[name][protocol].append(roc_auc_score(task.test_is_anomaly, scores))
    return {
        name: {key: np.mean(values) for key, values in row.items()} for name, row in results.items()
    }, max_fit_seconds


def print_results(rows: dict, columns: list[str], prefix: str = "") -> None:
    for name, row in rows.items():
        print_row(prefix + name, *(f"{row[column]:.4f}" if column in row else "" for column in columns))


def benchmark_digits(data_directory: Path, seed_count: int, only: list[str] | None) -> None:
    selected = load_protocols(data_directory)
    selected = {name: selected[name] for name in only or selected}
    print_header("Method", *selected)
    for fit in (fit_detector, fit_baselines):
        rows, max_fit_seconds = measure_auroc(fit, selected, seed_count)
        print_results(rows, list(selected))
        print_row(f"Slowest fit: {max_fit_seconds:.0f} s")


def benchmark_autoencoders(data_directory: Path, seed_count: int, only: list[str] | None) -> None:
    """Compare autoencoder variants with `scoring="reconstruction"`."""
    selected = load_protocols(data_directory)
    selected = {name: selected[name] for name in only or ABLATION_TASKS}
    autoencoder_only = partial(fit_detector, scoring="reconstruction")
    variants = {
        "Masked, Wiener attention (the default)": (autoencoder_only, {}),
        "Masked, dot-product attention": (autoencoder_only, {"attention": "dot"}),
        "Masked, no attention layer": (autoencoder_only, {"model_config": {"num_hidden_layers": 0}}),
        "Bottleneck, squared error": (autoencoder_only, {"model_config": {"loss": "mse"}}),
        "Bottleneck, Wiener loss": (autoencoder_only, {"model_config": {"loss": "wiener"}}),
        "Classic model and hyperparameters, 100 rows": (fit_classic_autoencoder, {}),
    }
    print_header("Autoencoder", *selected)
    for name, (fit, settings) in variants.items():
        print_results({name: measure_auroc(fit, selected, seed_count, **settings)[0]["Detector"]}, list(selected))


def compute_neighbor_scores(features: np.ndarray) -> Scores:
    counts = {"1 neighbour": 1, "5 neighbours": 5, "Neighbour at 10%": len(features) // 10}
    return {name: KNN(n_neighbors=count).fit(features).decision_scores_ for name, count in counts.items()}


def print_outlier_results(title: str, jobs: dict[str, tuple[Any, np.ndarray]]) -> None:
    """Fit and score all items of each job. The baselines get the same pixels or embeddings as the detector."""
    results = {}
    for name, (items, is_anomaly) in jobs.items():
        detector = AnomalyDetector().fit(items)
        if detector.scorer_.schema.image_shape:
            methods = compute_image_scores(detector, items) | compute_neighbor_scores(
                items.reshape(len(items), -1) / 255
            )
        else:
            schema = detector.scorer_.schema
            features = concatenate_features(schema, schema.encode_frame(convert_to_frame(items))).numpy()
            methods = {"Detector": detector.decision_scores_} | compute_neighbor_scores(features)
        results[name] = {method: roc_auc_score(is_anomaly, scores) for method, scores in methods.items()}
    table = pd.DataFrame(results).T
    print_header(title, *table)
    for name, row in [*table.iterrows(), ("Mean", table.mean())]:
        print_row(name, *(f"{each:.3f}" for each in row))


def benchmark_mnist(data_directory: Path, *_: Any) -> None:
    images, labels = (np.load(data_directory / "pictures/mnist.npz")[name] for name in ("images", "labels"))
    jobs = {
        str(digit): tasks.add_outliers(images[labels == digit], images[labels != digit], 100 + digit)
        for digit in range(10)
    }
    print_outlier_results("MNIST digit", jobs)


def benchmark_photos(data_directory: Path, *_: Any) -> None:
    images, labels, names = (
        np.load(data_directory / "pictures/cifar10.npz")[name] for name in ("images", "labels", "names")
    )
    pil_images, jobs = [Image.fromarray(image) for image in images], {}
    for label, name in enumerate(names):
        selected, is_anomaly = tasks.add_outliers(
            np.flatnonzero(labels == label), np.flatnonzero(labels != label), 100 + label
        )
        jobs[str(name)] = [pil_images[index] for index in selected], is_anomaly
    with cache_embeddings():
        print_outlier_results("CIFAR-10 class", jobs)


def benchmark_tiles(data_directory: Path, *_: Any) -> None:
    """Benchmark on magnetic tiles with surface defects. Half of the defects were used for tuning; half are held out."""
    table = pd.read_parquet(data_directory / "pictures/tiles.parquet")
    images, is_defect = [Image.open(io.BytesIO(jpeg)) for jpeg in table["jpeg"]], (table["defect"] != "free").to_numpy()
    with cache_embeddings():
        detector = AnomalyDetector().fit(images)
        schema = detector.scorer_.schema
        features = concatenate_features(schema, schema.encode_frame(convert_to_frame(images))).numpy()
    methods = {"Detector": detector.decision_scores_} | compute_neighbor_scores(features)
    print_header("AUROC", *methods)
    for name, selection in {
        "All tiles": slice(None),
        "Held-out defects": ~is_defect | (is_defect.cumsum() % 2 == 1),
    }.items():
        print_row(name, *(f"{roc_auc_score(is_defect[selection], each[selection]):.3f}" for each in methods.values()))
    print(f"Flagged: {detector.labels_[is_defect].sum()} defects and {detector.labels_[~is_defect].sum()} other tiles")


def benchmark_texts(data_directory: Path, *_: Any) -> None:
    banking, generator = pd.read_csv(data_directory / "tables/banking.csv"), np.random.RandomState(100)
    phrases = pd.read_parquet(data_directory / "sst2/train.parquet")["text"].drop_duplicates()
    reviews = generator.permutation(phrases[phrases.str.count(" ") > 8].to_numpy(object))[:760]
    mixed = generator.permutation(
        pd.read_parquet(data_directory / "stsb/validation.parquet")["sentence2"].unique().astype(object)
    )
    questions = generator.permutation(banking["text"].to_numpy(object))
    exchange_rate_questions = banking.loc[banking["category"] == "exchange_rate", "text"].to_numpy(object)
    pairs = {
        "Bank questions, with unrelated sentences": (questions[:1500], mixed),
        "Bank questions, with film reviews": (questions[:1500], reviews),
        "Film reviews, with unrelated sentences": (reviews, mixed),
        "Film reviews, with questions on exchange rates": (reviews, exchange_rate_questions),
        "Unrelated sentences, with questions on exchange rates": (mixed[:760], exchange_rate_questions),
    }
    with cache_embeddings():
        print_outlier_results("Texts", {name: tasks.add_outliers(*pair, 100) for name, pair in pairs.items()})


def main() -> None:
    parts = {
        "digits": benchmark_digits,
        "networks": benchmark_autoencoders,
        "mnist": benchmark_mnist,
        "photos": benchmark_photos,
        "tiles": benchmark_tiles,
        "texts": benchmark_texts,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", nargs="+", metavar="COLUMN", help="the digit protocols to run (default: all)")
    args = parser.parse_args()
    parts[args.part](args.data, args.seeds, args.only)


if __name__ == "__main__":
    main()
