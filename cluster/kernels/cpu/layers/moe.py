"""A block of experts, from its router to its sum, as steps that a team of threads shares.

A pair is a token and one of its chosen experts. A shared expert is one that every token chooses.
"""

from functools import cache
from typing import Any

import numpy as np

from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.routine import MATRIX, MATRIX_BYTES, compile_routine, matrix_at
from cluster.kernels.cpu.base.simd import floats_of, rows_at
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.dense.matmul import fill_panels, padded
from cluster.kernels.cpu.layers.gates import gate_row
from cluster.kernels.cpu.layers.part import batch_at

# `gate_ups` and `downs` are addresses of `MATRIX` arrays, and `correction` of floats, or 0. A block
# with no shared expert, or no weight for it, has matrices of no panels there.
_NUMBERS = (
    "routine gate_ups downs correction size width count chosen groups chosen_groups is_sigmoid "
    "normalises activation"
)
_MATRICES = "router", "shared_gate", "shared_up", "shared_down", "shared_weight"
MOE = np.dtype(
    [(name, np.int64) for name in _NUMBERS.split()]
    + [("scale", np.float64)]
    + [(name, MATRIX) for name in _MATRICES]
)
STEPS = 5
_ROUTE, _SORT, _GATE, _DOWN, _COMBINE = range(STEPS)


def row_floats(moe: Any) -> int:
    """How much scratch memory `_step` needs for each row."""
    panels = sum(moe[name]["panels"] for name in _MATRICES)
    by_pair = 2 * moe["width"] + padded(moe["size"]) + 3
    return int(PANEL * panels + moe["chosen"] * by_pair + moe["count"] + 1)


@helper()
def _choose(moe: Any, logits: Any, choices: Any, weights: Any) -> None:
    """For one token. `logits` become scores. Of two that tie, the first is chosen."""
    count, size = moe.count, moe.count // moe.groups
    peak, total = logits[0], np.float32(0)
    for i in range(count):
        peak = max(peak, logits[i])
    for i in range(count):
        logits[i] = 1 / (1 + np.exp(-logits[i])) if moe.is_sigmoid else np.exp(logits[i] - peak)
        total += logits[i]
    ranked = np.empty(count, np.float32)
    for i in range(count):
        logits[i] /= 1 if moe.is_sigmoid else total
        ranked[i] = logits[i] + (simd.floats_at(moe.correction)[i] if moe.correction else 0)
    merits = np.empty(moe.groups, np.float32)  # A group's is the sum of its two best.
    for group in range(moe.groups):
        best = second = np.float32(-np.inf)
        for i in range(group * size, (group + 1) * size):
            best, second = max(best, ranked[i]), max(second, min(best, ranked[i]))
        merits[group] = best + second
    for group in range(moe.groups):
        better = 0
        for other in range(moe.groups):
            better += merits[other] > merits[group] or (
                merits[other] == merits[group] and other < group
            )
        for i in range(group * size, (group + 1) * size * (better >= moe.chosen_groups)):
            ranked[i] = -np.inf
    total = np.float32(0)
    for rank in range(moe.chosen):
        expert = 0
        for i in range(count):
            expert = i if ranked[i] > ranked[expert] else expert
        ranked[expert], choices[rank], weights[rank] = -np.inf, expert, logits[expert]
        total += logits[expert]
    for rank in range(moe.chosen):
        weights[rank] *= moe.scale / (total + np.float32(1e-20) if moe.normalises else 1)


@helper()
def _sort(choices: Any, places: Any, starts: Any) -> None:
    """Give each pair its row, by expert. Expert `e` has those from `starts[e]`."""
    for i in range(len(starts)):
        starts[i] = 0
    for pair in range(len(choices)):
        starts[int(choices[pair])] += 1
    for i in range(1, len(starts)):
        starts[i] += starts[i - 1]
    for pair in range(len(choices) - 1, -1, -1):
        starts[int(choices[pair])] -= 1
        places[pair] = starts[int(choices[pair])]


