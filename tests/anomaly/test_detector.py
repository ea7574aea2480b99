import json
import random
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiny
import torch
from scipy.sparse import csr_matrix
from scipy.spatial.distance import cdist
from sklearn import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from transformers import Trainer, TrainingArguments

from wiener_bert import AnomalyDetector

DIGITS, DIGIT_LABELS = load_digits(return_X_y=True)


def make_table(count, seed=0):
    """Return a table in which `weight` is linear in `height`, and `shirt` is a threshold function of `height`."""
    generator = np.random.default_rng(seed)
    height = generator.normal(170, 10, count)
    columns = {
        "height": height,
        "weight": height - 100 + generator.normal(0, 1, count),
        "shirt": np.where(height > 170, "large", "small"),
        "city": generator.choice(["Oslo", "Lima", "Pune"], count),
        "planet": 3,
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def table_detector():
    rows = make_table(1000)
    return AnomalyDetector().fit(rows.mask(np.random.default_rng(1).random(rows.shape) < 0.03))


@pytest.fixture(scope="module")
def image_detector():
    return AnomalyDetector(image_shape=(8, 8), steps=200).fit(DIGITS[:1200][DIGIT_LABELS[:1200] != 4])


@pytest.fixture(params=["table", "images"])
def fitted(request):
    """Return a fitted detector and new rows for it."""
    if request.param == "table":
        return request.getfixturevalue("table_detector"), make_table(300, 2).mask(np.eye(300, 5, dtype=bool))
    return request.getfixturevalue("image_detector"), pd.DataFrame(DIGITS[1400:1700])


def test_novel_digit_and_stuck_pixels_are_found(image_detector):
    new, is_four = DIGITS[1200:], DIGIT_LABELS[1200:] == 4
    assert roc_auc_score(is_four, image_detector.decision_function(new)) > 0.95
    stuck = new[~is_four].reshape(-1, 8, 8)[:50].copy()
    stuck[:, 3, 0] = 16
    assert image_detector.explain(stuck).shape == stuck.shape
    assert (image_detector.explain(stuck).reshape(50, -1).argmax(1) == 24).mean() > 0.9
    assert np.abs(image_detector.reconstruct(new) - new).mean() < 0.8 * np.abs(new.mean(0) - new).mean()


@pytest.mark.parametrize(
    ("change", "columns"),
    [
        ({"weight": 60.0}, {"weight", "height"}),
        ({"shirt": "small"}, {"shirt"}),
        ({"city": "Atlantis"}, {"city"}),
        ({"planet": 4}, {"planet"}),
        ({"height": 1e300}, {"height"}),
    ],
    ids=["weight", "shirt", "city", "planet", "height"],
)
def test_anomalous_value_is_flagged_and_attributed(table_detector, change, columns):
    normal = {"height": 182.0, "weight": 82.0, "shirt": "large", "city": "Oslo", "planet": 3}
    rows = pd.DataFrame([normal, normal | change], index=["normal", "anomalous"])
    assert table_detector.predict(rows).tolist() == [0, 1]
    assert table_detector.explain(rows).loc["anomalous"].idxmax() in columns


def test_missing_values_are_imputed_and_normal_where_frequent(table_detector):
    rows = make_table(200, 3)
    masked = rows.assign(weight=np.nan, city=None)
    assert table_detector.predict(masked).mean() < 0.1
    assert (table_detector.reconstruct(masked)["weight"] - rows["weight"]).abs().mean() < 3
    assert (table_detector.reconstruct(rows)["shirt"] == rows["shirt"]).mean() > 0.9
    assert table_detector.explain(masked)[["weight", "city"]].to_numpy().max() < 0.5


def test_threshold_is_calibrated_and_can_be_changed():
    detector = AnomalyDetector(steps=50, false_alarm_rate=0.05).fit(make_table(5000))
    new = make_table(4000, 4)
    assert detector.predict(new).mean() == pytest.approx(0.05, abs=0.025)
    assert detector.set_threshold(contamination=0.2).labels_.sum() == 1000
    assert detector.set_threshold(false_alarm_rate=0.1).predict(new).mean() == pytest.approx(0.1, abs=0.035)
    assert not detector.set_threshold(contamination=0).labels_.any()
    assert detector.threshold_ > detector.decision_scores_.max()


@pytest.mark.parametrize("count", [10, 60])
@pytest.mark.parametrize("in_one_column", [False, True])
def test_gross_outliers_do_not_mask_each_other(count, in_one_column):
    generator = np.random.default_rng(count)
    rows, sizes = generator.normal(size=(600, 5)), generator.uniform(7, 10, count)
    if in_one_column:
        rows[:count, 2] = sizes
    else:
        rows[:count] *= (sizes / np.linalg.norm(rows[:count], axis=1))[:, None]
    labels = AnomalyDetector(steps=5).fit_predict(rows)
    assert labels[:count].mean() >= 0.95
    assert labels[count:].mean() <= 0.02


def test_dates_and_ids_beyond_training_range_are_not_flagged():
    rows = make_table(2200).assign(day=pd.date_range("2020", periods=2200), id=range(2200))
    rows = rows.assign(invoice=[f"INV-{row // 3}" for row in rows.index], month=rows["day"].dt.strftime("%Y-%m"))
    detector = AnomalyDetector().fit(rows[:200])
    assert detector.explain(rows[200:])[["day", "id", "invoice", "month"]].to_numpy().max() < 1e-6
    assert detector.predict(rows[200:]).mean() < 0.03
    assert detector.predict(rows[200:201].assign(day=pd.Timestamp("1920-07-19"))) == 1


def test_assume_clean_accepts_rare_clusters():
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(1000, 4)) + 9 * (np.arange(1000) % 20 == 0)[:, None]
    train, new = rows[:500], rows[500::20]
    assert AnomalyDetector(steps=5).fit(train).predict(new).all()
    assert AnomalyDetector(steps=5, assume_clean=True).fit(train).predict(new).mean() < 0.2


