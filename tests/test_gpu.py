"""Tests that need a CUDA device. `attention/test_triton_kernels.py` also uses one if there is one."""

import copy
import json
import warnings

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from PIL import Image
from torch.testing import assert_close
from transformers import BertConfig, BertModel, ViTConfig, ViTImageProcessor, ViTModel

from wiener_bert import (
    AnomalyDetector,
    WienerSelfAttention,
    WienerSimilarityMetric,
    convert_bert,
    make_bert_model,
    make_model,
)
from wiener_bert.anomaly.encoders import PhotoEncoder, TextEncoder
from wiener_bert.attention.fused import dispatch
from wiener_bert.models.families import ALL_FAMILIES
from wiener_bert.models.graphs import use_cuda_graphs
from wiener_bert_cli.main import main

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.usefixtures("forbid_kernel_fallback"),
]
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@pytest.fixture(params=["triton", "pytorch"])
def backend(request, monkeypatch):
    if request.param == "pytorch":
        monkeypatch.setattr(dispatch, "_is_supported_device", lambda _: False)


def move_to_gpu(batch):
    return {name: x.cuda() for name, x in batch.items()}


def make_attention(head_size=64, mode="forward"):
    metric = WienerSimilarityMetric(filter_dim=1, mode=mode, epsilon=1.0)
    return WienerSelfAttention(BertConfig(hidden_size=2 * head_size, num_attention_heads=2), metric)


def compute_loss_and_gradients(model, inputs):
    (loss := model(**inputs).loss).backward()
    return loss.detach(), {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("head_size", "mode"), [(7, "forward"), (64, "forward"), (64, "reverse")])
def test_outputs_and_gradients_match_the_cpu(dtype, head_size, mode):
    module, states = make_attention(head_size, mode).eval(), torch.randn(3, 37, 2 * head_size)
    mask = (torch.arange(37) < torch.tensor([[37], [20], [0]]))[:, None, None]

    def compute_results(device, dtype):
        inputs = states.to(device, dtype).requires_grad_()
        context = copy.deepcopy(module).to(device, dtype)(inputs, mask.to(device), output_attentions=False)[0]
        return context.cpu().double(), torch.autograd.grad(context.sum(), inputs)[0].cpu().double()

    for actual, expected in zip(compute_results("cuda", dtype), compute_results("cpu", torch.float64), strict=True):
        assert_close(actual, expected, atol=TOLERANCES[dtype] * expected.abs().max().item(), rtol=0)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_inputs_train_in_linear_memory(dtype):
    module, length = make_attention().to("cuda", dtype).train(), 32_768
    states, mask = torch.randn(1, length, 128, device="cuda", dtype=dtype), torch.arange(length).cuda() < length - 5
    torch.cuda.reset_peak_memory_stats()
    idle_memory = torch.cuda.memory_allocated()
    module(states, mask[None, None, None], output_attentions=False)[0].sum().backward()
    assert torch.cuda.max_memory_allocated() - idle_memory < length**2


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "MaskedLM"])
def test_training_step_synchronizes_once(head):
    model = make_model(head, **tiny.SIZE).cuda()
    inputs = move_to_gpu(tiny.make_inputs(type(model), labels=True))
    model(**inputs).loss.backward()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            model(**inputs).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("options", [{}, {"method": "direct"}, {"penalty_function": "gaussian", "std": 0.4}], ids=str)
def test_metric_instance_supports_cpu_and_gpu(options):
    metric, signals = WienerSimilarityMetric(**options), torch.randn(2, 3, 1, 6, 5, dtype=torch.float64)
    assert_close(metric(*signals.cuda()).cpu(), metric(*signals))


def test_conversion_on_gpu_matches_original():
    original, input_ids = BertModel(tiny.make_stock_config()).cuda().eval(), tiny.make_batch()["input_ids"].cuda()
    assert torch.cosine_similarity(original(input_ids)[0], convert_bert(original)(input_ids)[0], dim=-1).min() > 0.999


@pytest.mark.parametrize("family", ALL_FAMILIES, ids=tiny.get_test_id)
@torch.no_grad()
def test_family_outputs_match_cpu(family):
    model_class = tiny.get_model_class(family, "AutoModel")
    original, inputs = tiny.build_model(model_class, wiener=False), tiny.make_inputs(model_class)
    if not any(name.endswith(family.projections) for name, _ in original.named_modules()):
        pytest.skip("This release of Transformers has older names for the projections.")
    expected = (model := convert_bert(original))(**inputs)[0]
    assert_close(model.cuda()(**move_to_gpu(inputs))[0].cpu(), expected, atol=1e-3, rtol=0)


