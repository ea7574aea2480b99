"""Tests that batches from `DataCollatorWithFlattening` match the results of each text run separately."""

import modifications
import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

from wiener_bert import convert_bert, make_bert_model, make_model
from wiener_bert.attention import packing
from wiener_bert.models.families import FAMILIES

COLLATOR_OPTIONS = {
    "positions": {},
    "positions and offsets": {"return_flash_attn_kwargs": True, "return_seq_idx": True},
    "offsets": {"return_flash_attn_kwargs": True, "return_position_ids": False},
}


def make_texts(lengths=(7, 1, 9, 7, 4)):
    return [torch.randint(5, 13, (length,)) for length in lengths]


def flatten_texts(texts, **options):
    collate = DataCollatorWithFlattening(**options)
    batch = collate([{"input_ids": text} for text in texts])
    return {name: value for name, value in batch.items() if name != "labels"}


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES, ids=tiny.get_test_id)
@pytest.mark.parametrize("collator", COLLATOR_OPTIONS)
@pytest.mark.parametrize("variant", ["default", "one bucket", "hook", "attentions", "no unpadding"])
def test_flattened_token_logits_and_gradients_match_per_text_results(family, collator, variant, monkeypatch):
    model = tiny.build_model(tiny.get_model_class(family, "AutoModelForTokenClassification"))
    model.config.wiener_skip_work = variant != "no unpadding"
    if variant == "hook":
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
    if variant == "one bucket":  # Force the single-bucket plan that non-CPU devices use.
        monkeypatch.setattr(packing, "is_eager_cpu", lambda _: False)
    texts = make_texts()
    inputs = flatten_texts(texts, **COLLATOR_OPTIONS[collator])
    actual = model(**inputs, output_attentions=variant == "attentions").logits
    expected = torch.cat([model(text[None]).logits for text in texts], 1)
    assert_close(actual, expected, atol=1e-4, rtol=0)
    gradients = (
        torch.autograd.grad(x.sin().sum(), [*model.parameters()], allow_unused=True) for x in (actual, expected)
    )
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES, ids=tiny.get_test_id)
@pytest.mark.parametrize("collator", COLLATOR_OPTIONS)
@pytest.mark.parametrize("modify", [modifications.apply_identity, modifications.add_head_hooks], ids=tiny.get_test_id)
def test_classifier_returns_one_row_per_text(family, collator, modify):
    model, texts = tiny.build_model(tiny.get_model_class(family, "AutoModelForSequenceClassification")), make_texts()
    modify(model, [])
    output = model(**flatten_texts(texts, **COLLATOR_OPTIONS[collator]), labels=torch.arange(5) % 2)
    expected = torch.cat([model(text[None]).logits for text in texts])
    assert_close(output.logits, expected, atol=1e-4, rtol=0)
    assert_close(output.loss, torch.nn.functional.cross_entropy(expected, torch.arange(5) % 2))


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES, ids=tiny.get_test_id)
def test_flattened_batch_allocates_no_quadratic_tensor(family):
    model, sizes = tiny.build_model(tiny.get_model_class(family, "AutoModel")), []

    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with SizeRecorder():
        model(**flatten_texts(make_texts([10, 15] * 40)), use_cache=False)
    assert max(sizes) < 1000**2 / 4


def test_position_ids_may_start_at_the_offset_of_roberta():
    model, texts = tiny.build_model(tiny.get_model_class(FAMILIES["roberta"], "AutoModel")), make_texts()
    assert_close(model(**flatten_texts(texts, position_ids_start=1))[0], model(**flatten_texts(texts))[0])


def test_trainer_trains_on_flattened_batches(tmp_path):
    model, rows = (
        make_model("TokenClassification", **tiny.SIZE),
        [{"input_ids": x, "labels": x % 2} for x in make_texts()],
    )
    arguments = TrainingArguments(tmp_path, max_steps=30, learning_rate=0.01, save_strategy="no", use_cpu=True)
    Trainer(model, arguments, DataCollatorWithFlattening(return_flash_attn_kwargs=True), rows).train()
    assert torch.equal(model.eval()(rows[2]["input_ids"][None]).logits[0, 1:].argmax(1), rows[2]["labels"][1:])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cu_seq_lens_k": None}, "needs `cu_seq_lens_k`"),
        ({"max_length_q": 3}, "at least 9"),
        ({"input_ids": torch.ones(1, 30).long()}, "from 0 to 28"),
        ({"attention_mask": torch.ones(1, 28, 28)}, "None or 2-D"),
    ],
)
def test_inconsistent_keywords_are_rejected(overrides, message):
    model = make_bert_model(**tiny.SIZE).bert
    with pytest.raises(ValueError, match=message):
        model(**flatten_texts(make_texts(), return_flash_attn_kwargs=True) | overrides)


def test_single_text_with_ambiguous_positions_raises_error():
    config = transformers.RobertaConfig(
        vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16
    )
    model, ids = convert_bert(transformers.RobertaModel(config)).eval(), torch.tensor([[5, 6, 7]])
    with pytest.raises(ValueError, match="position_ids_start=2"):
        model(ids, position_ids=torch.arange(3)[None])
    assert_close(model(ids, position_ids=torch.arange(2, 5)[None]).last_hidden_state, model(ids).last_hidden_state)
