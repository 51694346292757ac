"""A block of experts, from its router to its sum.

A shared expert is one that every token takes. It runs while the others are being chosen, so that
all threads have weights to read.
"""

import numpy as np
from numba.core.ccallback import CFunc
from numba.types import CPointer

from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import MATRIX, call_routine, compile_routine, matrix_at
from cluster.kernels.cpu.base.simd import LANES, floats_of, load, row_at, rows_at, splat
from cluster.kernels.cpu.base.tile import CACHE_LINE, PANEL
from cluster.kernels.cpu.dense.matmul import fill_panels, padded
from cluster.kernels.cpu.layers import mlp
from cluster.kernels.cpu.layers.norm import NORM, normalise_one
from cluster.kernels.cpu.layers.part import Routine, batch_at, fill_share
from cluster.kernels.cpu.layers.router import ROUTING, choose

# What a block lacks is all zeros. The sigmoid of `shared_weight` scales the shared expert's output.
# Experts of another size than the hidden state lie between `narrow` and `widen`, and have a shared
# expert with no weight. The two norms come together.
_MATRICES = "router", "shared_weight", "narrow", "widen"
MOE = np.dtype(
    [("size", np.int64), ("routing", ROUTING), ("experts", mlp.MLP), ("shared", mlp.MLP)]
    + [(name, MATRIX) for name in _MATRICES]
    + [(name, NORM) for name in ("router_norm", "experts_norm")]
)
_NORM, _ROUTE, _CHOOSE, _GATE, _DOWN, _COMBINE, _WIDEN = range(7)


@helper()
def _route(x: np.ndarray, router: np.record, logits: np.ndarray, part: int, parts: int) -> bool:
    """A router has few panels, so threads that are left over divide the rows too."""
    across = min(router.panels, parts)
    if not across or part // across == parts // across:
        return True
    top, end = team.share(len(x), part // across, parts // across)
    first, last = team.share(router.panels, part % across, across)
    return fill_panels(x[top:end], router, logits[top:end], first, last)


@helper()
def _combine(
    total: CPointer, kept: np.float32, terms: np.ndarray, places: np.ndarray, weights: np.ndarray,
    first: int, last: int,
) -> None:  # fmt: skip
    """total = kept * total + the weighted rows of `terms`, in these panels."""
    for i in range(PANEL * first, PANEL * last, PANEL):
        low = high = splat(0)
        if kept:
            low, high = load(total, i) * splat(kept), load(total, i + LANES) * splat(kept)
        for pair in range(len(places)):
            term, weight = floats_of(terms, places[pair], i), splat(weights[pair])
            low, high = low + weight * load(term, 0), high + weight * load(term, LANES)
        simd.store(total, i, low)
        simd.store(total, i + LANES, high)


def _step(
    moe: np.record, part: int, parts: int, step: int, batch: int, x_at: int, out_at: int, at: int
) -> int:
    experts, shared, rows, is_done = moe.experts, moe.shared, batch_at(batch).rows, True
    has_norms, is_narrow = moe.router_norm.weight != 0, moe.narrow.panels != 0
    has_own_inputs, step, chosen = has_norms or is_narrow, step + (not has_norms), experts.chosen
    width, panels = -(-moe.size // PANEL) * PANEL, matrix_at(experts.downs).panels
    x, out = rows_at(x_at, rows, moe.size)[0], rows_at(out_at, rows, width)[0]
    logits, at = rows_at(at, rows, PANEL * moe.router.panels)
    shared_weight, at = rows_at(at, rows, PANEL * moe.shared_weight.panels)
    # The experts' input and the router's. With narrow experts, later `widen`'s input and output.
    inner, at = rows_at(at, rows, PANEL * panels * has_own_inputs)
    outer, at = rows_at(at, rows, width * has_own_inputs)
    terms, for_shared = rows_at(at, rows * chosen, PANEL * panels)
    for_experts = for_shared + 4 * rows * -(-shared.width // PANEL) * PANEL
    choices, places, weights, _ = mlp.routes_at(for_experts, rows * chosen)
    top, end = team.share(rows, part, parts)
    if step == _NORM:
        for row in range(top, end):
            normalise_one(floats_of(x, row, 0), moe.router_norm, floats_of(outer, row, 0))
            normalise_one(floats_of(x, row, 0), moe.experts_norm, floats_of(inner, row, 0))
    elif step == _ROUTE:
        is_done &= _route(outer if has_norms else x, moe.router, logits, part, parts)
        is_done &= _route(x, moe.shared_weight, shared_weight, parts - 1 - part, parts)
        is_done &= fill_share(x, moe.narrow, inner, part, parts)
    elif step == _CHOOSE:
        spare = np.empty(2 * experts.count, np.float32)
        for row in range(top, end):
            scores, own = floats_of(logits, row, 0), slice(row * chosen, (row + 1) * chosen)
            chosen_by = experts.count, scores, spare, choices[own], weights[own]
            choose(moe.routing, batch_at(batch), row, *chosen_by)
    elif step in (_GATE, _DOWN):
        inputs = row_at(inner, 0)[0] if has_own_inputs else x_at
        numbers = part, parts, step - _GATE, batch, inputs, row_at(terms, 0)[0], for_experts
        is_done &= call_routine(experts.routine, experts, numbers) != 0
        for pair in range(top * chosen, end * chosen * (step == _DOWN and experts.weighs_inputs)):
            weights[pair] = 1  # They have been applied.
    elif step == _COMBINE:
        begin, stop = team.share(rows * panels, part, parts)
        for row in range(begin // panels, -(-stop // panels)):
            first, last = max(begin - row * panels, 0), min(stop - row * panels, panels)
            total = floats_of(inner if is_narrow else out, row, 0)
            kept = np.float32(shared.count and not is_narrow)
            if moe.shared_weight.panels:
                kept = np.float32(1 / (1 + np.exp(-shared_weight[row, 0])))
            own = slice(row * chosen, (row + 1) * chosen)
            _combine(total, kept, terms, places[own], weights[own], first, last)
    else:
        first, last = team.share(moe.widen.panels, part, parts)
        is_done &= fill_panels(inner, moe.widen, outer, first, last)
        for row in range(rows):
            total, term = floats_of(out, row, 0), floats_of(outer, row, 0)
            for i in range(PANEL * first, PANEL * last, LANES):
                simd.store(total, i, load(total, i) + load(term, i))
    if shared.count and step in (_ROUTE, _CHOOSE):
        numbers = part, parts, step - _ROUTE, batch, x_at, out_at, for_shared
        is_done &= call_routine(shared.routine, shared, numbers) != 0
    return is_done


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "experts", MOE)


def routine_of(record: np.ndarray) -> Routine:
    """No expert is wider than the hidden state."""
    moe = record[0]
    has_norms, is_narrow = bool(moe["router_norm"]["weight"]), bool(moe["narrow"]["panels"])
    floats = PANEL * (moe["router"]["panels"] + moe["shared_weight"]["panels"])
    floats += (moe["experts"]["chosen"] + 2 * (has_norms or is_narrow)) * padded(moe["size"])
    floats += mlp.row_floats(moe["shared"]) + mlp.row_floats(moe["experts"])
    steps = _COMBINE + has_norms + is_narrow
    return Routine(routine(), record, steps, int(floats), fixed_floats=CACHE_LINE // 4)
