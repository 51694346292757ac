"""What a silent, frozen or slow node does to a stream: `python -m benchmarks.lost_node`.

It needs root, since the nodes are in network namespaces, and `tc`. Timeouts are the defaults.
"""

import argparse
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import Process

from benchmarks import processes
from benchmarks.chaos import MODEL, Stream
from benchmarks.unequal import PORT, halve, served
from benchmarks.workloads import Workload, get, post, tokens_per_second, until
from tests.support.hosts import HEAD, WORKER, Host, two_hosts

Fault = contextlib.AbstractContextManager[object]
LOAD = Workload(clients=4, waves=1, sentences=1, new_tokens=64)
_HICCUP_S, _FULL_S = 1.2, 20
_SLOW_WIRE = "tc qdisc add dev wire root tbf rate 5mbit burst 16kb latency 5s"


def state() -> dict:
    return get(PORT, "/v1/pipeline")


def seconds_to_unload(worker: Host) -> float:
    """From when the worker drops to half speed under load, until layers have moved off it."""
    _until_whole()
    moves, throttle = state()["moves"], Process(target=halve, args=(worker, 0))
    tokens_per_second(PORT, LOAD)
    throttle.start()
    struck = time.time()
    try:
        while state()["moves"] == moves and time.time() - struck < 120:
            tokens_per_second(PORT, LOAD)
    finally:
        throttle.kill()
    return state()["events"][-1]["time"] - struck if state()["moves"] > moves else float("nan")


@contextlib.contextmanager
def flooded(head: Host, worker: Host) -> Iterator[None]:
    """As by copies of weights, on a slow link whose queue holds seconds of them."""

    def pump(move: Callable[[], object]) -> None:
        with contextlib.suppress(OSError):
            while move():
                pass

    head.shell(_SLOW_WIRE)
    with contextlib.ExitStack() as stack:
        stack.callback(head.shell, "tc qdisc del dev wire root")
        listener = stack.enter_context(worker.call(socket.create_server, (worker.address, 0)))
        pairs = [
            (socket.create_connection(listener.getsockname()), listener.accept()[0])
            for _ in range(8)
        ]
        for sender, receiver in pairs:
            stack.enter_context(sender), stack.enter_context(receiver)
            for move in lambda s=sender: s.send(bytes(1 << 16)), lambda r=receiver: r.recv(1 << 16):
                threading.Thread(target=pump, args=[move], daemon=True).start()
        yield


def measure(stream: Stream, name: str, fault: Fault, seconds: float | None) -> None:
    """The fault lasts for `seconds`, or else until the stream has gone on after a recovery."""
    _until_whole()
    before = state()
    with fault:
        struck, struck_at = time.monotonic(), time.time()
        if seconds is None:
            until(lambda: state()["recoveries"] > before["recoveries"])
            _until_a_token(stream)
        else:
            time.sleep(seconds)
    _until_a_token(stream)
    events = [event for event in state()["events"] if event["time"] > struck_at]
    kinds = ", ".join(f"{e['kind']} at {e['time'] - struck_at:.1f} s" for e in events)
    print(f"| {name} | {stream.longest_gap(struck):.1f} s | {kinds or 'none'} |", flush=True)


def _until_whole() -> None:
    until(lambda: state()["state"] == "ready")
    until(lambda: len({stage["address"] for stage in state()["stages"]}) == 2 or _split_again())
    until(lambda: len([spare for spare in state()["spares"] if spare["pid"]]) == 2)


def _split_again() -> None:
    post(PORT, "/v1/pipeline/repartition", {"stages": 2, "nodes": [HEAD, WORKER]}).read()
    time.sleep(1)


def _until_a_token(stream: Stream) -> None:
    count = len(stream.arrivals)
    until(lambda: len(stream.arrivals) > count + 1)


def main() -> None:
    faults: dict[str, Callable[[], tuple[Fault, float | None]]] = {
        "hiccup": lambda: (worker.unplugged(), _HICCUP_S),
        "full-link": lambda: (flooded(head, worker), _FULL_S),
        "dead-link": lambda: (worker.unplugged(), None),
        "frozen": lambda: (processes.frozen(worker.processes()), None),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=faults, default=list(faults))
    parser.add_argument(
        "--half-speed", action="store_true", help="then slow the worker, with --rebalance-after 5"
    )
    given = parser.parse_args()

    def run() -> None:
        (stream := Stream(PORT, seed=1)).start()
        until(lambda: stream.answers)
        print("| Fault | Longest pause | Events |\n|---|---|---|")
        for name in given.faults:
            measure(stream, name, *faults[name]())
        stream.stopping = True
        stream.join()
        same = sum(bool(answer) and answer == stream.answers[0] for answer in stream.answers)
        print(f"\n{same} of {len(stream.answers)} answers were whole and unchanged.")
        if given.half_speed:
            print(f"At half speed, it was relieved after {seconds_to_unload(worker):.0f} s")

    with two_hosts() as (head, worker):
        head.start_ray("--include-dashboard=false")
        worker.start_ray()
        with served(head, MODEL, ["--stages=2", *["--rebalance-after=5"] * given.half_speed]):
            head.call(run)


if __name__ == "__main__":
    main()
