"""The Triton kernels against the float64 oracle: on a GPU if there is one, and otherwise in Triton's interpreter."""

import copy
import itertools
import json
import math
import os
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import oracle
import pytest
import tiny
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import BertConfig

from wiener_bert import WienerSelfAttention, WienerSimilarityMetric, convert_bert, make_bert_model, make_model
from wiener_bert.attention.fused import dispatch, operators
from wiener_bert.attention.heads import WienerHeads
from wiener_bert.attention.packing import PackedBatch
from wiener_bert.attention.paths import compute_attention
from wiener_bert.attention.positions import Phases, compute_phases
from wiener_bert.models import graphs
from wiener_bert.models.families import FAMILIES

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.usefixtures("forbid_kernel_fallback"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter computes with NumPy, which has no bfloat16.
TOLERANCES = {torch.float32: 2e-4} | ({torch.bfloat16: 2e-2, torch.float16: 1e-2} if DEVICE.type == "cuda" else {})
SHARED_MEMORY_LIMITS = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Enable the kernels on `DEVICE`, and count the calls of `run_forward` and `run_backward`."""
    launcher, counts = operators.import_launcher(), Counter()
    monkeypatch.setattr(dispatch, "_is_supported_device", lambda device: device.type == DEVICE.type)

    def count_calls(function):
        return lambda *arguments: (counts.update([function.__name__]), function(*arguments))[1]

    for name in ("run_forward", "run_backward"):
        monkeypatch.setattr(launcher, name, count_calls(getattr(launcher, name)))
    return counts


@pytest.fixture
def skip_self_test(monkeypatch):
    """Disable the kernel self-test, which is tested separately and is slow in Triton's interpreter."""
    monkeypatch.setattr(dispatch, "check_kernels", lambda *_: None)
    monkeypatch.setattr(dispatch, "_self_test_results", {})


def make_heads(head_size, head_count=2, is_converted=False):
    config = BertConfig(hidden_size=head_size * head_count, num_attention_heads=head_count, wiener_carrier=is_converted)
    metric = WienerSimilarityMetric(filter_dim=1, mode="forward", epsilon=0.7, filter_scale=1 if is_converted else 2)
    heads = WienerHeads(config, metric, gamma=0.0).eval()
    # A converted model has gains of very different magnitudes.
    query_gain, key_gain = (2**-10, 2**-22) if is_converted else (head_size**-0.5, head_size**-0.5)
    scale_gain = 4 / head_size / (query_gain * key_gain)
    for buffer, gain in zip(heads.buffers(), (query_gain, key_gain, scale_gain), strict=True):
        buffer.uniform_(0.7 * gain, 1.3 * gain)
    return heads.to(DEVICE)


def compute_oracle_attention(heads, query, key, value, is_visible, dropout_scale=1.0, positions=None):
    """Return the `(batch, queries, heads, head_size)` context from one Wiener filter per pair, in float64."""
    metric, gains = heads.similarity_function, torch.stack([*heads.buffers()]).double()
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if heads.has_qk_norm:
        gains = gains * (5 * heads.log_gains.double()).exp()
        query, key = (x / x.norm(dim=-1, keepdim=True) for x in (query, key))
    query_gain, key_gain, scale_gain = gains[..., None, None]
    source, target = query * query_gain, key * key_gain
    if heads.has_relative_positions:
        source, target = map(oracle.build_positional_signals, (source, target), (x[:, None] for x in positions))
    if heads.has_carrier:
        source = functional.pad(source, (0, 1), value=math.sqrt(metric.epsilon))
    (length,) = oracle.compute_filter_shape(source.shape[-1:], metric.filter_scale)
    distances = oracle.compute_fft_distances(source, target, length, metric.epsilon)
    logits = (-heads.scaling * scale_gain * distances).masked_fill(~is_visible, -1e300)
    return (logits.softmax(-1) * is_visible * dropout_scale @ value).transpose(1, 2)


def assert_matches_oracle(heads, shapes, is_visible, dtype=torch.float32, dropout_scale=1.0, positions=None, **options):
    """Compare the kernels with the oracle.

    `shapes` are the `(batch, length, heads)` of the queries and the keys, and `positions` their position ids.
    """
    tensors = [torch.randn(*shape, heads.head_size).to(DEVICE, dtype).transpose(1, 2) for shape in (*shapes, shapes[1])]
    output_grad = torch.randn(*shapes[0], heads.head_size).to(DEVICE, dtype)
    if positions is not None:
        options["phases"] = Phases(*(compute_phases(x, heads.head_size, dtype) for x in positions))
    results = []
    for leaves in ([x.requires_grad_() for x in tensors], [x.detach().double().requires_grad_() for x in tensors]):
        if leaves[0].dtype == dtype:
            torch.manual_seed(1)
            output = compute_attention(heads, *leaves, **options)[0]
        else:
            output = compute_oracle_attention(heads, *leaves, is_visible.to(DEVICE), dropout_scale, positions)
        results.append((output, *torch.autograd.grad(output, [*leaves, *heads.parameters()], output_grad.to(output))))
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        assert (actual - expected).norm() <= TOLERANCES[dtype] * expected.norm(), index


def pack_lengths(query_lengths, key_lengths):
    """Return the `PackedBatch`, and the mask of the pairs within one sequence."""
    offsets = (torch.tensor([0, *itertools.accumulate(x)], device=DEVICE) for x in (query_lengths, key_lengths))
    queries, keys = (torch.arange(len(x)).repeat_interleave(torch.tensor(x)) for x in (query_lengths, key_lengths))
    return PackedBatch(*offsets, max(query_lengths), max(key_lengths)), queries[:, None] == keys


@pytest.mark.usefixtures("skip_self_test")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("head_size", "is_converted"), [(7, False), (64, False), (64, True), (80, True), (128, False)])
@pytest.mark.slow(step=3)
def test_triton_matches_oracle_at_unaligned_lengths(head_size, is_converted, dtype, launches):
    packed, is_visible = pack_lengths([65, 1, 0, 18], [65, 1, 0, 18])
    heads = make_heads(head_size, is_converted=is_converted)
    assert_matches_oracle(heads, [(1, 84, 2)] * 2, is_visible, dtype, packed=packed)
    assert launches == {"run_forward": 1, "run_backward": 1}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("head_size", "has_qk_norm", "position_rows"), [(6, True, 2), (64, True, 1), (80, False, 2)])
