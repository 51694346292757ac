"""The time to notice a frozen or cut-off node: `python -m benchmarks.lost_node`. Needs root."""

import argparse
import contextlib
import time
from collections.abc import Iterator

import psutil

from benchmarks.chaos import MODEL, until
from benchmarks.unequal import PORT, served
from benchmarks.workloads import get
from tests.hosts import Host, two_hosts


@contextlib.contextmanager
def cut_off(host: Host) -> Iterator[None]:
    host.shell("ip link set wire down")
    yield
    host.shell("ip link set wire up")


@contextlib.contextmanager
def frozen(host: Host) -> Iterator[None]:
    processes = host.processes()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.suspend()
    yield
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.resume()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage-timeout", default="5")
    timeout = parser.parse_args().stage_timeout
    flags = ["--stages=2", f"--stage-timeout={timeout}", "--rebalance-after=1"]
    print("| Node | `stage_timeout` | Noticed after | Serving again after |\n" + "|---" * 4 + "|")
    with two_hosts() as (head, worker):

        def state() -> dict:
            return head.call(get, PORT, "/v1/pipeline")

        head.start_ray("--include-dashboard=false")
        worker.start_ray()
        with served(head, MODEL, flags):
            for fault in (cut_off, frozen):
                until(lambda: len(state()["stages"]) == 2 and not state()["detail"])
                until(lambda: sum(bool(spare["pid"]) for spare in state()["spares"]) == 2)
                with fault(worker):
                    struck = time.monotonic()
                    until(lambda: state()["state"] == "recovering")
                    noticed_s = time.monotonic() - struck
                    until(lambda: state()["state"] == "ready")
                    back_s = time.monotonic() - struck
                name = fault.__name__.replace("_", " ")
                print(f"| {name} | {timeout} s | {noticed_s:.1f} s | {back_s:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
