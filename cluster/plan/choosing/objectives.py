"""Choose the cuts for an order of devices, for throughput or for latency.

Tables are as in `search.py`. `times` has each range's step time.
"""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from cluster.plan.choosing import search
from cluster.plan.choosing.search import Cut

TIE = 1 + 1e-9
NEAR_TIE = 1.03  # A prediction is no finer than this.
_THROUGHPUT_WEIGHT = 3  # A gain of 1% in throughput is worth this many percent of latency.

Tables = Sequence[np.ndarray]


def for_throughput(times: Tables, kv_tokens: Tables, tie: float) -> list[Cut]:
    """Of cuts within `tie` of the fastest: the most KV, the fastest, then the least time in all."""
    times = _within(times, search.least(times) * tie)
    cramped = [np.where(np.isinf(t), t, 1 / kv) for t, kv in zip(times, kv_tokens, strict=True)]
    for table in cramped:  # A device that is left out limits nothing.
        np.fill_diagonal(table, np.where(np.isinf(table.diagonal()), np.inf, 0))
    limit = search.least(cramped) * TIE
    times = [np.where(c <= limit, t, np.inf) for c, t in zip(cramped, times, strict=True)]
    return search.best_cuts(_within(times, search.least(times) * TIE), np.add)[1]


def for_latency(times: Tables) -> list[Cut]:
    """Of cuts that take nearly the least time in all, those whose slowest stage is fastest."""
    allowed_s, limits = search.least(times, np.add) * NEAR_TIE, np.unique(times)
    first = bisect_left(
        limits, True, key=lambda s: search.least(_within(times, s), np.add) <= allowed_s
    )
    return search.best_cuts(_within(times, limits[first]), np.add)[1]


def trade_off(times: Tables, cuts: Sequence[Cut]) -> float:
    """Lower is better. It says whether another stage gains enough to be worth its hop."""
    steps = [times[position][start, end] for position, start, end in cuts]
    return float(max(steps) ** _THROUGHPUT_WEIGHT * sum(steps))


def _within(tables: Tables, limit: float) -> list[np.ndarray]:
    return [np.where(table <= limit, table, np.inf) for table in tables]