def test_distillation_keeps_weights_on_original_device():
    original = BertModel(tiny.make_stock_config()).to(f"cuda:{torch.cuda.device_count() - 1}")
    model = convert_bert(original, texts=["the film was good"] * 8, tokenizer=tiny.make_tokenizer(), wiener_share=0.05)
    assert {x.device for x in model.state_dict().values()} == {original.device}


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    "model_class", [each for each in tiny.list_model_classes(tiny.ENCODERS) if each.task], ids=tiny.get_test_id
)
def test_unpadded_loss_and_gradients_match_padded_cpu_reference(model_class):
    mask = torch.tensor([[1] * 9, [1] * 4 + [0] * 5, [1, 1, 0, 1, 0, 0, 1, 1, 0], [1] * 2 + [0] * 7])
    model, inputs = tiny.build_model(model_class).train(), tiny.make_inputs(model_class, mask, labels=True)
    reference = copy.deepcopy(model)
    reference.config.wiener_skip_work = False
    actual = compute_loss_and_gradients(model.cuda(), move_to_gpu(inputs))
    assert_close(actual, compute_loss_and_gradients(reference, inputs), atol=1e-3, rtol=1e-3, check_device=False)


@pytest.mark.usefixtures("backend")
@torch.no_grad()
def test_nan_does_not_propagate_to_other_rows():
    model, batch = make_bert_model(**tiny.SIZE).cuda().eval(), move_to_gpu(tiny.make_batch(4))
    embeddings = torch.randn(4, 9, 32, device="cuda")
    embeddings[1] = torch.nan
    batched = model(inputs_embeds=embeddings, attention_mask=batch["attention_mask"]).logits
    for row in (0, 2, 3):
        assert_close(batched[row], model(inputs_embeds=embeddings[None, row, : 9 - row]).logits[0], atol=1e-4, rtol=0)


@torch.no_grad()
def test_user_cuda_graph_replays_with_different_padding():
    model, batch = make_bert_model(**tiny.SIZE).cuda().eval(), move_to_gpu(tiny.make_batch())
    model(**batch, output_hidden_states=True)  # Warm-up call that compiles the kernel for a padded batch.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = model(**batch).logits
    batch["attention_mask"].copy_(batch["attention_mask"].flip(0))
    graph.replay()
    assert_close(logits, model(**batch).logits, atol=1e-4, rtol=0)


def make_random_inputs(model, row_count):
    mask = torch.arange(30) < torch.randint(2, 31, (row_count, 1))
    return move_to_gpu(tiny.make_inputs(type(model), mask.long(), labels=True))


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "MaskedLM"])
def test_graph_replays_match_eager_losses_and_accumulated_gradients(head):
    model = make_model(head, **tiny.SIZE, **tiny.NO_NOISE).cuda()
    reference, options = copy.deepcopy(model), {"labeled_logits_only": True} if head == "MaskedLM" else {}
    with use_cuda_graphs(model):
        for step in range(12):
            inputs = make_random_inputs(model, (4, 20)[step % 2]) | options
            assert_close(*(compute_loss_and_gradients(x, inputs) for x in (model, reference)), atol=1e-3, rtol=1e-3)
            with torch.no_grad():
                assert_close(model(**inputs).loss, reference(**inputs).loss, atol=1e-4, rtol=0)
                for parameter in (*model.parameters(), *reference.parameters()):
                    parameter.mul_(0.95)
        runner = model.base_model.layer_runner
        assert 1 < sum(captured is not None for captured in runner.buckets.values()) < runner.replay_count / 3
    assert model.base_model.layer_runner is None


def test_graph_replays_draw_new_dropout_masks_and_reject_stale_backward_pass():
    model = make_bert_model(**tiny.SIZE).cuda()
    model.bert.embeddings.dropout.p = model.dropout.p = 0.0
    inputs = make_random_inputs(model, 4)
    with use_cuda_graphs(model), torch.autocast("cuda", torch.bfloat16):
        losses = [compute_loss_and_gradients(model, inputs)[0].item() for _ in range(4)]
        stale_loss, _ = model(**inputs).loss, model(**inputs)
        with pytest.raises(RuntimeError, match="overwritten"):
            stale_loss.backward()
    assert len(set(losses)) == 4


def test_input_above_max_length_raises_before_kernel_launch():
    with pytest.raises(ValueError, match="up to 40 tokens"):
        make_bert_model(**tiny.SIZE).cuda()(**move_to_gpu(tiny.make_batch(length=41)))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float16 autocast", "bfloat16 autocast", "tf32"])
