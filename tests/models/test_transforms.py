"""Compatibility with `torch.func`, `FakeTensorMode`, `torch.jit.trace`, `torch.compile` and `EncoderDecoderModel`."""

import pytest
import tiny
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from transformers import EncoderDecoderModel

from wiener_bert import WienerBertConfig, WienerBertModel, convert_bert, make_bert_model
from wiener_bert.models.families import ALL_FAMILIES


def test_vmap_grad_computes_per_sample_gradients():
    model, batch = make_bert_model(**tiny.SIZE, **tiny.NO_NOISE), tiny.make_batch()
    parameters = {name: x.detach() for name, x in model.named_parameters()}

    def compute_logit(parameters, ids, mask):
        return torch.func.functional_call(model, parameters, (ids[None], mask[None])).logits[0, 0]

    actual = torch.func.vmap(torch.func.grad(compute_logit), (None, 0, 0))(parameters, *batch.values())
    expected = torch.autograd.grad(model(**batch).logits[2, 0], [*model.parameters()])
    assert_close([gradients[2] for gradients in actual.values()], list(expected), atol=1e-4, rtol=1e-4)


def test_func_grad_supports_dropout_and_noise():
    model, ids = make_bert_model(**tiny.SIZE), torch.randint(13, (8, 40))
    parameters = dict(model.named_parameters())
    gradients = torch.func.grad(lambda parameters: torch.func.functional_call(model, parameters, ids).logits.sum())(
        parameters
    )
    assert gradients["bert.encoder.layer.0.attention.self.key.weight"].any()


@pytest.mark.parametrize("metric", [{}, {"mode": "reverse"}], ids=str)
def test_fake_tensor_mode_does_not_leak_fake_tensors(metric):
    model, batch = make_bert_model(**tiny.SIZE | {"hidden_size": 22}, wiener_metric=metric).eval(), tiny.make_batch()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert model(**batch).logits.shape == (3, 2)
    logits = model(**batch).logits
    assert type(logits) is torch.Tensor
    assert logits.isfinite().all()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_supports_different_batch_shapes():
    model = make_bert_model(**tiny.SIZE, return_dict=False).eval()
    traced, larger_batch = torch.jit.trace(model, tuple(tiny.make_batch().values())), tiny.make_batch(5, 20)
    assert_close(traced(*larger_batch.values()), model(**larger_batch))


@pytest.mark.parametrize("family", ALL_FAMILIES, ids=tiny.get_test_id)
@pytest.mark.slow(step=4)
def test_family_compiles_without_graph_breaks(family):
    auto_class_name = (
        "AutoModelForImageClassification" if family.kind == "vision" else "AutoModelForTokenClassification"
    )
    model_class = tiny.get_model_class(family, auto_class_name)
    model, inputs = convert_bert(tiny.build_model(model_class, wiener=False)), tiny.make_inputs(model_class)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    non_padding_index = inputs["attention_mask"] == 1 if "attention_mask" in inputs else slice(None)
    assert_close(
        compiled(**inputs).logits[non_padding_index], model(**inputs).logits[non_padding_index], atol=1e-4, rtol=0
    )


def test_encoder_decoder_loads_checkpoint_and_initializes_cross_attention(tmp_path):
    model = WienerBertModel(WienerBertConfig(**tiny.SIZE))
    model.get_wiener_heads()[0].key_gain.fill_(0.5)
    model.save_pretrained(tmp_path)
    encoder_decoder = EncoderDecoderModel.from_encoder_decoder_pretrained(tmp_path, tmp_path)
    self_attention, cross_attention = encoder_decoder.decoder.get_wiener_heads()[:2]
    assert [*self_attention.key_gain.tolist(), *cross_attention.key_gain.tolist()] == pytest.approx(
        [0.5] * 2 + [0.3**0.5] * 2
    )
    assert_close(self_attention.key.weight, model.get_wiener_heads()[0].key.weight)
    ids = tiny.make_batch()["input_ids"]
    expected = encoder_decoder(ids, decoder_input_ids=ids).logits
    encoder_decoder.save_pretrained(tmp_path / "encoder_decoder")
    assert_close(
        EncoderDecoderModel.from_pretrained(tmp_path / "encoder_decoder")(ids, decoder_input_ids=ids).logits, expected
    )
