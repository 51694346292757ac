"""The planned split against an even one, with the second of two nodes at half speed.

`python -m benchmarks.unequal` needs root: each node is a network namespace with one core.
"""

import argparse
import contextlib
import os
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait


from benchmarks.workloads import MODEL, WARM_UP, WORKLOADS, get, tokens_per_second
from tests.hosts import HEAD, RAY_ADDRESS, WORKER, Host, two_hosts

PORT = 8000
SPLITS = {"even": ["--layers=16,16", f"--nodes={HEAD},{WORKER}"], "planned": []}
# At real-time priority, it takes every other 3 ms of its core from whatever else is there.
THIEF = """
import time
while True:
    while time.monotonic() % 0.006 < 0.003:
        pass
    time.sleep(0.006 - time.monotonic() % 0.006)
"""
DECODING = range(24, 128)  # In these steps of the crowd, each batch is eight decodes.


@contextlib.contextmanager
def served(head: Host, flags: list[str]) -> Iterator[None]:
    command = head.start("stagecoach", "serve", MODEL, f"--address={RAY_ADDRESS}", *flags)
    try:
        if not any(line.startswith("Serving") for line in command.stdout):
            raise RuntimeError(command.stderr.read())
        yield
    finally:
        for process in head.processes("bin/stagecoach serve"):
            process.send_signal(signal.SIGINT)
        command.wait()
        time.sleep(3)  # For Ray to count the CPUs as free again.


def crowd() -> tuple[float, list[dict]]:
    """Tokens a second, and the stages with their mean time for a decode step."""
    tokens_per_second(PORT, WARM_UP)
    first, seen = get(PORT, "/v1/pipeline")["steps"], []
    with ThreadPoolExecutor(1) as pool:
        rate = pool.submit(tokens_per_second, PORT, WORKLOADS["crowd"])
        while wait([rate], timeout=1).not_done:
            state = get(PORT, "/v1/pipeline")
            seen += [state] * (state["steps"] - first in DECODING)
    early, late = seen[0], seen[-1]
    for before, stage in zip(early["stages"], late["stages"], strict=True):
        busy_s = stage["busy_s"] - before["busy_s"]
        stage["measured_ms"] = 1e3 * busy_s / (late["steps"] - early["steps"])
    return rate.result(), late["stages"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, (fast, slow, *_) = parser.parse_args().rounds, sorted(os.sched_getaffinity(0))
    rates = {}
    print("| Split | Node | Layers | Predicted step | Measured step | Error |\n" + "|---" * 6 + "|")
    with two_hosts() as (head, worker):
        head.start_ray("--include-dashboard=false", before=f"taskset -c {fast}")
        worker.start_ray(before=f"taskset -c {slow}")
        worker.start("taskset", "-c", slow, "chrt", "--fifo", 1, sys.executable, "-c", THIEF)
        for name, flags in SPLITS.items():
            with served(head, flags):
                runs = [head.call(crowd) for _ in range(rounds)]
            rates[name] = statistics.median(rate for rate, _ in runs)
            for stages in zip(*(stages for _, stages in runs), strict=True):
                stage, took = stages[0], statistics.median(s["measured_ms"] for s in stages)
                guess, node = (
                    stage["predicted_step_ms"],
                    "full" if stage["address"] == HEAD else "half",
                )
                print(
                    f"| {name} | {node} speed | {stage['start_layer']}-{stage['end_layer'] - 1} "
                    f"| {guess:.0f} ms | {took:.0f} ms | {guess / took - 1:+.0%} |",
                    flush=True,
                )
    even, planned = rates.values()
    print(f"\nCrowd: even {even:.1f}, planned {planned:.1f} tokens/s, ratio {planned / even:.2f}")


if __name__ == "__main__":
    main()
