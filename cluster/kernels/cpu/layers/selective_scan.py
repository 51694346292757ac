"""Mamba-1, in whose state each value has a decay of its own."""

import numpy as np
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import MATRIX, compile_routine
from cluster.kernels.cpu.base.simd import LANES, floats_at, floats_of, row_at, rows_at
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.dense.matmul import fill_panels
from cluster.kernels.cpu.layers.convolution import CONVOLUTION, channel_share, convolve
from cluster.kernels.cpu.layers.norm import NORM, normalise_one
from cluster.kernels.cpu.layers.part import Routine, batch_at, chunk_of, fill_share
from cluster.kernels.cpu.layers.vectors import load_at, multiply_add, sigmoid, softplus, store_at

MATRICES = "input", "selection", "steps", "output"
# `selection` makes the input of `steps`, the key and the query, each of which may have a norm.
# `slopes`, and a slot of `states`, have `depth` rows of channels. `skips` has one.
SELECTIVE_SCAN = np.dtype(
    [(name, MATRIX) for name in MATRICES]
    + [("convolution", CONVOLUTION), ("norms", NORM, 3)]
    + [(name, np.int64) for name in ("slopes", "skips", "states", "size", "rank", "depth")]
)
_PROJECT, _CONVOLVE, _SELECT, _NORMALISE, _SCAN, _OUTPUT = range(6)


@helper()
def _scan(
    layer: np.record, batch: np.record, column: int, projected: np.ndarray, selected: np.ndarray,
    steps: np.ndarray, mixed: np.ndarray, own: np.ndarray,
) -> None:  # fmt: skip
    """One vector of channels. Outputs take the inputs' place. `own` is working memory."""
    pitch, depth = 4 * layer.convolution.channels, layer.depth
    left, offset = layer.convolution.channels - column, 4 * column
    state, slopes = floats_of(own, 0, 0), floats_of(own, 1, 0)
    for i in range(depth):
        simd.store(slopes, i * LANES, load_at(layer.slopes + i * pitch + offset, left))
    for chunk in range(batch.chunks):
        top, end, read, write = chunk_of(batch, chunk)
        for i in range(depth):
            at = layer.states + (read * depth + i) * pitch + offset
            simd.store(state, i * LANES, load_at(at, left) if read >= 0 else simd.splat(0))
        for row in range(top, end):
            at, keys = row_at(mixed, row)[0] + offset, floats_of(selected, row, layer.rank)
            x, step = load_at(at, left), softplus(simd.load(floats_of(steps, row, column), 0))
            y = x * load_at(layer.skips + offset, left)
            for i in range(depth):
                decayed = simd.exp(step * simd.load(slopes, i * LANES)) * simd.load(
                    state, i * LANES
                )
                new = multiply_add(simd.splat(keys[i]), step * x, decayed)
                simd.store(state, i * LANES, new)
                y = multiply_add(simd.splat(keys[depth + i]), new, y)
            gate = load_at(row_at(projected, row)[0] + pitch + offset, left)
            store_at(at, left, y * gate * sigmoid(gate))
        for i in range(depth):
            at = layer.states + (write * depth + i) * pitch + offset
            store_at(at, left, simd.load(state, i * LANES))


def _step(
    layer: np.record, part: int, parts: int, step: int, batch_address: int, x_at: int, out_at: int,
    at: int,
) -> int:  # fmt: skip
    batch, channels, is_done = batch_at(batch_address), layer.convolution.channels, True
    rows, (first, last) = batch.rows, channel_share(channels, part, parts)
    projected, at = rows_at(at, rows, PANEL * layer.input.panels)
    selected, at = rows_at(at, rows, PANEL * layer.selection.panels)
    steps, at = rows_at(at, rows, PANEL * layer.steps.panels)
    mixed = rows_at(at, rows, channels)[0]
    if step == _PROJECT:
        is_done = fill_share(
            rows_at(x_at, rows, layer.size)[0], layer.input, projected, part, parts
        )
    elif step == _CONVOLVE:
        start, stride = row_at(projected, 0)
        convolve(layer.convolution, batch, (start + 4 * first, stride), first, last, mixed)
    elif step == _SELECT:
        is_done = fill_share(mixed, layer.selection, selected, part, parts)
    elif step == _NORMALISE:
        top, end = team.share(rows, part, parts)
        for row in range(top, end * (layer.norms[0].weight != 0)):
            at = row_at(selected, row)[0]
            for index in range(3):
                normalise_one(floats_at(at), layer.norms[index], floats_at(at))
                at += 4 * layer.norms[index].size
    elif step == _SCAN:  # A part's panels of the product are its channels.
        low, high = team.share(layer.steps.panels, part, parts)
        is_done = fill_panels(selected, layer.steps, steps, low, high)
        own = np.empty((2, layer.depth * LANES), np.float32)
        for column in range(first, last, LANES):
            _scan(layer, batch, column, projected, selected, steps, mixed, own)
    else:
        out = rows_at(out_at, rows, PANEL * layer.output.panels)[0]
        is_done = fill_share(mixed, layer.output, out, part, parts)
    return is_done


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "selective_scan", SELECTIVE_SCAN)


def routine_of(record: np.ndarray) -> Routine:
    panels = sum(record[0][name]["panels"] for name in MATRICES[:3])
    floats = int(PANEL * panels + record[0]["convolution"]["channels"])
    return Routine(routine(), record, _OUTPUT + 1, floats, _SCAN + 1, has_state=True)
