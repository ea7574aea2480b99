"""Corrupted tensor files are rejected, and files that users save or edit still load."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from huggingface_hub import HfApi, snapshot_download
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForSequenceClassification, Trainer, TrainingArguments

from wiener_bert import AnomalyDetector, AutoencoderConfig, TransformerAutoencoder, make_bert_model
from wiener_bert.saving.checksums import record_checksum, verify_checksums
from wiener_bert.saving.contents import write_model_directory
from wiener_bert.saving.hub import push_directory

load_classifier = AutoModelForSequenceClassification.from_pretrained


def zero_second_half(content):
    """Zero the second half of the tensor data of a safetensors file."""
    data_start = 8 + int.from_bytes(content[:8], "little")
    return content[: (data_start + len(content)) // 2].ljust(len(content), b"\0")


def corrupt_file(file):
    file.write_bytes(zero_second_half(file.read_bytes()))


def save_model(directory, model=None, **options):
    with write_model_directory(directory, overwrite=True) as staging:
        (model or make_bert_model(**tiny.SIZE)).save_pretrained(staging, **options)


def test_recording_preserves_tensors_and_is_idempotent(tmp_path):
    file, tensors = tmp_path / "model.safetensors", {"é": torch.randn(3).bfloat16(), "b": torch.arange(400_000)}
    save_file(tensors, file)
    record_checksum(file)
    content = file.read_bytes()
    record_checksum(file)
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (content, [file])
    assert_close(load_file(file), tensors, rtol=0, atol=0)
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(ValueError, match="corrupted"):
        verify_checksums(tmp_path)


@pytest.mark.parametrize("kind", ["model", "shards", "autoencoder"])
def test_corrupted_weights_are_not_loaded_or_uploaded(hub, tmp_path, kind):
    model = TransformerAutoencoder(AutoencoderConfig(num_features=5)) if kind == "autoencoder" else None
    save_model(tmp_path / "model", model, max_shard_size="20KB" if kind == "shards" else "1GB")
    corrupt_file(file := max((tmp_path / "model").glob("*.safetensors")))
    with pytest.raises(ValueError, match=f"{file.name} is corrupted"):
        AutoModel.from_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="corrupted"):
        AutoModel.from_pretrained(tmp_path, subfolder="model")
    with pytest.raises(ValueError, match="corrupted"):
        push_directory(tmp_path / "model", "me/model")
    assert hub.repos == {}


@pytest.mark.parametrize("max_shard_size", ["20KB", "1GB"])
@pytest.mark.parametrize("revision", [None, "other"])
def test_corrupted_weights_on_hub_are_rejected(hub, tmp_path, max_shard_size, revision):
    save_model(tmp_path / "model", max_shard_size=max_shard_size)
    push_directory(tmp_path / "model", "me/model", revision=revision)
    options = {"revision": revision, "cache_dir": revision and tmp_path}
    load_classifier("me/model", **options)
    files = hub.get_files("me/model", revision or "main")
    name = max(name for name in files if name.endswith(".safetensors"))
    files[name] = zero_second_half(files[name])
    with pytest.raises(ValueError, match=f"{name} is corrupted"):
        load_classifier("me/model", **options)


def test_partial_snapshot_is_verified(hub, tmp_path):
    save_model(tmp_path)
    corrupt_file(tmp_path / "model.safetensors")
    hub.repos["me/model"] = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    verify_checksums("me/model")  # Nothing is cached yet.
    snapshot_download("me/model", allow_patterns="model.safetensors")
    with pytest.raises(ValueError, match="corrupted"):
        verify_checksums("me/model")


@pytest.fixture(scope="module")
def detector():
    return AnomalyDetector(steps=2).fit(np.random.default_rng(0).normal(size=(40, 3)))


@pytest.mark.parametrize("name", ["model.safetensors", "detector.safetensors", "reference_rows.safetensors"])
def test_corrupted_detector_is_rejected(hub, tmp_path, detector, name):
    detector.save_pretrained(tmp_path)
    push_directory(tmp_path, "me/detector", include_rows=True)
    corrupt_file(tmp_path / name)
    hub.repos["me/detector"][name] = (tmp_path / name).read_bytes()
    for source in (tmp_path, "me/detector"):
        with pytest.raises(ValueError, match=f"{name} is corrupted"):
            AnomalyDetector.from_pretrained(source)


@pytest.mark.parametrize("writer", ["save_pretrained", "trainer", "safetensors"])
def test_resaved_checkpoint_and_edited_config_pass_checksum_validation(hub, tmp_path, writer):
    save_model(tmp_path)
    push_directory(tmp_path, "me/model")
    model, file = make_bert_model(**tiny.SIZE), tmp_path / "model.safetensors"
    if writer == "save_pretrained":
        model.save_pretrained(tmp_path)
    elif writer == "trainer":
        Trainer(model, TrainingArguments(tmp_path, use_cpu=True)).save_model()
    else:
        save_file(load_file(file) | {"classifier.weight": model.classifier.weight.detach()}, file)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_dropout_prob": 0.25}))
    Path(tmp_path, "unrelated.safetensors").write_text("not a tensor file")
    HfApi().upload_file(path_or_fileobj=file, path_in_repo=file.name, repo_id="me/model")
    assert load_classifier(tmp_path).config.hidden_dropout_prob == 0.25
    for source in (tmp_path, "me/model"):
        assert_close(load_classifier(source).classifier.weight, model.classifier.weight)
