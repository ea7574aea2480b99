"""Uploads through the real client to a mock Hub on the loopback interface."""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import pytest
import tiny
import torch
from huggingface_hub import ModelCard, snapshot_download
from mock_hub import TOKEN
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForSequenceClassification, BertModel, Trainer, TrainingArguments

from wiener_bert import (
    AnomalyDetector,
    AutoencoderConfig,
    TransformerAutoencoder,
    WienerBertConfig,
    WienerTrainer,
    convert_bert,
    make_bert_model,
)
from wiener_bert.saving import checkpoints
from wiener_bert.saving.bundle import build_bundle
from wiener_bert.saving.contents import write_model_directory
from wiener_bert.saving.hub import push_directory
from wiener_bert_cli.main import main

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture
def no_retry_delay(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its retries.


@pytest.fixture
def directory(tmp_path):
    make_bert_model(**tiny.SIZE).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    return tmp_path


def test_uploaded_model_works_with_and_without_package(hub, tmp_path):
    """The checks of the bundled code share one subprocess, whose imports take most of the time."""
    wiener_model, ids = convert_bert(BertModel(tiny.make_stock_config())).eval(), tiny.make_batch()["input_ids"]
    autoencoder, rows = TransformerAutoencoder(AutoencoderConfig(num_features=5)).eval(), torch.ones(1, 5)
    wiener_model.push_to_hub("me/bert")
    autoencoder.push_to_hub("me/autoencoder")
    hub.repos["me/public"] = {}
    with write_model_directory(tmp_path / "corrupted", overwrite=False) as staging:
        wiener_model.save_pretrained(staging)
    weights_file = tmp_path / "corrupted/model.safetensors"
    content = bytearray(weights_file.read_bytes())
    content[len(content) // 2] ^= 1
    weights_file.write_bytes(content)
    for trust in (None, True):
        assert_close(AutoModel.from_pretrained("me/bert", trust_remote_code=trust)(ids)[0], wiener_model(ids)[0])
    code = """
        import json, sys
        sys.modules["wiener_bert"] = None
        import pytest, torch, transformers
        with pytest.raises(ValueError):
            transformers.AutoModel.from_pretrained("me/bert", trust_remote_code=False)
        results, ids = {}, torch.tensor(json.loads(sys.argv[1]))
        for auto in json.loads(sys.argv[2]):
            model = getattr(transformers, auto).from_pretrained("me/bert", trust_remote_code=True)
            results[auto] = type(model).__name__, model.base_model(ids)[0].tolist()
        model.save_pretrained("again")
        model.push_to_hub("me/private", private=True)
        with pytest.raises(ValueError, match="is public"):
            model.push_to_hub("me/public", private=True)
        with pytest.raises(ValueError, match="corrupted"):
            transformers.AutoModel.from_pretrained("corrupted", trust_remote_code=True)
        again = transformers.AutoModel.from_pretrained("again", trust_remote_code=True)
        assert torch.allclose(again(ids)[0], model.base_model(ids)[0], atol=1e-5)
        compiled = torch.compile(again, fullgraph=True, backend="aot_eager")
        assert torch.allclose(compiled(ids)[0], again(ids)[0], atol=1e-4)
        autoencoder = transformers.AutoModel.from_pretrained("me/autoencoder", trust_remote_code=True)
        print(json.dumps([results, autoencoder(torch.ones(1, 5)).reconstruction.tolist()]))
    """
    autos = [name for name in WienerBertConfig.auto_classes if name != "AutoConfig"]
    results, reconstruction = json.loads(tiny.run_in_subprocess(code, ids.tolist(), json.dumps(autos), cwd=tmp_path))
    assert (hub.repos["me/public"], hub.private_repos) == ({}, {"me/private"})
    for auto in autos:
        assert WienerBertConfig.auto_classes[auto].endswith(results[auto][0])
        assert_close(torch.tensor(results[auto][1]), wiener_model(ids)[0])
    assert_close(torch.tensor(reconstruction), autoencoder(rows).reconstruction)


def test_card_contains_base_model_and_settings(hub):
    BertModel(tiny.make_stock_config()).push_to_hub("me/base")
    make_bert_model(pretrained="me/base").push_to_hub("me/model", tags=["mine"])
    card = hub.repos["me/model"]["README.md"].decode()
    for part in (
        "base_model: me/base",
        "| epsilon | 1.0 |",
        'ForSequenceClassification.from_pretrained("me/model")',
        "- mine",
    ):
        assert part in card
    assert make_bert_model(**tiny.SIZE).model_tags == ["wiener-bert"]


def test_push_command_uploads_only_model_files(hub, tmp_path, capsys):
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    output = tmp_path / "converted"
    command = ["convert", str(tmp_path / "base"), "--output", str(output)]
    assert main(command) == 0
    for private in (
        "training_args.bin",
        "data.csv",
        "wiener_experiment.py",
        "train_sentence_pairs.json",
        ".env",
        "metrics.json",
        "vocab.txt",
        "my.model",
        "model.onnx",
    ):
        (output / private).write_text(TOKEN)
    assert main(["push", str(output), "me/model"]) == 0
    assert "/me/model/commit/" in capsys.readouterr().out
    files = hub.repos["me/model"]
    assert {"config.json", "tokenizer.json", "model.safetensors", "modeling_wiener_bert.py"} < files.keys()
    assert not [name for name, data in files.items() if TOKEN.encode() in data or str(tmp_path).encode() in data]
    assert "attention.png" in files


@pytest.mark.parametrize(("trainer_class", "card"), [(Trainer, "WIENER.md"), (WienerTrainer, "README.md")])
def test_trainer_uploads_loadable_model_and_card(hub, trainer_class, card, tmp_path):
    model, rows, batch = make_bert_model(**tiny.SIZE), tiny.make_examples(), tiny.make_batch()
    upload = {"push_to_hub": True, "hub_model_id": "me/model", "hub_strategy": "end"}
    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, eval_strategy="epoch", **upload)
    trainer = trainer_class(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    trainer.push_to_hub()
    files = hub.repos["me/model"]
    assert "modeling_wiener_bert.py" in files
    assert b"| mode | forward |" in files[card]
    assert b"loss" in files["README.md"].lower()
    assert str(tmp_path).encode() not in files["README.md"] + files["config.json"]
    assert_close(AutoModelForSequenceClassification.from_pretrained("me/model")(**batch)[0], model.eval()(**batch)[0])


def test_wiener_trainer_uploads_code_during_training_and_no_token(hub, tmp_path):
    upload = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": TOKEN}
    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, **upload)
    trainer = WienerTrainer(make_bert_model(**tiny.SIZE), arguments, train_dataset=tiny.make_examples())
    trainer.train()
    assert "modeling_wiener_bert.py" in hub.repos["me/model"]
    trainer.push_to_hub()
    assert not [name for name, data in hub.repos["me/model"].items() if TOKEN.encode() in data]


@pytest.mark.parametrize(("failure", "message"), [("token", "token was refused"), (500, "HTTP 500"), ("cut", "Error")])
def test_failed_upload_reports_cause_and_preserves_directory(
    hub, directory, failure, message, monkeypatch, capsys, no_retry_delay
):
    if failure == "token":
        monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    hub.commit_failure = failure
    before = {file: file.read_bytes() for file in directory.iterdir()}
    assert main(["push", str(directory), "me/model"]) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert "upload to me/model failed" in error
    assert message in error
    assert {file: file.read_bytes() for file in directory.iterdir()} == before
    with pytest.raises(OSError, match=message):
        AutoModel.from_pretrained(directory).push_to_hub("me/model")


def test_detector_uploads_rows_only_with_include_rows(hub, caplog):
    rows = np.random.default_rng(0).normal(size=(40, 3))
    detector = AnomalyDetector(steps=2).fit(rows)
    with pytest.raises(ValueError, match="include_rows"):
        detector.push_to_hub("me/detector")
    named = pd.DataFrame({"buyer": ["ana", "bo"] * 10})
    with pytest.raises(ValueError, match="column 'buyer'"):
        AnomalyDetector(steps=2, scoring="reconstruction").fit(named).push_to_hub("me/detector")
    assert hub.repos == {}
    detector.push_to_hub("me/detector", include_rows=True)
    loaded = AnomalyDetector.from_pretrained("me/detector")
    assert (loaded.decision_function(rows) == detector.decision_scores_).all()
    assert (loaded.decision_scores_ == detector.decision_scores_).all()

    rowless_detector = AnomalyDetector(steps=2, scoring="reconstruction").fit(rows)
    rowless_detector.push_to_hub("me/detector")
    assert "earlier commits still contain them" in caplog.text
    files = hub.repos["me/detector"]
    assert not [name for name in files if "rows" in name]
    assert not [
        score for score in rowless_detector.decision_scores_ if score.tobytes() in files["detector.safetensors"]
    ]
    assert b"AnomalyDetector.from_pretrained" in files["README.md"]
    loaded = AnomalyDetector.from_pretrained("me/detector")
    assert (loaded.decision_function(rows) == rowless_detector.decision_scores_).all()
    assert (loaded.predict(rows) == rowless_detector.labels_).all()
    with pytest.raises(ValueError, match="uploaded without"):
        loaded.set_threshold(contamination=0.1)


def test_detector_without_json_is_not_uploaded(hub, tmp_path):
    shutil.copytree(FIXTURES / "detector-table-v1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "detector.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no detector\.json"):
        push_directory(tmp_path, "me/detector")
    assert hub.repos == {}


def test_outage_is_not_reported_as_incomplete_detector(hub, no_retry_delay):
    push_directory(FIXTURES / "detector-table-v1", "me/detector", include_rows=True)
    hub.outages["detector.safetensors"] = 503
    with pytest.raises(OSError, match="connect"):
        AnomalyDetector.from_pretrained("me/detector")


def make_trainer(directory, model=None, **arguments):
    defaults = {"push_to_hub": True, "hub_model_id": "me/model", "max_steps": 1, "use_cpu": True}
    model = model or make_bert_model(**tiny.SIZE)
    arguments = TrainingArguments(directory, **defaults | arguments)
    return WienerTrainer(model, arguments, train_dataset=tiny.make_examples(), processing_class=tiny.make_tokenizer())


@pytest.fixture(params=["directory", "model", "save", "trainer"])
def push_model(request, tmp_path):
    """Return a function that uploads a model to me/model, parametrized over the upload methods."""

    def push_model(model, **options):
        if request.param == "directory":
            model.save_pretrained(tmp_path)
            push_directory(tmp_path, "me/model", **options)
        elif request.param == "model":
            model.push_to_hub("me/model", **options)
        elif request.param == "save":
            model.save_pretrained(tmp_path, push_to_hub=True, repo_id="me/model", **options)
        else:
            make_trainer(tmp_path, model).push_to_hub(**options)

    return push_model


@pytest.mark.parametrize("status", [None, 429, 503])
def test_upload_preserves_user_written_card_even_on_http_error(hub, push_model, status, no_retry_delay):
    hub.repos["me/model"] = {"README.md": b"# My own words\n"}
    if status:
        hub.outages["README.md"] = status
        with pytest.raises(OSError, match=f"HTTP {status}"):
            push_model(make_bert_model(**tiny.SIZE))
    else:
        push_model(make_bert_model(**tiny.SIZE))
    assert hub.repos["me/model"]["README.md"] == b"# My own words\n"
    assert ("modeling_wiener_bert.py" in hub.repos["me/model"]) == (status is None)


def test_concurrent_card_edit_aborts_upload(hub, directory):
    hub.before_commit = lambda: hub.repos["me/model"].update({"README.md": b"Mine"})
    with pytest.raises(OSError, match="HTTP 412"):
        push_directory(directory, "me/model")
    assert hub.repos["me/model"] == {"README.md": b"Mine"}


def test_upload_deletes_stale_model_files_only(hub, push_model):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "adapter_config.json"]
    stale += ["detector.json", "configuration_wiener_bert.py", "wiener_masks.py"]
    user_files = ["attention.png", "wiener_experiment.py", "notes/config.json", "tokenizer.json", ".gitattributes"]
    hub.repos["me/model"] = dict.fromkeys(stale + user_files, b"{}") | {"README.md": b"---\nlicense: mit\n---\n"}
    push_model(make_bert_model(**tiny.SIZE))
    files = hub.repos["me/model"]
    assert files.keys() & {*stale, *user_files} == set(user_files)
    assert b"license: mit" in files["README.md"]
    assert b"# Wiener BERT" in files["README.md"]


def test_upload_creates_missing_branch(hub, push_model):
    model = make_bert_model(**tiny.SIZE)
    for _ in range(2):
        push_model(model, revision="try/one")
    assert hub.repos["me/model"] == {}
    assert "model.safetensors" in hub.branches["me/model", "try/one"]


def test_new_shards_replace_single_weights_file(hub, directory):
    push_directory(directory, "me/model")
    new = make_bert_model(**tiny.SIZE)
    new.save_pretrained(directory, max_shard_size="20KB")
    push_directory(directory, "me/model")
    for name in (directory, "me/model"):
        assert_close(AutoModelForSequenceClassification.from_pretrained(name).classifier.weight, new.classifier.weight)


def test_push_deletes_previous_reports_and_pooling_files(hub, tmp_path):
    model = make_bert_model(**tiny.SIZE)
    with write_model_directory(tmp_path / "first", overwrite=False) as first:
        model.save_pretrained(first)
        (first / "1_Pooling").mkdir()
        (first / "modules.json").write_text('[{"path": "1_Pooling"}]')
        for name in ("metrics.json", "1_Pooling/config.json", "mistakes.csv"):
            (first / name).write_text("{}")
    push_directory(tmp_path / "first", "me/model")
    extras = {"metrics.json", "modules.json", "1_Pooling/config.json"}
    files = hub.repos["me/model"]
    assert files.keys() & {*extras, "mistakes.csv"} == extras
    model.push_to_hub("me/model")
    assert files.keys() & extras == extras - {"metrics.json"}
    model.save_pretrained(tmp_path / "second")
    push_directory(tmp_path / "second", "me/model")
    assert not files.keys() & extras


@pytest.mark.parametrize(
    "names",
    [
        ["tokenizer_config.json", "vocab.json", "merges.txt"],
        ["tokenizer_config.json", "spiece.model"],
        ["preprocessor_config.json"],
    ],
)
def test_new_processor_files_replace_previous_ones(hub, directory, names):
    push_directory(directory, "me/model")
    (directory / "tokenizer.json").unlink()
    (directory / "tokenizer_config.json").unlink()
    for name in names:
        (directory / name).write_text("{}")
    push_directory(directory, "me/model")
    assert hub.repos["me/model"].keys() & {*names, "tokenizer.json"} == set(names)


def test_release_0_1_directory_is_uploaded_completely(hub, directory):
    names = {"configuration_wiener_bert.py", "wiener_toeplitz.py", "metrics.json", "learning_curve.png"}
    for name in (*names, "wiener_experiment.py"):
        (directory / name).write_text("{}")
    push_directory(directory, "me/model")
    assert hub.repos["me/model"].keys() & {*names, "wiener_experiment.py"} == names


def test_onnx_upload_preserves_model_weights(hub, directory):
    push_directory(directory, "me/model")
    with write_model_directory(directory / "export", overwrite=False) as export:
        WienerBertConfig.from_pretrained(directory).save_pretrained(export)
        for name in ("model.onnx", "model.onnx.data"):
            (export / name).write_text("graph")
    assert main(["push", str(directory / "export"), "me/model", "--revision", "onnx"]) == 0
    files = hub.branches["me/model", "onnx"]
    assert {"model.onnx", "model.onnx.data", "model.safetensors"} < files.keys()
    assert b"onnxruntime" in files["README.md"]


def test_wiener_trainer_skips_user_files_and_uploads_local_card(hub, tmp_path):
    (tmp_path / "runs").mkdir()
    for name in ("data.csv", "runs/log", "reference_rows.safetensors", "adapter_config.json", "README.md"):
        (tmp_path / name).write_text("mine")
    trainer = make_trainer(tmp_path)
    trainer.train()
    assert "/commit/" in trainer.push_to_hub(blocking=False).result()
    files = hub.repos["me/model"]
    assert [name for name in files if files[name].endswith(b"mine")] == ["README.md"]
    assert {"model.safetensors", "tokenizer.json"} < files.keys()


def test_wiener_trainer_uploads_adapter(hub, directory):
    model = AutoModelForSequenceClassification.from_pretrained(directory)
    trainer = make_trainer(directory, peft.get_peft_model(model, peft.LoraConfig(target_modules=["query"])))
    trainer.train()
    trainer.push_to_hub()
    files = hub.repos["me/model"]
    assert {name for name in files if "tokenizer" not in name} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "README.md",
    }
    assert b"Training hyperparameters" in files["README.md"]


