"""Real faults across three hosts, the head among them: `python -m benchmarks.machines`.

It needs root, since the hosts are in network namespaces.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator

from huggingface_hub import snapshot_download

from benchmarks.chaos import MODEL
from tests.support.hosts import DISK, Host, bare_hosts
from tests.support.live import wait_until
from tests.support.site import Stream, pipeline_of, settled, view_of, without_power

ODDS = {
    "the head's link goes dead": 7,
    "the head loses power": 7,
    "`down` on the head": 3,
    "the engine is killed": 13,
    "a worker's link goes dead": 20,
    "a worker loses power": 10,
    "a stage is killed": 40,
}
BUSY = "none, but the cores are oversubscribed"
NEW_TOKENS, CONTEXTS = 24, (30, 30, 600)


class Site:
    def __init__(self, hosts: list[Host], seed: int) -> None:
        self._hosts, self._draw = hosts, random.Random(seed)
        self._bodies = {
            host: {"prompt": self._draw.choices(range(100, 9000), k=length), "seed": index}
            | {"max_tokens": NEW_TOKENS, "temperature": index % 2}
            for index, (host, length) in enumerate(zip(hosts, CONTEXTS, strict=True))
        }
        self._open = {host: Stream(host, self._bodies[host]) for host in hosts}
        self.streams, self.gaps = list(self._open.values()), defaultdict[str, list[float]](list)
        for stream in self.streams:
            stream.flows()

    def inject(self, kind: str) -> None:
        head = settled(self._hosts)
        holders = {stage["address"] for stage in pipeline_of(head)["stages"]}
        others = [host for host in self._hosts if host != head]
        if kind == "a stage is killed":
            others = [host for host in self._hosts if host.address in holders]
        worker = self._draw.choice([host for host in others if host.address in holders] or others)
        victim = head if "head" in kind or "engine" in kind else worker
        time.sleep(self._draw.random())
        began = time.monotonic()
        with self._fault(kind, victim):
            survivors = [host for host in self._open if host != victim or "killed" in kind]
            time.sleep(0.5)
            for host in survivors:
                self._open[host].flows()
            gaps = (self._open[host].longest_gap(began) for host in survivors)
            self.gaps[kind].append(max(gaps))
        self._open[victim].flows()

    def endure(self, minutes: float, burners: int) -> None:
        """A false alarm would show as a new Ray, a member that is gone, or a recovery."""
        head = settled(self._hosts)
        ray, before = view_of(head).ray_address, pipeline_of(head)
        began, loads = time.monotonic(), []
        with oversubscribed(burners):
            while time.monotonic() - began < 60 * minutes:
                time.sleep(30)
                loads.append(os.getloadavg()[0])
        self.gaps[BUSY].append(max(stream.longest_gap(began) for stream in self.streams))
        known = before["events"]
        events = [one for one in pipeline_of(head)["events"] if one not in known]
        logs = (host.run("stagecoach", "logs", "-n100000").stdout for host in self._hosts)
        alarms = sum(log.count(" is gone: ") for log in logs)
        alarms += sum(event["kind"] == "lost" for event in events)
        alarms += sum(view_of(host).ray_address != ray for host in self._hosts)
        print(*(f"{event['kind']}: {event['detail']}" for event in events), sep="\n")
        print(f"{alarms} false alarms, at a median load of {statistics.median(loads):.1f}")

    def end(self) -> None:
        for stream in self._open.values():
            stream.end()

    @contextlib.contextmanager
    def _fault(self, kind: str, victim: Host) -> Iterator[None]:
        if "killed" in kind:
            state = pipeline_of(victim)
            pids = [s["pids"][0] for s in state["stages"] if s["address"] == victim.address]
            if "engine" in kind:
                victim.processes("ray::Engine")[0].kill()
            else:
                victim.run("kill", "-9", pids[0])
            yield
        elif "link" in kind:  # Its own stream must outlast the split and its healing too.
            with victim.unplugged():
                yield
        else:
            self._open.pop(victim).end()
            with without_power(victim) if "power" in kind else contextlib.nullcontext():
                if "down" in kind:
                    victim.run("stagecoach", "down")
                yield
            victim.run("stagecoach", "join")
            wait_until(lambda: (front := view_of(victim).front) and front.ready, 300)
            self._open[victim] = Stream(victim, self._bodies[victim])
            self.streams.append(self._open[victim])


@contextlib.contextmanager
def oversubscribed(burners: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(burners * len(os.sched_getaffinity(0))):
            # Linux may share the cores among sessions, so each has its own.
            burner = subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True)
            stack.enter_context(burner)
            stack.callback(burner.kill)
        yield


def report(site: Site) -> bool:
    first = {stream.host: stream.answers[0] for stream in reversed(site.streams) if stream.answers}
    answers = [answer == first[one.host] for one in site.streams for answer in one.answers]
    failures = [failure for stream in site.streams for failure in stream.failures]
    print(*failures[:10], sep="\n")
    print(f"{len(answers)} streams: {len(failures)} failed, {answers.count(False)} changed\n")
    print("| Event | Times | Median pause | Longest |\n" + "|---" * 4 + "|")
    for kind in filter(site.gaps.get, [*ODDS, BUSY]):
        gaps = site.gaps[kind]
        print(f"| {kind} | {len(gaps)} | {statistics.median(gaps):.1f} s | {max(gaps):.1f} s |")
    return all(answers) and not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=ODDS, nargs="+", help="these kinds, in turn")
    parser.add_argument("--busy-minutes", type=float, default=0, help="before the first event")
    parser.add_argument("--burners", type=int, default=4, help="busy processes a core, meanwhile")
    given = parser.parse_args()
    deck = [kind for kind, count in ODDS.items() for _ in range(count)]
    random.Random(given.seed).shuffle(deck)
    kinds = ((given.only or deck) * given.events)[: given.events]
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    with bare_hosts(3) as (_, head, *others):
        head.shell(f"cp -rL {model} {DISK}/model")  # Only the first head has it.
        line = head.run("stagecoach", "up", "--cpus=1").stdout.split()
        for host in others:
            host.run(*line, "--cpus=1")
        head.run("stagecoach", "serve", "model", "--stages=3", "--detach")
        site, is_sound = Site([head, *others], given.seed), False
        try:
            if given.busy_minutes:
                site.endure(given.busy_minutes, given.burners)
            for count, kind in enumerate(kinds, start=1):
                site.inject(kind)
                print(f"{count}. {kind}: {site.gaps[kind][-1]:.1f} s", flush=True)
            site.end()
            is_sound = not any(stream.failures for stream in site.streams)
        finally:
            for host in [] if is_sound else (head, *others):
                print(host.run("stagecoach", "logs", "-n100000").stdout, file=sys.stderr)
            is_sound &= report(site)
    raise SystemExit(not is_sound)


if __name__ == "__main__":
    main()
