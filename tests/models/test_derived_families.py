"""Tests of representative derived families. `benchmark_families.py` covers every model type."""

import functools

import peft
import pytest
import tiny
import torch
import transformers
from tiny_models import build_tiny_model
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, Trainer, TrainingArguments
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import wiener_bert
from wiener_bert import convert_bert, make_bert_model, register_family, revert_model
from wiener_bert.conversion.calibration import run_model
from wiener_bert.conversion.probes import compute_min_cosine, find_probes

pytestmark = pytest.mark.filterwarnings("ignore:This model has no `name_or_path`")

SMALL_VOCABULARY = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER_TYPES = ["qwen3", "mistral", "gemma2", "gpt_oss", "gpt_neox", "opt", "deepseek_v3"]
TEXT_TYPES = [*DECODER_TYPES, "t5", "bart"]


@functools.cache
def build_model_pair(model_type):
    torch.manual_seed(0)
    changes = SMALL_VOCABULARY | {"decoder_start_token_id": 0} if model_type in TEXT_TYPES else {}
    # A low `attn_logit_softcapping` makes the soft cap affect the outputs.
    original = build_tiny_model(
        model_type, **changes | ({"attn_logit_softcapping": 0.1} if model_type == "gemma2" else {})
    )
    original.set_attn_implementation("eager")
    return original, convert_bert(original)


@pytest.mark.parametrize("model_type", [*TEXT_TYPES, "albert", "clip", "deit", "wav2vec2", "llava"])
def test_converted_model_reloads_and_reverts_exactly(model_type, tmp_path):
    original, converted = build_model_pair(model_type)
    converted.save_pretrained(tmp_path)
    auto = next(auto for auto, name in converted.config.auto_classes.items() if name.endswith(type(converted).__name__))
    loaded = getattr(transformers, auto).from_pretrained(tmp_path)
    assert type(loaded) is type(converted)
    for path, batch in find_probes(original):
        assert compute_min_cosine([run_model(x.get_submodule(path), batch) for x in (original, loaded)]) > 0.9999
    stock = revert_model(loaded)
    assert type(stock) is type(original)
    assert_close(stock.state_dict(), original.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="use the WienerBert or Auto classes"):
        type(original).from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    with pytest.raises(RuntimeError):
        type(original).from_pretrained(tmp_path, attn_implementation="eager")


@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_attention_weights_and_gradients_match_the_original(model_type):
    inputs = tiny.make_batch(3, 24)
    results = []
    for model in build_model_pair(model_type):
        output = model(**inputs, labels=inputs["input_ids"], output_attentions=True)
        weights = [x[0] for name, layers in output.items() if name.endswith("attentions") for x in layers]
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        gradients = torch.autograd.grad(loss, [*model.parameters()], allow_unused=True, materialize_grads=True)
        results.append((weights, torch.cat([x.flatten() for x in gradients])))
    assert results[0][0]
    assert_close(results[1][0], results[0][0], atol=0.02, rtol=0)
    assert (results[1][1] - results[0][1]).norm() < 0.03 * results[0][1].norm()


@pytest.mark.parametrize("model_type", TEXT_TYPES)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_generation_matches_the_original_beyond_the_sliding_window(model_type, options):
    prompts = {name: x.flip(1) for name, x in tiny.make_batch(2, 15).items()}
    options = options | {
        "max_new_tokens": 5,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected, actual = (
        model.generate(**prompts, **options, disable_compile=True) for model in build_model_pair(model_type)
    )
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits, atol=0.05, rtol=0.02)


def test_cache_stores_features_only_if_model_forwards_keys_unchanged():
    assert [build_model_pair(name)[1].config.wiener_cache_features for name in ("t5", "qwen3")] == [True, True]
    ids = tiny.make_batch()["input_ids"]
    cache = build_model_pair("t5")[1](ids, decoder_input_ids=ids).past_key_values
    assert cache.cross_attention_cache.layers[0].keys.shape[-1] == 16 + 9


def test_new_process_loads_with_the_package_and_with_remote_code(tmp_path):
    (model := build_model_pair("t5")[1]).save_pretrained(tmp_path)
    ids = torch.tensor([[5, 6, 7]])
    code = """
        import sys, torch, transformers
        ids = torch.tensor([[5, 6, 7]])
        for is_remote in (True, False):
            is_remote or __import__("wiener_bert")
            model = transformers.AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1], trust_remote_code=is_remote)
            assert type(model).__module__.startswith("transformers_modules") == is_remote
            print(model(ids, decoder_input_ids=ids).logits.square().sum().item())
    """
    printed = tiny.run_in_subprocess(
        f"import os; os.environ['HF_HOME'] = {str(tmp_path / 'home')!r}\nif True:{code}", tmp_path
    )
    expected = model(ids, decoder_input_ids=ids).logits.square().sum().item()
    assert list(map(float, printed.split())) == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize("model_type", ["qwen3", "t5"])
