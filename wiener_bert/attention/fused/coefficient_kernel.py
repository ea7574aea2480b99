"""The Triton kernel for the features of heads that hold Fourier coefficients (`attention/positions.py`).

It applies the phase shifts, the normalization and the learned gains, and needs no matrix product. The features are
those of `feature_kernel.py`, and `shifted_key` replaces the key.
"""

import triton
import triton.language as tl

from ..features import LOG_GAIN_FACTOR, NORM_EPSILON

KERNEL_LOG_GAIN_FACTOR, KERNEL_NORM_EPSILON = tl.constexpr(LOG_GAIN_FACTOR), tl.constexpr(NORM_EPSILON)


@triton.jit
def _load_parts(pointers, mask, HALF: tl.constexpr):
    return tl.load(pointers, mask, 0.0).to(tl.float32), tl.load(pointers + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _load_gain(gain_ptr, log_gains_ptr, index, head, HEADS: tl.constexpr):
    gain = tl.load(gain_ptr + head)
    if log_gains_ptr is not None:
        gain *= tl.exp(tl.load(log_gains_ptr + index * HEADS + head).to(tl.float32) * KERNEL_LOG_GAIN_FACTOR)
    return gain


@triton.jit
def _transform_tokens(
    input_ptr, phases_ptr, linear_ptr, spectral_ptr, log_gains_grad_ptr, head, batch_size, length,
    batch_stride, head_stride, token_stride, phases_batch_stride, gain, linear_gain, power_gain, epsilon,
    HEADS: tl.constexpr, HALF: tl.constexpr, BINS: tl.constexpr, BIN_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
    IS_QUERY: tl.constexpr, NORMALIZE: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Store the features of a block of one head. With `BACKWARD`, replace their gradients with that of the input."""
    tokens, bins = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, BIN_BLOCK)[None, :]
    is_token = tokens < batch_size * length
    mask, sequences, positions = is_token & (bins < HALF), (tokens // length).to(tl.int64), tokens % length
    input_ptr += head.to(tl.int64) * head_stride + sequences * batch_stride + positions.to(tl.int64) * token_stride
    rows = tokens.to(tl.int64) * HEADS + head
    linear_ptr += rows * (2 * HALF) + bins
    spectral_ptr += rows * BINS + bins

    real, imag = _load_parts(input_ptr + bins, mask, HALF)
    if phases_ptr is not None:
        phases_ptr += sequences * phases_batch_stride + positions * (3 * HALF) + bins
        cosine, negative_sine = _load_parts(phases_ptr, mask, HALF)
        real, imag = real * cosine + imag * negative_sine, imag * cosine - real * negative_sine
    factor = 1.0
    if NORMALIZE:
        factor = tl.rsqrt(tl.sum(real * real + imag * imag, 1)[:, None] + KERNEL_NORM_EPSILON)
    unit_real, unit_imag = real * factor, imag * factor
    real, imag = unit_real * gain, unit_imag * gain
    power = real * real + imag * imag
    if IS_QUERY:
        power *= HALF + 0.5
        reciprocal = 1.0 / (power + epsilon)
        w = power * reciprocal * reciprocal

    if not BACKWARD:
        if IS_QUERY:
            real, imag, power = real * (w * linear_gain), imag * (w * linear_gain), w * power_gain
        tl.store(spectral_ptr, power, is_token & (bins < BINS))
    else:
        real_grad, imag_grad = _load_parts(linear_ptr, mask, HALF)
        power_grad = tl.load(spectral_ptr, mask, 0.0).to(tl.float32)
        if IS_QUERY:
            linear_term, power_term = (real_grad * real + imag_grad * imag) * linear_gain, power_grad * power_gain
            power_grad = (linear_term + power_term) * ((epsilon - power) * reciprocal) * reciprocal * reciprocal
            power_grad *= HALF + 0.5
            real_grad, imag_grad = real_grad * (w * linear_gain), imag_grad * (w * linear_gain)
        real, imag = (real_grad + 2 * power_grad * real) * gain, (imag_grad + 2 * power_grad * imag) * gain
        if NORMALIZE:
            radial = tl.sum(real * unit_real + imag * unit_imag, 1)[:, None]
            real, imag = (real - unit_real * radial) * factor, (imag - unit_imag * radial) * factor
            if IS_QUERY:
                log_gains_grad_ptr += tl.program_id(0) * (3 * HEADS) + head
                linear_sum, power_sum = tl.sum(w * linear_term), tl.sum(w * power_term)
                tl.store(log_gains_grad_ptr, tl.sum(radial) * KERNEL_LOG_GAIN_FACTOR)
                tl.store(log_gains_grad_ptr + HEADS, (linear_sum + 2 * power_sum) * KERNEL_LOG_GAIN_FACTOR)
                tl.store(log_gains_grad_ptr + 2 * HEADS, (linear_sum + power_sum) * KERNEL_LOG_GAIN_FACTOR)
        if phases_ptr is not None:
            real, imag = real * cosine - imag * negative_sine, imag * cosine + real * negative_sine
    tl.store(linear_ptr, real, mask)
    tl.store(linear_ptr + HALF, imag, mask)


@triton.jit(do_not_specialize=["batch_size", "query_length", "key_length"])
def compute_coefficient_features_kernel(
    query_ptr, key_ptr, linear_ptr, weights_ptr, power_ptr, shifted_key_ptr, query_phases_ptr, key_phases_ptr,
    query_gain_ptr, key_gain_ptr, scale_gain_ptr, log_gains_ptr, log_gains_grad_ptr,
    scaling, epsilon, batch_size, query_length, key_length,
    query_batch_stride, query_head_stride, query_token_stride, key_batch_stride, key_head_stride, key_token_stride,
    query_phases_stride, key_phases_stride,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr, BINS: tl.constexpr, BIN_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Compute the features of queries and keys on a grid of `(token blocks, HEADS + KEY_HEADS)`.

    With `log_gains_ptr`, queries and keys are normalized.

    With `BACKWARD`, the feature pointers hold gradients. `linear_ptr` and `shifted_key_ptr` are overwritten with the
    gradients of the queries and keys, and `log_gains_grad_ptr` `(query blocks, 3, HEADS)` receives partial sums.
    """
    head = tl.program_id(1)
    if head < HEADS:
        if tl.program_id(0) * BLOCK < batch_size * query_length:
            key_gain = _load_gain(key_gain_ptr, log_gains_ptr, 1, head, HEADS)
            linear_gain = _load_gain(scale_gain_ptr, log_gains_ptr, 2, head, HEADS) * scaling * key_gain
            _transform_tokens(
                query_ptr, query_phases_ptr, linear_ptr, weights_ptr, log_gains_grad_ptr, head, batch_size,
                query_length, query_batch_stride, query_head_stride, query_token_stride, query_phases_stride,
                _load_gain(query_gain_ptr, log_gains_ptr, 0, head, HEADS), linear_gain, -0.5 * linear_gain * key_gain,
                epsilon, HEADS, HALF, BINS, BIN_BLOCK, BLOCK, True, log_gains_ptr is not None, BACKWARD,
            )  # fmt: skip
    elif tl.program_id(0) * BLOCK < batch_size * key_length:
        _transform_tokens(
            key_ptr, key_phases_ptr, shifted_key_ptr, power_ptr, None, head - HEADS, batch_size, key_length,
            key_batch_stride, key_head_stride, key_token_stride, key_phases_stride, 1.0, 1.0, 1.0, epsilon,
            KEY_HEADS, HALF, BINS, BIN_BLOCK, BLOCK, False, log_gains_ptr is not None, BACKWARD,
        )  # fmt: skip