def test_triton_matches_the_oracle_with_relative_positions(head_size, has_qk_norm, position_rows, dtype, launches):
    settings = {"wiener_qk_norm": has_qk_norm, "wiener_relative_positions": True, "wiener_metric": {"epsilon": 0.7}}
    heads = WienerHeads(BertConfig(hidden_size=2 * head_size, num_attention_heads=2, **settings), None, 0.0)
    for log_gains in heads.parameters():
        log_gains.data.normal_(0, 0.05)
    positions = [torch.randint(10**5, (position_rows, length), device=DEVICE) for length in (35, 40)]
    assert_matches_oracle(heads.to(DEVICE), [(2, 35, 2), (2, 40, 1)], torch.tensor(True), dtype, positions=positions)
    assert launches["run_backward"] >= 1


@pytest.mark.usefixtures("skip_self_test")
@pytest.mark.parametrize(("is_causal", "window"), [(True, None), (False, 5), (True, 40)])
def test_triton_applies_causal_windowed_and_key_masks_with_grouped_keys(is_causal, window, launches):
    packed, is_visible = pack_lengths([100, 20], [100, 20])
    offsets, mask = torch.arange(120)[:, None] - torch.arange(120), torch.rand(1, 1, 1, 120) < 0.8
    is_visible = is_visible & mask & (offsets.abs() < (window or 120)) & ((offsets >= 0) | (not is_causal))
    options = {"mask": mask.to(DEVICE), "packed": packed, "is_causal": is_causal, "sliding_window": window}
    assert_matches_oracle(make_heads(16, 4), [(1, 120, 4), (1, 120, 2)], is_visible, **options)
    assert launches["run_backward"] == 1


@pytest.mark.usefixtures("skip_self_test")
@pytest.mark.parametrize("query_lengths", [[1, 1, 1], [3, 0, 17]], ids=["first tokens", "labeled tokens"])
def test_triton_supports_fewer_queries_than_keys(query_lengths, launches):
    packed, is_visible = pack_lengths(query_lengths, [70, 2, 33])
    assert_matches_oracle(make_heads(16), [(1, sum(query_lengths), 2), (1, 105, 2)], is_visible, packed=packed)
    assert launches["run_backward"] == 1


