"""The best cuts for an order of devices, exactly, and a good order.

A table gives one device's cost for each range of layers, indexed by start and then end.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations, permutations

import numpy as np

Order = tuple[int, ...]
Score = Callable[[Order], list[float]]  # Compared by its first figure, then the next.
Cut = tuple[int, int, int]  # A position in the order, a start and an end.

_EXHAUSTIVE_ORDERS = 720
_SEARCH_STEPS = 6000  # Orders tried times devices in each. A count, so that plans repeat.


def table(costs: np.ndarray, may_skip: bool) -> np.ndarray:
    """Forbid backward ranges. The empty range stands for leaving the device out."""
    costs = np.where(np.tri(len(costs), dtype=bool), np.inf, costs)
    if may_skip:
        np.fill_diagonal(costs, 0.0)
    return costs


def best_cuts(
    tables: Sequence[np.ndarray], combine: np.ufunc = np.maximum
) -> tuple[float, list[Cut]]:
    """The least that the stages' costs can `combine` to, and the cuts that give it."""
    reached = _reach(tables, combine)
    cuts, end = [], len(tables[0]) - 1
    for position in reversed(range(len(tables))):
        start = int(combine(reached[position], tables[position][:, end]).argmin())
        if start < end:
            cuts.append((position, start, end))
        end = start
    return float(reached[-1][-1]), cuts[::-1]


def least(tables: Sequence[np.ndarray], combine: np.ufunc = np.maximum) -> float:
    return float(_reach(tables, combine)[-1][-1])


def _reach(tables: Sequence[np.ndarray], combine: np.ufunc) -> list[np.ndarray]:
    """After each device, the least cost of placing each number of leading layers."""
    reached = [np.full(len(tables[0]), np.inf)]
    reached[0][0] = 0
    for costs in tables:
        reached.append(combine(reached[-1][:, None], costs).min(axis=0))
    return reached


def best_order(
    score: Score, kinds: Sequence[Hashable], count: int, guesses: Sequence[Order]
) -> Order:
    """`count` devices in the order with the lowest `score`. Devices of one kind score alike.

    Few devices are tried in every order. For many, the best guess is improved by swaps.
    """
    scores: dict[tuple[Hashable, ...], list[float]] = {}

    def scored(order: Order) -> list[float]:
        key = tuple(kinds[device] for device in order[:count])
        if key not in scores:
            scores[key] = score(order[:count])
        return scores[key]

    if len(set(kinds)) == 1:
        return tuple(range(count))
    if math.perm(len(kinds), count) <= _EXHAUSTIVE_ORDERS:
        return min(permutations(range(len(kinds)), count), key=scored)
    order, improved = min(guesses, key=scored), True
    while improved:
        improved = False
        for i, j in _swaps(len(kinds), count):
            if len(scores) * count > _SEARCH_STEPS:
                return order[:count]
            swapped = list(order)
            swapped[i], swapped[j] = order[j], order[i]
            if scored(tuple(swapped)) < scored(order):
                order, improved = tuple(swapped), True
    return order[:count]


def _swaps(devices: int, count: int) -> Iterator[tuple[int, int]]:
    """The ends come first: with the head and the embedding, they matter most."""
    for end in (count - 1, 0):
        yield from ((end, other) for other in range(devices))
    yield from ((i, j) for i, j in combinations(range(devices), 2) if i < count)
