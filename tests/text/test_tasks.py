"""Each task through `train`, `evaluate` and `predict`."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
from text_helpers import FILLER_WORDS, TINY_CONFIG, load_weights, make_reviews, run_command
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertTokenizer, GPT2Tokenizer, pipeline

from wiener_bert.models import unpadding
from wiener_bert.text.comparison.intervals import compute_jackknife_scores
from wiener_bert.text.data import Collator
from wiener_bert.text.evaluation import compute_report, run_model
from wiener_bert.text.fitting import TrainingOptions
from wiener_bert.text.metrics import are_entity_tags, compute_entity_scores
from wiener_bert.text.tasks import Classification, MaskedLM, MultiLabel, Tagging
from wiener_bert.text.tasks.base import Output

# A large `initializer_range` lets a tiny model converge in a few dozen steps.
# With one head, about one seed in four ends in a local minimum of the multi-label task.
WIDE_CONFIG = json.dumps(TINY_CONFIG | {"initializer_range": 0.2, "hidden_size": 32, "num_attention_heads": 4})
CONVERGENCE_FLAGS = [
    "--num_train_epochs",
    8,
    "--learning_rate",
    1e-2,
    "--model-config",
    WIDE_CONFIG,
    "--save_strategy",
    "no",
]


def write_rows(rows, path):
    if path.suffix == ".jsonl":
        rows.to_json(path, orient="records", lines=True)
    else:
        rows.to_csv(path, index=False)
    return path


def run_predict(model, data):
    output = data.with_name("predictions.jsonl")
    run_command("predict", model, data, "--output", output)
    return pd.DataFrame(map(json.loads, output.read_text().splitlines()))


def read_config(model):
    return json.loads((model / "config.json").read_text())


def test_predictions_preserve_leading_zeros_of_labels(make_train_command, tmp_path):
    rows = make_reviews(72).replace({"label": {"pos": "001", "neg": "010"}})
    data = write_rows(rows, tmp_path / "rows.csv")
    run_command(*make_train_command(tmp_path / "model", *CONVERGENCE_FLAGS, data=data))
    assert list(run_predict(tmp_path / "model", data)["prediction"]) == list(rows["label"])


def test_defaults_learn_rare_class(input_files, tmp_path):
    rows = make_reviews(800)
    data = write_rows(
        pd.concat([rows[rows["label"] == "neg"], rows[rows["label"] == "pos"][:21]]), tmp_path / "rows.csv"
    )
    flags = ["--tokenizer", input_files.tokenizer, "--model-config", "{intermediate_size: 16}"]
    report = json.loads(run_command("train", data, "--output", tmp_path / "model", *flags))
    assert report["per_class"]["pos"] == {"precision": 1, "recall": 1, "f1": 1, "support": 2}


@pytest.mark.parametrize("seed", [0, 1])
def test_defaults_learn_rare_keyword_from_300_rows(tmp_path, seed):
    rng, fillers = random.Random(seed), [f"w{index}" for index in range(50)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "refund", *fillers]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "words")
    for name in ("train", "test"):
        labels = ["no" if row % 20 else "yes" for row in range(300)]
        rows = [rng.choices(fillers, k=rng.randint(6, 16)) + ["refund"] * (label == "yes") for label in labels]
        texts = [" ".join(rng.sample(row, len(row))) for row in rows]
        write_rows(pd.DataFrame({"text": texts, "label": labels}), tmp_path / f"{name}.csv")
    flags = ["--seed", seed, "--use_cpu"]  # A GPU generates different dropout masks from the same seed.
    run_command("train", tmp_path, "--output", tmp_path / "model", "--tokenizer", tmp_path / "words", *flags)
    assert json.loads(run_command("evaluate", tmp_path / "model", tmp_path))["per_class"]["yes"]["f1"] > 0.9


@pytest.mark.parametrize(
    ("labels", "bias_difference"), [(["a", "b"], 0.5 * np.log(1 / 9)), ([["a"], ["b"]], np.log(1 / 9))]
)
def test_head_bias_is_initialized_to_weighted_prior(make_train_command, tmp_path, labels, bias_difference):
    data = write_rows(
        pd.DataFrame({"text": "film", "label": [labels[0]] * 90 + [labels[1]] * 10}), tmp_path / "rows.jsonl"
    )
    run_command(*make_train_command(tmp_path / "model", "--learning_rate", 0, "--max_steps", 1, data=data))
    assert load_weights(tmp_path / "model")["classifier.bias"].diff().item() == pytest.approx(bias_difference)


def test_model_below_baseline_logs_warnings(make_train_command, tmp_path, capsys):
    data = write_rows(pd.DataFrame({"text": "film", "label": ["a"] * 57 + ["b"] * 3}), tmp_path / "rows.csv")
    report = json.loads(run_command(*make_train_command(tmp_path / "model", data=data)))
    assert not report["beats_baseline"]
    notes = capsys.readouterr().err
    assert "does not beat the baseline, which always predicts 'a'" in notes
    assert "Recall is 0 for 'b'" in notes


def test_regression_predicts_in_original_scale(make_train_command, tmp_path, run_failing_command):
    rows = make_reviews(96)
    rows["label"] = rows["label"].map({"neg": 100_000.5, "pos": 300_000.5})
    data, model = write_rows(rows, tmp_path / "rows.csv"), tmp_path / "model"
    run_command(*make_train_command(model, *CONVERGENCE_FLAGS, data=data))
    assert read_config(model)["problem_type"] == "regression"
    scores = json.loads(run_command("evaluate", model, data))
    assert scores["r2"] > 0.95
    assert scores["baseline"] == pytest.approx({"always": 200_000.5, "rmse": 100_000})
    predicted = run_predict(model, data)["prediction"]
    assert np.sqrt(((predicted - rows["label"]) ** 2).mean()) == pytest.approx(scores["rmse"], rel=1e-3)
    pipeline_output = pipeline("text-classification", str(model), device="cpu")(rows["text"][0])
    assert pipeline_output[0]["score"] == pytest.approx(predicted[0], rel=1e-5)

    flags = ["--pretrained", model, "--learning_rate", 0, "--max_steps", 1]
    run_command("train", data, "--output", tmp_path / "again", *flags)
    torch.testing.assert_close(load_weights(tmp_path / "again"), load_weights(model))


@pytest.mark.parametrize(
    ("name", "format_labels", "flags"),
    [
        ("rows.jsonl", list, []),
        ("rows.csv", str, []),
        ("rows.csv", lambda row: f"[{', '.join(row)}]", []),
        ("rows.csv", lambda row: row[0] if len(row) == 1 else str(row), []),
        ("rows.jsonl", lambda row: ["good" in row, "bad" in row], ["--label-names", "good", "bad"]),
        ("rows.csv", "; ".join, ["--task", "multi-label"]),
        ("rows.jsonl", lambda row: [int("good" in row), int("bad" in row)], ["--label-names", "good", "bad"]),
    ],
)
@pytest.mark.slow(step=3)
def test_multi_label_accepts_each_list_format(make_train_command, tmp_path, name, format_labels, flags):
    labels = [[], ["bad"], ["good"], ["bad", "good"]] * 24
    rows = pd.DataFrame({"text": [" ".join(["film", *row]) for row in labels], "labels": map(format_labels, labels)})
    data, model = write_rows(rows, tmp_path / name), tmp_path / "model"
    run_command(*make_train_command(model, *CONVERGENCE_FLAGS, *flags, data=data))
    assert read_config(model)["problem_type"] == "multi_label_classification"
    scores = json.loads(run_command("evaluate", model, data, *(flags if "--label-names" in flags else [])))
    assert (scores["micro_f1"], scores["per_class"]["bad"]["support"]) == (1, 48)
    assert list(map(sorted, run_predict(model, data)["prediction"])) == labels


@pytest.mark.parametrize(("absent", "present"), [(0, 1), (None, "X"), ("FALSE", "TRUE"), ("no", "Yes "), (None, 1.0)])
@pytest.mark.slow(step=2)
def test_multi_label_accepts_indicator_columns(make_train_command, tmp_path, absent, present):
    labels = [[], ["bad"], ["good"], ["bad", "good"]] * 24
    indicators = {name: [present if name in row else absent for row in labels] for name in ("good", "bad")}
    rows = pd.DataFrame({"comment": [" ".join(["film", *row]) for row in labels], **indicators})
    model = tmp_path / "model"
    run_command(
        *make_train_command(
            model, *CONVERGENCE_FLAGS, "--class-columns", "Good", "bad", data=write_rows(rows, tmp_path / "rows.csv")
        )
    )
    assert list(map(sorted, run_predict(model, tmp_path / "rows.csv")["prediction"])) == labels
    reordered = write_rows(rows[["bad", "comment", "good"]], tmp_path / "reordered.csv")
    listed = write_rows(rows[["comment"]].assign(labels=labels), tmp_path / "listed.jsonl")
    for arguments in ([reordered], [reordered, "--class-columns", "bad", "good"], [listed]):
        assert json.loads(run_command("evaluate", model, *arguments))["micro_f1"] == 1


def test_invalid_class_columns_are_rejected(make_train_command, tmp_path, run_failing_command):
    rows = pd.DataFrame({"text": "film", "a": [0, 1] * 10, "b": [1, 0] * 10, "c": [0, 1, 2, 0] * 5})
    command = make_train_command(tmp_path / "model", data=write_rows(rows, tmp_path / "rows.csv"))
    assert "--class-columns" in run_failing_command(*command)
    assert "row 3 has '2' in the class column 'c'" in run_failing_command(*command, "--class-columns", "a", "c")
    assert "two or more different" in run_failing_command(*command, "--class-columns", "a", "A")
    assert "not for regression" in run_failing_command(*command, "--class-columns", "a", "b", "--task", "regression")
    assert "cannot be combined" in run_failing_command(*command, "--class-columns", "a", "b", "--label-column", "c")


def test_random_labels_do_not_outperform_empty_baseline(caplog):
    y_true, y_pred = np.random.default_rng(0).random((2, 500, 4)) < 0.15
    outputs, targets = [Output(np.flatnonzero(row)) for row in y_pred], [np.flatnonzero(row) for row in y_true]
    assert not compute_report(MultiLabel(list("abcd"), None), outputs, targets)["beats_baseline"]
    assert "does not beat" in caplog.text


def test_indicator_vectors_of_mismatched_length_are_rejected():
    with pytest.raises(ValueError, match="3 indicators, for 4 classes"):
        MultiLabel(list("0123"), None).encode_labeled_rows(pd.DataFrame({"text": ["a"]}), pd.Series([[0, 1, 1]]), ())


def test_delimited_labels_log_multi_label_hint(caplog):
    Classification.find_classes(pd.Series(["a", "b", "a; b"] * 2), ())
    assert "`task='multi-label'`" in caplog.text


def test_token_type_column_sets_token_type_ids(make_train_command, tmp_path, run_failing_command):
    rows = pd.DataFrame({"text": "film", "types": ["0 1 0", "0 2 0"] * 32, "label": ["a", "b"] * 32})
    data, model = write_rows(rows, tmp_path / "rows.csv"), tmp_path / "model"
    command = make_train_command(model, *CONVERGENCE_FLAGS, "--token-type-column", "types", data=data)
    assert "type_vocab_size is 2" in run_failing_command(*command)
    run_command(*command, "--model-config", WIDE_CONFIG.replace("}", ", type_vocab_size: 3}"))
    assert list(run_predict(model, data)["prediction"]) == list(rows["label"])
    assert "needs 3 integers" in run_failing_command("evaluate", model, write_rows(rows.assign(types="0 1"), data))


def make_tagged_rows(count, length):
    rng, tags = random.Random(0), {"very": "B-CUE", "good": "I-CUE", "film": "B-THING"}
    phrases = [["very", "good"], ["film"], ["the"], ["plot,"], ["\u200b"]]
    rows = [[word for phrase in rng.choices(phrases, k=length) for word in phrase] for _ in range(count)]
    return pd.DataFrame({"tokens": rows, "ner_tags": [[tags.get(word, "O") for word in row] for row in rows]})


def test_tagging_predicts_every_word_of_long_rows(make_train_command, tmp_path, run_failing_command):
    model = tmp_path / "model"
    run_command(
        *make_train_command(
            model, *CONVERGENCE_FLAGS, data=write_rows(make_tagged_rows(64, 6), tmp_path / "rows.jsonl")
        )
    )
    rows = pd.concat([make_tagged_rows(2, 60), make_tagged_rows(1, 0), make_tagged_rows(2, 1)], ignore_index=True)
    data = write_rows(rows, tmp_path / "long.jsonl")
    assert list(run_predict(model, data)["prediction"]) == list(rows["ner_tags"])
    scores = json.loads(run_command("evaluate", model, data))
    assert (scores["f1"], list(scores["per_class"]), scores["baseline"]["f1"]) == (1, ["CUE", "THING"], 0)
    rows["ner_tags"][3].append("O")
    assert "Data row 4 has" in run_failing_command("evaluate", model, write_rows(rows, data))


def test_overflow_examples_are_grouped_by_row_in_holdout_and_jackknife():
    names = [f"name{index}" for index in range(10)]
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *names])}
    task = Tagging(["O", "NAME"], BertTokenizer(vocab=vocabulary, model_max_length=6))
    rows = pd.DataFrame({"tokens": [[name] * 11 for name in names]})
    examples = task.encode_labeled_rows(rows, pd.Series([["O"] * 10 + ["NAME"]] * 10), ())
    train, held_out = TrainingOptions(validation_fraction=0.3).split_examples(task, examples)
    train_tokens, held_out_tokens = ({example["input_ids"][1] for example in part} for part in (train, held_out))
    assert (len(examples), len(train_tokens), len(held_out_tokens)) == (30, 7, 3)
    outputs = [Output(tags) for tags in task.get_targets(held_out)]
    assert compute_jackknife_scores(task, held_out, outputs)["accuracy"] == [1, 1, 1]


def test_byte_level_tokenizer_prefixes_words_with_space():
    tokenizer = GPT2Tokenizer(vocab={"a": 0, "Ġ": 1, "Ġa": 2}, merges=[("Ġ", "a")], model_max_length=8)
    (example,) = Tagging(["X", "Y"], tokenizer).encode_unlabeled_rows(pd.DataFrame({"tokens": [["a", "aa"]]}))
    assert (example["input_ids"].tolist(), example["labels"].tolist()) == ([2, 2, 0], [0, 0, -100])


def test_entity_scores_require_exact_span():
    tags = ["O", "B-A", "I-A", "B-B"]
    y_true, y_pred = [[1, 2, 0, 3], [1, 1], [2]], [[1, 0, 0, 3], [1, 1], [2]]
    scores = compute_entity_scores(list(map(np.array, y_true)), list(map(np.array, y_pred)), tags)
    assert (scores["precision"], scores["recall"], scores["per_class"]["A"]["support"]) == (0.8, 0.8, 4)
    assert are_entity_tags(tags)
    assert not are_entity_tags(["IN", "O", "BE"])


@pytest.mark.parametrize("attention", ["wiener", "dot"])
def test_masked_lm_predicts_masked_tokens(make_train_command, tmp_path, run_failing_command, attention):
    data, model = tmp_path / "lines.txt", tmp_path / "model"
    data.write_text("the film was very good\n" * 96)
    run_command(
        *make_train_command(model, *CONVERGENCE_FLAGS, "--task", "masked-lm", "--attention", attention, data=data)
    )
    scores = json.loads(run_command("evaluate", model, data))
    assert (scores["rows"], scores["accuracy"]) == (96, 1)
    assert "No text contains" in run_failing_command("predict", model, data)
    data.write_text("the [MASK] was very [MASK]\nthe film\n")
    assert list(run_predict(model, data)["prediction"]) == [["film", "good"], []]

    # The loss equals the model's own, and the masks depend only on the text.
    task, masked_lm = MaskedLM([], AutoTokenizer.from_pretrained(model)), AutoModelForMaskedLM.from_pretrained(model)
    texts = pd.DataFrame({"text": [" ".join(FILLER_WORDS[:count] * 2) for count in range(1, 7)]})
    examples = task.prepare_evaluation(task.encode_labeled_rows(texts, None, ()))
    single_example = task.prepare_evaluation(task.encode_labeled_rows(texts[4:5], None, ()))
    np.testing.assert_equal(single_example[0], examples[4])
    loss = task.compute_scores(run_model(masked_lm, task, examples), task.get_targets(examples))["loss"]
    assert loss == pytest.approx(masked_lm(**Collator(masked_lm.config, True)(examples)).loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("labels", "flags", "message"),
    [
        ([["a"], ["b"]], ["--task", "classification"], "contains lists"),
        ([["O", "O"], ["O", "O", "B"]], [], "--task tokens"),
        ([[0.5, 1.5], [2.5, 1]], [], "non-integer numbers"),
        ([0.5] * 19 + ["high"], [], "row 20 has the label 'high'"),
    ],
)
def test_labels_incompatible_with_task_are_rejected(
    make_train_command, tmp_path, run_failing_command, labels, flags, message
):
    data = write_rows(pd.DataFrame({"text": "film", "label": labels}), tmp_path / "rows.jsonl")
    assert message in run_failing_command(*make_train_command(tmp_path / "model", *flags, data=data))


@pytest.mark.parametrize("task", ["classification", "multi-label", "regression", "tokens", "masked-lm"])
def test_train_and_predict_use_unpadding_and_pruning(task, make_train_command, tmp_path, monkeypatch):
    rows, calls, run_layers = make_reviews(24), [], unpadding.run_post_norm_layers
    rows["text"] += " [MASK]"
    labels = {"regression": rows.index / 7, "tokens": rows["text"].map(lambda text: "O " * len(text.split()))}
    rows["label"] = labels.get(task, rows["label"])
    rows.loc[0, "label"] = rows.loc[0, "label"].replace("O", "B", 1) if task == "tokens" else rows.loc[0, "label"]
    data = write_rows(rows, tmp_path / "rows.csv")

    def record_call(model, states, mask, packed, selection, positions):
        calls.append((model.training, packed is not None, selection is not None))
        return run_layers(model, states, mask, packed, selection, positions)

    monkeypatch.setattr(unpadding, "run_post_norm_layers", record_call)
    run_command(*make_train_command(tmp_path / "model", "--task", task, "--max_steps", 2, "--cuda-graphs", data=data))
    run_predict(tmp_path / "model", data)
    is_pruned = task != "tokens"
    assert calls == [(True, True, is_pruned)] * 2 + [(False, True, is_pruned)] * 2
