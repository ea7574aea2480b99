import copy
import random

import numpy as np
import oracle
import pytest
import tiny
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from torch.testing import assert_close
from transformers import (
    AutoModel,
    BertForMaskedLM,
    BertForPreTraining,
    BertForSequenceClassification,
    BertForTokenClassification,
    BertModel,
    ResNetConfig,
    ResNetModel,
    ViTImageProcessorPil,
    pipeline,
)

from wiener_bert import WienerSimilarityMetric, convert_bert, make_bert_model
from wiener_bert.conversion import distillation, key_power
from wiener_bert.conversion.agreement import measure_agreement, measure_wiener_share
from wiener_bert.conversion.pretrained import load_stock_model
from wiener_bert.models.families import ALL_FAMILIES
from wiener_bert_cli.main import main

LABELS = {"id2label": {0: "no", 1: "yes", 2: "maybe"}}


def get_random_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def make_texts(count):
    generator = random.Random(0)
    return [" ".join(generator.choices(tiny.WORDS[5:], k=generator.randint(3, 30))) for _ in range(count)]


def measure_attention_error(original, converted, batch):
    original.set_attn_implementation("eager")
    before, after = (model(**batch, output_attentions=True).attentions[0] for model in (original, converted))
    return (before - after).abs().sum(-1).mean().item() / 2


def test_conversion_copies_weights_and_labels():
    original = BertForSequenceClassification(tiny.make_stock_config(**LABELS)).eval()
    converted = convert_bert(original)
    assert (converted.config.id2label, converted.config.wiener_gamma, converted.training) == (
        LABELS["id2label"],
        0,
        False,
    )
    assert all(
        weight.data_ptr() != converted.get_parameter(name).data_ptr() for name, weight in original.named_parameters()
    )
    agreement = measure_agreement(original, converted, [{"input_ids": torch.randint(5, 13, (4, 30))}])
    assert agreement.cosine > 0.9999
    assert (agreement.wiener_share, agreement.same_predictions) == pytest.approx((0, 1), abs=0.001)


@pytest.mark.parametrize("filter_scale", [1, 2])
def test_converted_head_matches_reference_wiener_distance(filter_scale, tmp_path):
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path)
    heads = (
        make_bert_model(pretrained=tmp_path, wiener_metric={"filter_scale": filter_scale})
        .get_wiener_heads()[0]
        .double()
    )
    for gain in heads.buffers():  # With gains near 1, the logits are far from a dot product.
        gain.uniform_(0.5, 1.5)
    x = torch.randn(1, 5, 32).double()
    query = pad(heads.transpose_for_scores(heads.query(x)) * heads.query_gain[:, None, None], (0, 1), value=1.0)
    key = pad(heads.transpose_for_scores(heads.key(x)) * heads.key_gain[:, None, None], (0, 1))
    distances = oracle.compute_pairwise_distances(query, key, mode="forward", epsilon=1.0, filter_scale=filter_scale)
    assert_close(heads(x)[1], (-4 * heads.scale_gain[:, None, None] * distances).softmax(-1))


def test_wiener_share_equals_total_variation_without_key_power():
    model = make_bert_model(**tiny.SIZE | tiny.PLAIN_DISTANCE | {"num_hidden_layers": 1}).eval()
    ids = torch.randint(5, 13, (1, 7))
    heads, states = model.get_wiener_heads()[0], model.bert.embeddings(ids)
    X, Y = (
        torch.fft.fft(heads.transpose_for_scores(projection(states)), 31) for projection in (heads.query, heads.key)
    )
    weights, probs = X.abs() ** 2 / (X.abs() ** 2 + 1) ** 2 / 31, heads(states)[1]
    probs_without_power = (probs.log() + 4 / 2 * weights @ (Y.abs() ** 2).mT).softmax(-1)
    padded = {"input_ids": pad(ids, (0, 3)), "attention_mask": pad(torch.ones_like(ids), (0, 3))}
    assert measure_wiener_share(model, [padded]) == pytest.approx(
        (probs - probs_without_power).abs().sum(-1).mean().item() / 2, rel=1e-3
    )


