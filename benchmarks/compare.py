"""This checkout's speed against another commit's: `python -m benchmarks.compare COMMIT`.

Both serve at once, and take turns while the other is frozen. The rows are `benchmarks.speed`'s.
"""

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean, median, stdev
from typing import NamedTuple

import psutil

from benchmarks.launch import checkout_of, served
from benchmarks.processes import frozen
from benchmarks.rows import FLAGS, ROWS, THAW_S
from benchmarks.speed_report import table
from benchmarks.workloads import (
    MODEL,
    WARM_UP,
    WORKLOADS,
    Workload,
    post,
    prompt,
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


def is_same_output(ours: Server, theirs: Server) -> bool:
    """To the last bit of each logprob."""
    body = {"prompt": prompt(10), "max_tokens": 24, "seed": 1, "logprobs": 3, "echo": True}
    one, other = (json.load(post(own.port, "/v1/completions", body)) for own in (ours, theirs))
    return one["choices"] == other["choices"]


def row(name: str, ours: Server, theirs: Server, rounds: int) -> list[str]:
    # One wave at a time: the shorter the turns, the less the machine drifts between them.
    work, pairs = WORKLOADS[ROWS[name][1]]._replace(waves=1), []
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
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["solo", "long", "crowd"])
    parser.add_argument("--folder", type=Path, default=Path(), help="has the slices")
    parser.add_argument("--their-flag", action="append", default=[], help="for the commit's server")
    given = parser.parse_args()
    if given.rounds < 2:
        parser.error("--rounds should be at least 2")
    rows = []
    with checkout_of(given.commit) as folder:
        for own, [*names] in groupby(given.rows, lambda name: ROWS[name][0]):
            model, flags = own.served(given.model, given.folder.absolute()), own.flags
            with (
                server(model, os.getcwd(), *flags) as ours,
                server(model, folder, *flags, *given.their_flag) as theirs,
            ):
                output = "same" if is_same_output(ours, theirs) else "differs"
                rows += [[*row(name, ours, theirs, given.rounds), output] for name in names]
    table(["Row", "This checkout", given.commit, "Ratio, with its standard error", "Output"], rows)


if __name__ == "__main__":
    main()
