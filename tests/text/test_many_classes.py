"""With thousands of classes, nothing of size rows × classes is allocated."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from text_helpers import TINY_CONFIG
from transformers import AutoTokenizer

from wiener_bert import make_model
from wiener_bert.text.data import Collator, make_indicator_matrix
from wiener_bert.text.evaluation import compute_report, run_model
from wiener_bert.text.fitting import TrainingOptions
from wiener_bert.text.tasks import Classification, MultiLabel, Regression, Tagging


def build_task(input_files, task_class, class_count):
    tokenizer = AutoTokenizer.from_pretrained(input_files.tokenizer, model_max_length=16)
    task = task_class([f"c{index}" for index in range(class_count)], tokenizer)
    config = TINY_CONFIG | {"num_hidden_layers": 1, "vocab_size": 13, "initializer_range": 0.2}
    return task, make_model(task.head, num_labels=class_count, problem_type=task.problem_type, **config)


@pytest.mark.parametrize("task_class", [Classification, MultiLabel, Tagging])
def test_memory_does_not_scale_with_rows_times_classes(input_files, task_class):
    row_count, class_count = 4000, 5000
    task, model = build_task(input_files, task_class, class_count)
    model.classifier.bias.data.fill_(-10)  # A negative bias predicts most classes as absent, as a trained model does.
    texts, labels = pd.DataFrame({"text": ["good"] * row_count}), pd.Series(task.classes[:1000] * 4)

    def encode_and_score_rows(count):
        examples = task.encode_labeled_rows(texts[:count], labels[:count], ())
        TrainingOptions().split_examples(task, examples)
        outputs = run_model(model, task, examples, 32)
        task.format_predictions(outputs, texts[:count])
        compute_report(task, outputs, task.get_targets(examples))
        return outputs

    encode_and_score_rows(2001)  # Warm-up call, so that tracemalloc does not count the lazy imports.
    tracemalloc.start()
    try:
        outputs = encode_and_score_rows(row_count)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < row_count * class_count
    # tracemalloc does not trace tensors, such as retained logits.
    assert max(np.size(value) for output in outputs for value in output) == 1


@pytest.mark.parametrize(
    ("task_class", "class_count", "labels"),
    [
        (Classification, 3, ["c0", "c2", "c1"]),
        (MultiLabel, 3, [["c2", "c0", "c0"], [], ["c1"]]),
        (Regression, 1, ["0.5", "2", "-1"]),
        (Tagging, 3, ["c0", "c1 c2 c2", "c1 c0"]),
    ],
)
def test_loss_from_reduced_outputs_matches_model_loss(input_files, task_class, class_count, labels):
    task, model = build_task(input_files, task_class, class_count)
    examples = task.encode_labeled_rows(
        pd.DataFrame({"text": ["good", "the bad film", "very good"]}), pd.Series(labels), ()
    )
    loss = task.compute_scores(run_model(model, task, examples, 2), task.get_targets(examples))["loss"]
    assert loss == pytest.approx(model(**Collator(model.config, task.labels_per_token)(examples)).loss.item(), rel=1e-5)


def test_sparse_multi_label_scores_equal_dense_scores(input_files):
    task, model = build_task(input_files, MultiLabel, 8)
    labels = pd.Series([[f"c{index}", f"c{index // 3}"] for index in range(8)] + [[]])
    examples = task.encode_labeled_rows(pd.DataFrame({"text": ["good", "the bad film", "plot"] * 3}), labels, ())
    scores = compute_report(task, run_model(model, task, examples), task.get_targets(examples))
    y_true = make_indicator_matrix(task.get_targets(examples), 8)
    with torch.no_grad():
        y_pred = model(**Collator(model.config, False)(examples)).logits.numpy() > 0
    assert scores["micro_f1"] > 0
    for name, average in {"f1": "macro", "micro_f1": "micro"}.items():
        assert scores[name] == pytest.approx(metrics.f1_score(y_true, y_pred, average=average, zero_division=0))
