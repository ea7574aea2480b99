"""The `compare` command and its statistics."""

import json
import shutil
import zlib

import numpy as np
import pytest
import torch
from scipy import stats
from text_helpers import TINY_CONFIG, interrupt_checkpoint_save, make_reviews, run_command

from wiener_bert import make_bert_model
from wiener_bert.text.comparison import arms
from wiener_bert.text.comparison.intervals import compute_paired_interval
from wiener_bert.text.comparison.verdicts import get_verdict
from wiener_bert.text.fitting import TaskTrainer
from wiener_bert.text.tasks import MaskedLM
from wiener_bert_cli.main import main


@pytest.fixture
def recorded_runs(monkeypatch):
    """Record the trainer and the initial weights of each run."""
    recorded, fit = [], TaskTrainer.fit

    def record_fit(trainer, *arguments):
        recorded.append((trainer, {name: weight.clone() for name, weight in trainer.model.state_dict().items()}))
        return fit(trainer, *arguments)

    monkeypatch.setattr(TaskTrainer, "fit", record_fit)
    return recorded


def read_summary(directory):
    return json.loads((directory / "comparison.json").read_text())


def test_compare_prints_verdicts_and_writes_reports(make_compare_command, tmp_path):
    make_reviews(40, seed=5).assign(label="pos").to_csv(tmp_path / "other.csv", index=False)
    stdout = run_command(*make_compare_command(tmp_path / "out", "--seeds", 2, "--test", tmp_path / "other.csv"))
    summary = read_summary(tmp_path / "out")
    assert (summary["seeds"], summary["metric"], summary["confidence"]) == ([42, 43], "f1", 1 - 0.05 / 3)
    assert summary["tests"][str(tmp_path / "other.csv")]["rows"] == 40
    assert stdout.count("no difference shown") == 3
    assert "Verdict on Wiener attention. Wiener against matched dot product" in stdout
    assert "relative positions. Wiener against dot product" in stdout
    assert "does not beat always predicting 'pos'" in stdout
    assert (tmp_path / "out/learning_curves.png").read_bytes().startswith(b"\x89PNG")


def test_arms_share_initialization_batches_and_masks(make_compare_command, tmp_path, recorded_runs, monkeypatch):
    masking_calls, mask_tokens = [], MaskedLM._mask_tokens

    def record_masking(task, *arguments):
        masked_batch = mask_tokens(task, *arguments)
        masking_calls.append(
            (len(recorded_runs), zlib.crc32(masked_batch["input_ids"].tobytes()), masked_batch["input_ids"].ndim)
        )
        return masked_batch

    monkeypatch.setattr(MaskedLM, "_mask_tokens", record_masking)
    run_command(*make_compare_command(tmp_path, "--task", "masked-lm", "--seeds", 2, "--num_train_epochs", 2))
    batches = [
        [checksum for run_number, checksum, ndim in masking_calls if run_number == number and ndim == 2]
        for number in range(1, 9)
    ]
    assert batches[:4] == [batches[0]] * 4 != batches[4:] == [batches[4]] * 4
    (
        (wiener, wiener_weights),
        (_, matched_weights),
        (dot, dot_weights),
        (none, uniform_weights),
        (_, next_seed_weights),
        *_,
    ) = recorded_runs
    for arm_weights in (wiener_weights, matched_weights, uniform_weights):
        torch.testing.assert_close({name: arm_weights[name] for name in dot_weights}, dot_weights, atol=0, rtol=0)
    assert not all(torch.equal(wiener_weights[name], next_seed_weights[name]) for name in dot_weights)
    assert (dot.model.config.model_type, none.model.config.wiener_scale) == ("bert", 0)
    for trainer, _ in recorded_runs:
        np.testing.assert_equal(trainer.eval_dataset, wiener.eval_dataset)


@pytest.mark.parametrize(
    ("splits", "test_row_counts", "validation_rows"),
    [
        ({}, {"held out": 8}, 8),
        ({"validation": 12}, {"validation": 12}, 8),
        ({"validation": 12, "test": 14}, {"test": 14}, 12),
        ({"validation": 12, "test": 12}, {"test": 12}, 8),
    ],
)
def test_validation_and_test_sets_are_disjoint(
    make_compare_command, tmp_path, splits, test_row_counts, validation_rows
):
    for name, count in (splits | {"train": 80}).items():
        make_reviews(count, seed=count).to_csv(tmp_path / f"{name}.csv", index=False)
    run_command(
        *make_compare_command(tmp_path / "out", "--seeds", 1, "--attention", "none", "--max_steps", 1, data=tmp_path)
    )
    summary = read_summary(tmp_path / "out")
    assert {name: test["rows"] for name, test in summary["tests"].items()} == test_row_counts
    assert summary["settings"]["validation_rows"] == validation_rows


