import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from wiener_bert.saving.contents import write_model_directory
from wiener_bert.saving.manifest import MANIFEST_FILE

MODEL = ("config.json", "model.safetensors")


@pytest.fixture(autouse=True)
def disable_checksums(monkeypatch):
    monkeypatch.setattr("wiener_bert.saving.contents.record_checksum", lambda _: None)  # The weights here are text.


def write_files(directory, names, text):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def save_files(directory, names, text):
    with write_model_directory(directory, overwrite=True) as new:
        write_files(new, names, text)


def read_files(directory):
    files = [file for file in directory.rglob("*") if file.is_file() and file.name != MANIFEST_FILE]
    return {file.relative_to(directory).as_posix(): file.read_text() for file in files}


def test_overwrite_is_required_and_preserves_unrelated_files(tmp_path):
    save_files(tmp_path, ["config.json", "parts/weights"], "old")
    write_files(tmp_path, ["parts/notes"], "mine")
    with pytest.raises(FileExistsError, match="`overwrite=True`"), write_model_directory(tmp_path, overwrite=False):
        pass
    save_files(tmp_path, ["config.json", "parts/weights"], "new")
    assert read_files(tmp_path) == {"config.json": "new", "parts/weights": "new", "parts/notes": "mine"}


def test_concurrent_writer_is_rejected(tmp_path):
    with write_model_directory(tmp_path, overwrite=False) as new, ThreadPoolExecutor() as executor:
        write_files(new, MODEL, "first")
        with pytest.raises(FileExistsError, match="Another run"):
            executor.submit(save_files, tmp_path, MODEL, "second").result()
    assert read_files(tmp_path) == dict.fromkeys(MODEL, "first")


def test_failed_commit_leaves_user_files_in_place(tmp_path):
    write_files(tmp_path, ["config.json", "model.safetensors/notes"], "mine")
    with pytest.raises(IsADirectoryError):
        save_files(tmp_path, MODEL, "new")
    assert read_files(tmp_path) == {"config.json": "mine", "model.safetensors/notes": "mine"}


def test_overwrite_removes_only_managed_files(tmp_path):
    save_files(tmp_path, [*MODEL, "metrics.json", "learning_curve.png", "tokenizer.json", "more/table.csv"], "old")
    user_files = ["attention.png", "vocab.txt", "my.model", "model.onnx", "learning_curve.png"]
    write_files(tmp_path, user_files, "mine")
    save_files(tmp_path, MODEL, "new")
    assert read_files(tmp_path) == dict.fromkeys(MODEL, "new") | dict.fromkeys(user_files, "mine")
    assert not (tmp_path / "more").exists()


def test_conflicting_user_file_is_moved_to_backup_directory(tmp_path, caplog):
    save_files(tmp_path, MODEL, "old")
    for number in (1, 2):
        write_files(tmp_path, ["attention.png", "adapter_config.json"], f"mine {number}")
        save_files(tmp_path, [*MODEL, "attention.png"], "new")
        assert f"kept-{number}" in caplog.messages[-1]
        assert "attention.png" in caplog.messages[-1]
    kept = {f"kept-{n}/{name}": f"mine {n}" for n in (1, 2) for name in ("attention.png", "adapter_config.json")}
    assert read_files(tmp_path) == dict.fromkeys([*MODEL, "attention.png"], "new") | kept


def test_overwrite_without_manifest_replaces_only_model_files(tmp_path):
    write_files(tmp_path, [*MODEL, "tokenizer.json", "configuration_wiener_bert.py", "wiener_masks.py"], "old")
    write_files(tmp_path, ["attention.png", "wiener_experiment.py"], "mine")
    export = ["config.json", "model.onnx"]
    save_files(tmp_path, export, "new")
    assert read_files(tmp_path) == dict.fromkeys(export, "new") | {
        "attention.png": "mine",
        "wiener_experiment.py": "mine",
    }


def test_config_without_weights_is_a_user_file(tmp_path, caplog):
    write_files(tmp_path, ["config.json"], "mine")
    save_files(tmp_path, MODEL, "new")
    assert "your own" in caplog.text
    assert read_files(tmp_path)["kept-1/config.json"] == "mine"


@pytest.mark.parametrize(
    ("manifest", "message"),
    [('{"fil', "corrupted"), (json.dumps({"files": {"../notes": None}}), "outside its directory")],
)
def test_invalid_manifest_is_rejected(tmp_path, manifest, message):
    save_files(tmp_path, MODEL, "old")
    (tmp_path / MANIFEST_FILE).write_text(manifest)
    with pytest.raises(ValueError, match=message):
        save_files(tmp_path, MODEL, "new")
    assert read_files(tmp_path) == dict.fromkeys(MODEL, "old")
