import sys

import onnx
import onnxruntime
import pytest
import tiny
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch.testing import assert_close
from transformers import AutoTokenizer, BertModel

from wiener_bert import convert_bert
from wiener_bert.commands import export
from wiener_bert.models.families import FAMILIES
from wiener_bert_cli.main import main


def save_converted_model(model_type, auto_class, directory):
    model_class = tiny.get_model_class(FAMILIES[model_type], auto_class)
    model = convert_bert(tiny.build_model(model_class, wiener=False, num_hidden_layers=1))
    model.save_pretrained(directory)
    tiny.make_tokenizer().save_pretrained(directory)
    return model


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
@pytest.mark.slow(step=2)
def test_export_with_relative_positions_supports_dynamic_length(model_type, tmp_path):
    model = tiny.build_model(tiny.get_model_class(FAMILIES[model_type], "AutoModel"), num_hidden_layers=1)
    model.save_pretrained(tmp_path / "in")
    tiny.make_tokenizer().save_pretrained(tmp_path / "in")
    assert export.export_checkpoint(str(tmp_path / "in"), tmp_path / "out").error < 1e-3
    inputs = dict(tiny.make_tokenizer()(["good " * 30, "bad film"], padding=True, return_tensors="pt"))
    assert_close(run_onnx(tmp_path / "out/model.onnx", inputs), model(**inputs)[0], atol=1e-4, rtol=0)


def run_onnx(file, inputs):
    session = onnxruntime.InferenceSession(file)
    return torch.from_numpy(session.run(None, {name: values.numpy() for name, values in inputs.items()})[0])


@pytest.mark.parametrize(
    ("model_type", "auto_class", "flags"),
    [
        ("bert", "AutoModelForSequenceClassification", ["--int8"]),
        ("mpnet", "AutoModel", []),
        ("modernbert", "AutoModelForTokenClassification", []),
        ("llama", "AutoModelForCausalLM", []),
        ("vit", "AutoModelForImageClassification", []),
    ],
)
@pytest.mark.slow(step=3)
def test_export_supports_dynamic_batch_size(model_type, auto_class, flags, tmp_path, capsys):
    model = save_converted_model(model_type, auto_class, tmp_path / "in")
    assert main(["export", str(tmp_path / "in"), "--output", str(tmp_path / "out"), "--traceback", *flags]) == 0
    assert capsys.readouterr().out.startswith("Relative error")
    if model_type == "vit":
        inputs = tiny.make_inputs(type(model))
    else:
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
        inputs = dict(
            tokenizer(["the plot was bad and the film good", "bad", "very good"], padding=True, return_tensors="pt")
        )
    # Disable unpadding, because the ONNX graph also computes the token logits at padded positions.
    model.config.wiener_skip_work = False
    assert_close(run_onnx(tmp_path / "out/model.onnx", inputs), model(**inputs)[0], atol=0.1 if flags else 1e-3, rtol=0)


def test_exported_span_logits_equal_the_originals_at_padded_positions(tmp_path):
    model_class = tiny.get_model_class(FAMILIES["bert"], "AutoModelForQuestionAnswering")
    original, tokenizer = tiny.build_model(model_class, wiener=False, num_hidden_layers=1), tiny.make_tokenizer()
    convert_bert(original).save_pretrained(tmp_path / "in")
    tokenizer.save_pretrained(tmp_path / "in")
    assert main(["export", str(tmp_path / "in"), "--output", str(tmp_path / "out"), "--traceback"]) == 0
    inputs = dict(tokenizer(["the plot was bad and the film good", "bad"], padding=True, return_tensors="pt"))
    assert_close(run_onnx(tmp_path / "out/model.onnx", inputs), original(**inputs).start_logits, atol=0.02, rtol=0)


def test_export_rejects_large_error_stock_model_and_source_directory(tmp_path, monkeypatch, capsys):
    def assert_export_fails(model, output, message):
        assert main(["export", str(tmp_path / model), "--output", str(tmp_path / output), "--overwrite"]) == 1
        assert message in capsys.readouterr().err

    save_converted_model("bert", "AutoModel", tmp_path / "in")
    monkeypatch.setattr(export, "MAX_ERROR", 1e-12)
    assert_export_fails("in", "out", "Nothing was written")
    assert not list(tmp_path.glob("out/*"))
    assert_export_fails("in", "in", "own directory")
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path / "stock")
    assert_export_fails("stock", "out", "wiener-bert convert")


def test_quantization_error_is_comparable_to_original(tmp_path):
    original, inputs = BertModel(tiny.make_stock_config()).eval(), {"input_ids": torch.randint(5, 13, (4, 30))}
    cosines = []
    for model in (original, convert_bert(original)):
        torch.onnx.export(model, kwargs=inputs, verbose=False).save(tmp_path / "plain.onnx")
        quantize_dynamic(tmp_path / "plain.onnx", tmp_path / "int8.onnx")
        onnx.save(
            convert_float_to_float16(onnx.load(tmp_path / "plain.onnx"), keep_io_types=True), tmp_path / "half.onnx"
        )
        float_output, *quantized_outputs = (
            run_onnx(tmp_path / f"{name}.onnx", inputs) for name in ("plain", "int8", "half")
        )
        cosines.append(
            torch.stack(
                [torch.cosine_similarity(float_output, quantized, dim=-1).mean() for quantized in quantized_outputs]
            )
        )
    assert (cosines[1] > cosines[0] - 0.01).all()


def test_relative_error_ignores_constant_logit_offset():
    logits = torch.randn(20, 2)
    check = export._compare_outputs(logits - 20, -logits - 20, is_logits=True)
    assert check == pytest.approx((2, -1, 0), abs=1e-4)


@pytest.mark.parametrize("package", export.ONNX_PACKAGES)
def test_missing_onnx_package_is_reported_before_the_model_is_loaded(package, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["export", str(tmp_path), "--output", str(tmp_path / "out"), "--texts", "absent.txt"]) == 1
    assert 'pip install "wiener-bert[onnx]"' in capsys.readouterr().err
    with pytest.raises(ImportError, match=package):
        export.export_checkpoint(str(tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_other_commands_run_without_the_onnx_packages(tmp_path):
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path / "stock")
    tiny.make_tokenizer().save_pretrained(tmp_path / "stock")
    (tmp_path / "rows.csv").write_text("text,label\n" + "good,pos\nbad,neg\n" * 10)
    code = f"""
        import os, sys
        sys.modules.update(dict.fromkeys({export.ONNX_PACKAGES}))
        os.chdir({str(tmp_path)!r})
        from wiener_bert_cli.main import main
        commands = [
            "convert stock --output wiener",
            "revert wiener --output reverted",
            "train rows.csv --pretrained wiener --max_steps 1 --output trained",
            "predict trained rows.csv",
        ]
        print([main([*command.split(), "--traceback"]) for command in commands])
    """
    assert tiny.run_in_subprocess(code).endswith("[0, 0, 0, 0]\n")
