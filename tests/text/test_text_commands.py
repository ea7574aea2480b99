"""End-to-end tests of the `train`, `evaluate` and `predict` commands."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import train_classifier
from text_helpers import TINY_CONFIG, interrupt_checkpoint_save, load_weights, make_reviews, read_files, run_command
from transformers import Trainer, pipeline

from wiener_bert import make_bert_model
from wiener_bert.saving.atomic import lock_directory
from wiener_bert_cli.main import main


def test_train_saves_accurate_model_and_metrics(trained_model, tmp_path):
    metrics = json.loads((trained_model / "metrics.json").read_text())
    assert list(metrics) == ["accuracy", "precision", "recall", "f1", "loss", "baseline", "beats_baseline", "per_class"]
    assert (trained_model / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert not (trained_model / "unfinished-run").exists()
    assert json.loads((trained_model / "config.json").read_text())["model_type"] == "wiener-bert"
    rows = make_reviews(20, seed=1)
    rows.loc[:4, "label"] = "NEG "  # Three of these five rows are positive, so they become mislabeled.
    rows.rename(columns=str.upper).to_excel(tmp_path / "test.xlsx", index=False)
    scores = json.loads(run_command("evaluate", trained_model, tmp_path / "test.xlsx"))
    expected = {"accuracy": 0.85, "precision": 0.85, "recall": (1 + 10 / 13) / 2, "rows": 20}
    expected["f1"] = (14 / 17 + 20 / 23) / 2
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["per_class"]["pos"] == pytest.approx({"precision": 0.7, "recall": 1, "f1": 14 / 17, "support": 7})
    assert scores["baseline"] == pytest.approx({"always": "neg", "accuracy": 0.65, "f1": 13 / 33})
    assert scores["beats_baseline"]


def test_predict_preserves_rows_and_matches_pipeline(trained_model, tmp_path):
    rows = make_reviews(300, seed=2).assign(prediction="user data", id=[f"{row:04}" for row in range(300)])
    rows.loc[3:4, "text"] = ["", "good " + "plot " * 100]
    rows.to_csv(tmp_path / "new.csv", index=False)
    assert not run_command("predict", trained_model, tmp_path / "new.csv", "--output", tmp_path / "out.csv")
    result = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert result[list(rows)].to_dict("list") == rows.to_dict("list")
    expected = pipeline("text-classification", str(trained_model), device="cpu")(list(rows["text"]), truncation=True)
    assert list(result["new_prediction"]) == [item["label"] for item in expected]
    scores = [item["score"] for item in expected]
    assert list(result["new_probability"].astype(float)) == pytest.approx(scores, abs=1e-5)


def test_train_accepts_text_pairs_integer_labels_and_split_directory(make_train_command, tmp_path, run_failing_command):
    for name, count in [("train.jsonl", 64), ("dev.jsonl", 10), ("test.jsonl", 6)]:
        rows = make_reviews(count)
        rows = pd.DataFrame({"a": "film", "b": rows["text"], "y": rows["label"].map({"neg": 2, "pos": 10})})
        rows.to_json(tmp_path / name, orient="records", lines=True)
    flags = ["--text-column", "A", "--text-pair-column", "b", "--label-column", "y", "--attention", "dot"]
    output = tmp_path / "model"
    stdout = run_command(
        *make_train_command(output, *flags, "--num_train_epochs", 10, "--learning_rate", 5e-3, data=tmp_path)
    )
    assert stdout == (output / "metrics.json").read_text()
    config = json.loads((output / "config.json").read_text())
    assert (config["model_type"], config["id2label"]) == ("bert", {"0": "2", "1": "10"})
    scores = json.loads(run_command("evaluate", output, tmp_path))
    assert (scores["accuracy"], scores["rows"]) == (1, 6)
    assert "trained on the columns" in run_failing_command("predict", output, tmp_path, "--text-column", "b")


def test_hub_dataset_supports_class_names_and_withheld_labels(trained_model, monkeypatch, run_failing_command):
    def make_split(labels):
        rows = datasets.Dataset.from_dict({"sentence": ["good film", "bad plot"], "label": labels})
        return rows.cast_column("label", datasets.ClassLabel(names=["pos", "neg"]))

    hub = {("owner/reviews", "short"): {"validation": make_split([0, 1]), "test": make_split([-1, -1])}}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    data = ["owner/reviews", "--subset", "short"]
    assert json.loads(run_command("evaluate", trained_model, *data, "--split", "validation"))["accuracy"] == 1
    assert "another split" in run_failing_command("evaluate", trained_model, *data)
    assert list(pd.read_csv(io.StringIO(run_command("predict", trained_model, *data)))["prediction"]) == ["pos", "neg"]


def test_integer_labels_require_label_names(trained_model, tmp_path, run_failing_command):
    (tmp_path / "test.csv").write_text("good film,0\nbad plot,1\ngood,0\n")
    assert "--label-names" in run_failing_command("evaluate", trained_model, tmp_path / "test.csv")
    scores = run_command("evaluate", trained_model, tmp_path / "test.csv", "--label-names", "pos", "neg")
    assert json.loads(scores)["accuracy"] == 1


def test_first_text_is_not_parsed_as_header(trained_model, tmp_path, run_failing_command):
    (tmp_path / "new.txt").write_text("good film\nbad, very bad\n")
    assert "--no-header" in run_failing_command("predict", trained_model, tmp_path / "new.txt", "--separator", "none")
    output = run_command("predict", trained_model, tmp_path / "new.txt", "--no-header")
    assert list(pd.read_csv(io.StringIO(output))["prediction"]) == ["pos", "neg"]


@pytest.mark.parametrize("scores", [[(0.6, 0.1), (0.9, 0.3), (0.7, 0.2)], [(0.5, 0.3), (0.5, 0.1), (0.5, 0.2)]])
def test_best_checkpoint_is_selected_with_loss_as_tie_breaker(make_train_command, tmp_path, monkeypatch, scores):
    scores, weight_snapshots, evaluate = iter(scores), [], Trainer.evaluate

    def mock_evaluate(trainer, *args, **kwargs):
        weight_snapshots.append(trainer.model.classifier.weight.detach().clone())
        return evaluate(trainer, *args, **kwargs) | dict(zip(["eval_f1", "eval_loss"], next(scores), strict=True))

    monkeypatch.setattr(Trainer, "evaluate", mock_evaluate)
    run_command(*make_train_command(tmp_path, "--save_total_limit", 1))
    saved_weight = load_weights(tmp_path)["classifier.weight"]
    assert [torch.equal(saved_weight, weight) for weight in weight_snapshots] == [False, True, False]


@pytest.mark.parametrize("attention", ["wiener", "dot"])
def test_pretrained_head_keeps_class_order(input_files, tmp_path, attention):
    pretrained_model = make_bert_model(None, id2label={0: "POS", 1: "NEG"}, vocab_size=13, **TINY_CONFIG)
    shutil.copytree(input_files.tokenizer, tmp_path / "pretrained")
    pretrained_model.save_pretrained(tmp_path / "pretrained")
    flags = ["--pretrained", tmp_path / "pretrained", "--attention", attention, "--max_steps", 1]
    run_command("train", input_files.data, "--output", tmp_path / "tuned", *flags)
    config = json.loads((tmp_path / "tuned/config.json").read_text())
    assert config["id2label"] == {"0": "pos", "1": "neg"}
    assert config["model_type"] == {"wiener": "wiener-bert", "dot": "bert"}[attention]
    saved_weight = load_weights(tmp_path / "tuned")["classifier.weight"]
    torch.testing.assert_close(saved_weight, pretrained_model.classifier.weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("step", "flags"),
    [(8, []), (24, []), (15, ["--save_steps", 5]), (10, ["--max_steps", 10, "--save_total_limit", 1])],
)
@pytest.mark.slow(step=3)
def test_resumed_run_matches_uninterrupted_run(make_train_command, tmp_path, step, flags):
    flags = [*flags, "--metric_for_best_model", "loss"]
    run_command(*make_train_command(tmp_path / "uninterrupted", *flags))
    with interrupt_checkpoint_save(step):
        assert main(list(map(str, make_train_command(tmp_path / "killed", *flags)))) == 130
    resumed = (tmp_path / "killed").rename(tmp_path / "moved")
    run_command(*make_train_command(resumed, *flags, "--resume"))
    torch.testing.assert_close(load_weights(resumed), load_weights(tmp_path / "uninterrupted"), atol=0, rtol=0)


@pytest.mark.parametrize("flags", [["--max_steps", 3], ["--save_steps", 5], ["--save_strategy", "no"]])
@pytest.mark.parametrize("interrupted_function", ["plot_learning_curve", "remove_run"])
@pytest.mark.slow(step=3)
def test_run_resumes_after_interrupt_during_final_save(make_train_command, tmp_path, flags, interrupted_function):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    expected = run_command(*make_train_command(tmp_path / "uninterrupted", *flags))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"wiener_bert.text.training.{interrupted_function}", raise_interrupt)
        assert main(list(map(str, make_train_command(tmp_path / "killed", *flags)))) == 130
    assert run_command(*make_train_command(tmp_path / "killed", *flags, "--resume")) == expected
    torch.testing.assert_close(
        load_weights(tmp_path / "killed"), load_weights(tmp_path / "uninterrupted"), atol=0, rtol=0
    )
    assert not (tmp_path / "killed/unfinished-run").exists()


def test_locked_output_directory_is_rejected(make_train_command, tmp_path, run_failing_command):
    with ThreadPoolExecutor(1) as pool, lock_directory(tmp_path):
        assert "Another run" in pool.submit(run_failing_command, *make_train_command(tmp_path, "--overwrite")).result()


@pytest.mark.slow
def test_train_requires_no_cache_directory(make_train_command, input_files, tmp_path):
    environment = os.environ | {"HF_HOME": str(input_files.data / "home"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "wiener_bert_cli", *map(str, make_train_command(tmp_path, "--max_steps", 2))]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("attention", ["wiener", "dot"])
def test_gradient_accumulation_matches_single_batch(make_train_command, tmp_path, attention):
    config_json = json.dumps(TINY_CONFIG | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    flags = ["--attention", attention, "--optim", "sgd", "--max_steps", 3, "--max_grad_norm", 0]
    flags += ["--model-config", config_json if attention == "dot" else config_json.replace("}", ", wiener_gamma: 0.0}")]
    run_command(*make_train_command(tmp_path / "one", *flags))
    run_command(
        *make_train_command(
            tmp_path / "two", *flags, "--per_device_train_batch_size", 4, "--gradient_accumulation_steps", 2
        )
    )
    torch.testing.assert_close(load_weights(tmp_path / "two"), load_weights(tmp_path / "one"), atol=1e-6, rtol=0)


def test_predict_infers_output_format_and_preserves_input(trained_model, input_files, tmp_path, run_failing_command):
    shutil.copy(input_files.data, tmp_path / "test.csv")
    run_command("predict", trained_model, tmp_path, "--output", tmp_path / "out.parquet")
    assert list(pd.read_parquet(tmp_path / "out.parquet")) == ["text", "label", "prediction", "probability"]
    assert "input file" in run_failing_command("predict", trained_model, tmp_path, "--output", tmp_path / "test.csv")
    assert "extension" in run_failing_command("predict", trained_model, tmp_path, "--output", tmp_path / "out.png")


def test_interrupted_overwrite_preserves_existing_model(
    make_train_command, trained_model, tmp_path, run_failing_command
):
    output = shutil.copytree(trained_model, tmp_path / "model")
    (output / "notes.txt").write_text("user data")
    before = read_files(output)
    assert "--overwrite" in run_failing_command(*make_train_command(output))
    assert "no unfinished run" in run_failing_command(*make_train_command(output, "--resume"))
    with interrupt_checkpoint_save(24):
        assert main(list(map(str, make_train_command(output, "--overwrite", "--seed", 1)))) == 130
    assert "--resume" in run_failing_command(*make_train_command(output))
    assert "different data, seed" in run_failing_command(*make_train_command(output, "--resume"))
    checkpoint = output / "unfinished-run/checkpoint-16"
    os.truncate(checkpoint / "optimizer.pt", 100)
    assert "truncated" in run_failing_command(*make_train_command(output, "--resume", "--seed", 1))
    assert read_files(output) == before

    shutil.rmtree(checkpoint)
    run_command(*make_train_command(output, "--resume", "--seed", 1))
    assert read_files(output)["model.safetensors"] != before["model.safetensors"]
    assert read_files(output).keys() == before.keys()


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", [], "no data rows"),
        ("text,stars\na,x\n", [], "--label-column"),
        ("text,label\na,pos\nb,POS\n", [], "one class only"),
        ("text,label\na,x\nb,\nc,y\n", [], "row 2 has no label"),
        ("text,label\na,1\nb,2\nc,3\n", [], "does not look like classes"),
        (None, ["--text-column", "body"], "no column 'body'"),
        (None, ["--learning_rat", 1], "--learning_rat"),
        (None, ["--learning_rate", "fast"], "invalid float"),
        (None, ["--metric_for_best_model", "rmse"], "are f1, accuracy"),
        (None, ["--task", "regression"], "row 1 has the label 'pos'"),
        (None, ["--output_dir", "elsewhere"], "--output"),
        (None, ["--max-length", 17], "between 5 and 16"),
        (None, ["--model-config", "{hiden_size: 8}"], "hiden_size"),
        (None, ["--learning_rate", "1e30", "--max_steps", 3], "diverged"),
    ],
)
def test_train_rejects_invalid_input(
    make_train_command, input_files, tmp_path, run_failing_command, content, flags, message
):
    data = tmp_path / "data.csv"
    data.write_text(input_files.data.read_text() if content is None else content)
    assert message in run_failing_command(*make_train_command(tmp_path / "model", *flags, data=data))
    assert not (tmp_path / "model/config.json").exists()


def test_commands_load_format_1_model(input_files, tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "fixtures/model-v1", tmp_path / "model")
    shutil.copytree(input_files.tokenizer, directory, dirs_exist_ok=True)
    (tmp_path / "test.csv").write_text("text,label\ngood film,0\nbad plot,1\n")
    expected = pipeline("text-classification", str(directory), device="cpu")(["good film", "bad plot"])
    predicted = pd.read_csv(io.StringIO(run_command("predict", directory, tmp_path / "test.csv")))
    assert list(predicted["probability"]) == pytest.approx([item["score"] for item in expected], abs=1e-5)
    assert json.loads(run_command("evaluate", directory, tmp_path / "test.csv"))["rows"] == 2


def test_invalid_paths_are_rejected(make_train_command, trained_model, input_files, tmp_path, run_failing_command):
    assert "does not exist" in run_failing_command(*make_train_command(tmp_path, data="absent.csv"))
    assert "Cannot write" in run_failing_command(*make_train_command(input_files.data / "model"))
    assert "is the input file" in run_failing_command(
        "predict", trained_model, input_files.data, "--output", input_files.data
    )


def test_corrupted_models_are_rejected(trained_model, input_files, tmp_path, run_failing_command):
    directory = shutil.copytree(trained_model, tmp_path / "model")
    (directory / "tokenizer.json").unlink()
    assert "no tokenizer" in run_failing_command("predict", directory, input_files.data)
    make_bert_model(vocab_size=13, **TINY_CONFIG).bert.save_pretrained(directory)
    assert "not a trained classifier" in run_failing_command("predict", directory, input_files.data)
    os.truncate(directory / "model.safetensors", 1000)
    assert "truncated" in run_failing_command("predict", directory, input_files.data)
    config = json.loads((directory / "config.json").read_text())
    (version,) = (key for key in config if "format" in key)
    (directory / "config.json").write_text(json.dumps(config | {version: 999}))
    assert "format version 999" in run_failing_command("predict", directory, input_files.data)


def test_offline_errors_mention_the_hub(make_train_command, input_files, tmp_path, run_failing_command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert "Hub" in run_failing_command(*make_train_command(tmp_path, data="owner/absent-data"))
    assert "Hub" in run_failing_command("evaluate", "owner/absent-model", input_files.data)


def test_push_uploads_only_the_final_model(make_train_command, tmp_path, hub, run_failing_command):
    (tmp_path / "private.txt").write_text("user data")
    flags = ["--overwrite", "--max_steps", 2, "--push_to_hub", "--hub_model_id", "me/model"]
    run_command(*make_train_command(tmp_path, *flags))
    uploaded = dict(hub.repos["me/model"])
    assert "| accuracy |" in uploaded.pop("README.md").decode()
    assert {"model.safetensors", "tokenizer.json", "modeling_wiener_bert.py"} < uploaded.keys()
    assert "private.txt" not in uploaded
    assert uploaded.items() < read_files(tmp_path).items()

    hub.commit_failure = 400
    (tmp_path / "model.safetensors").unlink()
    assert "Nothing local was lost" in run_failing_command(*make_train_command(tmp_path, *flags))
    assert load_weights(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="names the Linux loopback interface")
def test_distributed_training_matches_single_process(make_train_command, tmp_path):
    no_dropout = json.dumps(
        TINY_CONFIG | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "wiener_gamma": 0.0}
    )
    # Adam would magnify the rounding noise of gradients that are zero.
    flags = ["--model-config", no_dropout, "--optim", "sgd", "--learning_rate", 0.5]
    flags += ["--metric_for_best_model", "loss", "--use_cpu"]
    single_process_report = json.loads(run_command(*make_train_command(tmp_path / "one", *flags)))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
    ]
    launcher += ["--master-port", port, "-m", "wiener_bert_cli"]
    command = [*launcher, *make_train_command(tmp_path / "two", *flags, "--per_device_train_batch_size", 4)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    stdout = result.stdout[result.stdout.index("{") :]  # Gloo may print to stdout first.
    assert json.loads(stdout)["loss"] == pytest.approx(single_process_report["loss"], abs=1e-5)
    torch.testing.assert_close(load_weights(tmp_path / "two"), load_weights(tmp_path / "one"), atol=1e-5, rtol=0)


def test_example_script_trains_accurate_model(input_files, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "data").mkdir()
    make_reviews(200).to_csv(tmp_path / "data/train.csv", index=False)
    train_classifier.main(
        [str(tmp_path / "data"), str(tmp_path / "model"), "--tokenizer", str(input_files.tokenizer), "--epochs", "6"]
    )
    assert json.loads(run_command("evaluate", tmp_path / "model", input_files.data))["accuracy"] == 1


@pytest.mark.parametrize("distinct_count", [10, 100])
def test_train_reports_validation_texts_that_occur_in_training(distinct_count, make_train_command, tmp_path, capsys):
    texts = ["good " * (row % 10) + "bad " * (row % distinct_count // 10) + "film" for row in range(100)]
    pd.DataFrame({"text": texts, "label": [0, 1] * 50}).to_csv(tmp_path / "rows.csv", index=False)
    run_command(*make_train_command(tmp_path / "model", "--max_steps", 1, data=tmp_path / "rows.csv"))
    assert ("10 of the 10 texts in validation also occur in training" in capsys.readouterr().err) == (
        distinct_count == 10
    )