@pytest.mark.parametrize("metric", [{}, {"epsilon": 0.01}, {"filter_scale": 3}], ids=str)
def test_converted_attention_matches_original_and_unconverted_does_not(metric, tmp_path):
    original, batch = BertModel(tiny.make_stock_config()).eval(), tiny.make_batch(3, 30)
    original.save_pretrained(tmp_path)
    unconverted = make_bert_model(**tiny.SIZE).bert.eval()
    unconverted.load_state_dict(original.state_dict(), strict=False)
    converted = make_bert_model(pretrained=tmp_path, wiener_metric=metric)
    assert measure_attention_error(original, converted, batch) < 0.03
    assert measure_attention_error(original, unconverted, batch) > 0.1


@pytest.mark.parametrize(
    "data",
    [{}, {"texts": make_texts(20), "tokenizer": tiny.make_tokenizer(), "wiener_share": 0.1}],
    ids=["no data", "texts"],
)
def test_conversion_is_deterministic_and_preserves_input_and_random_state(data):
    original = BertModel(tiny.make_stock_config(), add_pooling_layer=False)
    weights, states = copy.deepcopy(original.state_dict()), get_random_states()
    first = convert_bert(original, **data)
    assert get_random_states() == states
    assert all(module.training for module in original.modules())
    assert_close(original.state_dict(), weights, rtol=0, atol=0)
    torch.manual_seed(5)
    assert_close(convert_bert(original, **data).state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES, ids=tiny.get_test_id)
@pytest.mark.slow(step=4)
def test_conversion_reaches_requested_wiener_share(family):
    original, corpus = tiny.build_model(tiny.get_model_class(family, "AutoModel"), wiener=False), make_texts(60)
    held_out = [{"input_ids": torch.tensor([ids])} for ids in tiny.make_tokenizer()(corpus[:20])["input_ids"]]
    for requested_wiener_share, min_wiener_share, max_wiener_share in ((None, 0, 0.001), (0.05, 0.05, 0.075)):
        converted = convert_bert(
            original, texts=corpus[20:], tokenizer=tiny.make_tokenizer(), wiener_share=requested_wiener_share
        )
        agreement = measure_agreement(original, converted, held_out)
        assert min_wiener_share <= agreement.wiener_share < max_wiener_share
        assert agreement.cosine > 0.97


@pytest.mark.slow
def test_distillation_compensates_for_key_power(monkeypatch):
    original, corpus = BertModel(tiny.make_stock_config()).eval(), make_texts(640)
    held_out = [{"input_ids": torch.tensor([ids])} for ids in tiny.make_tokenizer()(corpus[:20])["input_ids"]]

    def measure_cosine_error():
        converted = convert_bert(original, texts=corpus[20:], tokenizer=tiny.make_tokenizer(), wiener_share=0.1)
        return 1 - measure_agreement(original, converted, held_out).cosine

    trained_error = measure_cosine_error()
    monkeypatch.setattr(distillation, "LEARNING_RATE", 0.0)
    assert trained_error < 0.8 * measure_cosine_error()


def test_query_biases_compensate_for_linear_part_of_key_power(monkeypatch):
    original = BertModel(tiny.make_stock_config()).eval()
    for layer in original.encoder.layer:  # With a large key bias, most of the key power is linear in the key.
        layer.attention.self.key.bias.data.normal_(std=3)
    sample, held_out = tiny.make_batch(8, 30), tiny.make_batch(8, 30)

    def measure_held_out_error():
        key_power.set_wiener_share(converted := convert_bert(original), [sample], 0.1)
        assert measure_wiener_share(converted, [sample]) == pytest.approx(0.1, rel=0.01)
        return measure_attention_error(original, converted, held_out)

    compensated_error = measure_held_out_error()
    monkeypatch.setattr(key_power, "_get_projection_biases", lambda *_: {})
    assert compensated_error < measure_held_out_error() / 3


