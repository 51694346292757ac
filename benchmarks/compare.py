"""This checkout's speed against another commit's: `python -m benchmarks.compare COMMIT`.

Both serve at once, and take turns while the other is frozen.
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from statistics import geometric_mean, median, stdev
from typing import NamedTuple

import psutil

from benchmarks.launch import checkout_of, served
from benchmarks.processes import frozen
from benchmarks.speed import FLAGS, THAW_S
from benchmarks.speed_report import table
from benchmarks.workloads import (
    MODEL,
    WARM_UP,
    WORKLOADS,
    Workload,
    tokens_per_second,
    wait_for_mirror,
)


class Server(NamedTuple):
    port: int
    command: psutil.Process

    def processes(self) -> list[psutil.Process]:
        """As they are now. Some, such as its mirror, start after it is ready."""
        return [self.command, *self.command.children(recursive=True)]


@contextlib.contextmanager
def server(model: str, checkout: str, *flags: str) -> Iterator[Server]:
    others, environment = set(psutil.Process().children()), os.environ | {"PYTHONPATH": checkout}
    with served(model, "--stages=2", *FLAGS, *flags, environment=environment, cwd=checkout) as port:
        [command] = set(psutil.Process().children()) - others
        yield Server(port, command)


def rate(running: Server, other: Server, work: Workload) -> float:
    with frozen(other.processes()):
        time.sleep(THAW_S)
        tokens_per_second(running.port, WARM_UP)
        found = tokens_per_second(running.port, work)
    wait_for_mirror(running.port)
    return found


def row(name: str, ours: Server, theirs: Server, rounds: int) -> list[str]:
    # One wave at a time: the shorter the turns, the less the machine drifts between them.
    work, pairs = WORKLOADS[name]._replace(waves=1), []
    for number in range(rounds):
        order = -1 if number % 2 else 1
        turns = [(ours, theirs), (theirs, ours)][::order]
        pairs.append([rate(*turn, work) for turn in turns][::order])
        print(f"{name}: {pairs[-1][0]:.1f} / {pairs[-1][1]:.1f}", file=sys.stderr)
    ratios = [a / b for a, b in pairs]
    rates = (f"{median(side):.1f}" for side in zip(*pairs, strict=True))
    return [name, *rates, f"{geometric_mean(ratios):.3f} ± {stdev(ratios) / rounds**0.5:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:3])
    parser.add_argument("--their-flag", action="append", default=[], help="for the commit's server")
    given = parser.parse_args()
    if given.rounds < 2:
        parser.error("--rounds should be at least 2")
    with (
        checkout_of(given.commit) as folder,
        server(given.model, os.getcwd()) as ours,
        server(given.model, folder, *given.their_flag) as theirs,
    ):
        rows = [row(name, ours, theirs, given.rounds) for name in given.workloads]
    table(["Workload", "This checkout", given.commit, "Ratio, with its standard error"], rows)


if __name__ == "__main__":
    main()
