"""Consecutive layers, or one part of a layer, in one kernel call with no Python in between."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from cluster.kernels.cpu.attention.online_attention import CACHE
from cluster.kernels.cpu.attention.paged import layout_words, store_rows
from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import helper, kernel
from cluster.kernels.cpu.base.memory import aligned_floats
from cluster.kernels.cpu.base.routine import MATRIX, call_routine, compile_routine, record_reader
from cluster.kernels.cpu.base.simd import LANES, floats_of, row_at, rows_at
from cluster.kernels.cpu.base.tile import CACHE_LINE, PANEL
from cluster.kernels.cpu.dense.matmul import fill_panels, padded
from cluster.kernels.cpu.layers import moe
from cluster.kernels.cpu.layers.gates import gate_row
from cluster.messages import BatchLayout

# `weight` is an address, of `size` values. A layer without this norm has 0 there.
NORM = np.dtype([("weight", np.int64), ("size", np.int64), ("epsilon", np.float64)])
MATRICES = ("query", "key", "value", "output", "gate", "up", "down")
NORMS = ("attention_norm", "query_norm", "key_norm", "attended_norm", "mlp_norm", "mlp_output_norm")
# A layer has either `gate`, `up` and `down`, or `moe`. `rotates` is whether it applies RoPE.
# A part has only its attention, or only its MLP.
LAYER = np.dtype(
    [(name, MATRIX) for name in MATRICES]
    + [(name, NORM) for name in NORMS]
    + [("cache", CACHE), ("moe", moe.MOE), ("activation", np.int64), ("rotates", np.int64)]
    + [("residual_scale", np.float64)]
)
# Each step is split among the threads, by rows or by columns. Those of `moe` come last.
_BEGIN, _PROJECT, _STORE, _ATTEND, _OUTPUT, _MLP_NORM, _GATE, _DOWN, _END, _EXPERTS = range(10)
_layer_at, _BYTES = record_reader(LAYER), LAYER.itemsize
# `layers` and `program` are addresses. The last four are the widths of RoPE and of the buffers.
_JOB_FIELDS = "layers program steps is_part size rotated queries keys gates"
_JOB = np.dtype([(name, np.int64) for name in _JOB_FIELDS.split()])


@kernel()
def normalise(x: Any, norm: Any, columns: int, out: Any) -> None:
    """Apply RMSNorm to each segment of `norm.size` values, in each row's first `columns`."""
    weight, size, whole = simd.floats_at(norm.weight), norm.size, norm.size - norm.size % LANES
    for row in range(len(x) * (norm.weight != 0)):
        for run in range(columns // size):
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


@helper()
def _rotate(x: Any, heads: int, size: int, cos: Any, sin: Any) -> None:
    half = cos.shape[1] // 2  # RoPE may cover only the start of each head.
    for row in range(len(x)):
        c, s = floats_of(cos, row, 0), floats_of(sin, row, 0)
        for head in range(heads):
            low, high = floats_of(x, row, head * size), floats_of(x, row, head * size + half)
            for i in range(half):
                low[i], high[i] = low[i] * c[i] - high[i] * s[i], high[i] * c[i] + low[i] * s[i]


@helper()
def _fill_share(x: Any, matrix: Any, out: Any, part: int, parts: int) -> bool:
    first, last = team.share(matrix.panels, part, parts)
    return fill_panels(x, matrix, out, first, last)


@helper()
def _add(hidden: Any, delta: Any, norm: Any, scale: float) -> None:
    normalise(delta, norm, hidden.shape[1], delta)
    for row in range(len(hidden)):
        total, term = floats_of(hidden, row, 0), floats_of(delta, row, 0)
        for i in range(hidden.shape[1]):
            total[i] += term[i] * np.float32(scale)


def _work(
    job: Any, _: int, parts: int, rows: int, hidden_at: int, rope: int, layout: int, scratch: int
) -> int:
    """`rope` has the rows' cos and then their sin. `scratch` begins with the team's counters."""
    size, program, counters = job.size, simd.integers_at(job.program), scratch
    hidden, (all_cos, at) = rows_at(hidden_at, rows, size)[0], rows_at(rope, rows, job.rotated)
    all_sin = rows_at(at, rows, job.rotated)[0]
    delta, at = rows_at(scratch + CACHE_LINE, rows, -(-size // PANEL) * PANEL)
    query, at = rows_at(at, rows, job.queries)
    attended, at = rows_at(at, rows, job.queries)
    key, at = rows_at(at, rows, job.keys)
    value, at = rows_at(at, rows, job.keys)
    gate, at = rows_at(at, rows, job.gates)
    up, at = rows_at(at, rows, job.gates)
    normed, for_experts = rows_at(at, rows, size)
    normed = hidden if job.is_part else normed
    while True:
        number, part = team.take(counters, job.steps, parts)
        if number == job.steps:
            return 1
        index, step, is_done = program[2 * number], program[2 * number + 1], True
        layer, (top, end) = _layer_at(job.layers + index * _BYTES), team.share(rows, part, parts)
        cache, own, own_delta = layer.cache, hidden[top:end], delta[top:end]
        if step == _END or (step == _BEGIN and index):
            last = _layer_at(job.layers + (index - (step == _BEGIN)) * _BYTES)
            _add(own, own_delta, last.mlp_output_norm, last.residual_scale)
        if step == _BEGIN:
            normalise(own, layer.attention_norm, size, normed[top:end])
        elif step == _PROJECT:
            is_done &= _fill_share(normed, layer.query, query, part, parts)
            is_done &= _fill_share(normed, layer.key, key, part, parts)
            is_done &= _fill_share(normed, layer.value, value, part, parts)
        elif step == _STORE:
            queries, keys = query[top:end], key[top:end]
            normalise(queries, layer.query_norm, cache.heads * cache.size, queries)
            normalise(keys, layer.key_norm, cache.kv_heads * cache.size, keys)
            if layer.rotates:
                cos, sin = all_cos[top:end], all_sin[top:end]
                _rotate(queries, cache.heads, cache.size, cos, sin)
                _rotate(keys, cache.kv_heads, cache.size, cos, sin)
            store_rows(key, value, cache, layout, top, end)
        elif step == _ATTEND:
            pitch = query.strides[0]
            terms = part, parts, layout, row_at(query, 0)[0], pitch, row_at(attended, 0)[0], pitch
            is_done = call_routine(cache.routine, cache, terms) != 0
        elif step == _OUTPUT:
            is_done = _fill_share(attended, layer.output, delta, part, parts)
        elif step == _MLP_NORM:
            _add(own, own_delta, layer.attended_norm, layer.residual_scale)
            normalise(own, layer.mlp_norm, size, normed[top:end])
        elif step == _GATE:
            is_done &= _fill_share(normed, layer.up, up, part, parts)
            is_done &= _fill_share(normed, layer.gate, gate, part, parts)
            first, stop = team.share(layer.gate.panels, part, parts)
            for row in range(rows):
                gates, ups = floats_of(gate, row, 0), floats_of(up, row, 0)
                gate_row(gates, ups, first * PANEL, stop * PANEL, layer.activation)
        elif step == _DOWN:
            is_done = _fill_share(gate, layer.down, delta, part, parts)
        elif step >= _EXPERTS:
            x, out = row_at(normed, 0)[0], row_at(delta, 0)[0]
            terms = part, parts, step - _EXPERTS, rows, x, out, for_experts
            is_done = call_routine(layer.moe.routine, layer.moe, terms) != 0
        team.finish(counters, is_done)
        if not is_done:
            return 0


@cache
def routine() -> Any:
    return compile_routine(_work, "layers", _JOB)


def _steps_of(layer: np.void, is_part: bool) -> Sequence[int]:
    attention = range(_PROJECT, _MLP_NORM)
    mlp = range(_EXPERTS, _EXPERTS + moe.STEPS) if layer["moe"]["count"] else (_GATE, _DOWN)
    if is_part:
        return attention if layer["query"]["panels"] else mlp
    return _BEGIN, *attention, _MLP_NORM, *mlp


class Layers:
    """Consecutive `LAYER` records, or that of one part, ready to run."""

    def __init__(self, layers: np.ndarray, size: int) -> None:
        self._is_part = is_part = not layers[0]["attention_norm"]["weight"]
        steps = [(i, step) for i, layer in enumerate(layers) for step in _steps_of(layer, is_part)]
        steps += [] if is_part else [(len(layers) - 1, _END)]
        self._records, self._program = layers, np.array(steps, np.int64)
        self._steps_for_kv = 0 if is_part else steps.index((len(layers) - 1, _STORE)) + 1
        widths = [PANEL * int(layers[name]["panels"].max()) for name in ("query", "key", "gate")]
        fields = layers.ctypes.data, self._program.ctypes.data, 0, is_part, size, 0, *widths
        self._job = np.array([fields], _JOB)
        for_experts = max(moe.row_floats(layer["moe"]) for layer in layers)
        self._row_floats = 2 * (sum(widths) + padded(size)) + for_experts

    def run(
        self,
        hidden: np.ndarray,
        rope: np.ndarray,
        layout: BatchLayout,
        threads: int,
        only_kv: bool = False,
    ) -> np.ndarray:
        """Whole layers update `hidden` in place. `rope` is [cos and sin, rows, rotated columns].

        With `only_kv` nothing will read `hidden`, so the last layer stops once its KV is stored.
        """
        if not all(one.dtype == np.float32 and one.flags.c_contiguous for one in (hidden, rope)):
            raise ValueError("expected contiguous float32 rows")
        self._job["rotated"], words = rope.shape[2], layout_words(layout)
        self._job["steps"] = self._steps_for_kv if only_kv else len(self._program)
        scratch = aligned_floats(CACHE_LINE + len(hidden) * self._row_floats)
        scratch[:CACHE_LINE] = 0
        arrays = hidden, rope, words, scratch
        team.run(routine(), self._job, threads, len(hidden), *(one.ctypes.data for one in arrays))
        if not self._is_part:
            return hidden
        (rows, size), delta = hidden.shape, scratch[CACHE_LINE // 4 :]
        return delta[: rows * padded(size)].reshape(rows, padded(size))[:, :size]
