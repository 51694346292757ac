"""What encryption costs: `python -m benchmarks.encryption`.

Two servers take turns, one on a Ray with TLS and one on a Ray without. The other is frozen.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path
from statistics import geometric_mean, median, stdev

from benchmarks.launch import served
from benchmarks.processes import descendants, frozen
from benchmarks.speed_report import table
from benchmarks.workloads import MODEL, WORKLOADS, get, tokens_per_second, wait_for_mirror
from tests.support import certificates

FLAGS = "--address=local", "--stages=2", "--spares=0", "--stage-timeout=600", "--rebalance=never"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["solo", "crowd"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ports, processes = [], []
        for variables in certificates.issue(Path(folder), "127.0.0.1").variables(), {}:
            others = set(descendants())
            server = served(given.model, *FLAGS, environment=os.environ | variables)
            ports.append(port := stack.enter_context(server))
            processes.append([one for one in descendants() if one not in others])
            assert get(port, "/v1/pipeline")["stages"][1]["link"] == "socket"
            tokens_per_second(port, WORKLOADS["crowd"])

        def turn(side: int, name: str) -> float:
            wait_for_mirror(ports[1 - side])
            with frozen(processes[1 - side]):
                return tokens_per_second(ports[side], WORKLOADS[name]._replace(waves=1))

        rows = []
        for name in given.workloads:
            ways = [-1 if number % 2 else 1 for number in range(given.rounds)]
            pairs = [[turn(side, name) for side in (0, 1)[::way]][::way] for way in ways]
            ratios = [encrypted / plain for encrypted, plain in pairs]
            ratio = f"{geometric_mean(ratios):.3f} ± {stdev(ratios) / given.rounds**0.5:.3f}"
            rows.append(
                [name, *(f"{median(side):.1f}" for side in zip(*pairs, strict=True)), ratio]
            )
    table(["Workload", "With TLS, tokens/s", "Without", "Ratio"], rows)


if __name__ == "__main__":
    main()
