import copy
from types import SimpleNamespace

import oracle
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BertConfig, DynamicCache
from transformers.models.bert.modeling_bert import BertSelfAttention

from wiener_bert import WienerSelfAttention, WienerSimilarityMetric
from wiener_bert.attention import heads, kernels
from wiener_bert.attention import tiled as tiled_attention
from wiener_bert.attention.paths import compute_attention

NUM_HEADS, SEQUENCE_LENGTH = 2, 5
KEY_MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 0, 0]], dtype=torch.bool)


def make_attention(head_size=4, dtype=torch.float64, similarity=None, dropout=0.0, gamma=0.0, **options):
    config = BertConfig(
        hidden_size=NUM_HEADS * head_size, num_attention_heads=NUM_HEADS, attention_probs_dropout_prob=dropout
    )
    metric = similarity or WienerSimilarityMetric(**{"filter_dim": 1, "mode": "forward", "epsilon": 1.0} | options)
    module = WienerSelfAttention(config, metric, gamma).to(dtype).eval()
    for gain in module.buffers():
        gain.uniform_(0.5, 1.5)
    return module


def make_hidden_states(head_size=4, dtype=torch.float64, length=SEQUENCE_LENGTH):
    return torch.randn(2, length, NUM_HEADS * head_size, dtype=dtype, requires_grad=True)


def compute_context_and_gradients(context, module, inputs):
    grad_output = torch.linspace(-1, 1, context.numel()).sin().view(context.shape).to(context)
    return context, *torch.autograd.grad(context, [inputs, *module.parameters()], grad_output)


@pytest.fixture(params=["dense", "default", "tiled"])
def run_attention(request, monkeypatch):
    """Run attention on each code path: dense (`output_attentions=True`), default, and tiled (as for large inputs)."""
    if request.param == "tiled":
        for name in ("MAX_SAVED_PAIRS", "TILE_PAIRS", "CPU_CACHE_ELEMENTS", "BLOCK_PAIRS"):
            monkeypatch.setattr(kernels, name, 1)
        monkeypatch.setattr(heads, "RECOMPUTE_MIN_ELEMENTS", 1)
        monkeypatch.setattr(kernels, "BLOCK_MIN_QUERIES", 2)
        for name, value in {"SINGLE_HEAD_PAIRS": 1, "TILE_PAIRS": 1, "TILE_MIN_QUERIES": 2}.items():
            monkeypatch.setattr(tiled_attention, name, value)
    return lambda module, *args, **kwargs: module(*args, output_attentions=request.param == "dense", **kwargs)[0]


@pytest.mark.parametrize("head_size", [1, 2, 7, 64])
@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_outputs_and_gradients_match_reference(run_attention, head_size, mode, dtype, tolerance):
    module, x = make_attention(head_size, dtype, mode=mode), make_hidden_states(head_size, dtype)
    reference_module, reference_x = copy.deepcopy(module).double(), x.detach().double().requires_grad_()
    expected_context = oracle.compute_attention(reference_module, reference_x, KEY_MASK[:, None, None], mode=mode)[0]
    actual_tensors = compute_context_and_gradients(run_attention(module, x, KEY_MASK), module, x)
    for actual, expected in zip(
        actual_tensors, compute_context_and_gradients(expected_context, reference_module, reference_x), strict=True
    ):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max().clamp_min(1)


@pytest.mark.parametrize("options", oracle.OPTIONS, ids=oracle.get_test_id)
def test_metric_options_match_reference_and_pass_gradcheck(run_attention, options):
    module, x = make_attention(**options), make_hidden_states()
    with torch.no_grad():
        expected = oracle.compute_attention(module, x, KEY_MASK[:, None, None], **options)[0]
    assert_close(run_attention(module, x, KEY_MASK), expected, rtol=1e-9, atol=1e-9)
    assert torch.autograd.gradcheck(lambda x: run_attention(module, x, KEY_MASK), x, fast_mode=True)


def test_full_size_float32_error_is_comparable_to_stock_attention():
    config = BertConfig(hidden_size=256, num_attention_heads=4, attn_implementation="sdpa")
    x, key_mask = torch.randn(2, 800, 256), (torch.arange(800) < torch.tensor([[800], [333]]))[:, None, None]

    def compute_max_relative_error(module, **reference_kwargs):
        """Return the maximum relative L2 error of float32 against float64, over the context and nonzero gradients."""
        results = []
        for dtype, forward_kwargs in ((torch.float32, {"output_attentions": False}), (torch.float64, reference_kwargs)):
            module_copy, inputs = copy.deepcopy(module).to(dtype).eval(), x.to(dtype).requires_grad_()
            results.append(
                compute_context_and_gradients(module_copy(inputs, key_mask, **forward_kwargs)[0], module_copy, inputs)
            )
        return max(
            (actual - expected).norm() / expected.norm()
            for actual, expected in zip(*results, strict=True)
            if expected.norm() > 1e-9
        )

    # A Wiener logit accumulates twice as many products as a dot product, and each depends on three more reductions.
    assert compute_max_relative_error(
        WienerSelfAttention(config), output_attentions=True
    ) < 16 * compute_max_relative_error(BertSelfAttention(config))


