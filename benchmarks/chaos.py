"""Random faults and moves under four streams: `python -m benchmarks.chaos`."""

import argparse
import contextlib
import http.client
import json
import os
import random
import signal
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil

from benchmarks.launch import free_port, served
from benchmarks.prefix import tokens
from benchmarks.workloads import get, post, until

MODEL, LAYERS, HOME = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, [12, 12, 6]
NEW_TOKENS, CONTEXTS = 96, (30, 30, 2000, 2000)
SETTLING = 10  # Events before the first census, by which time every code path has been loaded.
ODDS = {
    "kill": 22,
    "kill the mirror, then a stage": 3,
    "freeze": 10,
    "kill, then another during recovery": 5,
    "kill during a move": 5,
    "kill the spare": 5,
    "move": 50,
}


class Stream(threading.Thread):
    """Repeats one request. The first answer is the undisturbed one."""

    def __init__(self, port: int, seed: int) -> None:
        super().__init__(daemon=True)
        self._port, self.answers, self.arrivals = port, list[list[int] | None](), list[float]()
        self._body = {
            "prompt": tokens(port, CONTEXTS[seed]), "max_tokens": NEW_TOKENS,
            "temperature": seed % 2, "seed": seed,
            "ignore_eos": True, "stream": True, "return_token_ids": True,
        }  # fmt: skip
        self.stopping = False

    def run(self) -> None:
        while not self.stopping:
            ids = []
            with contextlib.suppress(OSError, http.client.HTTPException):
                for line in post(self._port, "/v1/completions", self._body):
                    if line.startswith(b"data: {"):
                        self.arrivals.append(time.monotonic())
                        for choice in json.loads(line[6:]).get("choices", ()):
                            ids += choice["token_ids"]
            self.answers.append(ids if len(ids) == NEW_TOKENS else None)

    def longest_gap(self, since: float) -> float:
        """A wait for the next answer's first token counts too."""
        times = list(self.arrivals)
        return max(b - a for a, b in pairwise(times) if b > since)


class Chaos:
    def __init__(self, port: int, seed: int) -> None:
        self._port, self._draw = port, random.Random(seed)
        self.streams = [Stream(port, index) for index in range(len(CONTEXTS))]
        self.gaps, self.notices = defaultdict[str, list[float]](list), list[float]()
        for stream in self.streams:
            stream.start()
        until(lambda: all(stream.answers for stream in self.streams))

    def state(self) -> dict:
        return get(self._port, "/v1/pipeline")

    def inject(self, kind: str) -> None:
        if kind != "move":
            until(lambda: self._spare() and self._mirror())
        time.sleep(self._draw.random())
        before, began = self.state(), time.monotonic()
        victim, second, _ = self._draw.sample([stage["pids"][0] for stage in before["stages"]], 3)
        if kind == "move":
            assert self._move(self._other_split(before)) == 200
        elif kind == "kill the spare":
            os.kill(spare := self._spare(), signal.SIGKILL)
            until(lambda: self._spare() != spare)
        else:
            self._strike(kind, before, victim, second)
            until(lambda: self.state()["recoveries"] > before["recoveries"])
        over = time.monotonic()
        until(lambda: all(stream.arrivals[-1] > over + 0.5 for stream in self.streams))
        self.gaps[kind].append(max(stream.longest_gap(began) for stream in self.streams))

    def census(self) -> dict[str, float]:
        """Of the server's processes, always on the same split and with a spare ready."""
        assert self._move(HOME) == 200
        until(self._spare)
        time.sleep(3)
        counts = defaultdict[str, float](float)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                title = " ".join(process.cmdline())
                if title.startswith("ray::IDLE") or not title:  # Ray's own pool comes and goes.
                    continue
                part = "workers" if "StageWorker" in title else "the rest"
                counts[f"Memory of {part}, MB"] += process.memory_full_info().pss / 1e6
                counts["Actors"] += title.startswith("ray::") and "Agent" not in title
                counts["File descriptors"] += process.num_fds()
                counts[f"Threads of {part}"] += process.num_threads()
        return counts

    def _strike(self, kind: str, before: dict, victim: int, second: int) -> None:
        with ThreadPoolExecutor() as pool:
            if kind == "kill during a move":
                pool.submit(self._move, self._other_split(before))
                time.sleep(self._draw.uniform(0, 3))
            if kind == "kill the mirror, then a stage":
                os.kill(self._mirror(), signal.SIGKILL)
            os.kill(victim, signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)
            struck = time.time()
            until(lambda: self.state()["events"][-1:] != before["events"][-1:])
            if kind == "freeze":
                self.notices.append(self.state()["events"][-1]["time"] - struck)
            if kind == "kill, then another during recovery":
                os.kill(second, signal.SIGKILL)

    def _spare(self) -> int:
        return next((spare["pid"] or 0 for spare in self.state()["spares"]), 0)

    def _mirror(self) -> int:
        return next((one["pid"] or 0 for one in self.state()["kv_mirror"]["processes"]), 0)

    def _other_split(self, state: dict) -> list[int]:
        while True:
            a, b = sorted(self._draw.sample(range(1, LAYERS), 2))
            if [a, b, LAYERS] != [stage["end_layer"] for stage in state["stages"]]:
                return [a, b - a, LAYERS - b]

    def _move(self, layers: list[int]) -> int:
        return post(self._port, "/v1/pipeline/repartition", {"layers": layers}).status


