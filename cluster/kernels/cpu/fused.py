"""A run of Llama-shaped layers in one call, with no Python between them."""

from typing import Any

import numpy as np

from cluster.kernels.cpu import simd
from cluster.kernels.cpu.attention import CACHE, attend
from cluster.kernels.cpu.jit import kernel
from cluster.kernels.cpu.matmul import multiply
from cluster.kernels.cpu.routine import MATRIX
from cluster.kernels.cpu.simd import LANES, floats_of
from cluster.kernels.cpu.tile import PANEL

# `weight` is an address. A layer without this norm has 0 there.
NORM = np.dtype([("weight", np.int64), ("epsilon", np.float64)])
MATRICES = ("query", "key", "value", "output", "gate", "up", "down")
NORMS = ("attention_norm", "query_norm", "key_norm", "mlp_norm")
LAYER = np.dtype(
    [(name, MATRIX) for name in MATRICES] + [(name, NORM) for name in NORMS] + [("cache", CACHE)]
)


@kernel()
def normalise(x: Any, norm: Any, size: int, count: int, out: Any) -> None:
    """RMS-normalise the first `count` runs of `size` values in each row."""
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
def _gate(gate: Any, up: Any) -> None:
    """gate = silu(gate) * up"""
    gates, ups = simd.floats_at(gate.ctypes.data), simd.floats_at(up.ctypes.data)
    zero, one = simd.splat(0), simd.splat(1)
    for i in range(0, gate.size, LANES):
        x = simd.load(gates, i)
        simd.store(gates, i, x / (one + simd.exp(zero - x)) * simd.load(ups, i))


@kernel()
def _add(hidden: Any, change: Any) -> None:
    for row in range(len(hidden)):
        total, term = floats_of(hidden, row, 0), floats_of(change, row, 0)
        for i in range(hidden.shape[1]):
            total[i] += term[i]


@kernel()
def _output_for(matrix: Any, rows: int) -> Any:
    return np.empty((rows, matrix.panels * PANEL), np.float32)


@kernel()
def run_layers(hidden: Any, layers: Any, cos: Any, sin: Any, layout: Any, threads: int) -> None:
    """Update `hidden` in place. `layers` are `LAYER` records, all of one size."""
    (rows, size), first, one = hidden.shape, layers[0], np.int64(1)
    normed, change = np.empty_like(hidden), _output_for(first.down, rows)
    query, mixed = _output_for(first.query, rows), _output_for(first.query, rows)
    key, value = _output_for(first.key, rows), _output_for(first.value, rows)
    gate, up = _output_for(first.gate, rows), _output_for(first.up, rows)
    for index in range(len(layers)):
        layer = layers[index]
        cache = layer.cache
        normalise(hidden, layer.attention_norm, size, one, normed)
        multiply(normed, layer.query, query, threads)
        multiply(normed, layer.key, key, threads)
        multiply(normed, layer.value, value, threads)
        if layer.query_norm.weight:
            normalise(query, layer.query_norm, cache.size, cache.heads, query)
            normalise(key, layer.key_norm, cache.size, cache.kv_heads, key)
        _rotate(query, cache.heads, cos, sin)
        _rotate(key, cache.kv_heads, cos, sin)
        attend(query, key, value, cache, layout, mixed, threads)
        multiply(mixed, layer.output, change, threads)
        _add(hidden, change)

        normalise(hidden, layer.mlp_norm, size, one, normed)
        multiply(normed, layer.gate, gate, threads)
        multiply(normed, layer.up, up, threads)
        _gate(gate, up)
        multiply(gate, layer.down, change, threads)
        _add(hidden, change)
