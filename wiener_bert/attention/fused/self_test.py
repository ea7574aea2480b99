"""Compare the kernels with the PyTorch path, once per device and configuration."""

import math

import torch
from torch import Tensor

from ..features import LOG_GAIN_FACTOR, FeatureSpec, compute_head_factors, compute_key_features, compute_query_features
from ..positions import compute_phases, shift_phases
from .operators import KernelInputs

# The lengths cross a tile boundary. The head count is that of the model, so the compiled kernels are reused.
SEQUENCE_LENGTHS = (70, 19)
# The maximum relative L2 error by dtype, several times larger than the expected rounding error.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 5e-2}


def _compute_reference(
    query: Tensor, key: Tensor, value: Tensor, spec: FeatureSpec, gains: Tensor, phases: Tensor | None
) -> Tensor:
    """Compute attention with PyTorch operators, on float64 tensors of shape `(tokens, heads, head_size)`."""
    query, key = (shift_phases(x[None].transpose(1, 2), phases).transpose(1, 2)[0] for x in (query, key))
    features = (
        compute_query_features(query, spec, *compute_head_factors(spec, list(gains), 1.0)),
        compute_key_features(key, spec),
    )
    contexts = []
    for queries, keys, values in zip(*(x.split(SEQUENCE_LENGTHS) for x in (*features, value)), strict=True):
        probs = torch.einsum("qhw,khw->hqk", queries, keys).softmax(-1)
        contexts.append(torch.einsum("hqk,khw->qhw", probs, values))
    return torch.cat(contexts)


def check_kernels(
    device: torch.device, dtype: torch.dtype, spec: FeatureSpec, head_count: int, checks_backward: bool
) -> None:
    """Raise an exception if the kernels fail to compile or run on `device`, or give another result than PyTorch."""
    generator, max_length = torch.Generator("cpu").manual_seed(0), max(SEQUENCE_LENGTHS)
    shape = (4, sum(SEQUENCE_LENGTHS), head_count, spec.head_size)
    *tensors, output_grad = torch.randn(shape, generator=generator, device="cpu").to(dtype)
    # These gains give signals near √epsilon, and logits of order 1.
    gain = math.sqrt(spec.epsilon / (1 if spec.is_normalized else spec.head_size))
    gains = torch.tensor([gain, gain, 4 * math.sqrt(spec.head_size)], device="cpu")[:, None].repeat(1, head_count)
    positions = torch.arange(sum(SEQUENCE_LENGTHS), device="cpu")[None]
    phases = compute_phases(positions, spec.head_size, torch.float32) if spec.has_coefficients else None
    leaves = [x.double().requires_grad_() for x in (*tensors, torch.zeros_like(gains))]
    learned_gains = gains * (leaves[3] * LOG_GAIN_FACTOR).exp()
    expected = [_compute_reference(leaves[0], leaves[1], leaves[2], spec, learned_gains, phases)]

    cu_seq_lens = torch.tensor([0, SEQUENCE_LENGTHS[0], sum(SEQUENCE_LENGTHS)], device=device)
    query, key, value = (x.to(device)[None].transpose(1, 2) for x in tensors)
    query_gain, key_gain, scale_gain = (x.to(device, torch.float32, copy=True) for x in gains)
    log_gains = torch.zeros_like(gains, device=device, dtype=torch.float32) if spec.is_normalized else None
    phases = phases if phases is None else phases.to(device)
    inputs = KernelInputs(
        query, key, value, query_gain, key_gain, scale_gain, log_gains, phases, phases, None, cu_seq_lens, cu_seq_lens,
        None, max_length, max_length, spec.filter_length, spec.epsilon, spec.has_carrier, spec.has_coefficients,
        scaling=1.0, dropout_p=0.0, is_causal=False, sliding_window=0,
    )  # fmt: skip
    output, logsumexp = torch.ops.wiener_bert.attention(*inputs)
    actual = [output]
    if checks_backward:
        expected += torch.autograd.grad(expected[0], leaves[: 3 + spec.is_normalized], output_grad.double())
        actual += torch.ops.wiener_bert.attention_backward(output, logsumexp, output_grad.to(device)[None], *inputs)
    for result, reference in zip(actual, expected, strict=True):
        error = ((result.cpu().view_as(reference) - reference).norm() / reference.norm()).item()
        if not error <= TOLERANCES[dtype]:
            raise ArithmeticError(f"their relative error is {error:.2g}, and the limit is {TOLERANCES[dtype]}")
