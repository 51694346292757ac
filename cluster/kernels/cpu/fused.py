"""Consecutive Llama-style layers in one kernel call, with no Python between them."""

from typing import Any

import numpy as np
from numba import prange

from cluster.kernels.cpu import simd, team
from cluster.kernels.cpu.attention import CACHE, attend_share, store_rows
from cluster.kernels.cpu.jit import kernel
from cluster.kernels.cpu.matmul import fill_panels
from cluster.kernels.cpu.routine import MATRIX
from cluster.kernels.cpu.simd import LANES, floats_of
from cluster.kernels.cpu.tile import PANEL
from cluster.messages import BatchLayout

# `weight` is an address. A layer without this norm has 0 there.
NORM = np.dtype([("weight", np.int64), ("epsilon", np.float64)])
MATRICES = ("query", "key", "value", "output", "gate", "up", "down")
NORMS = ("attention_norm", "query_norm", "key_norm", "mlp_norm")
LAYER = np.dtype(
    [(name, MATRIX) for name in MATRICES] + [(name, NORM) for name in NORMS] + [("cache", CACHE)]
)
_STEPS = 8  # Per layer. Each step is split among the threads, by rows or by columns.
_ATTENTION_NORM, _PROJECT, _STORE, _ATTEND, _OUTPUT, _MLP_NORM, _GATE, _DOWN = range(_STEPS)


@kernel()
def normalise(x: Any, norm: Any, size: int, count: int, out: Any) -> None:
    """Apply RMSNorm to each of the first `count` segments of `size` values in each row."""
    weight, whole = simd.floats_at(norm.weight), size - size % LANES
    for row in range(len(x)):
        for run in range(count):
            source, target = floats_of(x, row, run * size), floats_of(out, row, run * size)
            squares = simd.splat(0)
            for i in range(0, whole, LANES):
                squares = squares + simd.load(source, i) * simd.load(source, i)
            total = simd.lane_sum(squares)
            for i in range(whole, size):
                total += source[i] * source[i]
            scale = np.float32(1 / np.sqrt(total / size + norm.epsilon))
            for i in range(size):
                target[i] = source[i] * scale * weight[i]


@kernel()
def _rotate(x: Any, heads: int, cos: Any, sin: Any) -> None:
    size = cos.shape[1]
    half = size // 2
    for row in range(len(x)):
        c, s = floats_of(cos, row, 0), floats_of(sin, row, 0)
        for head in range(heads):
            low, high = floats_of(x, row, head * size), floats_of(x, row, head * size + half)
            for i in range(half):
                low[i], high[i] = low[i] * c[i] - high[i] * s[i], high[i] * c[i] + low[i] * s[i]


@kernel()
def _fill_share(
    counters: Any, x: Any, matrix: Any, out: Any, part: int, parts: int
) -> tuple[int, int]:
    """Compute this part's columns of the product, and return their range."""
    first, last = team.share(matrix.panels, part, parts)
    fill_panels(counters, x, matrix, out, first, last)
    return first * PANEL, last * PANEL


@kernel()
def _gate(gate: Any, up: Any, first: int, last: int) -> None:
    """gate = silu(gate) * up, in these columns."""
    zero, one = simd.splat(0), simd.splat(1)
    for row in range(len(gate)):
        gates, ups = floats_of(gate, row, 0), floats_of(up, row, 0)
        for i in range(first, last, LANES):
            x = simd.load(gates, i)
            simd.store(gates, i, x / (one + simd.exp(zero - x)) * simd.load(ups, i))


@kernel()
def _add_product(
    counters: Any, hidden: Any, x: Any, matrix: Any, delta: Any, part: int, parts: int
) -> None:
    first, last = _fill_share(counters, x, matrix, delta, part, parts)
    for row in range(len(hidden)):
        total, term = floats_of(hidden, row, 0), floats_of(delta, row, 0)
        for i in range(first, min(last, hidden.shape[1])):
            total[i] += term[i]


@kernel()
def _work(
    counters: Any,
    hidden: Any,
    layers: Any,
    cos: Any,
    sin: Any,
    layout: Any,
    scratch: Any,
    parts: int,
) -> None:
    normed, query, key, value, attended, gate, up, delta = scratch
    (rows, size), steps, one = hidden.shape, len(layers) * _STEPS, np.int64(1)
    while True:
        step, part = team.take(counters, steps, parts)
        if step == steps:
            return
        layer, step = layers[step // _STEPS], step % _STEPS
        cache, (top, end) = layer.cache, team.share(rows, part, parts)
        if step in (_ATTENTION_NORM, _MLP_NORM):
            norm = layer.mlp_norm if step == _MLP_NORM else layer.attention_norm
            normalise(hidden[top:end], norm, size, one, normed[top:end])
        elif step == _PROJECT:
            _fill_share(counters, normed, layer.query, query, part, parts)
            _fill_share(counters, normed, layer.key, key, part, parts)
            _fill_share(counters, normed, layer.value, value, part, parts)
        elif step == _STORE:
            queries, keys = query[top:end], key[top:end]
            if layer.query_norm.weight:
                normalise(queries, layer.query_norm, cache.size, cache.heads, queries)
                normalise(keys, layer.key_norm, cache.size, cache.kv_heads, keys)
            _rotate(queries, cache.heads, cos[top:end], sin[top:end])
            _rotate(keys, cache.kv_heads, cos[top:end], sin[top:end])
            store_rows(key, value, cache, layout, top, end)
        elif step == _ATTEND:
            attend_share(counters, query, cache, layout, attended, part, parts)
        elif step == _OUTPUT:
            _add_product(counters, hidden, attended, layer.output, delta, part, parts)
        elif step == _GATE:
            _fill_share(counters, normed, layer.up, up, part, parts)
            first, last = _fill_share(counters, normed, layer.gate, gate, part, parts)
            _gate(gate, up, first, last)
        elif step == _DOWN:
            _add_product(counters, hidden, gate, layer.down, delta, part, parts)
        team.finish(counters)


@kernel()
def _output_for(matrix: Any, rows: int) -> Any:
    return np.empty((rows, matrix.panels * PANEL), np.float32)


@kernel(parallel=True)
def run_layers(hidden: Any, layers: Any, cos: Any, sin: Any, layout: Any, threads: int) -> None:
    """Update `hidden` in place. `layers` are `LAYER` records, all of one size."""
    rows, first, counters = len(hidden), layers[0], team.new_counters()
    normed, delta = np.empty_like(hidden), _output_for(first.down, rows)
    query, attended = _output_for(first.query, rows), _output_for(first.query, rows)
    key, value = _output_for(first.key, rows), _output_for(first.value, rows)
    gate, up = _output_for(first.gate, rows), _output_for(first.up, rows)
    if threads == 1:
        scratch = normed, query, key, value, attended, gate, up, delta
        _work(counters, hidden, layers, cos, sin, layout, scratch, threads)
    else:
        # Numba can pass arrays into a prange body, but not tuples of arrays.
        starts, positions, blocks = layout
        for _ in prange(threads):
            _work(
                counters, hidden, layers, cos, sin, BatchLayout(starts, positions, blocks),
                (normed, query, key, value, attended, gate, up, delta), threads,
            )  # fmt: skip
    team.raise_if_failed(counters)