def test_probabilities_follow_scores_and_threshold(fitted):
    detector, rows = fitted
    probabilities, scores = detector.predict_proba(rows), detector.decision_function(rows)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert (np.diff(probabilities[scores.argsort(), 1]) >= 0).all()
    assert (probabilities.argmax(1) == detector.predict(rows)).all()


def test_row_score_is_highest_cell_score(fitted):
    detector, rows = fitted
    np.testing.assert_allclose(detector.explain(rows).max(axis=1), detector.decision_function(rows), 1e-6)


def test_score_is_independent_of_batch(fitted):
    detector, rows = fitted
    scores = detector.decision_function(rows)
    assert (detector.decision_function(rows[::-1])[::-1] == scores).all()
    for index in (0, 7, 299):
        assert detector.decision_function(rows.iloc[[index]]) == scores[index]
    assert detector.decision_function(rows[:0]).shape == (0,)


def test_training_row_is_not_its_own_neighbor():
    rows = make_table(200)
    rows.loc[17, "weight"] += 25
    detector = AnomalyDetector(steps=20).fit(rows)
    assert detector.decision_scores_.argmax() == 17
    assert (detector.decision_function(rows) == detector.decision_scores_).all()


def test_loaded_detector_gives_same_results(fitted, tmp_path):
    detector, rows = fitted
    detector.save_pretrained(tmp_path)
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors", ".py", ".md"}
    state = torch.get_rng_state()
    loaded = AnomalyDetector.from_pretrained(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert (loaded.decision_function(rows) == detector.decision_function(rows)).all()
    assert (loaded.labels_ == detector.labels_).all()
    assert loaded.get_params() == detector.get_params()
    with pytest.raises(FileExistsError):
        detector.save_pretrained(tmp_path)


def test_new_process_gives_same_scores(image_detector, tmp_path):
    image_detector.save_pretrained(tmp_path)
    code = """
        import sys, sklearn.datasets, wiener_bert
        rows = sklearn.datasets.load_digits().data[:9]
        print(wiener_bert.AnomalyDetector.from_pretrained(sys.argv[1]).decision_function(rows).tolist())
    """
    assert json.loads(tiny.run_in_subprocess(code, tmp_path)) == image_detector.decision_function(DIGITS[:9]).tolist()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("detector.json", '{"format": 4}', "version 4"),
        ("detector.json", '{"form', "truncated"),
        ("model.safetensors", "short", "truncated"),
        ("reference_rows.safetensors", None, "no reference_rows"),
    ],
)
def test_corrupted_directory_is_rejected(table_detector, file, content, message, tmp_path):
    table_detector.save_pretrained(tmp_path)
    (tmp_path / file).write_text(content) if content else (tmp_path / file).unlink()
    with pytest.raises((ValueError, OSError), match=message):
        AnomalyDetector.from_pretrained(tmp_path)


def test_reconstruction_score_is_sum_of_cell_scores_and_stores_no_rows(table_detector, tmp_path):
    rows = np.random.default_rng(0).integers(2, size=(60, 6))
    detector = AnomalyDetector(image_shape=(2, 3), scoring="reconstruction", steps=5).fit(rows)
    np.testing.assert_allclose(detector.explain(rows).sum(1), detector.decision_scores_, 1e-4)
    table_detector.save_pretrained(tmp_path)
    detector.save_pretrained(tmp_path, overwrite=True)
    assert not (tmp_path / "reference_rows.safetensors").exists()


