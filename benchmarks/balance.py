"""What the cut gains by following the work at hand: `python -m benchmarks.balance`.

A server runs each workload until its cut has settled. That cut and the planned one then take turns.
"""

import argparse
import time
from statistics import geometric_mean, stdev

from benchmarks.launch import served
from benchmarks.speed_report import table
from benchmarks.workloads import MODEL, WORKLOADS, get, post, tokens_per_second

NAMES = "long", "crowd"
FLAGS = "--stages=2", "--spares=0", "--rebalance-after=20"


def layers(port: int) -> list[int]:
    return [s["end_layer"] - s["start_layer"] for s in get(port, "/v1/pipeline")["stages"]]


def settled(port: int, name: str, seconds: float) -> list[int]:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        tokens_per_second(port, WORKLOADS[name])
    return layers(port)


def rate(port: int, name: str, cut: list[int]) -> float:
    assert post(port, "/v1/pipeline/repartition", {"layers": cut}).status == 200
    return tokens_per_second(port, WORKLOADS[name]._replace(waves=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=45, help="for a cut to settle")
    given, rows = parser.parse_args(), []
    with served(given.model, *FLAGS) as port:
        planned = layers(port)
        for name, cut in [(name, settled(port, name, given.seconds)) for name in NAMES]:
            gain = "The same cut"
            if cut != planned:
                ways = [-1 if number % 2 else 1 for number in range(given.rounds)]
                pairs = [[rate(port, name, c) for c in (cut, planned)[::w]][::w] for w in ways]
                ratios = [new / old for new, old in pairs]
                gain = f"{geometric_mean(ratios):.2f} ± {stdev(ratios) / len(ratios) ** 0.5:.2f}"
            rows.append([name, planned, cut, gain])
    table(["Workload", "Planned layers", "Settled on", "Speed, against the planned cut"], rows)


if __name__ == "__main__":
    main()
