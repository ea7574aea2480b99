"""The Triton kernel that computes the features of `attention/features.py`, or their gradients.

A query has the features `linear = scale · key_gain · u` and `weights = −scale · key_gain² · w / 2`. A key has itself
and `power = c_f · |K|²`. Feature tensors are contiguous `(tokens, heads, width)`. `basis` has one column per bin, and
the rows: cosines (`SIZE_BLOCK`), negative sines (`SIZE_BLOCK`), the carrier's real part, its imaginary part, and `c_f`.
"""

import triton
import triton.language as tl

# Bins are transformed in chunks of BIN_CHUNK, which bounds registers and shared memory for any filter length.
BIN_CHUNK = tl.constexpr(16)


@triton.jit
def _load_basis(basis_ptr, bins, SIZE_BLOCK: tl.constexpr, BINS: tl.constexpr):
    offsets = tl.arange(0, SIZE_BLOCK)[:, None] * BINS + bins[None, :]
    cosine, sine = tl.load(basis_ptr + offsets), tl.load(basis_ptr + SIZE_BLOCK * BINS + offsets)
    return cosine, sine, tl.load(basis_ptr + (2 * SIZE_BLOCK + 2) * BINS + bins)[None, :]


@triton.jit
def _transform_queries(
    query, result, spectral_ptr, spectral_mask, basis_ptr, query_gain, linear_gain, power_gain, epsilon,
    linear_grad, SIZE_BLOCK: tl.constexpr, BINS: tl.constexpr, PRECISION: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Store `weights` and return `linear`. With `BACKWARD`, read their gradients and return that of `query`."""
    for start in range(0, BINS, BIN_CHUNK):
        bins = start + tl.arange(0, BIN_CHUNK)
        cosine, sine, bin_weights = _load_basis(basis_ptr, bins, SIZE_BLOCK, BINS)
        carrier_real = tl.load(basis_ptr + 2 * SIZE_BLOCK * BINS + bins)[None, :]
        carrier_imag = tl.load(basis_ptr + (2 * SIZE_BLOCK + 1) * BINS + bins)[None, :]
        real = tl.dot(query, cosine, input_precision=PRECISION) * query_gain + carrier_real
        imag = tl.dot(query, sine, input_precision=PRECISION) * query_gain + carrier_imag
        power = real * real + imag * imag
        reciprocal = 1.0 / (power + epsilon)
        w, gain = power * reciprocal * reciprocal, bin_weights * linear_gain
        if BACKWARD:
            real_grad = tl.dot(linear_grad, cosine, input_precision=PRECISION) * gain
            imag_grad = tl.dot(linear_grad, sine, input_precision=PRECISION) * gain
            w_grad = tl.load(spectral_ptr + bins[None, :], spectral_mask, 0.0).to(tl.float32) * power_gain
            w_grad += real_grad * real + imag_grad * imag
            power_grad = w_grad * ((epsilon - power) * reciprocal) * reciprocal * reciprocal
            real = (real_grad * w + 2 * power_grad * real) * query_gain
            imag = (imag_grad * w + 2 * power_grad * imag) * query_gain
        else:
            tl.store(spectral_ptr + bins[None, :], w * power_gain, spectral_mask)
            # Subtract the carrier in float32, because the lower-precision product below would not cancel it.
            real = (real * w - carrier_real / (4 * epsilon)) * gain
            imag = (imag * w - carrier_imag / (4 * epsilon)) * gain
        result = tl.dot(real, tl.trans(cosine), result, input_precision=PRECISION)
        result = tl.dot(imag, tl.trans(sine), result, input_precision=PRECISION)
    return result


@triton.jit
def _transform_keys(
    key, result, spectral_ptr, spectral_mask, basis_ptr,
    SIZE_BLOCK: tl.constexpr, BINS: tl.constexpr, PRECISION: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Store `power`. With `BACKWARD`, read its gradient and add the resulting gradient of `key` to `result`."""
    for start in range(0, BINS, BIN_CHUNK):
        bins = start + tl.arange(0, BIN_CHUNK)
        cosine, sine, bin_weights = _load_basis(basis_ptr, bins, SIZE_BLOCK, BINS)
        real, imag = tl.dot(key, cosine, input_precision=PRECISION), tl.dot(key, sine, input_precision=PRECISION)
        if BACKWARD:
            power_grad = tl.load(spectral_ptr + bins[None, :], spectral_mask, 0.0).to(tl.float32) * (2 * bin_weights)
            result = tl.dot(power_grad * real, tl.trans(cosine), result, input_precision=PRECISION)
            result = tl.dot(power_grad * imag, tl.trans(sine), result, input_precision=PRECISION)
        else:
            tl.store(spectral_ptr + bins[None, :], (real * real + imag * imag) * bin_weights, spectral_mask)
    return result


@triton.jit
def _load_tokens(
    input_ptr, head, head_count, batch_size, length, batch_stride, head_stride, token_stride,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Return a block of one head in float32, its rows in a feature tensor, and the masks of its rows and elements."""
    tokens, columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SIZE_BLOCK)
    row_mask = (tokens < batch_size * length)[:, None]
    mask = row_mask & (columns < SIZE)[None, :]
    offsets = (tokens // length).to(tl.int64) * batch_stride + (tokens % length).to(tl.int64) * token_stride
    values = tl.load(input_ptr + head.to(tl.int64) * head_stride + offsets[:, None] + columns[None, :], mask, 0.0)
    return values.to(tl.float32), (tokens.to(tl.int64) * head_count + head)[:, None], row_mask, mask


@triton.jit(do_not_specialize=["batch_size", "query_length", "key_length"])
def compute_features_kernel(
    query_ptr, key_ptr, linear_ptr, weights_ptr, power_ptr, key_grad_ptr, basis_ptr,
    query_gain_ptr, key_gain_ptr, scale_gain_ptr, scaling, epsilon, batch_size, query_length, key_length,
    query_batch_stride, query_head_stride, query_token_stride, key_batch_stride, key_head_stride, key_token_stride,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, BINS: tl.constexpr,
    BLOCK: tl.constexpr, PRECISION: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Compute the features of queries and keys on a grid of `(token blocks, HEADS + KEY_HEADS)`.

    With `BACKWARD`, the feature pointers hold gradients. `linear_ptr` is overwritten with the gradient of the queries,
    and the gradient through `power` is added to `key_grad_ptr`.
    """
    head, columns = tl.program_id(1), tl.arange(0, SIZE_BLOCK)[None, :]
    zeros = tl.zeros([BLOCK, SIZE_BLOCK], tl.float32)
    if head < HEADS:
        if tl.program_id(0) * BLOCK < batch_size * query_length:
            query, rows, row_mask, mask = _load_tokens(
                query_ptr, head, HEADS, batch_size, query_length,
                query_batch_stride, query_head_stride, query_token_stride, SIZE, SIZE_BLOCK, BLOCK,
            )  # fmt: skip
            key_gain = tl.load(key_gain_ptr + head)
            linear_gain = tl.load(scale_gain_ptr + head) * scaling * key_gain
            linear_grad = zeros
            if BACKWARD:
                linear_grad = tl.load(linear_ptr + rows * SIZE + columns, mask, 0.0).to(tl.float32)
            result = _transform_queries(
                query, zeros, weights_ptr + rows * BINS, row_mask, basis_ptr, tl.load(query_gain_ptr + head),
                linear_gain, -0.5 * linear_gain * key_gain, epsilon, linear_grad, SIZE_BLOCK, BINS, PRECISION, BACKWARD,
            )  # fmt: skip
            tl.store(linear_ptr + rows * SIZE + columns, result, mask)
    elif tl.program_id(0) * BLOCK < batch_size * key_length:
        key, rows, row_mask, mask = _load_tokens(
            key_ptr, head - HEADS, KEY_HEADS, batch_size, key_length,
            key_batch_stride, key_head_stride, key_token_stride, SIZE, SIZE_BLOCK, BLOCK,
        )  # fmt: skip
        result = _transform_keys(
            key, zeros, power_ptr + rows * BINS, row_mask, basis_ptr, SIZE_BLOCK, BINS, PRECISION, BACKWARD
        )
        if BACKWARD:
            result += tl.load(key_grad_ptr + rows * SIZE + columns, mask, 0.0).to(tl.float32)
            tl.store(key_grad_ptr + rows * SIZE + columns, result, mask)