def test_autoencoder_outperforms_nearest_neighbor_on_corrupted_digits():
    train, new = DIGITS[:1200], DIGITS[1200:].copy()
    is_damaged = np.arange(len(new)) % 4 == 0
    new[is_damaged] = np.rint(0.7 * new[is_damaged])
    scores = AnomalyDetector(image_shape=(8, 8), scoring="reconstruction", steps=200).fit(train).decision_function(new)
    assert roc_auc_score(is_damaged, scores) > roc_auc_score(is_damaged, cdist(new, train).min(1))


@pytest.mark.parametrize("changes", [{"loss": "mse"}, {"decoder": "transformer"}], ids=str)
def test_detector_supports_bottleneck_decoder(changes):
    rows = make_table(200)
    detector = AnomalyDetector(steps=100, model_config=changes).fit(rows)
    assert detector.model_.config.decoder != "masked"
    assert (detector.reconstruct(rows)["shirt"] == rows["shirt"]).mean() > 0.8


def test_rare_group_scoring_detects_low_variance_cluster():
    generator = np.random.default_rng(0)
    centers = np.repeat(6 * np.eye(5), [200, 200, 200, 200, 24], 0)
    rows = centers + generator.normal(size=centers.shape) * np.where(centers[:, 4:], 0.2, 1)
    assert (
        roc_auc_score(centers[:, 4] > 0, AnomalyDetector(scoring="rare_group", steps=150).fit(rows).decision_scores_)
        > 0.9
    )


def test_seed_determines_result_and_global_generators_are_restored(capsys):
    def get_generator_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    rows, before = make_table(50), get_generator_states()
    first = AnomalyDetector(steps=5).fit(rows).reconstruct(rows)
    assert get_generator_states() == before
    torch.manual_seed(9)
    assert first.equals(AnomalyDetector(steps=5).fit(rows).reconstruct(rows))
    assert not first.equals(AnomalyDetector(steps=5, random_state=1).fit(rows).reconstruct(rows))
    assert capsys.readouterr().out == ""


def test_random_state_object_is_accepted_as_seed(tmp_path):
    rows = make_table(50)
    first, second = (AnomalyDetector(steps=5, random_state=np.random.RandomState(3)).fit(rows) for _ in range(2))
    first.save_pretrained(tmp_path)
    assert AnomalyDetector.from_pretrained(tmp_path).reconstruct(rows).equals(second.reconstruct(rows))


def test_columns_are_matched_by_name_in_any_container(table_detector):
    rows = make_table(30, 5)
    scores = table_detector.decision_function(rows)
    assert table_detector.feature_names_in_.tolist() == list(rows)
    retyped = rows.assign(extra=1).rename(columns=str.title).iloc[:, ::-1]
    for same in (
        retyped,
        pa.table(retyped),
        datasets.Dataset.from_pandas(rows),
        rows.to_numpy(),
        rows.to_numpy().tolist(),
    ):
        assert (table_detector.decision_function(same) == scores).all()


def test_category_key_is_independent_of_dtype():
    rows = pd.DataFrame({"code": ["1.0", "2.0", "beta"] * 10, "on": [True, False] * 15})
    detector = AnomalyDetector(steps=3).fit(rows)
    for same in (
        pd.DataFrame({"code": [1, 2], "on": [1.0, 0.0]}),
        pd.DataFrame({"code": ["1", "2"], "on": ["TRUE", "false"]}),
    ):
        assert (detector.decision_function(same) == detector.decision_scores_[:2]).all()


def test_numbered_columns_sparse_rows_and_image_datasets_score_equally():
    images = np.random.default_rng(0).random((30, 2, 3))
    frame = pd.DataFrame(images.reshape(30, 6))
    with torch.inference_mode():
        detector = AnomalyDetector(image_shape=(2, 3), steps=3).fit(frame)
    dataset = datasets.Dataset.from_dict({"image": images, "label": range(30)}).with_format(columns=["image"])
    for same in (frame.iloc[:, ::-1], csr_matrix(frame), dataset):
        assert (detector.decision_function(same) == detector.decision_scores_).all()
    assert (frame - detector.reconstruct(frame)).notna().all(axis=None)


def test_fitting_preserves_state_of_callers_trainer(tmp_path):
    trainer = Trainer(torch.nn.Linear(1, 1), TrainingArguments(tmp_path, bf16=True, use_cpu=True))
    AnomalyDetector(steps=1).fit(make_table(20))
    assert trainer.accelerator.mixed_precision == "bf16"