def test_conversion_ignores_default_device():
    original, data = BertModel(tiny.make_stock_config()), {"texts": make_texts(20), "tokenizer": tiny.make_tokenizer()}
    expected = convert_bert(original, **data, wiener_share=0.1).state_dict()
    with torch.device("meta"):
        assert_close(convert_bert(original, **data, wiener_share=0.1).state_dict(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_conversion_supports_other_dtypes(dtype):
    original, batch = BertModel(tiny.make_stock_config()).eval(), tiny.make_batch()
    expected = original(**batch)[0]
    for converted in (convert_bert(original).to(dtype), convert_bert(copy.deepcopy(original).to(dtype))):
        assert converted.dtype == dtype
        assert (
            torch.cosine_similarity(converted(**batch)[0].float(), expected, dim=-1)[
                batch["attention_mask"] == 1
            ].mean()
            > 0.995
        )


def test_training_noise_has_bounded_effect_after_conversion(tmp_path):
    BertModel(tiny.make_stock_config(hidden_dropout_prob=0, attention_probs_dropout_prob=0)).save_pretrained(tmp_path)
    model, batch = make_bert_model(gamma=0.1, pretrained=tmp_path), tiny.make_batch()
    noise_free, noisy = (model.train(mode)(**batch, output_attentions=True).attentions[0] for mode in (False, True))
    assert 0 < (noise_free - noisy).abs().max() < 0.1


def test_conversion_rejects_unsupported_models_and_arguments(tmp_path):
    unsupported = ResNetModel(ResNetConfig(hidden_sizes=[8], depths=[1]))
    with pytest.raises(ValueError, match="'resnet' cannot have Wiener attention"):
        convert_bert(unsupported)
    unsupported.save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="'resnet' cannot have Wiener attention"):
        make_bert_model(pretrained=tmp_path / "other")
    with pytest.raises(ValueError, match="already"):
        convert_bert(make_bert_model(**tiny.SIZE))
    original = BertModel(tiny.make_stock_config())
    with pytest.raises(ValueError, match="tokenizer"):
        convert_bert(original, texts=["a"])
    with pytest.raises(ValueError, match="needs `texts`"):
        convert_bert(original, wiener_share=0.1)
    with pytest.raises(ValueError, match="sequence"):
        convert_bert(original, texts="one text", tokenizer=tiny.make_tokenizer())
    original.save_pretrained(tmp_path / "bert")
    with pytest.raises(ValueError, match="from scratch"):
        make_bert_model(wiener_similarity=WienerSimilarityMetric(filter_dim=1), pretrained=tmp_path / "bert")
    with pytest.raises(ValueError, match="lacks"):
        make_bert_model(pretrained=tmp_path / "bert", num_hidden_layers=3)


@pytest.mark.parametrize(
    ("stock", "num_labels", "is_head_kept"),
    [
        (BertForSequenceClassification, 3, True),
        (BertForSequenceClassification, None, True),
        (BertForSequenceClassification, 2, False),
        (BertForTokenClassification, 3, False),
    ],
)
def test_pretrained_keeps_head_only_if_compatible(stock, num_labels, is_head_kept, tmp_path, caplog):
    original = stock(tiny.make_stock_config(**LABELS))
    original.save_pretrained(tmp_path)
    model = make_bert_model(num_labels=num_labels, pretrained=tmp_path, hidden_dropout_prob=0.3)
    assert torch.equal(model.classifier.weight, original.classifier.weight) == is_head_kept
    assert (model.config.id2label == LABELS["id2label"]) == is_head_kept
    assert (model.num_labels, model.dropout.p) == (num_labels or 3, 0.3)
    assert ("gets an untrained one" in caplog.text) == (stock is BertForSequenceClassification and not is_head_kept)
    # An adapter that named the stock checkpoint as its base would reload on dot-product attention.
    assert (model.name_or_path, model.config.wiener_base_model) == ("", None)


@pytest.mark.parametrize("num_labels", [2, 3])
def test_pretrained_loads_wiener_checkpoint_unchanged(num_labels, tmp_path):
    converted, batch = convert_bert(BertForSequenceClassification(tiny.make_stock_config())).eval(), tiny.make_batch()
    converted.save_pretrained(tmp_path)
    assert_close(
        make_bert_model(num_labels=num_labels, pretrained=tmp_path).bert(**batch)[0], converted.bert(**batch)[0]
    )
    assert make_bert_model(pretrained=tmp_path).name_or_path == str(tmp_path)
    assert make_bert_model(pretrained=tmp_path, wiener_scale=1.0).name_or_path == ""
    with pytest.raises(ValueError, match="is a Wiener model"):
        make_bert_model(None, pretrained=tmp_path)


@pytest.mark.parametrize("attention", [{}, {"wiener_attention": None}], ids=["wiener", "dot"])
def test_legacy_google_checkpoint_keeps_pooler_and_saves_current_keys(attention, tmp_path):
    BertForPreTraining(tiny.make_stock_config()).save_pretrained(tmp_path)
    tiny.make_stock_config(architectures=[BertForMaskedLM.__name__]).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    legacy_weights = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value.clone()
        for key, value in load_file(file).items()
    }
    save_file(legacy_weights, file, {"format": "pt"})
    assert_close(load_stock_model(tmp_path).bert.pooler.dense.weight, legacy_weights["bert.pooler.dense.weight"])
    model = make_bert_model(pretrained=tmp_path, **attention)
    model.save_pretrained(tmp_path / "new")
    assert load_file(tmp_path / "new/model.safetensors").keys() - {"wiener_settings"} == model.state_dict().keys()


