"""One head's matrix of state, taken through some tokens: the gated delta rule, and Mamba-2's.

    state = decay * state + key x (rate * (value - key . (decay * state)));  output = query . state

Mamba-2 subtracts nothing from its value. Columns are independent, so a strip of them stays in the
first cache while the tokens pass. Each token takes one pass, with the same arithmetic whatever
comes before or after it, so no result depends on where a prompt is cut.
"""

import numpy as np

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import LANES, VectorType, floats_at, floats_of, row_at
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.layers.vectors import copy, multiply_add, prefetch, store_at

# A row of `tokens` has these, each `span` floats long. The rate fills its first vector.
DECAY, KEY, DECAYED_KEY, QUERY, RATE, VALUE = range(6)
Strided = tuple[int, int]  # An address, and the bytes from one row to the next.
_Pair = tuple[VectorType, VectorType]
_STRIP_BYTES = 4 * PANEL
_AHEAD_BYTES = _STRIP_BYTES // 2  # A lone token has two passes in which to prefetch a strip.


@helper()
def _recall(state: Strided, depth: int, keys: int, ahead: int) -> _Pair:
    low = high = simd.splat(0)
    for i in range(depth):
        prefetch(ahead + i * _AHEAD_BYTES)
        row, key = floats_at(state[0] + i * state[1]), simd.splat(floats_at(keys)[i])
        low = multiply_add(key, simd.load(row, 0), low)
        high = multiply_add(key, simd.load(row, LANES), high)
    return low, high


@helper()
def _advance(
    source: Strided, target: Strided, depth: int, token: int, span: int, next_keys: int,
    update: _Pair, ahead: int,
) -> tuple[_Pair, _Pair]:  # fmt: skip
    """Returns the token's output, and what the next one recalls."""
    decays, keys = floats_at(token + 4 * DECAY * span), floats_at(token + 4 * KEY * span)
    queries = floats_at(token + 4 * QUERY * span)
    out_low = out_high = next_low = next_high = simd.splat(0)
    for i in range(depth):
        prefetch(ahead + i * _AHEAD_BYTES)
        old, new = floats_at(source[0] + i * source[1]), floats_at(target[0] + i * target[1])
        decay, key = simd.splat(decays[i]), simd.splat(keys[i])
        low = multiply_add(key, update[0], decay * simd.load(old, 0))
        high = multiply_add(key, update[1], decay * simd.load(old, LANES))
        simd.store(new, 0, low)
        simd.store(new, LANES, high)
        query, key = simd.splat(queries[i]), simd.splat(floats_at(next_keys)[i])
        out_low, out_high = multiply_add(query, low, out_low), multiply_add(query, high, out_high)
        next_low, next_high = multiply_add(key, low, next_low), multiply_add(key, high, next_high)
    return (out_low, out_high), (next_low, next_high)


@helper()
def scan(
    layer: np.record, tokens: np.ndarray, before: int, after: int, skip: np.float32, out: Strided,
    strip: int,
) -> None:  # fmt: skip
    """From the state at `before`, or zeros if that is 0, to `after`. `strip` is working memory.

    Each output also gets `skip` times its value. The next head's state is prefetched.
    """
    depth, width, span, last = layer.key_size, layer.value_size, layer.span, len(tokens) - 1
    own, zero, recalling = (strip, _STRIP_BYTES), simd.splat(0), 4 * DECAYED_KEY * span
    for column in range(0, width, PANEL):
        left, ahead = width - column, (before or after) + 4 * depth * (width + column)
        source, target = (before + 4 * column, 4 * width), (after + 4 * column, 4 * width)
        if left < PANEL or not before:
            for i in range(depth):
                row = strip + i * _STRIP_BYTES
                simd.store(floats_at(row), 0, zero)
                simd.store(floats_at(row), LANES, zero)
                copy(source[0] + i * source[1], left * (before != 0), row)
            source = own
        recalled = _recall(source, depth, row_at(tokens, 0)[0] + recalling, ahead)
        for index in range(last + 1):
            values = floats_of(tokens, index, VALUE * span + column)
            low, high = simd.load(values, 0), simd.load(values, LANES)
            rate = simd.load(floats_of(tokens, index, RATE * span), 0)
            recalled = recalled if layer.is_delta else (zero, zero)
            output, recalled = _advance(
                own if index else source, target if index == last and left >= PANEL else own, depth,
                row_at(tokens, index)[0], span, row_at(tokens, min(index + 1, last))[0] + recalling,
                (rate * (low - recalled[0]), rate * (high - recalled[1])),
                strip if index else ahead + depth * _AHEAD_BYTES,
            )  # fmt: skip
            at = out[0] + index * out[1] + 4 * column
            store_at(at, left, multiply_add(simd.splat(skip), low, output[0]))
            store_at(at + 4 * LANES, left - LANES, multiply_add(simd.splat(skip), high, output[1]))
        for i in range(depth * (left < PANEL)):
            copy(strip + i * _STRIP_BYTES, left, target[0] + i * target[1])
