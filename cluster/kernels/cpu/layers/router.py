"""From one token's logits to its experts and their weights, as a `Routing` describes it."""

import numpy as np
from numba.types import CPointer

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import LANES, floats_at, integers_at, load, splat, store
from cluster.kernels.routing import Routing

# `correction` and `gains` are addresses of a float for each expert, and `table` of integers. Or 0.
_FLOATS = "scale", "least_sum", "margin"
ROUTING = np.dtype([(name, float if name in _FLOATS else np.int64) for name in Routing._fields])
_LINEAR_SOFTPLUS = 20  # Past this, torch takes the softplus of x to be x.


@helper()
def _score(how: np.record, count: int, logits: CPointer) -> np.float32:
    """In place, and in whole vectors. Returns what the scores have yet to be divided by."""
    zero, one = splat(0), splat(1)
    if how.is_root_softplus:
        for i in range(count):
            x = logits[i]
            logits[i] = np.sqrt(x if x > _LINEAR_SOFTPLUS else np.log1p(np.exp(x)))
        return np.float32(1)
    if how.is_sigmoid:
        for i in range(0, count, LANES):
            store(logits, i, one / (one + simd.exp(zero - load(logits, i))))
        return np.float32(1)
    for i in range(count, count + -count % LANES):
        logits[i] = -np.inf
    peaks, totals = load(logits, 0), zero
    for i in range(0, count, LANES):
        peaks = simd.maximum(peaks, load(logits, i))
    peaks = splat(simd.lane_maximum(peaks))
    for i in range(0, count, LANES):
        store(logits, i, simd.exp(load(logits, i) - peaks))
        totals = totals + load(logits, i)
    return simd.lane_sum(totals)


@helper()
def _pass_over_groups(how: np.record, count: int, ranks: np.ndarray, merits: np.ndarray) -> None:
    """A group's merit is its best, or the sum of its two best."""
    size = count // how.groups
    for group in range(how.groups):
        best = second = np.float32(-np.inf)
        for i in range(group * size, (group + 1) * size):
            best, second = max(best, ranks[i]), max(second, min(best, ranks[i]))
        merits[group] = best if how.ranks_by_best else best + second
    for group in range(how.groups):
        better = 0
        for other in range(how.groups):
            is_tied = merits[other] == merits[group]
            better += other < group if is_tied else merits[other] > merits[group]
        for i in range(group * size, (group + 1) * size * (better >= how.chosen_groups)):
            ranks[i] = -np.inf


@helper()
def _share_of_best(how: np.record, count: int, logits: np.ndarray, best: int) -> np.float32:
    """It takes the best out of `logits`."""
    peak, total = logits[best], np.float32(0)
    for i in range(count):
        if not (peak - logits[i]) / max(abs(logits[i]), peak) > how.margin:
            total += np.exp(logits[i] - peak)
    logits[best] = -np.inf
    return np.float32(1) / total


@helper()
def choose(
    how: np.record,
    batch: np.record,
    row: int,
    count: int,
    logits: CPointer,
    spare: np.ndarray,
    choices: np.ndarray,
    weights: np.ndarray,
) -> None:
    """`logits` are overwritten, and `spare`, of twice as many. In a tie the first wins."""
    ranks, chosen = spare, how.chosen
    for i in range(count):  # Logits rank as their scores do, and tie less often.
        ranks[i] = logits[i]
    divisor = _score(how, count, logits)
    has_groups = how.chosen_groups < how.groups
    for i in range(count * (how.correction != 0 or has_groups)):
        ranks[i] = logits[i] / divisor
        if how.correction:
            ranks[i] += floats_at(how.correction)[i]
    if has_groups:
        _pass_over_groups(how, count, ranks, spare[count:])
    for expert in range(count):  # `weights` holds the ranks of the best so far, in order.
        place = min(expert, chosen)
        while place and ranks[expert] > weights[place - 1]:
            if place < chosen:
                choices[place], weights[place] = choices[place - 1], weights[place - 1]
            place -= 1
        if place < chosen:
            choices[place], weights[place] = expert, ranks[expert]
    total = np.float32(0)
    for place in range(chosen):
        if how.table:
            choices[place] = integers_at(how.table)[integers_at(batch.tokens)[row] * chosen + place]
        weights[place] = logits[choices[place]] / divisor
        if how.margin:
            weights[place] = _share_of_best(how, count, ranks, choices[place])
        total += weights[place]
    total = max(total + np.float32(1e-20), np.float32(how.least_sum))
    for place in range(chosen):
        gain = floats_at(how.gains)[choices[place]] if how.gains else np.float32(1)
        weights[place] *= gain * how.scale / (total if how.normalises else 1)
