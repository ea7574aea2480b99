"""Tests that the text commands preserve their inputs and the files that they did not write."""

import shutil
import subprocess
import sys

import pytest
from text_helpers import TINY_CONFIG, read_files, run_command

from wiener_bert import convert_bert, make_bert_model
from wiener_bert.text.comparison import arms

SINGLE_RUN_FLAGS = ["--seeds", 1, "--attention", "none", "--max_steps", 1]


def write_user_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(b"user data")


def find_user_files(directory):
    files = [path for path in directory.rglob("*") if path.is_file() and path.read_bytes() == b"user data"]
    return {path.relative_to(directory).as_posix() for path in files}


def test_compare_replaces_only_its_own_unedited_reports(make_compare_command, tmp_path, capsys):
    write_user_files(tmp_path, "comparison.json", "learning_curves.png", "notes.txt")
    run_command(*make_compare_command(tmp_path, *SINGLE_RUN_FLAGS, "--overwrite"))
    expected = {"kept-1/comparison.json", "kept-1/learning_curves.png", "notes.txt"}
    assert find_user_files(tmp_path) == expected
    assert "kept-1" in capsys.readouterr().err

    write_user_files(tmp_path, "comparison-runs/notes.txt")
    run_command(*make_compare_command(tmp_path, *SINGLE_RUN_FLAGS, "--overwrite", "--seed", 1))
    assert not (tmp_path / "kept-2").exists()
    assert not (tmp_path / "comparison-runs/none-42.json").exists()

    write_user_files(tmp_path, "comparison.json")
    run_command(*make_compare_command(tmp_path, *SINGLE_RUN_FLAGS, "--seed", 1))
    assert find_user_files(tmp_path) == expected | {"comparison-runs/notes.txt", "kept-2/comparison.json"}


def test_unrelated_directory_named_comparison_runs_is_preserved(make_compare_command, tmp_path, run_failing_command):
    write_user_files(tmp_path, "comparison-runs/notes.txt", "comparison-runs/dot-1.json")
    assert "not empty" in run_failing_command(*make_compare_command(tmp_path, *SINGLE_RUN_FLAGS))
    run_command(*make_compare_command(tmp_path, *SINGLE_RUN_FLAGS, "--overwrite"))
    assert find_user_files(tmp_path) == {"kept-1/comparison-runs/notes.txt", "kept-1/comparison-runs/dot-1.json"}


def test_unrelated_model_in_converted_model_is_preserved(
    trained_model, input_files, tmp_path, run_failing_command, monkeypatch
):
    monkeypatch.setattr(arms, "convert_bert", lambda build_baseline_model, **_: convert_bert(build_baseline_model))
    user_model = shutil.copytree(trained_model, tmp_path / "converted-model")
    command = ["compare", input_files.data, "--output", tmp_path, "--overwrite", *SINGLE_RUN_FLAGS]
    assert "The input" in run_failing_command(*command, "--pretrained", user_model)
    pretrained = shutil.copytree(input_files.tokenizer, tmp_path / "pretrained")
    make_bert_model(None, vocab_size=13, **TINY_CONFIG).save_pretrained(pretrained)
    run_command(*command, "--pretrained", pretrained)
    assert read_files(tmp_path / "kept-1/converted-model") == read_files(trained_model)


def test_train_preserves_user_files_in_checkpoint_directory(make_train_command, tmp_path):
    names = ["unfinished-run/notes.txt", "unfinished-run/checkpoint-1-backup/run.json"]
    write_user_files(tmp_path, *names)
    run_command(*make_train_command(tmp_path, "--max_steps", 1))
    assert find_user_files(tmp_path) == {f"kept-1/{name}" for name in names}
    assert not (tmp_path / "unfinished-run").exists()


@pytest.mark.parametrize("subdirectory", [".", "unfinished-run/checkpoint-8"])
def test_train_does_not_replace_its_pretrained_model(
    trained_model, input_files, tmp_path, run_failing_command, subdirectory
):
    pretrained = shutil.copytree(trained_model, tmp_path / subdirectory, dirs_exist_ok=True)
    assert "another --output" in run_failing_command(
        "train", input_files.data, "--pretrained", pretrained, "--output", tmp_path, "--overwrite"
    )
    assert read_files(pretrained) == read_files(trained_model)


@pytest.mark.skipif(sys.platform == "win32", reason="requires /dev/stdin")
def test_predict_does_not_replace_the_file_on_standard_input(trained_model, input_files, tmp_path):
    data = shutil.copy(input_files.data, tmp_path)
    command = [sys.executable, "-m", "wiener_bert_cli", "predict", trained_model, "-", "--output", data]
    with open(data) as stream:
        result = subprocess.run(command, stdin=stream, capture_output=True, text=True)
    assert result.returncode == 1
    assert "input file" in result.stderr