def test_config_upload_preserves_other_files(hub, directory):
    push_directory(directory, "me/model")
    before = dict(hub.repos["me/model"])
    WienerBertConfig(**tiny.SIZE, wiener_gamma=0.5).push_to_hub("me/model")
    assert {name for name in before if before[name] != hub.repos["me/model"][name]} == {"config.json", "WIENER.md"}


def test_private_upload_requires_private_repository(hub, push_model):
    hub.repos["me/model"] = {}
    with pytest.raises(ValueError, match="me/model already exists and is public"):
        push_model(make_bert_model(**tiny.SIZE), private=True)
    assert hub.repos == {"me/model": {}}
    hub.private_repos.add("me/model")
    push_model(make_bert_model(**tiny.SIZE), private=True)
    assert "model.safetensors" in hub.repos["me/model"]


def test_private_upload_creates_private_repository(hub, directory):
    assert main(["push", str(directory), "model", "--private"]) == 0
    assert hub.private_repos == {"me/model"}


@pytest.mark.parametrize("subject", ["detector", "config", "adapter"])
def test_private_upload_of_other_objects_rejects_public_repository(hub, directory, subject):
    hub.repos["me/public"], options = {}, {}
    if subject == "detector":
        source, options = AnomalyDetector.from_pretrained(FIXTURES / "detector-table-v1"), {"include_rows": True}
    elif subject == "config":
        source = WienerBertConfig(**tiny.SIZE)
    else:
        source = peft.get_peft_model(AutoModel.from_pretrained(directory), peft.LoraConfig())
    with pytest.raises(ValueError, match="is public"):
        source.push_to_hub("me/public", private=True, **options)
    assert hub.repos["me/public"] == {}


