"""down(gating(gate(x), up(x))): one MLP for all rows, or an expert for each pair.

A pair is a token and one of its chosen experts. The work is cut into runs, each some rows of one
expert, and the threads take equal shares of the runs' panels by their cost. So a thread reads long
stretches of weights, and prepares only the inputs of its own runs, in memory of its own.
"""

import numpy as np
from numba import carray
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.domains import peers
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import MATRIX_BYTES, call_routine, compile_routine, matrix_at
from cluster.kernels.cpu.base.simd import LANES, floats_at, integers_at
from cluster.kernels.cpu.base.tile import CACHE_LINE, PANEL
from cluster.kernels.cpu.dense.matmul import Rows, fill_prepared, padded
from cluster.kernels.cpu.layers.gates import GATING, gate_row
from cluster.kernels.cpu.layers.norm import scale
from cluster.kernels.cpu.layers.part import Routine, batch_at
from cluster.kernels.gating import HALVES, INTERLEAVED

# `gates`, `ups` and `downs` are addresses of `count` `MATRIX` records each. `ups` may be `gates`,
# and its columns begin at `up_column`. `x_floats` is the stride of the input's rows. Experts have
# `chosen` pairs for each row, and give their output a row for each, sorted by expert.
_ADDRESSES = "routine gates ups downs domains"
_FIELDS = f"{_ADDRESSES} count chosen x_floats width up_column weighs_inputs"
MLP = np.dtype([(name, np.int64) for name in _FIELDS.split()] + [("gating", GATING)])
GATE, DOWN = range(2)
# Its rows begin at `top`. `cost` is that of one panel, and `first` and `last` are a part's panels.
_RUN = np.dtype([(name, np.int64) for name in ("expert", "top", "rows", "cost", "first", "last")])

_RUN_ROWS = 128  # Products read their weights again for more than about this many.
_FREE_ROWS = 6 if LANES == 16 else 3  # This many take no longer than their weights do to arrive.
# Gates are made and used in pieces that stay in the cache, but are wide enough to repay a call.
_PIECE_FLOATS, _LEAST_COLUMNS = 1 << 16, 512