def test_resumed_comparison_matches_uninterrupted_comparison(
    make_compare_command, input_files, tmp_path, run_failing_command, recorded_runs
):
    flags = ["--attention", "wiener", "dot", "--seeds", 2]
    run_command(*make_compare_command(tmp_path / "uninterrupted", *flags))
    run_command(*make_compare_command(tmp_path / "killed", *flags, "--seeds", 1))
    with interrupt_checkpoint_save(16):
        assert main(list(map(str, make_compare_command(tmp_path / "killed", *flags)))) == 130
    assert "different learning_rate" in run_failing_command(
        *make_compare_command(tmp_path / "killed", *flags, "--learning_rate", 1)
    )
    recorded_runs.clear()
    run_command(*make_compare_command(tmp_path / "killed", *flags))
    assert len(recorded_runs) == 2
    assert read_summary(tmp_path / "killed")["tests"] == read_summary(tmp_path / "uninterrupted")["tests"]
    assert "not empty" in run_failing_command(*make_compare_command(tmp_path))
    assert "identical to the training data" in run_failing_command(
        *make_compare_command(tmp_path / "new", "--test", input_files.data)
    )


def test_pretrained_model_is_converted_once_on_training_texts(input_files, tmp_path, recorded_runs, monkeypatch):
    pretrained = shutil.copytree(input_files.tokenizer, tmp_path / "start")
    encoder = make_bert_model(None, vocab_size=13, **TINY_CONFIG).bert
    encoder.pooler = None
    encoder.save_pretrained(pretrained)
    conversions, convert = [], arms.convert_bert

    def mock_convert(model, texts, tokenizer, wiener_share):
        conversions.append((len(texts), wiener_share))
        return convert(model)

    monkeypatch.setattr(arms, "convert_bert", mock_convert)
    command = ["compare", input_files.data, "--output", tmp_path / "out", "--pretrained", pretrained, "--max_steps", 1]
    assert "Wiener share: " in run_command(*command, "--seeds", 2)
    run_command(*command, "--seeds", 1, "--attention", "wiener", "--overwrite", "--learning_rate", 0.1)
    assert conversions == [(len(recorded_runs[0][0].train_dataset), 0.1)]
    for name in ("classifier.weight", "bert.pooler.dense.weight"):
        heads = [weights[name] for _, weights in recorded_runs]
        assert [torch.equal(head, heads[0]) for head in heads[:4]] == [True, True, True, False]


def test_interval_without_row_variance_equals_paired_t_interval():
    wiener_scores, dot_scores = np.array([0.9, 0.8, 0.85]), np.array([0.7, 0.65, 0.6])
    interval = compute_paired_interval(wiener_scores - dot_scores, np.zeros((3, 20)), 0.975)
    expected = stats.ttest_rel(wiener_scores, dot_scores).confidence_interval(0.975)
    assert (interval["low"], interval["high"]) == pytest.approx(expected)
    assert (get_verdict(interval, "f1"), get_verdict(interval, "loss")) == ("Wiener is better", "Wiener is worse")


def test_single_row_or_seed_is_not_significant():
    # For every seed, the arms differ in one of 100 rows, which is in the first jackknife group.
    jackknife_scores = np.tile([0] + [1 / 95] * 19, (5, 1))
    assert (
        get_verdict(compute_paired_interval(np.full(5, 0.01), jackknife_scores, 0.975), "f1") == "no difference shown"
    )
    assert get_verdict(compute_paired_interval(np.ones(1), np.ones((1, 20)), 0.975), "f1") == "no difference shown"


@pytest.mark.parametrize("labels", [{"neg": 0, "pos": 1}, {"neg": 0.5, "pos": 4.5}])
def test_test_split_with_placeholder_labels_is_ignored(make_compare_command, tmp_path, run_failing_command, labels):
    for name, count in {"train": 40, "validation": 12}.items():
        rows = make_reviews(count, seed=count)
        rows.assign(label=rows["label"].map(labels)).to_csv(tmp_path / f"{name}.csv", index=False)
    make_reviews(9).assign(label=-1.0).to_csv(tmp_path / "test.csv", index=False)
    command = make_compare_command(
        tmp_path / "out", "--seeds", 1, "--attention", "none", "--max_steps", 1, data=tmp_path
    )
    run_command(*command)
    assert list(read_summary(tmp_path / "out")["tests"]) == ["validation"]
    assert "withheld labels" in run_failing_command(*command, "--test", tmp_path / "test.csv")


def test_validation_split_overlapping_test_set_is_not_used(make_compare_command, tmp_path):
    make_reviews(80).to_csv(tmp_path / "train.csv", index=False)
    make_reviews(20, seed=1).to_csv(tmp_path / "validation.csv", index=False)
    make_reviews(20, seed=1)[:4:-1].to_csv(tmp_path / "test.csv", index=False)
    run_command(
        *make_compare_command(tmp_path / "out", "--seeds", 1, "--attention", "none", "--max_steps", 1, data=tmp_path)
    )
    assert read_summary(tmp_path / "out")["settings"]["validation_rows"] == 8
