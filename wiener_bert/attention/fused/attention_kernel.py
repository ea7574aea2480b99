"""The Triton kernel for variable-length attention on features, with the tiling of FlashAttention-2 (Dao, 2023).

A logit is `⟨linear, key⟩ + ⟨weights, power⟩`. One kernel serves three passes, which share their indexing and masks.
Keys and values may be strided. All other tensors are contiguous `(tokens, heads, width)`.
"""

import triton
import triton.language as tl

FORWARD, QUERY_BACKWARD, KEY_BACKWARD = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
NO_MASK, KEY_MASK, PAIR_MASK = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _load_tile(base_ptr, indices, stride, length, WIDTH: tl.constexpr, WIDTH_BLOCK: tl.constexpr):
    columns = tl.arange(0, WIDTH_BLOCK)[None, :]
    mask = (indices < length)[:, None] & (columns < WIDTH)
    return tl.load(base_ptr + indices[:, None] * stride + columns, mask, 0.0)


@triton.jit
def _store_tile(base_ptr, indices, stride, length, tile, WIDTH: tl.constexpr):
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(base_ptr + indices[:, None] * stride + columns, tile, (indices < length)[:, None] & (columns < WIDTH))


@triton.jit
def _accumulate_product(left, right, total, PRECISION: tl.constexpr):
    return tl.dot(left.to(right.dtype), right, total, input_precision=PRECISION)


@triton.jit
def _compute_logits(left, left_spectral, right, right_spectral, PRECISION: tl.constexpr):
    """Return the logits in base 2, with one row per row of `left`."""
    logits = tl.dot(left, tl.trans(right), input_precision=PRECISION)
    return tl.dot(left_spectral, tl.trans(right_spectral), logits, input_precision=PRECISION) * LOG2_E


@triton.jit
def _mask_logits(
    logits, queries, keys, query_length, key_length, mask_ptr, mask_query_stride, window,
    MASK: tl.constexpr, CAUSAL: tl.constexpr, WINDOWED: tl.constexpr,
):  # fmt: skip
    """Mask `logits`, to which the indices `queries` and `keys` broadcast. The last query aligns with the last key."""
    is_visible = keys < key_length
    if MASK == KEY_MASK:
        is_visible &= tl.load(mask_ptr + keys, is_visible, 0) != 0
    if MASK == PAIR_MASK:
        is_visible = is_visible & (queries < query_length)
        is_visible &= tl.load(mask_ptr + (queries * mask_query_stride + keys), is_visible, 0) != 0
    if CAUSAL:
        is_visible = is_visible & (keys <= queries + (key_length - query_length))
    if WINDOWED:
        is_visible = is_visible & (tl.abs(queries + (key_length - query_length) - keys) < window)
    return tl.where(is_visible, logits, -INFINITY)


