"""`revert_model`, the `revert` command, and models inside sentence-transformers."""

import json

import onnxruntime
import peft
import pytest
import tiny
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tiny_models import build_tiny_model
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer, BertForSequenceClassification, BertModel

from wiener_bert import WienerBertModel, convert_bert, make_bert_model, revert_model
from wiener_bert.commands import export
from wiener_bert.models.sentence_head import POOLING_FLAGS
from wiener_bert_cli.main import main

TEXTS = ["the plot was bad and the film good", "bad", "very good"]


def run_command(*arguments):
    assert main([*map(str, arguments), "--traceback"]) == 0


@pytest.fixture
def sentence_model(tmp_path):
    """A model with every pooling mode, saved in `tmp_path / "in"` with pickled Dense weights."""
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    modules = [
        Transformer(str(tmp_path / "base")),
        Pooling(32, list(POOLING_FLAGS.values())),
        Dense(192, 8),
        Normalize(),
    ]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.save(str(tmp_path / "in"), safe_serialization=False, create_model_card=False)
    return model


def test_convert_revert_and_export_preserve_sentence_embeddings(sentence_model, tmp_path):
    expected = sentence_model.encode(TEXTS)
    run_command("convert", tmp_path / "in", "--output", tmp_path / "wiener")
    run_command("revert", tmp_path / "wiener", "--output", tmp_path / "stock")
    run_command("export", tmp_path / "wiener", "--output", tmp_path / "onnx")
    converted, reverted = (SentenceTransformer(str(tmp_path / name), device="cpu") for name in ("wiener", "stock"))
    assert_close(converted.encode(TEXTS), expected, atol=0.02, rtol=0)
    assert_close(reverted.encode(TEXTS), expected)
    assert "wiener" not in (tmp_path / "stock/config.json").read_text().lower()
    assert not list((tmp_path / "wiener").rglob("*.bin"))
    inputs = AutoTokenizer.from_pretrained(tmp_path / "onnx")(TEXTS, padding=True, return_tensors="np")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(["sentence_embedding"], dict(inputs))
    assert_close(exported, converted.encode(TEXTS), atol=1e-4, rtol=0)


def test_export_omits_sentence_embedding_if_pooling_excludes_prompt(sentence_model, tmp_path, caplog):
    sentence_model[1].include_prompt = False
    (converted := convert_bert(sentence_model)).save(str(tmp_path / "wiener"))
    assert export._load_sentence_head(converted[0].auto_model, tmp_path / "wiener") is None
    assert "excludes the prompt" in caplog.text


def test_convert_rejects_module_without_weights(sentence_model, tmp_path, capsys):
    (tmp_path / "in/2_Dense/pytorch_model.bin").unlink()
    assert main(["convert", str(tmp_path / "in"), "--output", str(tmp_path / "out")]) == 1
    assert "2_Dense" in capsys.readouterr().err
    assert not (tmp_path / "out/config.json").exists()


def test_sentence_transformer_is_converted_and_reverted_as_copy(sentence_model):
    converted = convert_bert(sentence_model)
    assert [type(x[0].auto_model) for x in (sentence_model, converted)] == [BertModel, WienerBertModel]
    assert_close(converted.encode(TEXTS), sentence_model.encode(TEXTS), atol=0.02, rtol=0)
    assert_close(revert_model(converted).encode(TEXTS), sentence_model.encode(TEXTS))


def test_revert_rejects_model_that_depends_on_wiener_terms(tmp_path, capsys):
    converted = convert_bert(BertModel(tiny.make_stock_config()))
    for heads in converted.get_wiener_heads():
        heads.key_gain.mul_(2**12)
        heads.scale_gain.div_(2**12)
    for model in (converted, make_bert_model(vocab_size=len(tiny.WORDS))):
        with pytest.raises(ValueError, match=r"depends on the Wiener terms.* cosine of [01]\.\d{4}"):
            revert_model(model)
    converted.save_pretrained(tmp_path / "in")
    tiny.make_tokenizer().save_pretrained(tmp_path / "in")
    assert main(["revert", str(tmp_path / "in"), "--output", str(tmp_path / "out")]) == 1
    assert "cosine of" in capsys.readouterr().err
    assert not (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize("command", ["convert", "revert"])
def test_source_directory_is_rejected_as_output(command, tmp_path, capsys):
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path)
    assert main([command, str(tmp_path), "--output", str(tmp_path), "--overwrite"]) == 1
    assert "own directory" in capsys.readouterr().err


@pytest.mark.parametrize("model_type", ["t5", "wav2vec2", "qwen2"])
def test_commands_accept_derived_families(model_type, tmp_path):
    (original := build_tiny_model(model_type, vocab_size=32).base_model).save_pretrained(tmp_path / "in")
    tiny.make_tokenizer().save_pretrained(tmp_path / "in")
    run_command("convert", tmp_path / "in", "--output", tmp_path / "wiener")
    assert json.loads((tmp_path / "wiener/config.json").read_text())["model_type"] == f"wiener-{model_type}"
    run_command("revert", tmp_path / "wiener", "--output", tmp_path / "stock")
    assert_close(type(original).from_pretrained(tmp_path / "stock").state_dict(), original.state_dict(), rtol=0, atol=0)


def test_train_accepts_derived_masked_lm(tmp_path):
    build_tiny_model("albert", vocab_size=len(tiny.WORDS)).save_pretrained(tmp_path / "in")
    tiny.make_tokenizer().save_pretrained(tmp_path / "in")
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS * 10))
    options = "--task", "masked-lm", "--max_steps", 2, "--output", tmp_path / "out"
    run_command("train", tmp_path / "texts.txt", "--pretrained", tmp_path / "in", *options)
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["WienerAlbertForMaskedLM"]


def test_wrapped_models_raise_actionable_errors():
    class Classifier(BertForSequenceClassification):
        pass

    quantized = BertModel(tiny.make_stock_config())
    quantized.hf_quantizer = object()
    for model, message in (
        (Classifier(tiny.make_stock_config()), "Derive it from `wiener_bert.WienerBertForSequenceClassification`"),
        (peft.get_peft_model(BertModel(tiny.make_stock_config()), peft.LoraConfig()), "merge_and_unload"),
        (quantized, "is quantized"),
        (torch.nn.Linear(2, 2), "Expected a Transformers model"),
    ):
        with pytest.raises(ValueError, match=message):
            convert_bert(model)


def test_saved_adapter_omits_source_path(tmp_path, caplog):
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path / "in")
    converted = convert_bert(AutoModel.from_pretrained(tmp_path / "in"))
    assert converted.config.name_or_path == str(tmp_path / "in")
    converted.save_pretrained(tmp_path / "out")
    peft.get_peft_model(converted, peft.LoraConfig()).save_pretrained(tmp_path / "out")
    assert "no `name_or_path`" in caplog.text
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "out").iterdir())