def test_trainer_fine_tunes_a_lora_adapter_with_gradient_checkpointing(model_type, tmp_path):
    original = build_tiny_model(model_type, **SMALL_VOCABULARY, decoder_start_token_id=0)
    original.gradient_checkpointing_enable()
    converted = convert_bert(original)
    assert converted.is_gradient_checkpointing
    converted.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(type(converted).from_pretrained(tmp_path / "base"), peft.LoraConfig(r=2))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(5, 50, (4, 6))]
    options = {"max_steps": 2, "learning_rate": 0.1, "gradient_checkpointing": True, "per_device_train_batch_size": 2}
    Trainer(
        model,
        TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", label_names=["labels"], **options),
        train_dataset=rows,
    ).train()
    with pytest.raises(ValueError, match="merge_and_unload"):
        revert_model(model)
    batch = {name: x[None] for name, x in rows[0].items()}
    expected = model.eval()(**batch).logits
    assert not torch.allclose(expected, converted(**batch).logits, atol=1e-3)
    assert_close(revert_model(model.merge_and_unload())(**batch).logits, expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("model_type", ["qwen3", "t5"])
def test_original_model_loads_as_trl_reference_model(model_type, tmp_path):
    (original := build_model_pair(model_type)[0]).save_pretrained(tmp_path)
    config, inputs = convert_bert(type(original).from_pretrained(tmp_path)).config, tiny.make_batch()
    reference = type(original).from_pretrained(config._name_or_path, attn_implementation=config._attn_implementation)
    assert_close(
        *(model(**inputs, labels=inputs["input_ids"]).logits for model in (reference, original)), atol=1e-4, rtol=0
    )
    with pytest.raises(ValueError, match="use the WienerBert or Auto classes"):
        type(original)(config)


def test_bert_encoder_decoder_is_converted(tmp_path):
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*(tiny.make_stock_config() for _ in "ed"))
    original, ids = transformers.EncoderDecoderModel(config).eval(), tiny.make_batch()["input_ids"]
    convert_bert(original).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    assert len(loaded.get_wiener_heads()) == 6
    assert_close(*(model(ids, decoder_input_ids=ids).logits for model in (loaded, original)), atol=0.03, rtol=0)


def test_submodel_cannot_be_saved_or_loaded_as_stock_model(tmp_path):
    converted = build_model_pair("clip")[1]
    with pytest.raises(ValueError, match="Save the whole model"):
        converted.text_model.save_pretrained(tmp_path)
    converted.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="use the WienerBert or Auto classes"):
        transformers.CLIPTextModel.from_pretrained(tmp_path)


def test_rotary_family_from_scratch_depends_on_offsets_only():
    config = wiener_bert.WienerQwen2Config(**tiny.SIZE, num_key_value_heads=1)
    model, ids = AutoModel.from_config(config).eval(), torch.randint(5, 13, (1, 8))
    assert config.wiener_relative_positions
    assert_close(model(ids, position_ids=torch.arange(30, 38)[None])[0], model(ids)[0], atol=1e-4, rtol=0)
    assert not wiener_bert.WienerGPTNeoXConfig().wiener_relative_positions
    with pytest.raises(ValueError, match="not supported for the model type 'gpt_neox'"):
        wiener_bert.WienerGPTNeoXConfig(wiener_relative_positions=True)


@pytest.mark.parametrize("model_type", ["albert", "qwen3", "bart"])
def test_make_bert_model_adds_a_classifier(model_type, tmp_path):
    build_model_pair(model_type)[0].save_pretrained(tmp_path)
    model = make_bert_model(pretrained=tmp_path, num_labels=3)
    assert model(torch.tensor([[1, 7, 8, 2]])).logits.shape == (1, 3)
    assert model.get_wiener_heads()


def test_unsupported_model_error_names_cause():
    with pytest.raises(ValueError, match="passes `indices`"):
        convert_bert(build_tiny_model("deepseek_v32", **SMALL_VOCABULARY))
    original = build_tiny_model("opt", **SMALL_VOCABULARY)
    original.model.decoder.layers[0].fc2.register_forward_hook(lambda _, __, output: -20 * output)
    with pytest.raises(ValueError, match=r"disagrees with it: their outputs have a cosine of -?0\.\d+"):
        convert_bert(original)


class SeriesConfig(PreTrainedConfig):
    model_type = "test-series"


class SeriesAttention(nn.Module):
    is_causal = False

    def __init__(self, config):
        super().__init__()
        self.config, self.projection = config, nn.Linear(3, 3 * 2 * 8)

    def forward(self, series):
        query, key, value = self.projection(series).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation](self, query, key, value, None, scaling=9.0)[0]


class SeriesModel(PreTrainedModel):
    config_class, _supports_sdpa = SeriesConfig, True

    def __init__(self, config):
        super().__init__(config)
        self.attention = SeriesAttention(config)
        self.post_init()

    def forward(self, series):
        return self.attention(series).flatten(2)


def test_register_family_supports_a_custom_architecture(tmp_path):
    original, series = SeriesModel(SeriesConfig()), 10 * torch.randn(2, 5, 3)
    with pytest.raises(ValueError, match="call `register_family`"):
        convert_bert(original)
    register_family(SeriesModel, make_inputs=lambda _: {"series": series.flip(2)}, get_head_shape=lambda _: (2, 8))
    convert_bert(original).save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert len(loaded.get_wiener_heads()) == 1
    assert_close(loaded(series), original(series), atol=0.03, rtol=0)
    assert_close(revert_model(loaded)(series), original(series))
