"""What sharing the LM head gains: `python -m benchmarks.balance`.

Against it run two servers that do not share: one with the planned cut, which leaves the last stage
time for the head, and one with the even cut, which suits prompts. They take turns.
"""

import argparse
import contextlib
import os
from statistics import geometric_mean, stdev

from benchmarks.compare import Server, rate, server
from benchmarks.speed_report import table
from benchmarks.workloads import MODEL, WORKLOADS, get


def layers(port: int) -> str:
    stages = get(port, "/v1/pipeline")["stages"]
    return ",".join(str(stage["end_layer"] - stage["start_layer"]) for stage in stages)


def row(name: str, servers: list[Server], rounds: int) -> list[str]:
    work, rates = WORKLOADS[name]._replace(waves=1), [list[float]() for _ in servers]
    for number in range(rounds):
        for index in range(len(servers))[:: -1 if number % 2 else 1]:
            others = [p for one in servers if one is not servers[index] for p in one[1]]
            rates[index].append(rate(servers[index], others, work))
    gains = [[a / b for a, b in zip(rates[0], other, strict=True)] for other in rates[1:]]
    return [name, *(f"{geometric_mean(g):.2f} ± {stdev(g) / rounds**0.5:.2f}" for g in gains)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["long", "crowd"])
    given = parser.parse_args()
    with contextlib.ExitStack() as stack:

        def start(*flags: str) -> Server:
            return stack.enter_context(server(given.model, os.getcwd(), *flags))

        servers = [start("--share-head=on"), start("--share-head=off")]
        count = get(servers[0][0], "/v1/pipeline")["stages"][-1]["end_layer"]
        servers.append(start("--share-head=off", f"--layers={count - count // 2},{count // 2}"))
        shared, *others = (layers(port) for port, _ in servers)
        rows = [row(name, servers, given.rounds) for name in given.workloads]
    table([f"Shared, on layers {shared}", *(f"Against {cut}" for cut in others)], rows)


if __name__ == "__main__":
    main()