def test_converted_model_matches_original_in_low_precision(precision, request):
    original, batch = BertModel(tiny.make_stock_config()).cuda().eval(), move_to_gpu(tiny.make_batch())
    model, expected = convert_bert(original), original(**batch)[0]
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    dtype = torch.bfloat16 if precision.startswith("b") else torch.float16
    with torch.autocast("cuda", dtype, enabled="autocast" in precision):
        actual = (model.to(dtype) if precision.endswith("16") else model)(**batch)[0]
    assert torch.cosine_similarity(actual.float(), expected, dim=-1).min() > 0.995
    actual.float().sin().sum().backward()
    assert all(x.grad.isfinite().all() for x in model.encoder.parameters())


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("family", [each for each in ALL_FAMILIES if each.kind == "decoder"], ids=tiny.get_test_id)
def test_generated_tokens_match_cpu(family):
    model, prompts = tiny.build_model(tiny.get_model_class(family, "AutoModelForCausalLM")), tiny.make_batch()
    prompts, options = {name: x.flip(1) for name, x in prompts.items()}, {"max_new_tokens": 8, "do_sample": False}
    expected = model.generate(**prompts, **options)
    assert model.cuda().generate(**move_to_gpu(prompts), **options).tolist() == expected.tolist()


@pytest.mark.parametrize("precision", [[], ["--bf16", "false"], ["--fp16"]], ids=["default", "float32", "float16"])
@pytest.mark.parametrize("graphs", [[], ["--cuda-graphs"]], ids=["eager", "graphs"])
@pytest.mark.parametrize("task", ["classification", "masked-lm"])
def test_gpu_trained_model_has_same_metrics_on_cpu(task, precision, graphs, tmp_path, capsys):
    vocabulary, data, model = (str(tmp_path / name) for name in ("vocabulary", "rows.csv", "model"))
    tiny.make_tokenizer().save_pretrained(vocabulary)
    pd.DataFrame({"text": ["the film was good", "bad plot"] * 64, "label": ["pos", "neg"] * 64}).to_csv(data)
    flags = ["--task", task, "--tokenizer", vocabulary, "--model-config", json.dumps(tiny.SIZE), *precision, *graphs]
    assert (
        main(["train", data, "--output", model, *flags, "--learning_rate=1e-2", "--save_strategy=no", "--traceback"])
        == 0
    )
    scores = []
    for device in ("cuda", "cpu"):
        capsys.readouterr()
        assert main(["evaluate", model, data, "--device", device, *graphs]) == 0
        scores.append(json.loads(capsys.readouterr().out))
    assert scores[0]["accuracy"] == 1
    assert scores[0]["loss"] == pytest.approx(scores[1]["loss"], abs=1e-4)


def test_detector_fit_on_gpu_is_reproducible_and_restores_rng_state(tmp_path):
    rows, random_state = np.random.default_rng(0).normal(size=(200, 4)), torch.cuda.get_rng_state()
    rows[7] = 20
    torch.cuda.reset_peak_memory_stats()
    idle_memory = torch.cuda.memory_allocated()
    detector = AnomalyDetector().fit(rows)
    assert torch.cuda.max_memory_allocated() > idle_memory
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    assert detector.decision_scores_.argmax() == 7
    np.testing.assert_allclose(AnomalyDetector().fit(rows).decision_scores_, detector.decision_scores_, atol=1e-2)
    detector.save_pretrained(tmp_path)
    scores = AnomalyDetector.from_pretrained(tmp_path).decision_function(rows)
    np.testing.assert_array_equal(scores[:3], detector.decision_function(rows[:3]))


def test_detector_finds_anomalous_image_on_gpu():
    images = np.random.default_rng(0).random((200, 1, 8)).repeat(8, 1)
    images[7] = images[7].T
    assert AnomalyDetector(image_shape=(8, 8)).fit(images).decision_scores_.argmax() == 7


def test_detector_encoders_run_on_gpu(tmp_path):
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path / "text")
    tiny.make_tokenizer().save_pretrained(tmp_path / "text")
    ViTModel(ViTConfig(hidden_size=24, num_hidden_layers=1, image_size=32, patch_size=8)).save_pretrained(
        tmp_path / "image"
    )
    ViTImageProcessor().save_pretrained(tmp_path / "image")
    cases = [
        (TextEncoder.from_name(tmp_path / "text"), "good film"),
        (PhotoEncoder.from_name(tmp_path / "image"), Image.effect_noise((40, 40), 50).convert("RGB")),
    ]
    for encoder, item in cases:
        (embedding,) = encoder.embed_inputs([item])
        assert encoder.model.device.type == "cuda"
        encoder.model.cpu()
        assert_close(embedding, encoder.embed_inputs([item])[0], atol=1e-3, rtol=0)
