"""Serialization: loading a checkpoint either restores the same Wiener model or raises an error."""

import json

import numpy as np
import oracle
import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    BertConfig,
    BertForSequenceClassification,
    BertModel,
    Trainer,
    TrainingArguments,
)
from transformers.models.bert.modeling_bert import BertSelfAttention

from wiener_bert import WienerBertConfig, WienerBertModel, WienerSelfAttention, WienerSimilarityMetric, make_bert_model

load_classifier = AutoModelForSequenceClassification.from_pretrained


@pytest.fixture
def saved_model(tmp_path):
    model = make_bert_model(**tiny.SIZE).eval()
    for heads in model.get_wiener_heads():
        heads.key_gain.uniform_(0.5, 2)
    model.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    return model


def test_loading_in_subprocess_reproduces_outputs(saved_model, tmp_path):
    code = """
        import json, sys
        import wiener_bert
        from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline
        extra_imports = [name for name in ("datasets", "evaluate", "matplotlib", "duckdb") if name in sys.modules]
        batch = AutoTokenizer.from_pretrained(sys.argv[1])("the film was good", return_tensors="pt")
        logits = AutoModelForSequenceClassification.from_pretrained(sys.argv[1])(**batch).logits
        predictions = pipeline("text-classification", sys.argv[1])("the film was good")
        print(json.dumps([extra_imports, logits.tolist(), predictions]))
    """
    extra_imports, logits, (top_prediction,) = json.loads(tiny.run_in_subprocess(code, tmp_path))
    expected = saved_model(**tiny.make_tokenizer()("the film was good", return_tensors="pt")).logits
    assert extra_imports == []
    assert_close(torch.tensor(logits), expected)
    assert top_prediction["score"] == pytest.approx(expected.softmax(1).max().item())


@pytest.mark.parametrize("stock_class", [BertModel, BertForSequenceClassification])
@pytest.mark.parametrize("implementation", [None, "eager", "sdpa"])
@pytest.mark.parametrize("config_class", [None, AutoConfig, BertConfig])
def test_stock_classes_reject_wiener_checkpoint(saved_model, tmp_path, stock_class, implementation, config_class):
    config = config_class and config_class.from_pretrained(tmp_path)
    with pytest.raises((KeyError, ValueError), match=r"Wiener ?B"):
        stock_class.from_pretrained(tmp_path, config=config, attn_implementation=implementation)


def test_wiener_classes_reject_stock_checkpoint_and_config(tmp_path):
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path)
    for config in (None, WienerBertConfig(**tiny.SIZE)):
        with pytest.raises(ValueError, match="convert_bert"):
            WienerBertModel.from_pretrained(tmp_path, config=config)
    with pytest.raises(TypeError, match="WienerBertConfig"):
        WienerBertModel(tiny.make_stock_config())


@pytest.mark.parametrize("config", [tiny.make_stock_config(), WienerBertConfig(**tiny.SIZE)], ids=["stock", "wiener"])
def test_manually_injected_attention_runs_and_does_not_reload_as_dot_product(config, tmp_path):
    def build_model():
        model = BertModel(tiny.make_stock_config())
        for layer in model.encoder.layer:
            layer.attention.self = WienerSelfAttention(config)
        return model.eval()

    model, batch = build_model(), tiny.make_batch()
    output = model(**batch, output_attentions=True)
    assert len(output.attentions) == 2
    assert_close(model(batch["input_ids"][2:, :7])[0], output[0][2:, :7])
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModel.from_pretrained(tmp_path)
    reloaded = build_model()
    reloaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_close(reloaded(**batch)[0], output[0])


@pytest.mark.parametrize("options", oracle.OPTIONS, ids=oracle.get_test_id)
def test_save_and_load_preserve_metric_options(options, tmp_path):
    metric = WienerSimilarityMetric(filter_dim=1, **options)
    model, batch = (
        make_bert_model(wiener_similarity=metric, gamma=0.3, wiener_scale=2.5, **tiny.SIZE).eval(),
        tiny.make_batch(),
    )
    model.save_pretrained(tmp_path)
    loaded = load_classifier(tmp_path, wiener_similarity=metric if callable(metric.penalty_function) else None)
    attention = loaded.bert.encoder.layer[1].attention.self
    assert (attention.similarity_function.get_options(), attention.gamma) == (metric.get_options(), 0.3)
    assert_close(loaded(**batch).logits, model(**batch).logits)


class ScaledKeyAttention(WienerSelfAttention):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("key_scale", torch.tensor(2.0), persistent=False)

    def build_signals(self, query, key):
        return super().build_signals(query, self.key_scale * key)


class LearnedSimilarity(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = torch.nn.Linear(16, 1)
        self.register_buffer("feature_scale", torch.linspace(0.5, 2, 16), persistent=False)

    def forward(self, queries, keys):
        return self.projection((queries - keys).abs() * self.feature_scale)


@pytest.mark.parametrize(
    ("role", "custom_kwargs"),
    [
        ("similarity", {"wiener_similarity": lambda queries, keys: (queries - keys).abs().mean(1)}),
        ("similarity", {"wiener_similarity": LearnedSimilarity()}),
        (
            "penalty",
            {
                "wiener_similarity": WienerSimilarityMetric(
                    filter_dim=1, penalty_function=oracle.compute_asymmetric_penalty
                )
            },
        ),
        ("attention", {"wiener_attention": ScaledKeyAttention}),
    ],
)
def test_custom_callables_train_save_and_are_required_on_load(role, custom_kwargs, tmp_path):
    model, batch = make_bert_model(**custom_kwargs, **tiny.SIZE), tiny.make_batch()
    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, learning_rate=0.01)
    Trainer(model, arguments, train_dataset=tiny.make_examples()).train()
    with pytest.raises(ValueError, match=f"custom {role}.*{next(iter(custom_kwargs))}="):
        load_classifier(tmp_path / "checkpoint-1")
    assert_close(
        load_classifier(tmp_path / "checkpoint-1", **custom_kwargs)(**batch).logits, model.eval()(**batch).logits
    )


