"""Compatibility of converted models with pipelines, PEFT, Sentence Transformers, `torch.compile` and ONNX."""

import onnxruntime
import peft
import pytest
import tiny
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch.testing import assert_close
from transformers import (
    BertForMaskedLM,
    BertForSequenceClassification,
    BertForTokenClassification,
    Trainer,
    TrainingArguments,
    pipeline,
)

from wiener_bert import convert_bert, make_bert_model
from wiener_bert.models.families import ALL_FAMILIES
from wiener_bert_cli.main import main

DYNAMIC_SHAPES = {
    name: {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} for name in ("input_ids", "attention_mask")
}


@pytest.fixture
def model():
    return convert_bert(BertForSequenceClassification(tiny.make_stock_config(max_position_embeddings=300))).eval()


@pytest.mark.parametrize(
    ("task", "stock_class"), [("fill-mask", BertForMaskedLM), ("token-classification", BertForTokenClassification)]
)
def test_pipeline_scores_match_stock_model(task, stock_class, tmp_path):
    original = stock_class(tiny.make_stock_config()).eval()
    convert_bert(original).save_pretrained(tmp_path)
    expected, actual = (
        pipeline(task, model_or_path, tokenizer=tiny.make_tokenizer())("the [MASK] was")
        for model_or_path in (original, str(tmp_path))
    )
    assert [prediction["score"] for prediction in actual] == pytest.approx(
        [prediction["score"] for prediction in expected], abs=0.02
    )


@pytest.mark.parametrize("family", ALL_FAMILIES, ids=tiny.get_test_id)
@pytest.mark.slow(step=3)
def test_lora_on_converted_model_trains_saves_reloads_and_merges(family, tmp_path):
    auto_class_name = (
        "AutoModelForImageClassification" if family.kind == "vision" else "AutoModelForSequenceClassification"
    )
    model_class = tiny.get_model_class(family, auto_class_name)
    convert_bert(tiny.build_model(model_class, wiener=False)).save_pretrained(tmp_path / "base")
    base_model, inputs = model_class.from_pretrained(tmp_path / "base"), tiny.make_inputs(model_class, labels=True)
    peft_model = peft.get_peft_model(
        base_model, peft.LoraConfig(task_type=None if family.kind == "vision" else "SEQ_CLS")
    )
    rows = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    arguments = TrainingArguments(tmp_path / "run", max_steps=3, learning_rate=0.01, use_cpu=True, save_strategy="no")
    Trainer(peft_model, arguments, train_dataset=rows).train()
    assert all(weight.any() for name, weight in base_model.named_parameters() if "lora_B" in name)
    expected = peft_model.eval()(**inputs).logits
    peft_model.save_pretrained(tmp_path / "adapter")
    # With `task_type=None`, PEFT imports a non-Transformers class only if its module is in `import_allowlist`.
    peft_class = peft.AutoPeftModel if family.kind == "vision" else peft.AutoPeftModelForSequenceClassification
    options = {"import_allowlist": [model_class.__module__]} if family.kind == "vision" else {}
    reloaded = peft_class.from_pretrained(tmp_path / "adapter", **options)
    assert type(reloaded.get_base_model()) is model_class
    assert_close(reloaded(**inputs).logits, expected)
    reloaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(model_class.from_pretrained(tmp_path / "merged")(**inputs).logits, expected, atol=1e-4, rtol=0)


def test_adapter_of_unsaved_model_has_no_base_path_and_loads_into_reconverted_model(tmp_path, caplog):
    BertForSequenceClassification(tiny.make_stock_config()).save_pretrained(tmp_path / "stock")
    lora_config, batch = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False), tiny.make_batch()
    peft_model = peft.get_peft_model(make_bert_model(pretrained=tmp_path / "stock"), lora_config).eval()
    assert "adapter will name no base model" in caplog.text
    peft_model.save_pretrained(tmp_path / "adapter")
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path is None
    reloaded = peft.PeftModel.from_pretrained(make_bert_model(pretrained=tmp_path / "stock"), tmp_path / "adapter")
    assert_close(reloaded(**batch).logits, peft_model(**batch).logits)


@pytest.mark.slow
def test_default_peft_target_modules_are_independent_of_import_order():
    code = """
        from wiener_bert import make_bert_model
        models = [make_bert_model(vocab_size=9, intermediate_size=8) for _ in range(4)]
        import peft
        for model, config in zip(models, (peft.LoraConfig(), peft.IA3Config(), peft.VeraConfig(), peft.LoHaConfig())):
            print(*sorted(peft.get_peft_model(model, config).peft_config["default"].target_modules))
    """
    assert tiny.run_in_subprocess(code).splitlines() == ["query value", "key output.dense value", *["query value"] * 2]


@pytest.mark.parametrize("family", tiny.ENCODERS, ids=tiny.get_test_id)
def test_conversion_preserves_sentence_transformer_pooling(family, tmp_path):
    tiny.build_model(tiny.get_model_class(family, "AutoModel"), wiener=False).save_pretrained(tmp_path / "bert")
    tiny.make_tokenizer().save_pretrained(tmp_path / "bert")
    module_list = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(32, "cls"), modules.Normalize()]
    original = SentenceTransformer(modules=module_list, device="cpu")
    original.save(str(tmp_path / "original"), create_model_card=False)
    assert main(["convert", str(tmp_path / "original"), "--output", str(tmp_path / "converted"), "--traceback"]) == 0
    converted, texts = (
        SentenceTransformer(str(tmp_path / "converted"), device="cpu"),
        ["the film was very good", "bad plot"],
    )
    assert converted[0].auto_model.config.model_type == family.wiener_type
    assert (converted.encode(texts) * original.encode(texts)).sum(1) == pytest.approx([1, 1], abs=0.005)


@pytest.mark.slow
def test_fullgraph_compile_matches_eager(model):
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for batch in (tiny.make_batch(3, 9), tiny.make_batch(4, 20)):
            assert_close(compiled(**batch).logits, model(**batch).logits, atol=1e-4, rtol=0)


def test_compiled_backward_produces_finite_nonzero_gradients(model):
    compiled = torch.compile(model.train(), fullgraph=True, backend="aot_eager")
    compiled(**tiny.make_batch(), labels=torch.tensor([0, 1, 0])).loss.backward()
    gradient = model.bert.encoder.layer[0].attention.self.query.weight.grad
    assert gradient.isfinite().all()
    assert gradient.any()


def test_torch_export_and_onnx_support_dynamic_shapes(model, tmp_path):
    exported = torch.export.export(model, (), tiny.make_batch(3, 9), dynamic_shapes=DYNAMIC_SHAPES)
    torch.onnx.export(exported, f=tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in (tiny.make_batch(2, 5), tiny.make_batch(4, 300)):
        expected = model(**batch).logits
        assert_close(exported.module()(**batch).logits, expected, atol=1e-4, rtol=0)
        (logits,) = session.run(None, {name: ids.numpy() for name, ids in batch.items()})
        assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=0)
