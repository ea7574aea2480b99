"""Tests parametrized over `ALL_FAMILIES` and their task heads."""

import copy
import os
import pickle

import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoConfig, Trainer, TrainingArguments

import wiener_bert
from wiener_bert import convert_bert, make_model
from wiener_bert.models.families import ALL_FAMILIES
from wiener_bert.models.registry import get_stock_class_names

parametrize_families = pytest.mark.parametrize("family", ALL_FAMILIES, ids=tiny.get_test_id)
parametrize_model_classes = pytest.mark.parametrize("model_class", tiny.list_model_classes(), ids=tiny.get_test_id)


def select_non_padding_tokens(x, inputs):
    return x[inputs["attention_mask"] == 1] if "attention_mask" in inputs else x


@pytest.mark.parametrize(
    "family", [family for family in ALL_FAMILIES if family.model_type != "mpnet"], ids=tiny.get_test_id
)
def test_outputs_and_gradients_match_reference(family):
    model_class = tiny.get_model_class(family, "AutoModel")
    wiener_model, reference_model = (
        tiny.build_model(model_class).double(),
        tiny.build_model(model_class, False, attn_implementation="oracle").double(),
    )
    reference_model.load_state_dict(wiener_model.state_dict(), strict=False)
    inputs = {name: x.double() if x.is_floating_point() else x for name, x in tiny.make_inputs(model_class).items()}
    results = []
    for model in (wiener_model, reference_model):
        hidden_states = select_non_padding_tokens(model(**inputs)[0], inputs)
        hidden_states.sin().sum().backward()
        results.append((hidden_states, tiny.get_gradients(model)))
    # Rotary embeddings and Llama's RMSNorm are computed in float32 regardless of the model's dtype.
    tolerance = 1e-4 if family.positions == "rotary" else 1e-7
    assert_close(*results, atol=tolerance, rtol=tolerance)


@parametrize_model_classes
def test_model_class_converts_backpropagates_saves_and_reloads(model_class, tmp_path):
    original, inputs = tiny.build_model(model_class, wiener=False), tiny.make_inputs(model_class, labels=True)
    model = convert_bert(original)
    assert type(model) is model_class is getattr(wiener_bert, model_class.__name__)
    assert_close(dict(model.named_parameters()), dict(original.named_parameters()), rtol=0, atol=0)
    original_output, converted_output = original(**inputs)[0], model(**inputs)[0]
    if model_class.task:
        assert_close(converted_output, original_output, rtol=0.01, atol=0)
        converted_output.backward()
        assert all(x.grad.isfinite().all() for x in model.parameters() if x.grad is not None)
    elif isinstance(original_output, tuple):
        assert_close(converted_output, original_output, rtol=0, atol=0.05)
    else:
        assert (
            select_non_padding_tokens(torch.cosine_similarity(original_output, converted_output, dim=-1), inputs).min()
            > 0.999
        )

    model.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.py"))) == 1
    auto_class_names = [
        name
        for name, class_path in model.config.auto_classes.items()
        if class_path.endswith(f".{model_class.__name__}")
    ]
    for loader in [getattr(transformers, name) for name in auto_class_names if name != "AutoBackbone"] or [model_class]:
        loaded = loader.from_pretrained(tmp_path)
        assert type(loaded) is model_class
        assert_close(loaded(**inputs)[0], converted_output)
    for config in (None, AutoConfig.from_pretrained(tmp_path)):
        with pytest.raises((KeyError, ValueError), match=r"Wiener ?B"):
            model_class.stock_class.from_pretrained(tmp_path, config=config, attn_implementation="eager")


@parametrize_families
def test_from_config_uses_stock_initialization_and_stock_checkpoint_is_rejected(family, tmp_path):
    model_class = tiny.get_model_class(family, "AutoModel")
    model = transformers.AutoModel.from_config(tiny.make_family_config(family, wiener=True))
    stock_model = tiny.build_model(model_class, wiener=False)
    assert type(model) is model_class
    for name, weight in stock_model.named_parameters():
        if weight.numel() > 256:
            assert model.get_parameter(name).std().item() == pytest.approx(weight.std().item(), rel=0.25), name
    stock_model.save_pretrained(tmp_path)
    for config in (None, model.config):
        with pytest.raises(ValueError, match="convert_bert"):
            model_class.from_pretrained(tmp_path, config=config)


@parametrize_families
def test_converted_model_supports_output_attentions_copying_and_bfloat16(family):
    model_class = tiny.get_model_class(family, "AutoModel")
    original, inputs = tiny.build_model(model_class, False, attn_implementation="eager"), tiny.make_inputs(model_class)
    model = pickle.loads(pickle.dumps(convert_bert(original)))
    original_attentions, converted_attentions = (
        variant(**inputs, output_attentions=True).attentions for variant in (original, model)
    )
    assert len(converted_attentions) == 2
    assert_close(
        *(
            select_non_padding_tokens(probs[0].transpose(1, 2), inputs)
            for probs in (converted_attentions, original_attentions)
        ),
        atol=0.01,
        rtol=0,
    )
    model.config.output_attentions = True
    assert_close(copy.deepcopy(model)(**inputs).attentions, converted_attentions)
    model.config.output_attentions = False

    expected = original(**inputs)[0]
    for bfloat16_model in (convert_bert(original.bfloat16()), model.bfloat16()):
        hidden_states = bfloat16_model(**inputs)[0]
        assert hidden_states.dtype == torch.bfloat16
        assert (
            select_non_padding_tokens(torch.cosine_similarity(hidden_states.float(), expected, dim=-1), inputs).mean()
            > 0.995
        )


