"""From one token's logits to its experts and their weights, as a `Routing` describes it."""

import numpy as np
from numba.types import CPointer

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import LANES, floats_at, load, splat, store
from cluster.kernels.routing import Routing

# `correction` and `gains` are addresses of a float for each expert, or 0.
_FLOATS = "scale", "least_sum"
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
    """A group's merit is the sum of its two best."""
    size = count // how.groups
    for group in range(how.groups):
        best = second = np.float32(-np.inf)
        for i in range(group * size, (group + 1) * size):
            best, second = max(best, ranks[i]), max(second, min(best, ranks[i]))
        merits[group] = best + second
    for group in range(how.groups):
        better = 0
        for other in range(how.groups):
            is_tied = merits[other] == merits[group]
            better += other < group if is_tied else merits[other] > merits[group]
        for i in range(group * size, (group + 1) * size * (better >= how.chosen_groups)):
            ranks[i] = -np.inf


@helper()
def choose(
    how: np.record,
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
    for i in range(count * (how.correction != 0)):
        ranks[i] = logits[i] / divisor + floats_at(how.correction)[i]
    if how.chosen_groups < how.groups:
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
        weights[place] = logits[choices[place]] / divisor
        total += weights[place]
    total = max(total + np.float32(1e-20), np.float32(how.least_sum))
    for place in range(chosen):
        gain = floats_at(how.gains)[choices[place]] if how.gains else np.float32(1)
        weights[place] *= gain * how.scale / (total if how.normalises else 1)
