"""Tests that unpadding and pruning preserve all observable results and reduce the FLOP count."""

import copy
import functools
import random
import types

import modifications
import oracle
import peft
import pytest
import tiny
import torch
from accelerate.utils import convert_outputs_to_fp32, extract_model_from_parallel
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import Trainer, TrainingArguments
from transformers.models.bert.modeling_bert import BertOutput

from wiener_bert import WienerBertForSequenceClassification, make_bert_model, make_model
from wiener_bert.attention import packing
from wiener_bert.models import base_models, unpadding
from wiener_bert.models.families import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore:This model has no `name_or_path`")

ENCODER_CLASSES = [each for each in tiny.list_model_classes(tiny.ENCODERS) if each.task != "CausalLM"]
TOKEN_LOGIT_TASKS = ("TokenClassification", "MaskedLM", "PreTraining")
RIGHT_PADDED = torch.arange(9) < torch.tensor([[9], [4], [7], [4]])

every_encoder = pytest.mark.parametrize("family", tiny.ENCODERS, ids=tiny.get_test_id)


def make_random_mask(generator):
    shape = generator.choice([2, 4, 6]), generator.randint(3, 12)
    right_padded = torch.arange(shape[1]) < torch.randint(1, shape[1] + 1, (shape[0], 1))
    masks = [right_padded, right_padded, right_padded.flip(1), torch.rand(shape) < 0.6, torch.ones(shape)]
    mask = generator.choice(masks).long()
    mask[mask.sum(1) == 0, 1] = 1
    return mask


def disable_unpadding(model):
    model = copy.deepcopy(model)
    model.config.wiener_skip_work = False
    return model


def build_reference(model):
    """Return the stock model with the oracle's attention, except for MPNet, whose attention is not replaceable."""
    if model.config.family.model_type == "mpnet":
        return disable_unpadding(model)
    reference = model.stock_class(model.config.to_stock(attn_implementation="oracle")).double()
    reference.load_state_dict(model.state_dict(), strict=False)
    if model.config.family.model_type != "modernbert":
        oracle.record_position_ids(reference)
    return reference.train(model.training)


def collect_results(model, inputs, task, observed=()):
    """Return every output and gradient, with zeros for the token logits at padded positions."""
    output, mask = dict(model(**inputs)), inputs.get("attention_mask")
    activations = [*output.get("hidden_states", ()), *([output["logits"]] if "logits" in output else [])]
    for name in ("logits", "prediction_logits") if task in TOKEN_LOGIT_TASKS and mask is not None else ():
        if name in output:
            assert output[name].isfinite().all()
            output[name] = output[name].movedim((0, 1), (-2, -1)) * (mask != 0)
    if not torch.is_grad_enabled():
        return output, list(observed)
    activations = [x for x in activations if x.requires_grad]
    for activation in activations:
        activation.retain_grad()
    (output["loss"] if "loss" in output else next(iter(output.values())).sin().sum()).backward()
    gradients = tiny.get_gradients(model)
    return output, list(observed), gradients, [x.grad for x in activations]


