"""The time to notice a cut-off, frozen or slow node: `python -m benchmarks.lost_node`.

It needs root, since the nodes are in network namespaces.
"""

import argparse
import contextlib
import time
from collections.abc import Callable
from multiprocessing import Process

from benchmarks import processes
from benchmarks.chaos import MODEL
from benchmarks.unequal import PORT, halve, served
from benchmarks.workloads import Workload, get, tokens_per_second, until
from tests.support.hosts import Host, two_hosts

LOAD = Workload(clients=4, waves=1, sentences=1, new_tokens=64)


def cut_off(host: Host) -> contextlib.AbstractContextManager[None]:
    return host.unplugged()


def frozen(host: Host) -> contextlib.AbstractContextManager[None]:
    return processes.frozen(host.processes())


def seconds_to_unload(head: Host, worker: Host, state: Callable[[], dict]) -> float:
    """From when the worker drops to half speed under load, until layers have moved off it."""
    moves, throttle = state()["moves"], Process(target=halve, args=(worker, 0))
    head.call(tokens_per_second, PORT, LOAD)
    throttle.start()
    struck = time.time()
    try:
        while state()["moves"] == moves and time.time() - struck < 120:
            head.call(tokens_per_second, PORT, LOAD)
    finally:
        throttle.kill()
    return state()["events"][-1]["time"] - struck if state()["moves"] > moves else float("nan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage-timeout", default="5")
    timeout = parser.parse_args().stage_timeout
    flags = ["--stages=2", f"--stage-timeout={timeout}", "--rebalance-after=5"]
    print("| Node | `stage_timeout` | Noticed after | Serving again after |\n" + "|---" * 4 + "|")
    with two_hosts() as (head, worker):

        def state() -> dict:
            return head.call(get, PORT, "/v1/pipeline")

        def is_whole() -> bool:
            spares = [spare for spare in state()["spares"] if spare["pid"]]
            return len(state()["stages"]) == len(spares) == 2 and not state()["detail"]

        head.start_ray("--include-dashboard=false")
        worker.start_ray()
        with served(head, MODEL, flags):
            for fault in (cut_off, frozen):
                until(is_whole)
                with fault(worker):
                    struck = time.monotonic()
                    until(lambda: state()["state"] == "recovering")
                    noticed_s = time.monotonic() - struck
                    until(lambda: state()["state"] == "ready")
                    back_s = time.monotonic() - struck
                name = fault.__name__.replace("_", " ")
                print(f"| {name} | {timeout} s | {noticed_s:.1f} s | {back_s:.1f} s |", flush=True)
            until(is_whole)
            seconds = seconds_to_unload(head, worker, state)
            print(f"\nAt half speed, it was relieved after {seconds:.0f} s")
            print(*(event["detail"] for event in state()["events"][-2:]), sep="\n")


if __name__ == "__main__":
    main()
