import copy

import pytest
import tiny
import torch
from recall_task import train_to_target_accuracy
from torch.testing import assert_close
from transformers import BertForSequenceClassification

from wiener_bert import WienerBertConfig, WienerBertModel, WienerSelfAttention, make_bert_model


def test_default_model_has_reference_size_and_baseline_parameter_count():
    model, baseline = make_bert_model(), make_bert_model(None)
    assert isinstance(model, BertForSequenceClassification)
    assert type(baseline) is BertForSequenceClassification
    config, attention = model.config, model.bert.encoder.layer[0].attention.self
    assert (config.vocab_size, config.hidden_size, config.num_hidden_layers) == (30522, 64, 1)
    assert (config.num_attention_heads, config.intermediate_size) == (1, 3072)
    assert (type(attention), attention.gamma, attention.scaling) == (WienerSelfAttention, 0.1, 8)
    # The model has one head, which adds three learned gains.
    assert model.num_parameters() == baseline.num_parameters() + 3
    assert attention.value.weight.std().item() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hiden_size": 8}, "hiden_size"),
        ({"wiener_metric": {"epsilom": 1}}, "epsilom"),
        ({"wiener_metric": {"filter_dim": 2}}, "filter_dim=1"),
        ({"wiener_scale": "big"}, "wiener_scale"),
        ({"gamma": -1}, "gamma"),
        ({"num_labels": 0}, "num_labels"),
        ({"wiener_attention": None, "wiener_scale": 1}, "wiener_scale"),
        ({"wiener_attention": None, "wiener_similarity": max}, "wiener_similarity"),
    ],
)
def test_error_message_names_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_bert_model(**tiny.SIZE, **arguments)


@pytest.mark.parametrize("implementation", [None, "eager", "sdpa", "flex_attention"])
@pytest.mark.parametrize("metric", [{}, {"mode": "reverse", "rel_epsilon": True}, {"corr_norm": "rms"}], ids=str)
def test_logits_are_invariant_to_padding_and_batch_composition(implementation, metric):
    model = make_bert_model(**tiny.SIZE, attn_implementation=implementation, wiener_metric=metric).eval()
    batch = tiny.make_batch()
    batch_logits = model(**batch).logits
    assert torch.equal(model(**batch).logits, batch_logits)
    assert_close(model(**{name: ids.flip(0) for name, ids in batch.items()}).logits.flip(0), batch_logits)
    for row_index, (ids, mask) in enumerate(zip(*batch.values(), strict=True)):
        assert_close(model(ids[mask == 1][None]).logits[0], batch_logits[row_index])
    for expanded_mask in (batch["attention_mask"][:, None].expand(-1, 9, -1), batch["attention_mask"][:, None, None]):
        assert_close(model(batch["input_ids"], expanded_mask).logits, batch_logits)


def test_probabilities_are_computed_only_with_output_attentions():
    model, batch, captured_probs = make_bert_model(**tiny.SIZE).eval(), tiny.make_batch(), []
    model.bert.encoder.layer[0].attention.self.register_forward_hook(
        lambda *hook_args: captured_probs.append(hook_args[2][1])
    )
    default_output, attention_output = model(**batch), model(**batch, output_attentions=True)
    assert captured_probs[0] is None
    assert_close(attention_output.logits, default_output.logits)
    assert [probs.shape for probs in attention_output.attentions] == [(3, 2, 9, 9)] * 2
    assert_close(attention_output.attentions[1].sum(-1), torch.ones(3, 2, 9))
    assert not attention_output.attentions[0][2, :, :, -2:].any()
    model.config.output_attentions = True
    assert_close(copy.deepcopy(model)(**batch).attentions, attention_output.attentions)


def test_head_mask_applies_per_layer():
    model = make_bert_model(**tiny.SIZE).eval()
    attentions = model(**tiny.make_batch(), head_mask=torch.eye(2), output_attentions=True).attentions
    assert [[bool(probs[:, head].any()) for head in range(2)] for probs in attentions] == [[True, False], [False, True]]


def test_decoder_supports_causal_mask_cross_attention_and_cache():
    model = WienerBertModel(WienerBertConfig(**tiny.SIZE, is_decoder=True, add_cross_attention=True)).eval()
    ids, encoder_kwargs = tiny.make_batch()["input_ids"], {"encoder_hidden_states": torch.randn(3, 4, 32)}
    full_output = model(ids, **encoder_kwargs, output_attentions=True)
    assert [probs.shape[-1] for probs in (*full_output.attentions, *full_output.cross_attentions)] == [9, 9, 4, 4]
    prefix_output = model(ids[:, :6], **encoder_kwargs, use_cache=True)
    suffix_output = model(ids[:, 6:], **encoder_kwargs, past_key_values=prefix_output[-1])
    assert_close(torch.cat([prefix_output[0], suffix_output[0]], 1), full_output[0])


def test_gradient_checkpointing_preserves_gradients_with_dropout():
    model, batch = make_bert_model(**tiny.SIZE), tiny.make_batch(8, 40) | {"labels": torch.arange(8) % 2}

    def compute_gradients():
        torch.manual_seed(1)
        model.zero_grad()
        model(**batch).loss.backward()
        return [parameter.grad.clone() for parameter in model.parameters()]

    expected = compute_gradients()
    model.gradient_checkpointing_enable()
    assert_close(compute_gradients(), expected)


def test_default_config_solves_recall_task():
    step_count, _ = train_to_target_accuracy(seed=0, max_steps=300)
    assert step_count is not None


def test_initial_attention_is_local_except_in_last_classifier_layer():
    model = make_bert_model(hidden_size=128, num_attention_heads=2, num_hidden_layers=2).eval()
    first, last = (x.mean(0)[:, 12] for x in model(torch.randint(999, (32, 24)), output_attentions=True).attentions)
    assert first[0, 11] > 3 * first[0, 13]
    assert first[1, 13] > 3 * first[1, 11]
    assert last[:, [11, 13]].max() < 0.1 < first[:, [11, 13]].amax(1).min()


@pytest.mark.parametrize(("has_qk_norm", "std"), [(False, 0.02), (True, (3 * 256) ** -0.5)])
def test_key_initialization_correlates_with_query_and_preserves_variance(has_qk_norm, std):
    model = make_bert_model(hidden_size=256, num_hidden_layers=2, wiener_qk_norm=has_qk_norm)
    attention = model.bert.encoder.layer[0].attention.self
    weights = torch.stack([attention.query.weight.flatten(), attention.key.weight.flatten()]).detach()
    assert torch.corrcoef(weights)[0, 1] == pytest.approx(0.3, abs=0.02)
    assert weights.std(1).tolist() == pytest.approx([std, std], rel=0.02)