@helper()
def _multiply(moe: Any, step: int, x: Any, out: Any, starts: Any, part: int, parts: int) -> bool:
    """This part's share of the panels of the experts that have rows."""
    panels, used = moe.width // PANEL if step == _GATE else out.shape[1] // PANEL, 0
    for expert in range(moe.count):
        used += starts[expert] < starts[expert + 1]
    (begin, end), is_done = team.share(used * panels, part, parts), True
    for expert in range(moe.count):
        top, bottom = int(starts[expert]), int(starts[expert + 1])
        if top == bottom:
            continue
        first, last = max(begin, 0), min(end, panels)
        begin, end = begin - panels, end - panels
        if first >= last:
            continue
        matrix = matrix_at((moe.gate_ups if step == _GATE else moe.downs) + expert * MATRIX_BYTES)
        inputs, outputs, is_whole = x[top:bottom], out[top:bottom], last - first == panels
        if step == _GATE and not is_whole:
            is_done &= fill_panels(inputs, matrix, outputs, first + panels, last + panels)
        is_done &= fill_panels(inputs, matrix, outputs, first, matrix.panels if is_whole else last)
        for row in range(top, bottom * (step == _GATE)):
            gates, ups = floats_of(out, row, 0), floats_of(out, row, moe.width)
            gate_row(gates, ups, first * PANEL, last * PANEL, moe.activation)
    return is_done


def _step(
    moe: Any, part: int, parts: int, step: int, batch: int, x_at: int, out_at: int, at: int
) -> int:
    """`x` has rows of `moe.size` values, and `out` rows of whole panels."""
    rows = batch_at(batch).rows
    pairs, down, is_done = rows * moe.chosen, -(-moe.size // PANEL) * PANEL, True
    x, out, none = rows_at(x_at, rows, moe.size)[0], rows_at(out_at, rows, down)[0], np.int64(0)
    moved, at = rows_at(at, pairs, down)  # Each pair's input, and later its output.
    gated, at = rows_at(at, pairs, 2 * moe.width)
    logits, at = rows_at(at, rows, PANEL * moe.router.panels)
    shared_gate, at = rows_at(at, rows, PANEL * moe.shared_gate.panels)
    shared_up, at = rows_at(at, rows, PANEL * moe.shared_gate.panels)
    shared, at = rows_at(at, rows, PANEL * moe.shared_down.panels)
    shared_weight, at = rows_at(at, rows, PANEL * moe.shared_weight.panels)
    routes, at = rows_at(at, np.int64(3), pairs)  # Indices too, which floats hold exactly.
    starts = rows_at(at, np.int64(1), moe.count + 1)[0][0]
    choices, weights, places = routes[0], routes[1], routes[2]
    top, end = team.share(rows, part, parts)
    if step == _ROUTE:
        is_done &= fill_panels(x[top:end], moe.router, logits[top:end], none, moe.router.panels)
        matrix = moe.shared_weight
        is_done &= fill_panels(x[top:end], matrix, shared_weight[top:end], none, matrix.panels)
        for row in range(top, end):
            _choose(moe, logits[row], choices[row * moe.chosen :], weights[row * moe.chosen :])
    elif step == _SORT:
        # Sorting is quick, so each part does it all, and then copies only its own rows.
        own_places, own_starts = np.empty_like(places), np.empty_like(starts)
        _sort(choices, own_places, own_starts)
        for i in range(len(starts) * (part == 0)):
            starts[i] = own_starts[i]
        for pair in range(top * moe.chosen, end * moe.chosen):
            places[pair] = own_places[pair]
            source, target = (
                floats_of(x, pair // moe.chosen, 0),
                floats_of(moved, int(places[pair]), 0),
            )
            for i in range(moe.size):
                target[i] = source[i]
    elif step == _GATE:
        is_done &= _multiply(moe, step, moved, gated, starts, part, parts)
        first, last = team.share(moe.shared_gate.panels, part, parts)
        is_done &= fill_panels(x, moe.shared_gate, shared_gate, first, last)
        is_done &= fill_panels(x, moe.shared_up, shared_up, first, last)
        for row in range(rows):
            gates, ups = floats_of(shared_gate, row, 0), floats_of(shared_up, row, 0)
            gate_row(gates, ups, first * PANEL, last * PANEL, moe.activation)
    elif step == _DOWN:
        is_done &= _multiply(moe, step, gated, moved, starts, part, parts)
        first, last = team.share(moe.shared_down.panels, part, parts)
        is_done &= fill_panels(shared_gate, moe.shared_down, shared, first, last)
    for row in range(top, end * (step == _COMBINE)):
        total, weight = floats_of(out, row, 0), np.float32(1)
        if moe.shared_weight.panels:
            weight = np.float32(1 / (1 + np.exp(-shared_weight[row, 0])))
        for i in range(down):
            total[i] = weight * shared[row, i] if moe.shared_down.panels else 0
        for pair in range(row * moe.chosen, (row + 1) * moe.chosen):
            term, weight = floats_of(moved, int(places[pair]), 0), weights[pair]
            for i in range(down):
                total[i] += weight * term[i]
    return is_done


@cache
def routine() -> Any:
    return compile_routine(_step, "experts", MOE)