@triton.jit
def _hash_bits(bits):
    """Apply the finalizer of MurmurHash3 to uint32 values."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _draw_dropout_scale(seed_ptr, query_rows, keys, dropout_p):
    """Return 0 or 1 / (1 − `dropout_p`) for each pair. It depends only on the seed and the indices, not the tiling."""
    row_bits = _hash_bits(_hash_bits(query_rows.to(tl.uint32)) ^ tl.load(seed_ptr).to(tl.uint32))
    bits = _hash_bits(row_bits + keys.to(tl.uint32) * 0x9E3779B9)
    return tl.where((bits >> 8).to(tl.float32) >= dropout_p * 2**24, 1 / (1 - dropout_p), 0.0)


@triton.jit(
    do_not_specialize=["query_length", "key_length", "block_count", "mask_batch_stride", "mask_query_stride", "window"],
    do_not_specialize_on_alignment=["cu_seq_lens_q_ptr", "cu_seq_lens_k_ptr", "mask_ptr"],
)
def compute_attention_kernel(
    linear_ptr, weights_ptr, key_ptr, power_ptr, value_ptr, output_ptr, logsumexp_ptr,
    output_grad_ptr, delta_ptr, linear_grad_ptr, spectral_grad_ptr, value_grad_ptr,
    cu_seq_lens_q_ptr, cu_seq_lens_k_ptr, mask_ptr, seed_ptr, dropout_p,
    query_length, key_length, block_count, mask_batch_stride, mask_query_stride, window,
    key_batch_stride, key_head_stride, key_stride, value_batch_stride, value_head_stride, value_stride,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
    BINS: tl.constexpr, BIN_BLOCK: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
    MASK: tl.constexpr, CAUSAL: tl.constexpr, WINDOWED: tl.constexpr, PASS: tl.constexpr,
):  # fmt: skip
    """Each program owns `BLOCK` tokens of one head and sequence, and iterates over the other axis by `STEP`.

    - `FORWARD` owns queries, and stores `output` and its base-2 `logsumexp`.
    - `QUERY_BACKWARD` owns queries, and stores `delta` and the gradients of `linear` and `weights`.
    - `KEY_BACKWARD` owns keys, reads `delta`, and stores the gradients of `key`, `power` and `value`.

    No pass uses atomics, so the results are deterministic.
    """
    GROUP_SIZE: tl.constexpr = HEADS // KEY_HEADS
    OWNED_HEADS: tl.constexpr = KEY_HEADS if PASS == KEY_BACKWARD else HEADS
    block_start, head = tl.program_id(0) % block_count * BLOCK, tl.program_id(0) // block_count % OWNED_HEADS
    sequence = (tl.program_id(0) // block_count // OWNED_HEADS).to(tl.int64)
    key_head = (head if PASS == KEY_BACKWARD else head // GROUP_SIZE).to(tl.int64)
    if cu_seq_lens_q_ptr is not None:
        first_query = tl.load(cu_seq_lens_q_ptr + sequence).to(tl.int64)
        first_key = tl.load(cu_seq_lens_k_ptr + sequence).to(tl.int64)
        query_length = (tl.load(cu_seq_lens_q_ptr + sequence + 1) - first_query).to(tl.int32)
        key_length = (tl.load(cu_seq_lens_k_ptr + sequence + 1) - first_key).to(tl.int32)
        key_ptr += first_key * key_stride + key_head * key_head_stride
        value_ptr += first_key * value_stride + key_head * value_head_stride
        mask_offset = first_key
    else:
        first_query, first_key = sequence * query_length, sequence * key_length
        key_ptr += sequence * key_batch_stride + key_head * key_head_stride
        value_ptr += sequence * value_batch_stride + key_head * value_head_stride
        mask_offset = sequence * mask_batch_stride
    if MASK != NO_MASK:
        mask_ptr += mask_offset
    if block_start >= (key_length if PASS == KEY_BACKWARD else query_length):
        return
    key_row = first_key * KEY_HEADS + key_head
    power_ptr += key_row * BINS
    owned, shift = block_start + tl.arange(0, BLOCK), key_length - query_length

    if PASS != KEY_BACKWARD:
        row = first_query * HEADS + head
        rows = row + owned * HEADS
        linear = _load_tile(linear_ptr + row * SIZE, owned, HEADS * SIZE, query_length, SIZE, SIZE_BLOCK)
        weights = _load_tile(weights_ptr + row * BINS, owned, HEADS * BINS, query_length, BINS, BIN_BLOCK)
        total = tl.zeros([BLOCK, SIZE_BLOCK], tl.float32)
        if PASS == FORWARD:
            maximum, normalizer = tl.full([BLOCK], -INFINITY, tl.float32), tl.zeros([BLOCK], tl.float32)
        else:
            output = _load_tile(output_ptr + row * SIZE, owned, HEADS * SIZE, query_length, SIZE, SIZE_BLOCK)
            output_grad = _load_tile(output_grad_ptr + row * SIZE, owned, HEADS * SIZE, query_length, SIZE, SIZE_BLOCK)
            delta = tl.sum(output.to(tl.float32) * output_grad.to(tl.float32), 1)
            tl.store(delta_ptr + rows, delta, owned < query_length)
            logsumexp = tl.load(logsumexp_ptr + rows, owned < query_length, INFINITY)
            spectral_total = tl.zeros([BLOCK, BIN_BLOCK], tl.float32)
        begin, end = 0, key_length
        if WINDOWED:
            begin, end = (
                tl.maximum(block_start + shift - window, 0),
                tl.minimum(block_start + BLOCK + shift + window, end),
            )
        if CAUSAL:
            end = tl.minimum(block_start + BLOCK + shift, end)
        for start in range(begin, end, STEP):
            keys = start + tl.arange(0, STEP)
            key = _load_tile(key_ptr, keys, key_stride, key_length, SIZE, SIZE_BLOCK)
            power = _load_tile(power_ptr, keys, KEY_HEADS * BINS, key_length, BINS, BIN_BLOCK)
            value = _load_tile(value_ptr, keys, value_stride, key_length, SIZE, SIZE_BLOCK)
            logits = _mask_logits(
                _compute_logits(linear, weights, key, power, PRECISION), owned[:, None], keys[None, :],
                query_length, key_length, mask_ptr, mask_query_stride, window, MASK, CAUSAL, WINDOWED,
            )  # fmt: skip
            if PASS == FORWARD:
                previous, maximum = maximum, tl.maximum(maximum, tl.max(logits, 1))
                # `maximum` is −inf if all keys so far are masked, and subtracting it would give NaN.
                reference = tl.where(maximum == -INFINITY, 0.0, maximum)
                probs, correction = tl.exp2(logits - reference[:, None]), tl.exp2(previous - reference)
                normalizer = normalizer * correction + tl.sum(probs, 1)
                if seed_ptr is not None:
                    probs *= _draw_dropout_scale(seed_ptr, rows[:, None], keys[None, :], dropout_p)
                total = _accumulate_product(probs, value, total * correction[:, None], PRECISION)
            else:
                probs_grad = tl.dot(output_grad, tl.trans(value), input_precision=PRECISION)
                if seed_ptr is not None:
                    probs_grad *= _draw_dropout_scale(seed_ptr, rows[:, None], keys[None, :], dropout_p)
                logits_grad = tl.exp2(logits - logsumexp[:, None]) * (probs_grad - delta[:, None])
                total = _accumulate_product(logits_grad, key, total, PRECISION)
                spectral_total = _accumulate_product(logits_grad, power, spectral_total, PRECISION)
        if PASS == FORWARD:
            # A fully masked query gets a zero output and an infinite `logsumexp`, which zeroes its gradients.
            is_fully_masked = normalizer == 0
            normalizer = tl.where(is_fully_masked, 1.0, normalizer)
            _store_tile(output_ptr + row * SIZE, owned, HEADS * SIZE, query_length, total / normalizer[:, None], SIZE)
            logsumexp = tl.where(is_fully_masked, INFINITY, maximum + tl.log2(normalizer))
            tl.store(logsumexp_ptr + rows, logsumexp, owned < query_length)
        else:
            _store_tile(linear_grad_ptr + row * SIZE, owned, HEADS * SIZE, query_length, total, SIZE)
            _store_tile(spectral_grad_ptr + row * BINS, owned, HEADS * BINS, query_length, spectral_total, BINS)
    else:
        key = _load_tile(key_ptr, owned, key_stride, key_length, SIZE, SIZE_BLOCK)
        power = _load_tile(power_ptr, owned, KEY_HEADS * BINS, key_length, BINS, BIN_BLOCK)
        value = _load_tile(value_ptr, owned, value_stride, key_length, SIZE, SIZE_BLOCK)
        total, value_total = tl.zeros([BLOCK, SIZE_BLOCK], tl.float32), tl.zeros([BLOCK, SIZE_BLOCK], tl.float32)
        spectral_total = tl.zeros([BLOCK, BIN_BLOCK], tl.float32)
        begin, end = 0, query_length
        if WINDOWED:
            begin, end = (
                tl.maximum(block_start - shift - window, 0),
                tl.minimum(block_start + BLOCK - shift + window, end),
            )
        if CAUSAL:
            begin = tl.maximum(block_start - shift, begin)
        for member in range(GROUP_SIZE):
            row = first_query * HEADS + head * GROUP_SIZE + member
            for start in range(begin, end, STEP):
                queries = start + tl.arange(0, STEP)
                rows = row + queries * HEADS
                linear = _load_tile(linear_ptr + row * SIZE, queries, HEADS * SIZE, query_length, SIZE, SIZE_BLOCK)
                weights = _load_tile(weights_ptr + row * BINS, queries, HEADS * BINS, query_length, BINS, BIN_BLOCK)
                output_grad = _load_tile(
                    output_grad_ptr + row * SIZE, queries, HEADS * SIZE, query_length, SIZE, SIZE_BLOCK
                )
                logits = _mask_logits(
                    _compute_logits(key, power, linear, weights, PRECISION), queries[None, :], owned[:, None],
                    query_length, key_length, mask_ptr, mask_query_stride, window, MASK, CAUSAL, WINDOWED,
                )  # fmt: skip
                probs = tl.exp2(logits - tl.load(logsumexp_ptr + rows, queries < query_length, INFINITY)[None, :])
                probs_grad, dropped_probs = tl.dot(value, tl.trans(output_grad), input_precision=PRECISION), probs
                if seed_ptr is not None:
                    scale = _draw_dropout_scale(seed_ptr, rows[None, :], owned[:, None], dropout_p)
                    probs_grad, dropped_probs = probs_grad * scale, probs * scale
                value_total = _accumulate_product(dropped_probs, output_grad, value_total, PRECISION)
                logits_grad = probs * (probs_grad - tl.load(delta_ptr + rows, queries < query_length, 0.0)[None, :])
                total = _accumulate_product(logits_grad, linear, total, PRECISION)
                spectral_total = _accumulate_product(logits_grad, weights, spectral_total, PRECISION)
        _store_tile(linear_grad_ptr + key_row * SIZE, owned, KEY_HEADS * SIZE, key_length, total, SIZE)
        _store_tile(spectral_grad_ptr + key_row * BINS, owned, KEY_HEADS * BINS, key_length, spectral_total, BINS)
        _store_tile(value_grad_ptr + key_row * SIZE, owned, KEY_HEADS * SIZE, key_length, value_total, SIZE)
