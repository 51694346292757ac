"""What sharing the LM head gains: `python -m benchmarks.balance`.

Against it run two servers that do not share: one with the planned cut, which leaves the last stage
time for the head, and one with the even cut, which suits prompts. They take turns.
"""

import argparse
import contextlib
import os
import time
from statistics import geometric_mean, stdev

import numpy as np

from benchmarks.compare import Server, server
from benchmarks.processes import Usage, frozen
from benchmarks.speed import THAW_S
from benchmarks.speed_report import table
from benchmarks.workloads import MODEL, WARM_UP, WORKLOADS, get, tokens_per_second, wait_for_mirror


def layers(port: int) -> str:
    stages = get(port, "/v1/pipeline")["stages"]
    return ",".join(str(stage["end_layer"] - stage["start_layer"]) for stage in stages)


def turn(own: Server, servers: list[Server], name: str) -> tuple[float, float]:
    """Tokens a second, and the cores that run steps, which does not drift with their speed."""
    port, processes = own.port, own.processes()
    with frozen([one for other in servers if other is not own for one in other.processes()]):
        time.sleep(THAW_S)
        tokens_per_second(port, WARM_UP)
        before = Usage.now(processes)
        rate = tokens_per_second(port, WORKLOADS[name]._replace(waves=1))
        usage = Usage.now(processes).since(before)
    wait_for_mirror(port)
    pids = (stage["pids"][0] for stage in get(port, "/v1/pipeline")["stages"])
    return rate, sum(map(usage.busiest_thread_s, pids)) / usage.wall_s


def rows_for(name: str, servers: list[Server], rounds: int) -> list[list[str]]:
    ways = [-1 if number % 2 else 1 for number in range(rounds)]
    found = np.array([[turn(one, servers, name) for one in servers[::w]][::w] for w in ways])
    gains = found[:, :1] / found[:, 1:]  # By round, other server and measure.
    return [
        [name, measure, *(f"{geometric_mean(g):.3f} ± {stdev(g) / rounds**0.5:.3f}" for g in own)]
        for measure, own in zip(("Speed", "Cores at work"), gains.T.tolist(), strict=True)
    ]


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
        count = get(servers[0].port, "/v1/pipeline")["stages"][-1]["end_layer"]
        servers.append(start("--share-head=off", f"--layers={count - count // 2},{count // 2}"))
        for own in servers:  # Fills the prefix cache, since memory is slow at its first use.
            turn(own, servers, "long")
        shared, *others = (layers(port) for port, _ in servers)
        rows = [row for name in given.workloads for row in rows_for(name, servers, given.rounds)]
    table([f"Shared, on layers {shared}", "Measure", *(f"Against {cut}" for cut in others)], rows)


if __name__ == "__main__":
    main()