@helper()
def routes_at(scratch: int, pairs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Each pair's expert, its row in the output and its weight, and then the address after them."""
    indices, end = carray(integers_at(scratch), (2, pairs)), scratch + 20 * pairs
    weights = carray(floats_at(scratch + 16 * pairs), pairs)
    return indices[0], indices[1], weights, end + -end % CACHE_LINE


@helper()
def _sort(choices: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairs in the order of their experts, and where each expert's begin among them."""
    order, starts = np.empty(len(choices), np.int64), np.empty(count + 1, np.int64)
    for expert in range(count + 1):
        starts[expert] = 0
    for expert in choices:
        starts[expert] += 1
    for expert in range(count):
        starts[expert + 1] += starts[expert]
    for pair in range(len(choices) - 1, -1, -1):
        starts[choices[pair]] -= 1
        order[starts[choices[pair]]] = pair
    return order, starts


@helper()
def _share(starts: np.ndarray, panels: int, domains: int, part: int, parts: int) -> np.ndarray:
    """This part's runs, as `_RUN` records."""
    runs = np.empty(starts[-1] // _RUN_ROWS + min(starts[-1], len(starts)), _RUN)
    count = total = 0
    for expert in range(len(starts) - 1):
        rows = starts[expert + 1] - starts[expert]
        pieces = (rows + _RUN_ROWS - 1) // _RUN_ROWS
        for piece in range(pieces):
            run, (top, bottom) = runs[count], team.share(rows, piece, pieces)
            run.expert, run.top, run.rows = expert, starts[expert] + top, bottom - top
            run.cost = max(run.rows, _FREE_ROWS) + _FREE_ROWS // 3
            count, total = count + 1, total + run.cost
    low, high = peers(domains, part, parts)
    least, span = panels * low // parts, panels * high // parts - panels * low // parts
    begin, end = team.share(total * span, part - low, high - low)
    passed = kept = 0
    for index in range(count):
        run = runs[index]
        run.first = least + max((begin - passed) // run.cost, 0)
        run.last = least + min((end - passed) // run.cost, span)
        passed += run.cost * span
        if run.first < run.last:
            runs[kept] = run
            kept += 1
    return runs[:kept]


@helper()
def _prepared(matrix: np.record, top: int, rows: int, x: Rows, own: Rows) -> Rows:
    """Some of `x`, as the matrix takes them: in `own` unless that is as they are."""
    source = x[0] + top * x[1], x[1]
    if matrix.prepare:
        call_routine(matrix.prepare, matrix, (rows, np.int64(0), matrix.depth, *source, *own))
    return own if matrix.prepare else source


@helper()
def _inputs(
    mlp: np.record, matrix: np.record, run: np.record, order: np.ndarray, weights: np.ndarray,
    x: Rows, own: Rows,
) -> Rows:  # fmt: skip
    """As `_prepared`, for a run. `own` has a row to spare."""
    if not mlp.chosen:
        return _prepared(matrix, run.top, run.rows, x, own)
    for row in range(run.rows):
        pair, target = order[run.top + row], own[0] + row * own[1]
        source = x[0] + pair // mlp.chosen * x[1]
        if mlp.weighs_inputs or not matrix.prepare:
            copy = own[0] + run.rows * own[1] if matrix.prepare else target
            factor = weights[pair] if mlp.weighs_inputs else np.float32(1)
            scale(floats_at(source), matrix.depth, factor, floats_at(copy))
            source = copy
        _prepared(matrix, np.int64(0), np.int64(1), (source, x[1]), (target, own[1]))
    return own


@helper()
def _gate(
    mlp: np.record, run: np.record, first: int, last: int, inputs: tuple[Rows, Rows], own: Rows,
    out: Rows,
) -> bool:  # fmt: skip
    """Panels `first` to `last` of the activation. The products go to `own`, side by side.

    Where ups begin within a panel, neighbours both compute the panel between them.
    """
    gate = matrix_at(mlp.gates + run.expert * MATRIX_BYTES)
    each, ups = 1 + (mlp.gating.form == INTERLEAVED), own[0] + 4 * PANEL * (last - first)
    target, end = (own[0] - 4 * PANEL * each * first, own[1]), min(each * last, gate.panels)
    is_done = fill_prepared(gate, run.rows, each * first, end, inputs[0], target)
    if mlp.gating.form == HALVES:
        up = matrix_at(mlp.ups + run.expert * MATRIX_BYTES)
        start, skipped = divmod(mlp.up_column + PANEL * first, PANEL)
        target = ups - 4 * PANEL * start, own[1]
        end = min(start + last - first + (skipped > 0), up.panels)
        is_done &= fill_prepared(up, run.rows, start, end, inputs[1], target)
        ups += 4 * skipped
    count = min(PANEL * last, mlp.width) - PANEL * first
    for row in range(run.rows):
        offset, gates = (run.top + row) * out[1] + 4 * PANEL * first, own[0] + row * own[1]
        factors = floats_at(ups + row * own[1])
        gate_row(mlp.gating, floats_at(gates), factors, floats_at(out[0] + offset), count)
    return is_done


def _step(
    mlp: np.record, part: int, parts: int, step: int, batch: int, x_at: int, out_at: int, at: int
) -> int:
    rows, is_down, is_done = batch_at(batch).rows, step == DOWN, True
    choices, places, weights, gated_at = routes_at(at, rows * mlp.chosen)
    order, starts = _sort(choices, mlp.count)  # Each part sorts, which is quicker than to wait.
    starts[mlp.count] = max(len(order), rows)  # A dense MLP has no pairs.
    for row in range(len(order) * (part == 0 and not is_down)):
        places[order[row]] = row
    gated_panels = -(-mlp.width // PANEL)
    panels = matrix_at(mlp.downs).panels if is_down else gated_panels
    runs, most = _share(starts, panels, mlp.domains, part, parts), 1
    firsts, pitch = (mlp.downs, 4 * mlp.width) if is_down else (mlp.gates, 4 * mlp.x_floats)
    for run in runs:  # Experts may differ in type.
        offset, most = run.expert * MATRIX_BYTES, max(most, run.rows)
        for stack in firsts, firsts if is_down else mlp.ups:
            pitch = max(pitch, matrix_at(stack + offset).row_bytes)
    pitch += -pitch % CACHE_LINE
    pitch |= CACHE_LINE  # A power of two would crowd one cache set.
    piece = min(gated_panels, max(_LEAST_COLUMNS, _PIECE_FLOATS // most) // PANEL)
    room, piece_bytes = (most + 1) * pitch, 4 * PANEL * (2 * piece + 1)
    memory, start = simd.aligned_bytes(room if is_down else 2 * room + most * piece_bytes)
    x, gated = (x_at, 4 * mlp.x_floats), (gated_at, 4 * PANEL * gated_panels)
    for run in runs:
        matrix = matrix_at(firsts + run.expert * MATRIX_BYTES)
        if is_down:
            taken = _prepared(matrix, run.top, run.rows, gated, (start, pitch))
            out = out_at + 4 * PANEL * panels * run.top, 4 * PANEL * panels
            is_done &= fill_prepared(matrix, run.rows, run.first, run.last, taken, out)
            continue
        for_gate = for_up = _inputs(mlp, matrix, run, order, weights, x, (start, pitch))
        up = matrix_at(mlp.ups + run.expert * MATRIX_BYTES)
        if up.prepare != matrix.prepare:
            for_up = _inputs(mlp, up, run, order, weights, x, (start + room, pitch))
        pieces, made = -(-(run.last - run.first) // piece), (start + 2 * room, piece_bytes)
        for index in range(pieces):
            left, right = team.share(run.last - run.first, index, pieces)
            first, last = run.first + left, run.first + right
            is_done &= _gate(mlp, run, first, last, (for_gate, for_up), made, gated)
    simd.keep(memory)
    return is_done


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "mlp", MLP)


def row_floats(mlp: np.void) -> int:
    """Of scratch memory, besides one cache line."""
    return int(5 * mlp["chosen"] + max(mlp["chosen"], 1) * padded(mlp["width"]))


def routine_of(record: np.ndarray) -> Routine:
    """For a dense MLP."""
    return Routine(routine(), record, DOWN + 1, row_floats(record[0]))