def test_similarity_argument_must_match_saved_config(tmp_path):
    def make_metric(penalty=oracle.compute_asymmetric_penalty, epsilon=1.0):
        return WienerSimilarityMetric(filter_dim=1, penalty_function=penalty, epsilon=epsilon)

    config = WienerBertConfig(**tiny.SIZE)
    WienerBertModel(config, wiener_similarity=make_metric()).save_pretrained(tmp_path)
    assert config.wiener_custom == {}
    for mismatched_metric, message in (
        (make_metric(epsilon=0.1), "options that were saved"),
        (make_metric(torch.exp), "`compute_asymmetric_penalty`"),
    ):
        with pytest.raises(ValueError, match=message):
            load_classifier(tmp_path, wiener_similarity=mismatched_metric)


def test_numpy_scalars_are_serialized(tmp_path):
    make_bert_model(gamma=np.float32(0.25), wiener_metric={"filter_scale": np.int64(3)}, **tiny.SIZE).save_pretrained(
        tmp_path
    )
    config = load_classifier(tmp_path).config
    assert (config.wiener_gamma, config.wiener_metric["filter_scale"]) == (0.25, 3)


@pytest.mark.parametrize(
    "modify_attention",
    [
        lambda block: setattr(block.self.similarity_function, "epsilon", 0.5),
        lambda block: setattr(block.self, "similarity_function", LearnedSimilarity()),
        lambda block: setattr(block.self, "scaling", 1.0),
        lambda block: setattr(block, "self", BertSelfAttention(tiny.make_stock_config())),
    ],
)
def test_save_rejects_model_that_differs_from_config(saved_model, modify_attention, tmp_path):
    modify_attention(saved_model.bert.encoder.layer[0].attention)
    with pytest.raises(ValueError, match="no longer matches"):
        saved_model.save_pretrained(tmp_path / "changed")


def test_load_rejects_invalid_overrides_and_newer_format(saved_model, tmp_path):
    with pytest.raises(ValueError, match="epsilon"):
        load_classifier(tmp_path, wiener_metric={"epsilon": -1})
    with pytest.raises(TypeError, match="wiener_scal"):
        load_classifier(tmp_path, wiener_scal=1)
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"wiener_format": 99}))
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        load_classifier(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gains_remain_float32_in_half_precision_model(saved_model, dtype, tmp_path):
    expected_gain = saved_model.get_wiener_heads()[0].key_gain.clone()
    for model in (load_classifier(tmp_path, dtype=dtype), saved_model.to(dtype)):
        assert_close(model.get_wiener_heads()[0].key_gain, expected_gain, rtol=0, atol=0)
        assert model(**tiny.make_batch()).logits.dtype == dtype


def test_save_does_not_overwrite_user_modules(saved_model, tmp_path):
    for name in ("metric.py", "attention.py"):
        (tmp_path / name).write_text("# user code")
    saved_model.save_pretrained(tmp_path)
    assert (tmp_path / "metric.py").read_text() == (tmp_path / "attention.py").read_text() == "# user code"


def train_two_steps(model, output_directory, checkpoint=None):
    torch.manual_seed(0)
    arguments = TrainingArguments(output_directory, max_steps=2, save_steps=1, use_cpu=True, disable_tqdm=True)
    Trainer(model, arguments, train_dataset=tiny.make_examples()).train(resume_from_checkpoint=checkpoint)
    return model.state_dict()


def test_resume_requires_matching_attention_config(tmp_path):
    expected, checkpoint = train_two_steps(make_bert_model(**tiny.SIZE), tmp_path), str(tmp_path / "checkpoint-1")
    for model, message in (
        (make_bert_model(None, **tiny.SIZE), "dot-product attention"),
        (make_bert_model(wiener_metric={"epsilon": 0.01}, **tiny.SIZE), "wiener_metric"),
        (make_bert_model(wiener_scale=1.0, **tiny.SIZE), "wiener_scale"),
        (make_bert_model(wiener_carrier=True, wiener_metric={"filter_scale": 1}, **tiny.SIZE), "wiener_carrier"),
        (make_bert_model(ScaledKeyAttention, **tiny.SIZE), "wiener_custom"),
        (make_bert_model(wiener_qk_norm=False, **tiny.SIZE), "wiener_qk_norm"),
        (BertForSequenceClassification(tiny.make_stock_config()), "size mismatch"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            train_two_steps(model, tmp_path / "rejected", checkpoint)
    assert_close(train_two_steps(make_bert_model(**tiny.SIZE), tmp_path / "resumed", checkpoint), expected)


@pytest.mark.parametrize("model_class", tiny.list_model_classes(), ids=tiny.get_test_id)
def test_saved_state_dict_loads_only_into_wiener_model(model_class, tmp_path):
    original, model = tiny.build_model(model_class), tiny.build_model(model_class)
    original.save_pretrained(tmp_path)
    state_dict = load_file(tmp_path / "model.safetensors")
    assert model.load_state_dict(state_dict, strict=False).unexpected_keys == []
    assert_close(model.state_dict(), original.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        tiny.build_model(model_class, wiener=False).load_state_dict(state_dict, strict=False)
