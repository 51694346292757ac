"""The planned split against an even one, with the second of two nodes at half speed.

`python -m benchmarks.unequal` needs root: the nodes are in network namespaces, with one core each.
"""

import argparse
import contextlib
import os
import signal
import statistics
import time
from collections.abc import Iterator
from multiprocessing import Process

import psutil

from benchmarks.workloads import MODEL, WARM_UP, WORKLOADS, get, tokens_per_second
from cluster.plan.costs import STEP_REQUESTS
from tests.support.hosts import HEAD, RAY_ADDRESS, WORKER, Host, two_hosts

PORT = 8000
SPLITS = {"even": ["--layers=16,16", f"--nodes=speed=full,{WORKER}"], "planned": []}
WORK = WORKLOADS["crowd"]._replace(new_tokens=32)  # As many as in its prompts, as plans assume.


def halve(host: Host, core: int) -> None:
    """Pause the host's Ray workers for every other 5 ms."""
    os.sched_setaffinity(0, {core})
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    while True:
        workers = host.processes("ray::Probe") + host.processes("ray::StageWorker")
        for number in [signal.SIGCONT, signal.SIGSTOP] * 100 + [signal.SIGCONT]:
            time.sleep(0.005 - time.monotonic() % 0.005)
            for worker in workers:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker.pid, number)


@contextlib.contextmanager
def served(head: Host, model: str, flags: list[str]) -> Iterator[None]:
    command = head.start("stagecoach", "serve", model, f"--address={RAY_ADDRESS}", *flags)
    try:
        if not any(line.startswith("Serving") for line in command.stdout):
            raise RuntimeError(command.stderr.read())
        yield
    finally:
        for process in psutil.Process(command.pid).children():
            process.send_signal(signal.SIGINT)
        command.wait()
        time.sleep(3)  # For Ray to count the CPUs as free again.


def crowd() -> tuple[float, list[dict]]:
    """Tokens a second, and the stages with their time for each planned step's worth of work."""
    tokens_per_second(PORT, WARM_UP)
    early = get(PORT, "/v1/pipeline")["stages"]
    rate = tokens_per_second(PORT, WORK)
    late = get(PORT, "/v1/pipeline")["stages"]
    steps = WORK.clients * WORK.new_tokens / STEP_REQUESTS
    for before, stage in zip(early, late, strict=True):
        stage["measured_ms"] = 1e3 * (stage["busy_s"] - before["busy_s"]) / steps
    return rate, late


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, (fast, slow, *_) = parser.parse_args().rounds, sorted(os.sched_getaffinity(0))
    rates = {}
    print("| Split | Node | Layers | Predicted step | Measured step | Error |\n" + "|---" * 6 + "|")
    with two_hosts() as (head, worker), contextlib.ExitStack() as stack:
        # Serve and the engine run on a head that holds no stage, and take from both cores.
        head.start_ray("--include-dashboard=false --num-cpus=0")
        beside = "--labels=speed=full --dashboard-agent-listen-port=0"
        head.start_ray(beside, before=f"taskset -c {fast}", join=True)
        worker.start_ray(before=f"taskset -c {slow}")
        stack.callback((throttle := Process(target=halve, args=(worker, slow))).kill)
        throttle.start()
        for name, flags in SPLITS.items():
            with served(head, MODEL, [*flags, "--spares=0", "--rebalance=never"]):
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