@pytest.mark.parametrize("file", [None, "texts.txt", "texts.csv"])
def test_convert_command_writes_model_and_prints_agreement(file, tmp_path, capsys):
    BertForSequenceClassification(tiny.make_stock_config()).save_pretrained(tmp_path / "in")
    tiny.make_tokenizer().save_pretrained(tmp_path / "in")
    command = ["convert", str(tmp_path / "in"), "--output", str(tmp_path / "out")]
    if file:
        (tmp_path / file).write_text("\n".join(["text", *make_texts(20)]))
        command += ["--texts", str(tmp_path / file), "--wiener-share", "0.02"]
    assert main([*command, "--traceback"]) == 0
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert float(printed["Cosine of last hidden states"]) > 0.99
    assert float(printed["Wiener share"]) == pytest.approx(0.028 if file else 0, abs=0.008 if file else 0.001)
    assert AutoModel.from_pretrained(tmp_path / "out").config.model_type == "wiener-bert"
    assert (tmp_path / "out/attention.png").read_bytes().startswith(b"\x89PNG")
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("family", ALL_FAMILIES, ids=tiny.get_test_id)
@pytest.mark.slow(step=4)
def test_convert_command_supports_every_family(family, tmp_path, capsys):
    is_vision = family.kind == "vision"
    wiener_class = tiny.get_model_class(family, f"AutoModelFor{'Image' if is_vision else 'Token'}Classification")
    tiny.build_model(wiener_class, wiener=False).save_pretrained(tmp_path / "in")
    preprocessor = ViTImageProcessorPil(size={"height": 12, "width": 12}) if is_vision else tiny.make_tokenizer()
    preprocessor.save_pretrained(tmp_path / "in")
    assert main(["convert", str(tmp_path / "in"), "--output", str(tmp_path / "out"), "--traceback"]) == 0
    assert float(capsys.readouterr().out.splitlines()[0].split(": ")[1]) > 0.999
    task, example = ("image-classification", Image.effect_noise((20, 20), 50)) if is_vision else ("ner", "a good film")
    before, after = (pipeline(task, str(tmp_path / name))(example) for name in ("in", "out"))
    assert [prediction["score"] for prediction in after] == pytest.approx(
        [prediction["score"] for prediction in before], abs=0.01
    )
    assert after
