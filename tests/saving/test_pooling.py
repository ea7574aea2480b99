import pytest

from wiener_bert.saving.pooling import copy_pooling

POOLING = {
    "modules.json": b'[{"path": ""}, {"path": "1_Pooling", "type": "models.Pooling"}]',
    "1_Pooling/config.json": b"{}",
}


def read_files(directory):
    return {
        file.relative_to(directory).as_posix(): file.read_bytes() for file in directory.rglob("*") if file.is_file()
    }


@pytest.fixture
def hub(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its retries.
    hub.repos = {"me/plain": {"config.json": b"{}"}, "me/pooled": {"config.json": b"{}", **POOLING}}
    return hub


def test_pooling_is_copied_from_hub_or_directory(hub, tmp_path):
    copy_pooling("me/plain", tmp_path)
    assert read_files(tmp_path) == {}
    copy_pooling("me/pooled", tmp_path / "first")
    copy_pooling(str(tmp_path / "first"), tmp_path / "second")
    assert read_files(tmp_path / "second") == POOLING


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("name", POOLING)
def test_outage_is_not_treated_as_missing_file(hub, tmp_path, name, status):
    hub.outages[name] = status
    with pytest.raises(OSError, match=f"could not be reached for {name}"):
        copy_pooling("me/pooled", tmp_path)


def test_404_without_error_code_is_treated_as_missing_file(hub, tmp_path):
    hub.outages["sentence_bert_config.json"] = 404
    copy_pooling("me/pooled", tmp_path)
    assert read_files(tmp_path) == POOLING


def test_offline_mode_uses_cache_and_warns_on_cache_miss(hub, tmp_path, monkeypatch, caplog):
    for name in ("me/plain", "me/pooled"):
        copy_pooling(name, tmp_path / "online")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    copy_pooling("me/plain", tmp_path / "offline")
    copy_pooling("me/pooled", tmp_path / "offline")
    assert read_files(tmp_path / "offline") == POOLING
    assert "pooling files" not in caplog.text
    copy_pooling("me/uncached", tmp_path)
    assert "pooling files" in caplog.text