def test_checkpoints_load_and_resave_without_package_installed(tmp_path):
    for family in ALL_FAMILIES:
        auto_class_name = (
            "AutoModelForImageClassification" if family.kind == "vision" else "AutoModelForSequenceClassification"
        )
        model_class = tiny.get_model_class(family, auto_class_name)
        model, inputs = convert_bert(tiny.build_model(model_class, wiener=False)), tiny.make_inputs(model_class)
        model.save_pretrained(tmp_path / "models" / family.prefix)
        torch.save((auto_class_name, inputs, model(**inputs).logits), tmp_path / f"{family.prefix}.pt")
    code = """
        import pathlib, sys
        sys.modules["wiener_bert"] = None
        import torch, transformers
        loaded = []
        for directory in pathlib.Path(sys.argv[1], "models").iterdir():
            auto_class_name, inputs, expected = torch.load(f"{sys.argv[1]}/{directory.name}.pt")
            load_model = getattr(transformers, auto_class_name).from_pretrained
            model = load_model(directory, trust_remote_code=True)
            model.save_pretrained(resaved := pathlib.Path(sys.argv[1], "resaved", directory.name))
            assert next(resaved.glob("*.py")).read_text() == next(directory.glob("*.py")).read_text()
            torch.testing.assert_close(load_model(resaved, trust_remote_code=True)(**inputs).logits, expected)
            loaded.append((model, inputs, expected))
        for model, inputs, expected in loaded:  # Importing a bundle must not break previously loaded models.
            torch.testing.assert_close(model(**inputs).logits, expected)
            print(type(model).__name__)
    """
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    class_names = tiny.run_in_subprocess(code, tmp_path, env=environment).split()
    assert len({name for name in class_names if name.startswith("Wiener")}) == len(ALL_FAMILIES)


def compute_weight_update(model, inputs, batch_size, output_directory):
    """Return the flattened weight update of one SGD step on `inputs`, accumulated over batches of `batch_size`."""
    rows = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    batch_options = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": len(rows) // batch_size}
    training_options = {
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    trainer = Trainer(
        copy.deepcopy(model),
        TrainingArguments(output_directory, max_steps=1, use_cpu=True, **batch_options, **training_options),
        train_dataset=rows,
    )
    trainer.train()
    return torch.cat(
        [
            (updated - initial).flatten()
            for updated, initial in zip(trainer.model.parameters(), model.parameters(), strict=True)
        ]
    )


# Pre-training losses sum a per-token mean and a per-example mean, so one `num_items_in_batch` cannot normalize both.
@pytest.mark.parametrize(
    "model_class",
    [model_class for model_class in tiny.list_model_classes() if model_class.task not in ("", "PreTraining", "Other")],
    ids=tiny.get_test_id,
)
@pytest.mark.slow(step=3)
def test_gradient_accumulation_matches_full_batch(model_class, tmp_path):
    model, inputs = tiny.build_model(model_class), tiny.make_inputs(model_class, labels=True)
    if model_class.task in ("MaskedLM", "TokenClassification"):
        inputs["labels"][1] = -100
    full_batch_update, accumulated_update = (
        compute_weight_update(model, inputs, batch_size, tmp_path)
        for batch_size in (len(next(iter(inputs.values()))), 1)
    )
    assert 0 <= (full_batch_update - accumulated_update).norm() < 1e-3 * full_batch_update.norm()


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "MaskedLM"])
def test_baseline_has_same_initialization_and_supports_gradient_accumulation(head, tmp_path):
    def build_seeded_model(attention_class):
        torch.manual_seed(3)
        return make_model(head, attention_class, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **tiny.SIZE)

    model, baseline = build_seeded_model(wiener_bert.WienerSelfAttention), build_seeded_model(None)
    assert all(torch.equal(x, model.get_parameter(name)) for name, x in baseline.named_parameters())
    inputs = tiny.make_inputs(type(model), labels=True)
    assert_close(
        compute_weight_update(baseline, inputs, 4, tmp_path), compute_weight_update(baseline, inputs, 1, tmp_path)
    )