def test_upload_by_bundled_code_preserves_card_during_outage(hub, tmp_path, monkeypatch, no_retry_delay):
    # A model's whole bundle would replace the attention functions that are registered in this process.
    (tmp_path / "bundled_checkpoints.py").write_text(build_bundle(Path(checkpoints.__file__)), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    config = importlib.import_module("bundled_checkpoints").PortableConfig()
    hub.repos["me/model"] = {"README.md": b"Cached text\n"}
    config.push_to_hub("me/model")
    assert b"Cached text" in hub.repos["me/model"]["README.md"]
    hub.repos["me/model"], hub.outages["README.md"] = {"README.md": b"Edited text\n"}, 503
    with pytest.raises(ValueError, match="download failed"):
        config.push_to_hub("me/model")
    assert hub.repos["me/model"] == {"README.md": b"Edited text\n"}


def test_wiener_trainer_checks_visibility_before_training_and_at_each_upload(hub, tmp_path, caplog):
    trainer = make_trainer(tmp_path, hub_private_repo=True)
    hub.private_repos.remove("me/model")
    with pytest.raises(ValueError, match="is public"):
        make_trainer(tmp_path, hub_private_repo=True)
    trainer.train()
    assert "is public" in caplog.text
    with pytest.raises(ValueError, match="is public"):
        trainer.save_model()
    assert hub.repos["me/model"] == {}
    assert (tmp_path / "model.safetensors").exists()


def test_upload_preserves_added_text_and_base_model(hub, push_model):
    hub.repos["me/model"] = {"README.md": b"---\nbase_model: me/pretrained\n---\n"}
    push_model(make_bert_model(gamma=0.25, **tiny.SIZE))
    hub.repos["me/model"]["README.md"] += b"\n## Limitations\nEnglish only.\n"
    for gamma in (0.5, 0.75):
        push_model(make_bert_model(gamma=gamma, **tiny.SIZE))
    card = hub.repos["me/model"]["README.md"].decode()
    assert ModelCard(card).data.base_model == "me/pretrained"
    assert card.count("## Limitations\n\nEnglish only.") == card.count("| wiener_gamma |") == 1
    assert "| wiener_gamma | 0.75 |" in card


def test_wiener_trainer_preserves_text_added_to_local_card(hub, tmp_path):
    trainer, readme = make_trainer(tmp_path), tmp_path / "README.md"
    trainer.push_to_hub()
    readme.write_text(readme.read_text() + "\n## Limitations\n\nEnglish only.\n")
    trainer.push_to_hub(license="mit")
    for card in (readme.read_text(), hub.repos["me/model"]["README.md"].decode()):
        assert card.count("English only.") == card.count("license: mit") == 1


def test_local_card_that_replaces_remote_text_is_reported(hub, directory, caplog):
    hub.repos["me/model"] = {"README.md": b"---\nlicense: mit\n---\nRemote text\n"}
    (directory / "README.md").write_text("Local text\n")
    push_directory(directory, "me/model")
    assert hub.repos["me/model"]["README.md"] == b"---\nlicense: mit\n---\nLocal text\n"
    assert "replaced text in the card of me/model" in caplog.text


def find_leaks(files, *secrets):
    return [name for name, content in files.items() if any(str(secret).encode() in content for secret in secrets)]


@pytest.mark.parametrize("base", ["absolute", "relative", "hub"])
@pytest.mark.parametrize("method", ["peft", "prompt tuning", "add_adapter", "trainer", "named adapter"])
def test_adapter_upload_names_only_a_hub_base_model(hub, tmp_path, monkeypatch, base, method):
    monkeypatch.chdir(tmp_path)
    make_bert_model(**tiny.SIZE).save_pretrained("secret/base", push_to_hub=True, repo_id="me/base")
    name = {"absolute": tmp_path / "secret/base", "relative": "secret/base", "hub": "me/base"}[base]
    model, config = AutoModelForSequenceClassification.from_pretrained(name), peft.LoraConfig(task_type="SEQ_CLS")
    if method == "add_adapter":
        model.add_adapter(config)
        model.push_to_hub("me/model")
    elif method in ("trainer", "named adapter"):
        adapter = peft.get_peft_model(model, config, "default" if method == "trainer" else "other")
        trainer = make_trainer(tmp_path / "run", adapter, hub_strategy="checkpoint")
        trainer.train()
        trainer.push_to_hub()
    else:
        if method == "prompt tuning":
            config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
        peft.get_peft_model(model, config).push_to_hub("me/model")
    files = hub.repos["me/model"]
    assert find_leaks(files, "secret/base", tmp_path) == []
    uploaded = json.loads(files["other/adapter_config.json" if method == "named adapter" else "adapter_config.json"])
    assert uploaded["base_model_name_or_path"] == ("me/base" if base == "hub" else None)
    assert b"More Information Needed" not in files["README.md"]
    if method in ("peft", "trainer"):
        reloaded = peft.PeftModel.from_pretrained(AutoModelForSequenceClassification.from_pretrained(name), "me/model")
        batch = tiny.make_batch()
        assert_close(reloaded(**batch).logits, model.eval()(**batch).logits)


def test_adapter_of_stock_model_uses_peft_upload(hub):
    make_bert_model(**tiny.SIZE)  # Applies the patch.
    peft.get_peft_model(BertModel(tiny.make_stock_config()), peft.LoraConfig()).push_to_hub("me/model")
    assert b"wiener" not in hub.repos["me/model"]["README.md"]


@pytest.mark.parametrize(
    ("strategy", "prefix"), [("checkpoint", "last-checkpoint"), ("all_checkpoints", "checkpoint-2")]
)
def test_training_resumes_from_uploaded_checkpoint(hub, tmp_path, strategy, prefix):
    def build_trainer(name, **arguments):
        options = {"max_steps": 3, "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "learning_rate": 0.01}
        options |= {"metric_for_best_model": "loss", "use_cpu": True, "hub_token": TOKEN}
        model = make_bert_model(**tiny.SIZE)
        return WienerTrainer(model, TrainingArguments(tmp_path / name, **options, **arguments), None, rows, rows)

    def fail_third_commit():
        commits.append(None)
        hub.commit_failure = 400 if len(commits) == 2 else None

    rows, commits, hub.before_commit = tiny.make_examples(), [], fail_third_commit
    hub.repos["me/model"] = {f"{prefix}/rng_state_7.pth": b"stale"}
    trainer = build_trainer("first", push_to_hub=True, hub_model_id="me/model", hub_strategy=strategy)
    trainer.train()
    assert find_leaks(hub.repos["me/model"], TOKEN, tmp_path) == []
    assert f"{prefix}/rng_state_7.pth" not in hub.repos["me/model"]
    checkpoint = Path(snapshot_download("me/model", allow_patterns=f"{prefix}/*"), prefix)
    assert json.loads((checkpoint / "trainer_state.json").read_text())["global_step"] == 2
    resumed = build_trainer("second")
    resumed.train(resume_from_checkpoint=str(checkpoint))
    assert_close(resumed.model.state_dict(), trainer.model.state_dict())


def test_format_3_detector_lists_its_private_columns(hub, tmp_path):
    rows = np.random.default_rng(0).normal(size=(40, 3))
    AnomalyDetector(steps=2, scoring="reconstruction").fit(rows).save_pretrained(tmp_path)
    (tmp_path / "detector.json").write_text('{"format": 3, "private_columns": ["buyer"]}')
    with pytest.raises(ValueError, match=r"column 'buyer'.*`include_rows=True`"):
        push_directory(tmp_path, "me/detector")
    assert hub.repos == {}
    (tmp_path / "detector.json").write_text('{"format": 3, "private_columns": []}')
    push_directory(tmp_path, "me/detector")
    assert "detector.json" in hub.repos["me/detector"]