def count_flops(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    return counter.get_total_flops()


def append_padding(inputs, model_class):
    values = {"input_ids": int("MPNet" in model_class.__name__), "attention_mask": 0, "labels": -100}
    return {name: nn.functional.pad(x, (0, 20), value=values[name]) for name, x in inputs.items()}


@pytest.mark.parametrize("model_class", ENCODER_CLASSES, ids=tiny.get_test_id)
@pytest.mark.parametrize("seed", range(8))
def test_outputs_and_gradients_match_stock_model(model_class, seed, monkeypatch):
    generator = random.Random(f"{model_class.__name__} {seed}")
    torch.manual_seed(generator.getrandbits(32))
    monkeypatch.setattr(packing, "MAX_VIEW_BUCKETS", generator.choice([0, 3]))
    monkeypatch.setattr(packing, "BUCKET_COST", generator.choice([0, 2**12, 2**20]))
    for module in (unpadding, base_models):
        monkeypatch.setattr(module, "CHUNK_TOKENS", generator.choice([8, 1024]))
    is_modernbert, task = "Modern" in model_class.__name__, model_class.task
    options = {"classifier_pooling": generator.choice(["cls", "mean"])} if is_modernbert else {}
    options |= {"wiener_skip_work": generator.choice([True, "padding"])} if task else {}
    # Odd seeds use allowlisted modifications, because only allowlisted models are unpadded.
    modify = generator.choice(modifications.ALLOWED if seed % 2 else modifications.ALL)
    model = tiny.build_model(model_class, **options).double().train(generator.random() < 0.4)
    inputs = tiny.make_inputs(model_class, make_random_mask(generator), labels=generator.random() < 0.6)
    if task in ("TokenClassification", "MaskedLM") and "labels" in inputs:
        # Index -1 may be a padded position, which must then be computed.
        inputs["labels"][0, generator.choice([0, -1])] = 1
    inputs |= {"output_hidden_states": True} if generator.random() < 0.15 else {}
    uses_gradients = model.training or generator.random() < 0.3

    results = []
    for each in (model, build_reference(model)):
        modify(each, observed := [])
        with torch.set_grad_enabled(uses_gradients):
            results.append(collect_results(each.double(), inputs, task, observed))
    tolerance = 1e-4 if is_modernbert else 1e-7  # Rotary embeddings and ModernBERT's loss use float32.
    assert_close(*results, atol=tolerance, rtol=tolerance, msg=lambda message: f"{modify.__name__}: {message}")


@pytest.mark.parametrize("modify", modifications.ALL, ids=tiny.get_test_id)
@pytest.mark.parametrize("family", [FAMILIES["bert"], FAMILIES["distilbert"]], ids=tiny.get_test_id)
def test_modified_model_matches_modified_stock_model(family, modify):
    model_class = tiny.get_model_class(family, "AutoModelForSequenceClassification")
    model, inputs = tiny.build_model(model_class).double(), tiny.make_inputs(model_class, RIGHT_PADDED.long(), True)
    results = []
    for each in (model, build_reference(model)):
        modify(each, observed := [])
        results.append(collect_results(each.double(), inputs, model_class.task, observed))
    assert_close(*results)
    if modify in modifications.ALLOWED:
        assert count_flops(model, inputs) < 0.6 * count_flops(disable_unpadding(model), inputs)


def test_global_hooks_and_class_patches_receive_padded_batch(monkeypatch):
    model, batch, shapes = make_bert_model(**tiny.SIZE).eval(), tiny.make_batch(), set()

    def record_shape(module, inputs, output):
        if isinstance(module, nn.LayerNorm):
            shapes.add(output.shape)

    with nn.modules.module.register_module_forward_hook(record_shape):
        original = model(**batch).logits
    assert shapes == {(3, 9, 32)}
    stock_forward = BertOutput.forward
    patched = functools.wraps(stock_forward)(lambda *args: modifications.mix_tokens(stock_forward(*args)))
    monkeypatch.setattr(BertOutput, "forward", patched)
    assert_close(model(**batch).logits, disable_unpadding(model)(**batch).logits)
    assert not torch.allclose(model(**batch).logits, original)


def test_linear_layer_replacing_pooling_head_receives_all_tokens():
    model = tiny.build_model(tiny.get_model_class(FAMILIES["roberta"], "AutoModelForSequenceClassification"))
    model.classifier = nn.Linear(32, 2)
    assert model(**tiny.make_batch()).logits.shape == (3, 9, 2)


def test_unpadding_preserves_causal_attention():
    model, input_ids = make_bert_model(**tiny.SIZE).eval(), tiny.make_batch()["input_ids"]
    model.bert.encoder.layer[0].attention.self.is_causal = True
    assert_close(model(input_ids).logits, disable_unpadding(model)(input_ids).logits)


def test_custom_masked_lm_loss_receives_all_positions():
    model_class = tiny.get_model_class(FAMILIES["distilbert"], "AutoModelForMaskedLM")
    model, inputs = tiny.build_model(model_class), tiny.make_inputs(model_class, labels=True)
    for loss in (nn.CrossEntropyLoss(reduction="none"), nn.CrossEntropyLoss(label_smoothing=0.3)):
        model.mlm_loss_fct = loss
        assert_close(model(**inputs).loss, disable_unpadding(model)(**inputs).loss)


def test_removing_mixed_precision_wrapper_preserves_flop_count():
    model, batch = make_bert_model(**tiny.SIZE), tiny.make_batch()
    expected = count_flops(model, batch)
    model._original_forward = model.forward  # Wrap `forward` as `Accelerator.prepare` does.
    model.forward = types.MethodType(convert_outputs_to_fp32(model.forward.__func__), model)
    assert count_flops(extract_model_from_parallel(model, keep_fp32_wrapper=False), batch) == expected


def test_dynamic_quantization_receives_same_activations():
    model, batch = make_bert_model(**tiny.SIZE).eval(), tiny.make_batch()
    with pytest.warns((DeprecationWarning, UserWarning)):
        model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert_close(model(**batch).logits, disable_unpadding(model)(**batch).logits)


@pytest.mark.parametrize("metric", [{}, {"squared": False}, {"mode": "reverse"}], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_unpadding_supports_arbitrary_masks_embeddings_token_types_and_positions(metric, seed):
    torch.manual_seed(seed)
    model = make_bert_model(**tiny.SIZE, **tiny.NO_NOISE, wiener_metric=metric).double()
    inputs = {
        "inputs_embeds": torch.randn(5, 11, 32).double(),
        "attention_mask": torch.rand(5, 11) < torch.linspace(0, 1, 5)[:, None],  # The first row is fully masked.
        "token_type_ids": torch.randint(2, (5, 11)),
        "position_ids": torch.arange(3, 14)[None],
        "labels": torch.arange(5) % 2,
    }
    reference = disable_unpadding(model)
    assert_close(collect_results(model, inputs, model.task), collect_results(reference, inputs, model.task))


@every_encoder
@pytest.mark.parametrize("output_hidden_states", [False, True])
def test_base_model_returns_zeros_at_padding_only_on_request(family, output_hidden_states):
    model_class = tiny.get_model_class(family, "AutoModel")
    mask = torch.tensor([[1] * 9, [1] * 4 + [0] * 5, [0, 1, 0, 1, 1, 0, 0, 0, 0], [0] * 9])
    model = tiny.build_model(model_class)
    inputs = tiny.make_inputs(model_class, mask) | {"output_hidden_states": output_hidden_states}
    expected, default_flops = dict(model(**inputs)), count_flops(model, inputs)
    assert expected["last_hidden_state"][:3].any(-1).all()
    expected["last_hidden_state"] = expected["last_hidden_state"] * mask[..., None]
    model.config.wiener_skip_work = "padding"
    assert_close(dict(model(**inputs)), expected, atol=1e-4, rtol=0)
    assert (count_flops(model, inputs) < 0.7 * default_flops) is not output_hidden_states


@every_encoder
@pytest.mark.parametrize("max_view_buckets", [0, 3], ids=["gathered buckets", "views"])
@pytest.mark.parametrize("uses_gradients", [False, True])
def test_nan_does_not_propagate_to_other_rows(family, max_view_buckets, uses_gradients, monkeypatch):
    monkeypatch.setattr(packing, "MAX_VIEW_BUCKETS", max_view_buckets)
    model = tiny.build_model(tiny.get_model_class(family, "AutoModel"), wiener_skip_work="padding")
    embeddings = torch.randn(3, 9, model.get_input_embeddings().embedding_dim)
    embeddings[2] = torch.nan
    with torch.set_grad_enabled(uses_gradients):
        batched = model(inputs_embeds=embeddings, attention_mask=RIGHT_PADDED[:3])[0]
    for row, length in ((0, 9), (1, 4)):
        alone = model(inputs_embeds=embeddings[None, row, :length])[0][0]
        assert_close(batched[row, :length], alone, atol=1e-4, rtol=0)


@every_encoder
@pytest.mark.parametrize("task", ["SequenceClassification", "MaskedLM"])
def test_padding_does_not_increase_flop_count(family, task):
    model_class = tiny.get_model_class(family, f"AutoModelFor{task}")
    options = {"classifier_pooling": "cls"} if family.model_type == "modernbert" else {}
    model, inputs = tiny.build_model(model_class, **options), tiny.make_inputs(model_class)
    # `output_hidden_states=True` installs Transformers' output-capturing hooks.
    model(**inputs, output_hidden_states=True)
    flops = count_flops(model, inputs)
    assert count_flops(model, append_padding(inputs, model_class)) == flops
    assert flops < count_flops(disable_unpadding(model), append_padding(inputs, model_class)) / 2


def test_classifier_subclass_preserves_flop_count():
    class ScaledClassifier(WienerBertForSequenceClassification):
        def __init__(self, config):
            super().__init__(config)
            self.calibration = nn.BatchNorm1d(2)

        def forward(self, **inputs):
            return self.calibration(super().forward(**inputs).logits)

    model, batch = ScaledClassifier(tiny.make_family_config(FAMILIES["bert"], wiener=True)), tiny.make_batch()
    assert count_flops(model, append_padding(batch, ScaledClassifier)) == count_flops(model, batch)


@every_encoder
@pytest.mark.parametrize(
    "adapter",
    [peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False), peft.LoraConfig(use_dora=True), peft.LoHaConfig()],
    ids=["lora", "dora", "loha"],
)
def test_peft_models_skip_padding_with_the_same_results(family, adapter):
    model_class = tiny.get_model_class(family, "AutoModelForSequenceClassification")
    model = peft.get_peft_model(tiny.build_model(model_class), copy.deepcopy(adapter)).double()
    inputs, reference = tiny.make_inputs(model_class, RIGHT_PADDED.long(), labels=True), disable_unpadding(model)
    assert_close(collect_results(model, inputs, ""), collect_results(reference, inputs, ""), atol=1e-4, rtol=1e-4)
    assert count_flops(model, inputs) < count_flops(reference, inputs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", [row for row in tiny.ENCODERS if row.model_type != "mpnet"], ids=tiny.get_test_id)
def test_activation_checkpointing_gives_the_same_gradients(family, reentrant):
    model_class = tiny.get_model_class(family, "AutoModelForSequenceClassification")
    model, inputs = tiny.build_model(model_class).train(), tiny.make_inputs(model_class, RIGHT_PADDED.long(), True)
    reference = disable_unpadding(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(collect_results(model, inputs, ""), collect_results(reference, inputs, ""), atol=1e-4, rtol=1e-4)
    assert count_flops(model, inputs) < count_flops(reference, inputs)


@every_encoder
@pytest.mark.parametrize("skip_work", [True, False])
@pytest.mark.parametrize("chunk_tokens", [4, 1024])
def test_labeled_logits_only_returns_the_logits_of_labeled_tokens(family, skip_work, chunk_tokens, monkeypatch):
    monkeypatch.setattr(unpadding, "CHUNK_TOKENS", chunk_tokens)
    model_class = tiny.get_model_class(family, "AutoModelForMaskedLM")
    model = tiny.build_model(model_class, wiener_skip_work=skip_work)
    inputs = tiny.make_inputs(model_class, RIGHT_PADDED.long(), labels=True)
    inputs["labels"][1] = -100
    expected = disable_unpadding(model)(**inputs)
    with torch.no_grad():
        output = model(**inputs, labeled_logits_only=True)
    assert_close(output.logits, expected.logits[inputs["labels"] != -100], atol=1e-4, rtol=0)
    losses = model(**inputs, labeled_logits_only=True).loss, model(**inputs).loss
    assert_close(losses, (expected.loss,) * 2, atol=1e-4, rtol=0)
    assert_close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses), atol=1e-4, rtol=0)
    assert count_flops(model, inputs | {"labeled_logits_only": True}) < count_flops(model, inputs)


def test_labeled_logits_only_requires_masked_lm():
    with pytest.raises(ValueError, match="labeled_logits_only"):
        make_bert_model(**tiny.SIZE)(**tiny.make_batch(), labels=torch.zeros(3).long(), labeled_logits_only=True)


def test_compute_loss_override_receives_masked_lm_logits(tmp_path):
    shapes = []

    class DistillationTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
            shapes.append(output.logits.shape)
            return loss

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(5, 13, (4, 6))]
    arguments = TrainingArguments(tmp_path, max_steps=1, save_strategy="no", use_cpu=True)
    DistillationTrainer(make_model("MaskedLM", **tiny.SIZE), arguments, train_dataset=rows).train()
    assert shapes == [(4, 6, 13)]
