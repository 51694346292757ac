"""Triton kernels for what lies between the matmuls of a Llama-style layer. They sum in float32."""

import triton
import triton.language as tl


@triton.jit
def _inverse_rms(x, size, epsilon):
    return tl.rsqrt(tl.sum(x * x, 1) / size + epsilon)[:, None]


@triton.jit(do_not_specialize=["rows"])
def add_and_normalise(
    x,  # [rows, size]
    residual,  # [rows, size], or None
    weight,  # [size]
    total,  # [rows, size]: x + residual, or None
    out,  # [rows, size]
    rows,
    size,
    epsilon,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at, inside = row * size + column, (row < rows) & (column < size)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + at, inside, 0.0).to(tl.float32)
        tl.store(total + at, values, inside)
    scale = tl.load(weight + column, column < size, 0.0).to(tl.float32)
    tl.store(out + at, values * _inverse_rms(values, size, epsilon) * scale, inside)


@triton.jit
def _rotated(
    heads, inside, weight, epsilon, cos, sin, column, SIZE: tl.constexpr, ROTARY: tl.constexpr
):
    """Normalise each head if there is a `weight`, and rotate its first `ROTARY` columns."""
    HALF: tl.constexpr = ROTARY // 2
    x = tl.load(heads + column, inside, 0.0).to(tl.float32)
    if weight is not None:
        inverse = _inverse_rms(x, SIZE, epsilon)
        x *= inverse * tl.load(weight + column, column < SIZE, 0.0).to(tl.float32)
    if ROTARY > 0:
        is_low, turns = column < HALF, inside & (column < ROTARY)
        other = tl.where(is_low, column + HALF, column - HALF)
        partner = tl.load(heads + other, turns, 0.0).to(tl.float32)
        if weight is not None:
            partner *= inverse * tl.load(weight + other, column < ROTARY, 0.0).to(tl.float32)
        angle = tl.minimum(column, other)
        x *= tl.load(cos + angle, turns, 1.0).to(tl.float32)
        x += tl.where(is_low, -partner, partner) * tl.load(sin + angle, turns, 0.0).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["tokens"])
def rotate_and_store(
    query,  # [tokens, HEADS * SIZE]
    key,  # [tokens, KV_HEADS * SIZE]
    value,  # [tokens, KV_HEADS * SIZE]
    cos,  # [tokens, at least ROTARY / 2]
    sin,
    query_norm,  # [SIZE], or None
    key_norm,
    slots,  # [tokens]
    out,  # [tokens, HEADS, SIZE]
    keys,  # [slots, KV_HEADS, SIZE]
    values,
    tokens,
    query_stride,
    key_stride,
    value_stride,
    angle_stride,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A row is one head of one token. Keys have fewer rows, so the first programs take them too."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, WIDTH)[None, :]

    token = (row // HEADS).to(tl.int64)
    inside, angles = (token < tokens) & (column < SIZE), token * angle_stride
    heads = query + token * query_stride + row % HEADS * SIZE
    x = _rotated(
        heads, inside, query_norm, epsilon, cos + angles, sin + angles, column, SIZE, ROTARY
    )
    tl.store(out + row.to(tl.int64) * SIZE + column, x, inside)

    if tl.program_id(0) * ROWS < tokens * KV_HEADS:
        token, head = (row // KV_HEADS).to(tl.int64), row % KV_HEADS * SIZE
        inside, angles = (token < tokens) & (column < SIZE), token * angle_stride
        slot = tl.load(slots + token, token < tokens, 0) * (KV_HEADS * SIZE) + head + column
        heads = key + token * key_stride + head
        x = _rotated(
            heads, inside, key_norm, epsilon, cos + angles, sin + angles, column, SIZE, ROTARY
        )
        tl.store(keys + slot, x, inside)
        stored = tl.load(value + token * value_stride + head + column, inside)
        tl.store(values + slot, stored, inside)


@triton.jit(do_not_specialize=["rows"])
def silu_and_multiply(gate, up, out, rows, size, gate_stride, up_stride, WIDTH: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    row, column = at // size, at % size
    x = tl.load(gate + row * gate_stride + column, row < rows, 0.0).to(tl.float32)
    factor = tl.load(up + row * up_stride + column, row < rows, 0.0).to(tl.float32)
    tl.store(out + at, x / (1 + tl.exp(tl.minimum(-x, 80.0))) * factor, row < rows)