@contextlib.contextmanager
def timed_start(*flags: str) -> Iterator[tuple[int, float]]:
    """The port, and the seconds from launch to the first 200 from /health."""
    port, launched = free_port(), time.monotonic()

    def is_healthy() -> bool:
        with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
            return get(port, "/health")["state"] == "ready"
        return False

    with ThreadPoolExecutor() as pool:
        healthy = pool.submit(lambda: until(is_healthy) or time.monotonic())
        with served(MODEL, f"--layers={','.join(map(str, HOME))}", *flags, port=port):
            yield port, healthy.result() - launched


def report(chaos: Chaos, cold_s: float, censuses: list[dict[str, float]]) -> bool:
    answers = [(s.answers[0], answer) for s in chaos.streams for answer in s.answers]
    failed = sum(answer is None for _, answer in answers)
    changed = sum(answer not in (None, first) for first, answer in answers)
    print(f"\n{len(answers)} streams: {failed} failed, {changed} changed")
    print(f"Cold start: {cold_s:.1f} s\n")
    print("| Event | Times | Median gap | Longest gap |\n" + "|---" * 4 + "|")
    for kind in filter(chaos.gaps.get, ODDS):
        gaps = chaos.gaps[kind]
        print(f"| {kind} | {len(gaps)} | {statistics.median(gaps):.2f} s | {max(gaps):.2f} s |")
    if chaos.notices:
        print(
            f"\nA frozen stage was noticed in {min(chaos.notices):.1f}-{max(chaos.notices):.1f} s"
        )
    print(f"\n| | After {SETTLING} | Halfway | At the end |\n" + "|---" * 4 + "|")
    for name in sorted(censuses[0]):
        print(f"| {name} | " + " | ".join(f"{census[name]:,.0f}" for census in censuses) + " |")
    return not failed and not changed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stage-timeout", default="3")
    parser.add_argument("--only", choices=ODDS, help="one kind of event")
    given = parser.parse_args()
    random.seed(given.seed)
    kinds = random.choices(list(ODDS), list(ODDS.values()), k=given.events)
    with timed_start():  # Warms the caches.
        pass
    with timed_start(f"--stage-timeout={given.stage_timeout}") as (port, cold_s):
        chaos, censuses = Chaos(port, given.seed), []
        for count, kind in enumerate([given.only or kind for kind in kinds], start=1):
            chaos.inject(kind)
            print(f"{count}. {kind}: {chaos.gaps[kind][-1]:.2f} s", flush=True)
            if count in (SETTLING, given.events // 2, given.events):
                censuses.append(chaos.census())
        for stream in chaos.streams:
            stream.stopping = True
        for stream in chaos.streams:
            stream.join()
    raise SystemExit(not report(chaos, cold_s, censuses))


if __name__ == "__main__":
    main()