def test_forward_returns_attention_probabilities_by_default():
    module, x = make_attention(), make_hidden_states()
    assert_close(module(x), oracle.compute_attention(module, x), rtol=1e-9, atol=1e-9)
    assert module(x, output_attentions=False)[1] is None
    assert_close(module.transpose_for_scores(x)[1, 1, 3], x[1, 3, 4:])


def test_mask_formats_are_equivalent(run_attention):
    module, x = make_attention(), make_hidden_states()
    additive_mask = torch.zeros(2, SEQUENCE_LENGTH).masked_fill(~KEY_MASK, torch.finfo(torch.float32).min)
    mask_3d = KEY_MASK[:, None].expand(2, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    masks = [
        KEY_MASK.long(),
        KEY_MASK.float(),
        additive_mask,
        additive_mask[:, None, None],
        mask_3d,
        mask_3d.float(),
        mask_3d[:, None].long(),
    ]
    for mask in [*masks, KEY_MASK[:, None, None].float().log(), ~KEY_MASK[:, None, None] * -1e4]:
        assert_close(run_attention(module, x, mask), run_attention(module, x, KEY_MASK))
    causal_mask = torch.ones(1, 1, SEQUENCE_LENGTH, SEQUENCE_LENGTH, dtype=torch.bool).tril()
    assert_close(run_attention(module, x, causal_mask), oracle.compute_attention(module, x, causal_mask)[0])
    with pytest.raises(ValueError, match="must broadcast"):
        run_attention(module, x, KEY_MASK[:, :3])


def test_learned_attention_bias_passes_gradcheck(run_attention):
    module, x = make_attention(), make_hidden_states()
    bias = torch.randn(1, NUM_HEADS, SEQUENCE_LENGTH, SEQUENCE_LENGTH, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda bias: run_attention(module, x, bias), bias, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"squared": False}, {"mode": "reverse", "rel_epsilon": True}], ids=str)
@pytest.mark.parametrize("case", ["zeros", "equal", "large", "all masked"])
def test_outputs_and_gradients_are_finite(run_attention, dtype, options, case):
    module, x = make_attention(8, dtype, **options), make_hidden_states(8, dtype)
    with torch.no_grad():
        module.key.load_state_dict(module.query.state_dict())
        for gain in module.buffers():
            gain.fill_(1)
        x *= {"zeros": 0, "large": 1e3 if dtype == torch.float16 else 1e6}.get(case, 1)
        for projection in (module.query, module.key) if case == "zeros" else ():
            projection.bias.zero_()
    key_mask = KEY_MASK & torch.tensor([[True], [case != "all masked"]])
    context, *gradients = compute_context_and_gradients(run_attention(module, x, key_mask), module, x)
    assert context.dtype == dtype
    assert all(tensor.isfinite().all() for tensor in (context, *gradients))
    assert context[1].any() == (case != "all masked")


def test_autocast_output_is_close_to_float32(run_attention):
    module, x = make_attention(8, torch.float32), make_hidden_states(8, torch.float32)
    with torch.autocast("cpu"):
        actual = run_attention(module, x, KEY_MASK)
    assert_close(actual.float(), run_attention(module, x, KEY_MASK), atol=0.03, rtol=0)


def test_head_mask_scales_head_outputs(run_attention):
    module, x = make_attention(), make_hidden_states()
    expected = run_attention(module, x) * torch.tensor([0.0] * 4 + [0.5] * 4)
    for shape in [(NUM_HEADS,), (1, NUM_HEADS, 1, 1)]:
        assert_close(run_attention(module, x, head_mask=torch.tensor([0, 0.5]).view(shape)), expected)
    assert not module(x, head_mask=torch.tensor([0, 1]))[1][:, 0].any()


def test_cross_attention_matches_reference(run_attention):
    module, x, encoder_states = make_attention(), make_hidden_states(length=3), make_hidden_states()
    expected = oracle.compute_attention(module, x, KEY_MASK[:, None, None], encoder_states)[0]
    assert_close(
        run_attention(module, x, encoder_hidden_states=encoder_states, encoder_attention_mask=KEY_MASK), expected
    )


