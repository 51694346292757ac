"""Solo speed over a slow network, against a quick one: `python -m benchmarks.delay`.

It needs root, since the two nodes are in network namespaces. The first also runs Serve and the
engine, so a token crosses the wire twice: as an activation, and back as its id.
"""

import argparse
import socket
import time
from statistics import median

from benchmarks.slow_wire import rewired
from benchmarks.speed_report import table
from benchmarks.unequal import PORT, served
from benchmarks.workloads import MODEL, WARM_UP, WORKLOADS, get, tokens_per_second
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from tests.support.hosts import HEAD, WORKER, two_hosts, why_unavailable

SOLO = WORKLOADS["solo"]


def round_trip_s() -> float:
    """From the head. Nothing listens on the worker's `PORT`, so its kernel refuses at once."""
    times = []
    for _ in range(9):
        with socket.socket() as probe:
            start = time.perf_counter()
            probe.connect_ex((WORKER, PORT))
            times.append(time.perf_counter() - start)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--delay-ms", type=float, default=10, help="in each direction")
    given = parser.parse_args()
    if reason := why_unavailable():
        raise SystemExit(reason)
    Weights(ModelSource.find(given.model), lambda *_: None).forms()  # The nodes cannot download.

    delays_ms = 0, given.delay_ms
    rates, trips = [list[float]() for _ in delays_ms], [list[float]() for _ in delays_ms]
    with two_hosts() as (head, worker), rewired(head, worker) as wire:
        head.start_ray("--include-dashboard=false --labels=role=first")
        worker.start_ray()
        flags = ["--stages=2", f"--nodes=role=first,{WORKER}", "--spares=0", "--rebalance=never"]
        with served(head, given.model, flags):
            stages = head.call(get, PORT, "/v1/pipeline")["stages"]
            if (places := [stage["address"] for stage in stages]) != [HEAD, WORKER]:
                raise RuntimeError(f"the stages should be on the head and the worker: {places}")
            head.call(tokens_per_second, PORT, WARM_UP)
            for _ in range(given.rounds):
                for index, delay_ms in enumerate(delays_ms):
                    wire.delay_s = delay_ms / 1e3
                    trips[index].append(head.call(round_trip_s))
                    rates[index].append(head.call(tokens_per_second, PORT, SOLO))

    rows = (
        [
            f"{delay_ms:g} ms",
            f"{1e3 * median(trip):.1f} ms",
            f"{median(rate):.1f}",
            f"{median(slow / quick for quick, slow in zip(rates[0], rate, strict=True)):.2f}",
            ", ".join(f"{one:.1f}" for one in rate),
        ]
        for delay_ms, trip, rate in zip(delays_ms, trips, rates, strict=True)
    )
    table(["Delay each way", "Round trip", "Tokens a second", "Ratio", "Round by round"], rows)


if __name__ == "__main__":
    main()
