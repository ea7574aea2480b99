"""`wiener_qk_norm` and `wiener_relative_positions`: defaults, exactness, shift invariance and caches."""

import json

import oracle
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, BertConfig, DynamicCache

from wiener_bert import (
    WienerBertConfig,
    WienerBertModel,
    WienerSelfAttention,
    WienerSimilarityMetric,
    convert_bert,
    make_bert_model,
)
from wiener_bert.models.families import FAMILIES
from wiener_bert.text.matched_dot import COSINE_SCALE, MatchedDotAttention

FIELDS = ("wiener_qk_norm", "wiener_relative_positions")
CIRCULAR_OPTIONS = [x | {"filter_scale": 1} for x in oracle.OPTIONS if x.get("method") != "direct"]


def get_fields(model):
    heads = model.get_wiener_heads()[0]
    assert (heads.has_qk_norm, heads.has_relative_positions) == tuple(getattr(model.config, name) for name in FIELDS)
    return heads.has_qk_norm, heads.has_relative_positions


def test_qk_norm_and_relative_positions_default_to_true_only_from_scratch():
    assert get_fields(make_bert_model(**tiny.SIZE)) == (True, True)
    assert get_fields(make_bert_model(**tiny.SIZE, wiener_metric={"epsilon": 0.1})) == (True, True)
    assert get_fields(make_bert_model(**tiny.SIZE, wiener_qk_norm=False)) == (False, True)
    for model in (
        convert_bert(make_bert_model(None, **tiny.SIZE)),
        make_bert_model(**tiny.SIZE, wiener_metric={"mode": "reverse"}),
        make_bert_model(**tiny.SIZE | {"hidden_size": 30}),
        WienerBertModel(WienerBertConfig(**tiny.SIZE), wiener_similarity=WienerSimilarityMetric(filter_dim=1)),
        WienerBertModel(WienerBertConfig(**tiny.SIZE), wiener_similarity=torch.nn.PairwiseDistance()),
    ):
        assert get_fields(model) == (False, False)
    module = WienerSelfAttention(tiny.make_stock_config())
    assert (module.has_qk_norm, module.has_relative_positions) == (False, False)


@pytest.mark.parametrize(
    "settings",
    [
        {"wiener_metric": {"filter_scale": 2}},
        {"wiener_metric": {"method": "direct"}},
        {"wiener_similarity": torch.nn.PairwiseDistance()},
        {"wiener_carrier": True},
        {"hidden_size": 30},
    ],
    ids=str,
)
def test_settings_that_would_break_shift_invariance_are_rejected(settings):
    with pytest.raises(ValueError, match="`wiener_relative_positions=True` needs"):
        make_bert_model(**tiny.SIZE | settings, wiener_relative_positions=True)


def test_qk_norm_and_relative_positions_default_to_false_in_older_checkpoints(tmp_path):
    model = make_bert_model(**tiny.SIZE, **dict.fromkeys(FIELDS, False)).eval()
    model.save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({name: x for name, x in fields.items() if name not in FIELDS}))
    assert get_fields(AutoModelForSequenceClassification.from_pretrained(tmp_path)) == (False, False)
    with pytest.raises(ValueError, match="cannot be turned on"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path, wiener_qk_norm=True)
    make_bert_model(**tiny.SIZE).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="cannot be turned off"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path, wiener_qk_norm=False)