@pytest.mark.parametrize(
    "family",
    [family for family in ALL_FAMILIES if "AutoModelForCausalLM" in get_stock_class_names(family)],
    ids=tiny.get_test_id,
)
@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("is_converted", [False, True])
def test_cached_generation_matches_uncached(family, num_beams, is_converted):
    model_class = tiny.get_model_class(family, "AutoModelForCausalLM")
    model = (
        convert_bert(tiny.build_model(model_class, wiener=False)) if is_converted else tiny.build_model(model_class)
    ).double()
    inputs = tiny.make_inputs(model_class, tiny.make_batch(4)["attention_mask"].flip(1))
    options = {"num_beams": num_beams, "max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    expected = model.generate(**inputs, **options, use_cache=False)
    cached_output = model.generate(**inputs, **options, return_dict_in_generate=True)
    assert torch.equal(cached_output.sequences, expected)
    if family.kind == "decoder":
        assert cached_output[-1].layers[0].keys.shape[-1] > model.get_wiener_heads()[0].head_size
        unbatched_sequences = model.generate(inputs["input_ids"][3:, 3:], **options)
        assert torch.equal(unbatched_sequences[0], expected[3, 3:])
        assert torch.equal(model.generate(**inputs, **options, cache_implementation="static"), expected)


def test_label_smoothing_shifts_causal_lm_labels(tmp_path):
    model_class = tiny.get_model_class(ALL_FAMILIES[-1], "AutoModelForCausalLM")
    model, inputs = tiny.build_model(model_class), tiny.make_inputs(model_class, labels=True)
    trainer = Trainer(model, TrainingArguments(tmp_path, label_smoothing_factor=1e-6, use_cpu=True))
    assert_close(trainer.compute_loss(model, dict(inputs)), model(**inputs).loss)


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES, ids=tiny.get_test_id)
def test_increasing_max_position_embeddings_preserves_logits(family, tmp_path):
    model_class = tiny.get_model_class(family, "AutoModelForSequenceClassification")
    tiny.build_model(model_class, wiener=False, num_labels=3).save_pretrained(tmp_path)
    original, extended = (
        wiener_bert.make_bert_model(pretrained=tmp_path, **overrides)
        for overrides in ({}, {"max_position_embeddings": 100})
    )
    inputs, long_input_ids = tiny.make_inputs(model_class), torch.randint(5, 13, (1, 98))
    assert_close(extended(**inputs).logits, original(**inputs).logits, atol=1e-3, rtol=0)
    extended.save_pretrained(tmp_path / "long")
    assert model_class.from_pretrained(tmp_path / "long")(long_input_ids).logits.shape == (1, 3)
    if family.kind == "encoder" and family.positions != "rotary":
        with pytest.raises(ValueError, match="max_position_embeddings"):
            original(long_input_ids)


def test_to_dict_and_state_dict_do_not_mutate_registries_or_write_files(tmp_path):
    code = """
        import copy, pathlib, sys, warnings
        import peft, transformers, wiener_bert

        def snapshot_registries():
            peft_mappings = {name: x for name, x in vars(peft.utils.constants).items() if name.endswith("MAPPING")}
            return copy.deepcopy(peft_mappings), len(transformers.MODEL_MAPPING)

        expected = snapshot_registries()
        wiener_bert.WienerLlamaConfig().to_dict()
        warnings.simplefilter("ignore")
        peft.get_peft_model(wiener_bert.make_bert_model(vocab_size=9), peft.LoraConfig()).state_dict()
        print(
            snapshot_registries() == expected,
            [file for file in pathlib.Path(sys.argv[1]).rglob("*") if file.is_file()],
        )
    """
    assert tiny.run_in_subprocess(code, tmp_path, env=os.environ | {"HF_HOME": str(tmp_path)}) == "True []\n"


@parametrize_families
def test_push_to_hub_round_trip_preserves_outputs(family, hub):
    model_class = tiny.get_model_class(family, "AutoModel")
    model, inputs = convert_bert(tiny.build_model(model_class, wiener=False)), tiny.make_inputs(model_class)
    model.push_to_hub("me/model")
    assert_close(transformers.AutoModel.from_pretrained("me/model")(**inputs)[0], model(**inputs)[0])


def test_converted_decoder_supports_bidirectional_attention():
    model_class = tiny.get_model_class(ALL_FAMILIES[-1], "AutoModel")
    original, ids = tiny.build_model(model_class, wiener=False, is_causal=False), torch.randint(5, 13, (1, 9))
    assert_close(convert_bert(original)(ids)[0], original(ids)[0], atol=0.05, rtol=0)


def test_custom_head_preserves_converted_encoder_and_mean_loss_reduction(tmp_path):
    class Tagger(wiener_bert.WienerBertPreTrainedModel):
        def __init__(self, encoder):
            super().__init__(encoder.config)
            self.bert, self.classifier = encoder, torch.nn.Linear(32, 2)
            self.post_init()

    class CustomTokenClassifier(wiener_bert.WienerBertForTokenClassification):
        def forward(self, input_ids, labels):
            return super().forward(input_ids, labels=labels)

    encoder, ids = convert_bert(transformers.BertModel(tiny.make_stock_config())).eval(), torch.randint(5, 13, (4, 9))
    expected = encoder(ids)[0]
    assert_close(Tagger(encoder).bert(ids)[0], expected)
    model, inputs = (
        CustomTokenClassifier(tiny.make_family_config(ALL_FAMILIES[0], wiener=True)),
        {"input_ids": ids, "labels": ids % 2},
    )
    assert_close(compute_weight_update(model, inputs, 4, tmp_path), compute_weight_update(model, inputs, 1, tmp_path))
