"""What a large body costs another client's stream: `python -m benchmarks.stalls`."""

import argparse
import http.client
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.bodies import KINDS, body_of, sizes
from benchmarks.launch import served
from benchmarks.processes import descendants, peak_bytes, titles
from benchmarks.workloads import WARM_UP, post, stream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Cost(NamedTuple):
    name: str
    size: int
    status: int
    answer_s: float
    gap_s: float
    memory: float  # The replica's peak over what it held before, as a multiple of the body.


class Bystander:
    """A client that streams without end, and notes each wait between two chunks."""

    def __init__(self, port: int) -> None:
        self._port, self._gaps = port, list[float]()
        threading.Thread(target=self._read, daemon=True).start()

    def longest_gap_s(self) -> float:
        """Since the last call."""
        seen = len(self._gaps)
        while len(self._gaps) < seen + 2:
            time.sleep(0.005)
        gaps, self._gaps = self._gaps, []
        return max(gaps)

    def _read(self) -> None:
        body = {"prompt": "Once", "max_tokens": 256, "ignore_eos": True, "stream": True}
        last = time.perf_counter()
        while (reply := post(self._port, "/v1/completions", body)).status == 200:
            for _ in filter(bytes.strip, reply):
                self._gaps.append((now := time.perf_counter()) - last)
                last = now


def send(port: int, path: str, body: bytes) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    reply = connection.getresponse()
    return reply.status, reply.read()


def measure(port: int, replica: int, bystander: Bystander, kind: tuple, most: int) -> list[Cost]:
    """The largest body, and smaller ones until one passes the limits on JSON's counts."""
    costs = []
    for size in sizes(most):
        path, body = body_of(kind, size)
        bystander.longest_gap_s()  # Making the body held up the bystander, in this process.
        Path(f"/proc/{replica}/clear_refs").write_text("5")  # Resets the peak.
        before, start = psutil.Process(replica).memory_info().rss, time.perf_counter()
        status, reply = send(port, path, body)
        seconds, name = time.perf_counter() - start, f"{kind[1]}: {kind[2]}"
        memory = (peak_bytes(replica) - before) / len(body)
        costs.append(Cost(name, len(body), status, seconds, bystander.longest_gap_s(), memory))
        if b"the body has more than" not in reply[:200]:
            break
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--bytes", type=int, default=8 << 20)
    parser.add_argument("--only", default="", help="words in the names of the bodies to send")
    parser.add_argument("--json", type=Path, help="write every measurement here")
    given = parser.parse_args()
    with served(given.model, "--stages=2", "--address=local", "--spares=0") as port:
        stream(port, WARM_UP)
        [replica] = (pid for pid, title in titles(descendants()).items() if "ServeReplica" in title)
        bystander = Bystander(port)
        time.sleep(5)
        calm_s = bystander.longest_gap_s()
        kinds = [kind for kind in KINDS if given.only in f"{kind[1]}: {kind[2]}"]
        idle_bytes = psutil.Process(replica).memory_info().rss
        costs = [
            cost for kind in kinds for cost in measure(port, replica, bystander, kind, given.bytes)
        ]
        kept = psutil.Process(replica).memory_info().rss - idle_bytes
        path, body = body_of(("text", "message", "words"), given.bytes)
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(send, *map(itertools.repeat, (port, path)), [body] * 12))
        together_s = bystander.longest_gap_s()
    if given.json:
        given.json.write_text(json.dumps([cost._asdict() for cost in costs]))
    print(f"{len(costs)} bodies. Undisturbed, the stream's longest gap is {calm_s:.2f} s.")
    print(f"With twelve long messages at once, it is {together_s:.2f} s.")
    print(f"After all the others, the replica holds {kept / 1e6:.0f} MB more than before.\n")
    print("| Worst by | Body | MB | Status | Answered after | Longest gap | Memory |")
    print("|---|---|---|---|---|---|---|")
    for title, key in ("gap", "gap_s"), ("time", "answer_s"), ("memory", "memory"):
        for cost in sorted(costs, key=lambda cost: -getattr(cost, key))[:5]:
            print(
                f"| {title} | {cost.name} | {cost.size / 1e6:.1f} | {cost.status} "
                f"| {cost.answer_s:.2f} s | {cost.gap_s:.2f} s | {cost.memory:.1f} times |"
            )


if __name__ == "__main__":
    main()
