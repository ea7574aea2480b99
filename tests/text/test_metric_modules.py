"""The task metrics as `evaluate` modules, and external modules in the `evaluate` command."""

import json
import os
from types import SimpleNamespace

import datasets
import evaluate
import numpy as np
import pandas as pd
import pytest
import tiny
from text_helpers import run_command
from transformers import AutoModelForSequenceClassification

from wiener_bert import load_metric, make_compute_metrics

COUNTING_MODULE = """
import datasets
import evaluate
import numpy

class Errors(evaluate.Metric):
    def _info(self):
        features = datasets.Features(predictions=datasets.Value("int32"), references=datasets.Value("int32"))
        return evaluate.MetricInfo("", "", features)

    def _compute(self, predictions, references):
        return {"error_count": (numpy.array(predictions) != references).sum(), "accuracy": "other"}
"""


@pytest.mark.parametrize(
    ("task", "labels", "logits", "references", "expected"),
    [
        ("classification", [0, 1, 1], [[2, 1], [0, 1], [-3, -2]], [0, 1, 0], {"accuracy": 2 / 3, "recall": 0.75}),
        ("multi-label", [[1, 0], [1, 1]], [[0.3, -1], [2, 4]], [[1, 0], [0, 1]], {"accuracy": 0.5, "micro_f1": 0.8}),
        ("regression", [1.0, 4.0], [[1.0], [4.0]], [1.0, 2.0], {"mae": 1.0, "rmse": 2**0.5}),
        ("tokens", [[0, 1, 1]], [[[1, 0], [0, 1], [0, 1]]], [[-100, 1, 0]], {"accuracy": 0.5, "f1": 1 / 3}),
        ("masked-lm", [[0, 1, 1]], [[[1, 0], [0, 1], [0, 1]]], [[0, -100, 0]], {"accuracy": 0.5}),
    ],
)
def test_labels_and_logits_give_the_expected_scores(task, labels, logits, references, expected):
    metric = load_metric(task)
    assert isinstance(metric, evaluate.EvaluationModule)
    scores = metric.compute(predictions=labels, references=references)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    for prediction, reference in zip(logits, references, strict=True):
        metric.add(prediction=prediction, reference=reference)
    assert metric.compute() == scores
    scores.pop("per_class", None)
    assert make_compute_metrics(task)(SimpleNamespace(predictions=np.array(logits), label_ids=references)) == scores


def test_bio_tags_are_scored_as_entities():
    metric = load_metric("tokens", ["O", "B-city", "I-city"])
    scores = metric.compute(predictions=[[1, 2, 0], [1, 0]], references=[[1, 2, 0], [1, 2]])
    assert (scores["accuracy"], scores["f1"], list(scores["per_class"])) == (0.8, 0.5, ["city"])


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="`task` must be one of"):
        load_metric("sentiment")
    with pytest.raises(ValueError, match="index 2 is out of range"):
        load_metric("multi-label", ["a", "b"]).compute(predictions=[[0, 0, 1]], references=[[1, 0, 0]])
    for predictions, message in (([0.2, 0.9], "class indices"), ([1], "1 `predictions` for 2")):
        with pytest.raises(ValueError, match=message):
            load_metric("classification").compute(predictions=predictions, references=[0, 1])


def test_metric_requires_no_network_or_cache(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {"HF_HOME": str(tmp_path / "file/cache"), "HF_HUB_OFFLINE": "1"}
    code = """
        from wiener_bert import load_metric
        print(load_metric("classification").compute(predictions=[0, 1], references=[1, 1])["accuracy"])
    """
    assert tiny.run_in_subprocess(code, env=environment) == "0.5\n"


def test_evaluator_matches_evaluate_command(trained_model, input_files):
    classifier, rows = AutoModelForSequenceClassification.from_pretrained(trained_model), pd.read_csv(input_files.data)
    label2id = classifier.config.label2id
    rows = datasets.Dataset.from_pandas(rows.assign(label=rows["label"].map(label2id)))
    options = {"tokenizer": str(trained_model), "metric": load_metric("classification"), "label_mapping": label2id}
    scores = evaluate.evaluator("text-classification").compute(classifier, rows, **options)
    assert scores["f1"] == json.loads(run_command("evaluate", trained_model, input_files.data))["f1"]


def test_evaluate_command_adds_module_scores(trained_model, input_files, tmp_path, run_failing_command, monkeypatch):
    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", tmp_path / "cache")
    (tmp_path / "errors.py").write_text(COUNTING_MODULE)
    scores = json.loads(
        run_command("evaluate", trained_model, input_files.data, "--metric-module", tmp_path / "errors.py")
    )
    assert scores["error_count"] == round(scores["rows"] * (1 - scores["accuracy"]))
    assert scores["errors_accuracy"] == "other"
    assert "absent.py" in run_failing_command(
        "evaluate", trained_model, input_files.data, "--metric-module", tmp_path / "absent.py"
    )
