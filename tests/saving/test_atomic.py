import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import wiener_bert
from wiener_bert.saving.atomic import (
    atomic_file,
    check_output_file,
    check_output_folder,
    list_directory_entries,
    lock_directory,
)
from wiener_bert.saving.transaction import commit_transaction, create_staging_directory


def read_files(directory):
    return {str(file.relative_to(directory)): file.read_text() for file in directory.rglob("*") if file.is_file()}


def write_model(directory, version, fail=False):
    with lock_directory(directory), create_staging_directory(directory) as staging:
        (staging / "parts").mkdir()
        for name in ("config.json", "parts/weights"):
            (staging / name).write_text(version)
        if fail:
            raise RuntimeError("failed")
        commit_transaction(directory)


def test_atomic_file_replaces_only_on_success_and_preserves_mode(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("old")
    path.chmod(0o600)

    def write_file(fail):
        with atomic_file(path) as temporary:
            temporary.write_text("new")
            if fail:
                raise RuntimeError("failed")

    with pytest.raises(RuntimeError):
        write_file(fail=True)
    assert read_files(tmp_path) == {"scores.csv": "old"}
    write_file(fail=False)
    assert read_files(tmp_path) == {"scores.csv": "new"}
    assert path.stat().st_mode & 0o777 == 0o600


def test_atomic_file_follows_symlink(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with atomic_file(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "real").read_text() == "new"


def test_output_directory_is_created_only_on_success(tmp_path):
    with pytest.raises(RuntimeError):
        write_model(tmp_path / "model", "1", fail=True)
    assert not list(tmp_path.iterdir())
    write_model(tmp_path / "model", "1")
    assert read_files(tmp_path) == {"model/config.json": "1", "model/parts/weights": "1"}


@pytest.fixture(params=["links", "no links"])
def has_links(request, monkeypatch):
    def raise_os_error(*_):
        raise OSError(95, "Operation not supported")

    if request.param == "no links":
        monkeypatch.setattr(Path, "symlink_to", raise_os_error)
    return request.param == "links"


@pytest.mark.parametrize("failing_move", range(3))
def test_failed_rename_leaves_complete_model(tmp_path, monkeypatch, failing_move, has_links):
    write_model(tmp_path, "1")
    replace, moves = Path.replace, iter(range(100))

    def replace_with_injected_error(source, target):
        if next(moves) == failing_move:
            raise OSError("disk failure")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_with_injected_error)
    with pytest.raises(OSError, match="disk failure"):
        write_model(tmp_path, "2")
    with lock_directory(tmp_path):
        version = "1" if has_links or failing_move < 2 else "2"
    assert read_files(tmp_path) == {"config.json": version, "parts/weights": version}


# Forks one writer per path, and prints their exit codes. The first is killed before file system operation number
# `first_kill_index`, and each later one an operation later. The script avoids importing torch, which is slow.
KILLED_WRITERS = """
import itertools, os, signal, sys, types
package = sys.modules["wiener_bert"] = types.ModuleType("wiener_bert")
package.__path__ = [sys.argv[1]]
from wiener_bert.saving.atomic import atomic_file, lock_directory
from wiener_bert.saving.transaction import commit_transaction, create_staging_directory

kind, first_kill_index, *paths = sys.argv[2:]
operation_indices = itertools.count()

def handle_audit_event(event, arguments):
    if event == "os.symlink" and kind == "no links":
        raise OSError(95, "Operation not supported")
    if event in ("os.rename", "os.remove", "os.rmdir") and next(operation_indices) == kill_index:
        os.kill(os.getpid(), signal.SIGKILL)

for kill_index, path in enumerate(paths, int(first_kill_index)):
    if os.fork():
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        continue
    sys.addaudithook(handle_audit_event)
    if kind == "file":
        with atomic_file(path) as file:
            file.write_text("2")
    else:
        with lock_directory(path) as directory, create_staging_directory(directory) as staging:
            for name in ("config.json", "shard"):
                (staging / name).write_text("2")
            commit_transaction(directory, remove=["parts/weights"])
    os._exit(0)
"""
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, SIGKILL and links")


def run_writers(paths, first_kill_index, kind):
    command = [sys.executable, "-c", KILLED_WRITERS, wiener_bert.__path__[0], kind, str(first_kill_index), *paths]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def count_killed_writers(paths, first_kill_index, kind):
    result = run_writers(paths, first_kill_index, kind)
    exit_codes = list(map(int, result.stdout.split()))
    assert set(exit_codes) <= {0, -signal.SIGKILL}, result.stderr
    return exit_codes.count(-signal.SIGKILL)


@requires_posix
@pytest.mark.parametrize("kind", ["links", "no links"])
def test_sigkill_at_each_step_leaves_complete_model_and_recovers(tmp_path, kind):
    old = {"config.json": "1", "parts/weights": "1", "notes": "mine"}
    new = {"config.json": "2", "shard": "2", "notes": "mine"}
    directories, outcomes = [tmp_path / str(kill_index) for kill_index in range(40)], []
    for directory in directories:
        write_model(directory, "1")
        (directory / "notes").write_text("mine")
    killed_count = count_killed_writers(directories, 0, kind)
    assert killed_count < len(directories), "Add directories: the last writer must finish."
    for directory in directories[:killed_count]:
        visible = {name: (directory / name).read_text() for name in old | new if (directory / name).is_file()}
        with lock_directory(directory):
            assert not [file for file in directory.rglob("*") if file.is_symlink()]
        outcomes.append(read_files(directory))
        assert outcomes[-1] in (old, new)
        assert {file.name for file in directory.iterdir()} == {name.split("/")[0] for name in outcomes[-1]}
        assert visible == outcomes[-1] if kind == "links" else visible.items() <= outcomes[-1].items()
    assert (outcomes[0], outcomes[-1], read_files(directories[-1])) == (old, new, new)


@requires_posix
def test_interrupted_first_save_does_not_block_next_save(tmp_path):
    assert count_killed_writers([tmp_path / "model"], 1, "links") == 1
    check_output_folder(tmp_path / "model")
    write_model(tmp_path / "model", "1")
    assert sorted(file.name for file in (tmp_path / "model").iterdir()) == ["config.json", "parts"]


@requires_posix
def test_atomic_file_removes_staging_directory_of_killed_writer(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("1")
    assert count_killed_writers([path], 0, "file") == 1
    assert (path.read_text(), len(list(tmp_path.iterdir()))) == ("1", 2)
    assert count_killed_writers([path], -1, "file") == 0
    assert (path.read_text(), list(tmp_path.iterdir())) == ("2", [path])


@requires_posix
def test_lock_is_reentrant_and_excludes_other_threads_and_processes(tmp_path):
    directory = tmp_path / "runs/model"
    with lock_directory(directory), ThreadPoolExecutor() as executor:
        assert list_directory_entries(directory) == []
        write_model(directory, "1")
        with pytest.raises(FileExistsError, match="Another run"):
            executor.submit(write_model, directory, "2").result()
        assert "Another run" in run_writers([directory], -1, "links").stderr
    assert read_files(directory) == {"config.json": "1", "parts/weights": "1"}


def test_output_path_equal_to_input_is_rejected(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    (data / "test.csv").touch()
    (tmp_path / "elsewhere.csv").touch()
    (data / "train.csv").symlink_to(tmp_path / "elsewhere.csv")
    for output, source in [("data/test.csv", data / "test.csv"), ("data/test.csv", data), ("elsewhere.csv", data)]:
        with pytest.raises(FileExistsError, match="input file"):
            check_output_file(tmp_path / output, source)
    check_output_file(data / "predictions.csv", data)


def test_directory_at_file_path_is_preserved(tmp_path):
    (tmp_path / "config.json").mkdir()
    (tmp_path / "config.json/notes").write_text("mine")
    with pytest.raises(IsADirectoryError):
        write_model(tmp_path, "1")
    assert read_files(tmp_path) == {"config.json/notes": "mine"}


def test_unwritable_directory_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        check_output_folder(tmp_path / "file/model")

    def raise_os_error(**_):
        raise OSError(30, "Read-only file system")

    # Permission bits do not stop root, which runs the tests in many containers.
    monkeypatch.setattr("tempfile.TemporaryFile", raise_os_error)
    with pytest.raises(PermissionError, match=r"Cannot write to .*Read-only"):
        check_output_folder(tmp_path / "model")