@pytest.mark.parametrize(
    ("has_qk_norm", "has_relative_positions", "options"),
    [(True, False, {}), (False, True, {"filter_scale": 1}), *((True, True, options) for options in CIRCULAR_OPTIONS)],
    ids=lambda value: oracle.get_test_id(value) if isinstance(value, dict) else None,
)
def test_outputs_and_gradients_match_the_oracle(has_qk_norm, has_relative_positions, options):
    options = {"mode": "forward", "epsilon": 1.0} | options
    settings = dict(zip(FIELDS, (has_qk_norm, has_relative_positions), strict=True))
    config = BertConfig(hidden_size=12, num_attention_heads=2, **settings)
    module = WienerSelfAttention(config, WienerSimilarityMetric(filter_dim=1, **options)).double().eval()
    x, gains = torch.randn(2, 4, 12, dtype=torch.float64), torch.stack([*module.buffers()])
    query, key, value = (module.transpose_for_scores(each(x)) for each in (module.query, module.key, module.value))
    if has_qk_norm:
        module.log_gains.data.normal_(0, 0.05)
        gains = gains * (5 * module.log_gains).exp()
        query, key = (each / each.norm(dim=-1, keepdim=True) for each in (query, key))
    signals = query * gains[0, :, None, None], key * gains[1, :, None, None]
    if has_relative_positions:
        signals = [oracle.build_positional_signals(each, torch.arange(4)) for each in signals]
    logits = -(6**0.5) * gains[2, :, None, None] * oracle.compute_pairwise_distances(*signals, **options)
    contexts = (logits.softmax(-1) @ value).transpose(1, 2).flatten(2), module(x, output_attentions=False)[0]
    results = [(each, *torch.autograd.grad(each.sin().sum(), [*module.parameters()])) for each in contexts]
    assert_close(*results, rtol=1e-6, atol=1e-7)


def zero_position_table(model):
    for name, weight in model.named_parameters():
        if name.endswith(("position_embeddings.weight", "wpe.weight")):
            weight.data.zero_()
    return model


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES, ids=tiny.get_test_id)
def test_attention_weights_are_shift_invariant(family):
    model = zero_position_table(tiny.build_model(tiny.get_model_class(family, "AutoModel")))
    ids = torch.randint(5, len(tiny.WORDS), (1, 8))
    expected = model(ids, output_attentions=True).attentions
    shifted = model(ids, position_ids=torch.arange(30, 38)[None], output_attentions=True)
    assert_close(shifted.attentions, expected)
    mask = torch.nn.functional.pad(torch.ones_like(ids), (20, 0))
    padded = model(torch.nn.functional.pad(ids, (20, 0), value=5), attention_mask=mask, output_attentions=True)
    assert_close([x[..., 20:, 20:] for x in padded.attentions], list(expected))
    if family.kind == "encoder":
        assert not torch.allclose(model(ids.flip(1))[0].flip(1), model(ids)[0], atol=1e-3)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "gpt2", "llama"])
@pytest.mark.parametrize("is_training", [False, True])
def test_cached_decoding_matches_single_forward_pass(model_type, is_training):
    model = tiny.build_model(tiny.get_model_class(FAMILIES[model_type], "AutoModelForCausalLM")).train(is_training)
    ids, cache = torch.randint(5, len(tiny.WORDS), (2, 9)), DynamicCache()
    steps = [model(part, past_key_values=cache).logits for part in ids.split([4, 1, 3, 1], 1)]
    assert_close(torch.cat(steps, 1), model(ids).logits, atol=1e-4, rtol=0)


def test_position_ids_set_the_offsets_across_masked_tokens():
    model = tiny.build_model(tiny.get_model_class(FAMILIES["gpt2"], "AutoModel"))
    ids, mask = torch.randint(5, len(tiny.WORDS), (1, 7)), torch.tensor([[1, 1, 0, 0, 1, 1, 1]])
    actual = model(ids, attention_mask=mask, position_ids=mask.cumsum(1) - 1)[0][mask == 1]
    assert_close(actual, model(ids[mask == 1][None])[0][0])


def test_matched_dot_product_is_a_scaled_cosine_of_shifted_signals():
    module = MatchedDotAttention(WienerBertConfig(hidden_size=8, num_attention_heads=2)).double().eval()
    module.log_gains.data.normal_(0, 0.05)
    x = torch.randn(1, 5, 8, dtype=torch.float64)
    query, key, value = (module.transpose_for_scores(each(x)) for each in (module.query, module.key, module.value))
    query, key = (oracle.build_positional_signals(each, torch.arange(5)) for each in (query, key))
    cosines = torch.cosine_similarity(query[:, :, :, None], key[:, :, None], -1)
    probs = (cosines * COSINE_SCALE * 2 * (5 * module.log_gains[2, :, None, None]).exp()).softmax(-1)
    assert_close(module(x)[1], probs)
    with torch.no_grad():
        assert_close(module(x, output_attentions=False)[0], (probs @ value).transpose(1, 2).flatten(2))