def test_key_value_cache_matches_uncached_output(run_attention):
    module, x = make_attention(), make_hidden_states()
    expected = run_attention(module, x)[:, 3:]
    past_key_value = tuple(
        module.transpose_for_scores(projection(x[:, :3])) for projection in (module.key, module.value)
    )
    assert_close(run_attention(module, x[:, 3:], past_key_value=past_key_value), expected)
    cache = DynamicCache()
    run_attention(module, x[:, :3], past_key_value=cache)
    assert_close(run_attention(module, x[:, 3:], past_key_value=cache), expected)


def test_similarity_function_accepts_any_callable(run_attention):
    module, x = make_attention(similarity=lambda queries, keys: -(queries * keys).sum(1) / 4), make_hidden_states()
    for gain in module.buffers():
        gain.fill_(1)
    query_key_value = (
        module.transpose_for_scores(projection(x)) for projection in (module.query, module.key, module.value)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(*query_key_value).transpose(1, 2).flatten(2)
    assert_close(run_attention(module, x), expected)
    with pytest.raises(ValueError, match="one distance for each"):
        run_attention(make_attention(similarity=lambda queries, keys: queries - keys), x)


def test_metric_subclass_forward_is_called(run_attention):
    class ZeroMetric(WienerSimilarityMetric):
        def forward(self, recon, target):
            return 0 * super().forward(recon, target)

    context = run_attention(make_attention(similarity=ZeroMetric(filter_dim=1)), make_hidden_states())
    assert_close(context[:, 0], context[:, 1])


def test_2d_metric_is_rejected():
    with pytest.raises(ValueError, match="filter_dim=1"):
        make_attention(filter_dim=2)


def test_noise_and_dropout_apply_only_in_training_mode(run_attention):
    for module in (make_attention(gamma=0.1), make_attention(dropout=0.5)):
        x = make_hidden_states()
        assert torch.equal(run_attention(module, x), run_attention(module, x))
        assert not torch.equal(run_attention(module.train(), x), run_attention(module, x))


@pytest.mark.parametrize("options", [{}, {"squared": False}], ids=str)
def test_gradcheck_passes_with_dropout(run_attention, options):
    module = make_attention(dropout=0.3, gamma=0.1, **options).train()

    def run_with_fixed_seed(x):
        torch.manual_seed(1)
        return run_attention(module, x, KEY_MASK)

    assert torch.autograd.gradcheck(run_with_fixed_seed, make_hidden_states())


@pytest.mark.parametrize("options", [{}, {"squared": False}], ids=str)
def test_training_does_not_materialize_attention_matrix(options, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK_PAIRS", 2**18)
    storage_sizes, length = [], 1500

    class StorageSizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                storage_sizes.append(result.untyped_storage().nbytes() // result.element_size())
            return result

    module, x = (
        make_attention(4, torch.float32, dropout=0.1, **options).train(),
        make_hidden_states(4, torch.float32, length),
    )
    with StorageSizeRecorder():
        module(x, torch.arange(length).expand(2, -1) < 1400, output_attentions=False)[0].sum().backward()
    assert max(storage_sizes) < length**2 / 2


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)])
def test_sdpa_falls_back_to_float32_on_gpu_without_bfloat16(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    query = SimpleNamespace(is_cuda=True, device="cuda", dtype=torch.float32)
    assert kernels._select_sdpa_dtype(query, torch.zeros(1, dtype=torch.bfloat16)) == dtype


@pytest.mark.parametrize("head_size", [1, 7, 64])
@pytest.mark.parametrize("rows", [slice(None), slice(1, 2)], ids=["batch", "single row"])
@pytest.mark.parametrize("options", [{}, {"epsilon": 0.1, "filter_scale": 1}], ids=str)
@torch.no_grad()
def test_short_sequence_inference_matches_reference_after_gain_update(head_size, rows, options):
    module, x = make_attention(head_size, **options), make_hidden_states(head_size)[rows]
    for _ in range(2):
        expected = oracle.compute_attention(module, x, KEY_MASK[rows, None, None], **options)[0]
        assert_close(module(x, KEY_MASK[rows], output_attentions=False)[0], expected, rtol=1e-9, atol=1e-9)
        module.key_gain.data.mul_(2)


@torch.no_grad()
def test_inference_accepts_keys_shared_by_all_rows_and_values_of_another_dtype():
    module = WienerSelfAttention(BertConfig(hidden_size=8, num_attention_heads=2)).eval()
    query, key, value = torch.randn(2, 2, 3, 4), torch.randn(1, 2, 6, 4), torch.randn(1, 2, 6, 4)
    expected = compute_attention(module, query, key, value, output_attentions=True)[0]
    assert_close(compute_attention(module, query, key, value)[0], expected)
    assert_close(
        compute_attention(module, query[:1], key, value.bfloat16())[0].float(), expected[:1], atol=0.05, rtol=0
    )