@pytest.mark.usefixtures("skip_self_test")
@pytest.mark.parametrize("mask_shape", [None, (3, 1, 1, 40), (3, 1, 9, 40), (1, 1, 9, 40)], ids=str)
def test_triton_supports_padded_batches_and_fully_masked_queries(mask_shape, launches):
    is_visible, options = torch.ones(9, 40, dtype=torch.bool).tril(31), {"is_causal": True}
    if mask_shape is not None:
        is_visible = torch.rand(mask_shape) < 0.5
        is_visible[0, 0, 0] = False
        options = {"mask": is_visible.to(DEVICE)}
    assert_matches_oracle(make_heads(16), [(3, 9, 2), (3, 40, 2)], is_visible, **options)
    assert launches["run_backward"] == 1


@pytest.mark.usefixtures("skip_self_test")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_triton_dropout_is_unbiased_independent_and_the_same_in_backward(dtype):
    heads, (packed, is_visible) = make_heads(64, is_converted=True), pack_lengths([70, 58], [70, 58])
    zeros, one_hot = torch.zeros(1, 2, 128, 64).to(DEVICE, dtype), torch.eye(128).to(DEVICE, dtype).expand(1, 2, -1, -1)

    def compute_dropout_keep_mask(seed):
        """Return the mask of the pairs that dropout keeps. With one-hot values, the context equals the weights."""
        parts = []
        for value in one_hot.split(64, -1):
            torch.manual_seed(seed)
            parts.append(compute_attention(heads, zeros, zeros, value, dropout_p=0.25, packed=packed)[0])
        return torch.cat(parts, -1).transpose(1, 2) > 0

    is_kept = compute_dropout_keep_mask(1)
    assert_matches_oracle(heads, [(1, 128, 2)] * 2, is_visible, dtype, is_kept / 0.75, packed=packed, dropout_p=0.25)
    first, second = (x[0, :, :70, :70].float() for x in (is_kept, compute_dropout_keep_mask(2)))
    assert first.mean().item() == pytest.approx(0.75, abs=0.015)
    for other in (second, first.flip(0), first.roll(1, 1), first.roll(1, 2)):
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 0.05


@pytest.mark.usefixtures("skip_self_test")
@pytest.mark.parametrize(
    ("model_type", "task"),
    [("bert", "SequenceClassification"), ("roberta", "MaskedLM"), ("modernbert", "MaskedLM"), ("llama", "CausalLM")],
)
def test_triton_model_loss_and_gradients_match_oracle(model_type, task, launches):
    model_class = tiny.get_model_class(FAMILIES[model_type], f"AutoModelFor{task}")
    model = tiny.build_model(model_class).train()
    reference = tiny.build_model(model_class, wiener=False, attn_implementation="oracle").double()
    reference.load_state_dict(model.state_dict(), strict=False)
    inputs = tiny.make_inputs(model_class, tiny.make_batch(2)["attention_mask"], labels=True)
    results = []
    for each in (model.to(DEVICE), reference):
        (loss := each(**{name: x.to(each.device) for name, x in inputs.items()}).loss).backward()
        results.append(
            (
                loss,
                tiny.get_gradients(each),
            )
        )
    assert_close(*results, atol=1e-4, rtol=1e-3, check_dtype=False, check_device=False)
    assert launches == {"run_forward": 2, "run_backward": 2}


@pytest.mark.usefixtures("skip_self_test")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_triton_generates_the_tokens_of_the_original_model(cache, launches):
    original = tiny.build_model(tiny.get_model_class(FAMILIES["llama"], "AutoModelForCausalLM"), wiener=False)
    prompts = {name: x.flip(1) for name, x in tiny.make_batch(2).items()}
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    expected, model = original.generate(**prompts, **options), convert_bert(original).to(DEVICE)
    launches.clear()
    prompts = {name: x.to(DEVICE) for name, x in prompts.items()}
    assert (
        model.generate(**prompts, **options, cache_implementation=cache, disable_compile=True).tolist()
        == expected.tolist()
    )
    assert launches["run_forward"] == 6


