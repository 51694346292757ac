"""What the KV mirror costs: `python -m benchmarks.mirror_cost`.

One server takes turns with its mirror's process frozen, which stops all copying.
"""

import argparse
import contextlib
from statistics import geometric_mean, mean, stdev

import psutil

from benchmarks.launch import served
from benchmarks.processes import Usage, descendants, frozen
from benchmarks.speed_report import table
from benchmarks.workloads import MODEL, WORKLOADS, get, tokens_per_second, wait_for_mirror

FLAGS = "--stages=2", "--spares=0", "--stage-timeout=600", "--prefix-cache-tokens=2048"


def turn(port: int, name: str, is_mirrored: bool) -> tuple[float, float]:
    """Tokens a second, and the cores in use by all but the stages' busiest threads."""
    wait_for_mirror(port)
    state, server = get(port, "/v1/pipeline"), descendants()
    mirrors = [psutil.Process(one["pid"]) for one in state["kv_mirror"]["processes"]]
    with contextlib.nullcontext() if is_mirrored else frozen(mirrors):
        before = Usage.now(server)
        rate = tokens_per_second(port, WORKLOADS[name]._replace(waves=1))
        usage = Usage.now(server).since(before)
    steps_s = sum(usage.busiest_thread_s(stage["pids"][0]) for stage in state["stages"])
    return rate, usage.cores - steps_s / usage.wall_s


def row(port: int, name: str, rounds: int) -> list[str]:
    orders = [-1 if number % 2 else 1 for number in range(rounds)]
    pairs = [[turn(port, name, one) for one in (True, False)[::way]][::way] for way in orders]
    ratios = [on[0] / off[0] for on, off in pairs]
    cores = mean(on[1] - off[1] for on, off in pairs) / psutil.cpu_count()
    return [
        name,
        f"{geometric_mean(ratios):.3f} ± {stdev(ratios) / rounds**0.5:.3f}",
        f"{cores:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["crowd", "long"])
    given = parser.parse_args()
    with served(MODEL, *FLAGS) as port:
        for _ in range(2):  # Fills the prefix cache, as it is in a server that has run a while.
            tokens_per_second(port, WORKLOADS["long"])
        rows = [row(port, name, given.rounds) for name in given.workloads]
    table(["Workload", "Speed with it, against without", "Its share of the machine"], rows)


if __name__ == "__main__":
    main()