@pytest.mark.slow
def test_one_rank_of_distributed_job_fits_independently(tmp_path):
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
        import os, accelerate, numpy, torch, wiener_bert
        state = accelerate.PartialState(cpu=True)
        before = dict(os.environ)
        if state.is_main_process:
            wiener_bert.AnomalyDetector(steps=2).fit(numpy.random.default_rng(0).normal(size=(40, 3)))
        assert (state.num_processes, dict(os.environ), torch.cuda.is_initialized()) == (2, before, False)
        print("ranks:", accelerate.utils.gather_object([state.process_index]))
        """)
    )
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    job = subprocess.run([*launch, tmp_path / "job.py"], capture_output=True, text=True, timeout=240)
    assert job.stdout.count("[0, 1]") == 2, job.stderr


@pytest.mark.parametrize(
    "rows",
    [
        np.ones((30, 3)),
        np.repeat(np.eye(2), 15, 0),
        np.arange(20.0)[:, None] * 1e306,
        pd.DataFrame(
            {
                "id": [f"n{row}" for row in range(30)],
                "day": pd.date_range("2020", periods=30),
                "none": np.nan,
                "on": True,
            }
        ),
    ],
    ids=["constant", "duplicates", "huge", "mixed types"],
)
@pytest.mark.parametrize("scoring", ["auto", "rare_group"])
def test_degenerate_tables_give_finite_scores(rows, scoring):
    detector = AnomalyDetector(steps=3, scoring=scoring).fit(rows)
    assert np.isfinite(detector.decision_scores_).all()
    assert np.isfinite(np.asarray(detector.explain(rows))).all()


def test_scikit_learn_estimator_checks_pass():
    results = check_estimator(AnomalyDetector(steps=1), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 30


def test_clone_and_pipeline_work():
    rows = np.random.default_rng(0).normal(size=(100, 3))
    chain = clone(make_pipeline(StandardScaler(), AnomalyDetector(steps=3, contamination=0.1)))
    with pytest.raises(NotFittedError):
        chain[-1].predict(rows)
    assert chain.fit(rows).predict(rows).sum() == 10


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({}, np.ones((5, 2)), "at least 10 rows"),
        ({}, np.ones(30), r"\(rows, features\)"),
        ({}, np.full((30, 2), np.inf), "infinity"),
        ({}, np.ones((30, 5000)), "4,096"),
        ({"image_shape": (8, 8)}, np.ones((30, 65)), "64 pixels"),
        ({"image_shape": (4, 6)}, np.ones((30, 6, 4)), "images are"),
        ({}, pd.DataFrame({"name": [f"n{row}x" for row in range(30)], "id": range(30)}), "nothing to score"),
        ({"roles": {"size": "amount"}}, pd.DataFrame({"size": range(30)}), "roles"),
        ({"roles": {"sise": "category"}}, pd.DataFrame({"size": range(30)}), "no column 'sise'"),
        ({"roles": {"size": "measurement"}}, pd.DataFrame({"size": ["S", "M"] * 15}), "contains no numbers"),
        ({}, pd.DataFrame({"day": ["01/02/2024", "03/04/2024"] * 15}), "day-first or month-first"),
        ({"scoring": "best"}, np.ones((30, 2)), "scoring"),
        ({"contamination": 5}, np.ones((30, 2)), "contamination"),
        ({"model_config": {"decodr": "dense"}}, np.ones((30, 2)), "decodr"),
    ],
)
def test_fit_error_names_cause(settings, rows, message):
    with pytest.raises(ValueError, match=message):
        AnomalyDetector(**settings).fit(rows)


def test_scoring_error_names_cause(table_detector):
    rows = make_table(3)
    for invalid_input, message in [
        (rows.drop(columns="city"), "no column 'city'"),
        (np.ones((3, 4)), "expecting 5 features"),
        (rows.assign(weight=-np.inf), "'weight' contains an infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            table_detector.decision_function(invalid_input)


def test_fits_in_threads_equal_serial_fit():
    def compute_training_scores(_):
        return AnomalyDetector(scoring="reconstruction", steps=10).fit(make_table(100)).decision_scores_

    with ThreadPoolExecutor(3) as executor:
        np.testing.assert_array_equal(
            list(executor.map(compute_training_scores, range(6))), [compute_training_scores(None)] * 6
        )


def test_categorical_table_ranks_rows_by_value_frequency():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.choice(list("abcd"), (1000, 8), p=[0.6, 0.25, 0.1, 0.05]))
    frame[:20] = generator.choice(list("abcd"), (20, 8))
    frequencies = frame.apply(lambda column: column.map(column.value_counts())).mean(axis=1)
    scores = AnomalyDetector(steps=20).fit(frame).decision_scores_
    assert roc_auc_score(frame.index < 20, scores) >= roc_auc_score(frame.index < 20, -frequencies)