@pytest.mark.usefixtures("skip_self_test")
@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "MaskedLM"])
def test_triton_size_buckets_change_no_loss_or_gradient(head, monkeypatch):
    monkeypatch.setattr(graphs, "MIN_TOKEN_STEP", 32)
    monkeypatch.setattr(graphs, "MIN_LENGTH_BUCKET", 4)
    model = make_model(head, **tiny.SIZE | {"num_attention_heads": 1}, **tiny.NO_NOISE).to(DEVICE)
    inputs = tiny.make_inputs(type(model), tiny.make_batch(3, 7)["attention_mask"], labels=True)
    inputs = {name: x.to(DEVICE) for name, x in inputs.items()} | {"labeled_logits_only": head == "MaskedLM"}

    def run_in_bucket(model, states, mask, packed, selection, positions):
        tensors, *max_lengths = graphs.pad_to_bucket(states, packed, selection, positions)
        assert tensors[0].shape[1] == tensors[1][-1] == 32
        output = graphs.BucketLayers(model, *max_lengths)(*tensors)
        return output[:, : states.shape[1] if selection is None else len(selection.indices)]

    losses = [model(**inputs).loss]
    model.base_model.layer_runner = run_in_bucket
    losses.append(model(**inputs).loss)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses))


class RecordedGraph(TorchDispatchMode):
    """A mock CUDA graph: it replays the recorded operators on the recorded tensors, without their Python code."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self.calls:
            for recorded, new in zip(*map(tree_leaves, (result, function(*args, **kwargs))), strict=True):
                if isinstance(new, torch.Tensor):
                    recorded.data.copy_(new)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="test_gpu.py uses real graphs")
@pytest.mark.usefixtures("skip_self_test")
def test_triton_graph_runner_accumulates_the_eager_gradients_with_mock_graphs(monkeypatch):
    def capture_graph(_, function):
        with RecordedGraph() as graph:
            return graph, function()

    monkeypatch.setattr(graphs.GraphRunner, "capture_graph", capture_graph)
    monkeypatch.setattr(graphs.GraphRunner, "_can_capture_graph", lambda _: True)
    monkeypatch.setattr(graphs, "MIN_TOKEN_STEP", 32)
    cuda = SimpleNamespace(Stream=id, graph_pool_handle=tuple, device=nullcontext)
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    model = make_bert_model(**tiny.SIZE | {"num_attention_heads": 1}, **tiny.NO_NOISE)
    reference = copy.deepcopy(model).double()
    with graphs.use_cuda_graphs(model):
        for length in (5, 9, 6):
            batch = tiny.make_batch(2, length) | {"labels": torch.tensor([0, 1])}
            for each in (model, reference):
                each(**batch).loss.backward()
            gradients = ([x.grad for x in each.parameters()] for each in (model, reference))
            assert_close(*gradients, atol=1e-4, rtol=1e-3, check_dtype=False)
            with torch.no_grad():
                assert_close(model(**batch).logits, reference(**batch).logits.float())
                for parameter in (*model.parameters(), *reference.parameters()):
                    parameter.mul_(0.9)
        assert model.bert.layer_runner.replay_count == 6
        stale_loss, _ = model(**batch).loss, model(**batch)
        with pytest.raises(RuntimeError, match="overwritten"):
            stale_loss.backward()


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.mark.usefixtures("skip_self_test")
@pytest.mark.parametrize("model_type", ["bert", "llama"])
@torch.no_grad()
def test_triton_layer_dispatches_at_most_five_more_operators_than_stock(model_type, launches):
    model_class, batch = tiny.get_model_class(FAMILIES[model_type], "AutoModel"), tiny.make_batch(2)

    def count_operators(is_wiener, layer_count):
        model = tiny.build_model(model_class, is_wiener, num_hidden_layers=layer_count).to(DEVICE)
        with OperatorCounter() as counter:
            model(**{name: x.to(DEVICE) for name, x in batch.items()})
        return counter.count

    wiener, stock = (count_operators(each, 2) - count_operators(each, 1) for each in (True, False))
    assert wiener <= stock + 5
    assert launches["run_forward"] == 3


def test_triton_operator_passes_opcheck():
    packed, _ = pack_lengths([5, 2], [5, 2])
    tensors = [torch.randn(1, 7, 2, 16, device=DEVICE).transpose(1, 2).requires_grad_() for _ in range(3)]
    options = 5, 5, 31, 1.0, False, False, 1.0, 0.0, False, 0
    inputs = operators.KernelInputs(*tensors, *make_heads(16).buffers(), *[None] * 4, *packed[:2], None, *options)
    assert set(torch.library.opcheck(torch.ops.wiener_bert.attention.default, tuple(inputs)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("fault", [None, "wrong output", "wrong gradient", "exception"])
def test_triton_self_test_runs_once_and_falls_back_with_a_warning(fault, monkeypatch, launches, caplog):
    launcher = operators.import_launcher()
    monkeypatch.setattr(dispatch, "_self_test_results", {})
    name = "run_backward" if fault == "wrong gradient" else "run_forward"
    function = getattr(launcher, name)

    def run_with_fault(*arguments):
        if fault == "exception":
            raise RuntimeError("no compiler")
        return tuple(x * (1.1 if fault else 1) for x in function(*arguments))

    monkeypatch.setattr(launcher, name, run_with_fault)
    module = WienerSelfAttention(BertConfig(hidden_size=16, num_attention_heads=1)).eval()
    states = torch.randn(1, 5, 16, dtype=torch.float64)
    expected, module = oracle.compute_attention(copy.deepcopy(module).double(), states)[0], module.to(DEVICE)
    random_state = torch.get_rng_state()
    for _ in range(2):
        assert_close(module(states.to(DEVICE).float(), output_attentions=False)[0].cpu(), expected.float())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert caplog.text.count("failed their self-test") == bool(fault)
    caplog.clear()
    assert launches["run_forward"] == {None: 3, "exception": 0}.get(fault, 1)


@pytest.mark.usefixtures("skip_self_test")
@pytest.mark.parametrize("options", [{"wiener_metric": {"mode": "reverse"}}, {"hidden_size": 260}], ids=str)
def test_triton_falls_back_to_pytorch_for_other_metrics_and_wider_heads(options, launches):
    model, batch = make_bert_model(**tiny.SIZE | options).eval().to(DEVICE), tiny.make_batch()
    assert model(**{name: x.to(DEVICE) for name, x in batch.items()}).logits.isfinite().all()
    assert not launches


@pytest.mark.usefixtures("skip_self_test")
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.slow(step=2)
def test_triton_kernel_and_unpadding_support_torch_compile(fullgraph, monkeypatch):
    model = make_bert_model(**tiny.SIZE, **tiny.NO_NOISE).to(DEVICE)
    launcher, token_counts = operators.import_launcher(), []
    run_forward = launcher.run_forward
    monkeypatch.setattr(launcher, "run_forward", lambda x: (token_counts.append(x.key.shape[2]), run_forward(x))[1])
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=fullgraph, backend="inductor" if DEVICE.type == "cuda" else "aot_eager")
    for shift in (0, 1):
        batch = {name: x.roll(shift, 1).to(DEVICE) for name, x in tiny.make_batch().items()}
        batch["labels"] = torch.tensor([0, 1, 0], device=DEVICE)
        losses = compiled(**batch).loss, model(**batch).loss
        assert_close(*losses, atol=1e-4, rtol=0)
        assert_close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses), atol=1e-4, rtol=1e-3)
    assert token_counts == [24] * 4 + [26] * 4


COMPILED_CASES = [
    "bfloat16,64,65,packed,dropout",
    "bfloat16,64,127,pair mask,grouped,dropout",
    "bfloat16,128,255,pair mask,causal,window,grouped,dropout",
    "float16,32,33,packed,key mask,single query",
    "float32,128,255,packed",
    "bfloat16,64,65,packed,coefficients,dropout",
]


@pytest.mark.parametrize("capability", SHARED_MEMORY_LIMITS)
@pytest.mark.parametrize("cases", [COMPILED_CASES[:1], pytest.param(COMPILED_CASES[1:], marks=pytest.mark.slow)])
def test_triton_kernels_compile_within_shared_memory_and_without_spills(capability, cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability), *cases]
    reports = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    for case in cases:
        assert len(reports[case]) == 5
        for kernel, usage in reports[case].items():
            assert usage["shared"] <= SHARED_MEMORY_LIMITS[capability], (case, kernel)
            assert usage["spilled_bytes"] == 0 or not case.startswith("bfloat16"), (case, kernel)
