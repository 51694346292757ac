"""Where the machine's time goes, besides the stages' own computing."""

import time
import timeit
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import ray

from benchmarks.processes import Usage, descendants, peak_bytes, titles
from cluster.messages import Sampling
from cluster.model.sampler import sample
from cluster.runtime.ray_env.connect import connected

Spans = dict[int, list[tuple[float, float]]]  # By stage.
_SETTLE_S, _IDLE_S = 4, 8
_OWNERS = {  # By a part of the process's title.
    "ray::StageWorker": "Stages",
    "ray::ServeReplica": "Replica",
    "ray::ServeController": "Serve's controller and proxy",
    "ray::ProxyActor": "Serve's controller and proxy",
    "ray::Owner": "The command",
    "-m serving": "The command",
}


def owner(title: str) -> str:
    return next((name for part, name in _OWNERS.items() if part in title), "Ray's own processes")


def work_spans(trace: dict[str, Any], since_s: float) -> Spans:
    events, spans = trace["traceEvents"], Spans()
    names = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    for event in events:
        if event.get("cat") == "work" and (start_s := event["ts"] / 1e6) >= since_s:
            stage = int(names[event["tid"]].removeprefix("stage "))
            spans.setdefault(stage, []).append((start_s, start_s + event["dur"] / 1e6))
    return spans


def overlap_s(spans: Spans) -> float:
    """For how long several stages worked at once."""
    edges = [edge for own in spans.values() for a, b in own for edge in ((a, 1), (b, -1))]
    total, working, last_s = 0.0, 0, 0.0
    for at_s, change in sorted(edges):
        total += (at_s - last_s) * (working > 1)
        working, last_s = working + change, at_s
    return total


def sampler_s(vocab_size: int) -> float:
    """One greedy choice. The rows differ, so that none is in the core's own cache."""
    rows, greedy = np.random.default_rng(0).random((256, vocab_size), np.float32), Sampling()
    return timeit.timeit(lambda: [sample(row, greedy, 0) for row in rows], number=1) / len(rows)


def overhead_s(
    usage: Usage, stages: Sequence[dict[str, Any]], spans: Spans, names: dict[int, str]
) -> dict[str, float]:
    """The CPU seconds that did not go into a span, by whose they were.

    A stage's busiest threads compute, but also send. So they are credited with no more than their
    spans, less all the time that they queued for a core, which errs on the side of overhead.
    """
    parts, of_pid = defaultdict[str, float](float), {s["pids"][0]: s for s in stages}
    for pid, spent_s in usage.process_s.items():
        if stage := of_pid.get(pid):
            span_s = sum(end - start for start, end in spans[stage["stage"]])
            busiest = sorted(usage.threads[pid].values())[-stage["threads"] :]
            running_s = sum(thread.running_s for thread in busiest)
            computing_s = sum(min(t.running_s, max(0, span_s - t.queued_s)) for t in busiest)
            parts["Stages: compute threads between spans, at most"] += running_s - computing_s
            parts["Stages: other threads (hops)"] += spent_s - running_s
        elif (name := owner(names.get(pid, ""))) == "Replica":
            parts["Replica: engine, detokenizing, streaming"] += spent_s
        else:
            parts[name] += spent_s
    return dict(parts)


def idle_cores(processes: Sequence[psutil.Process]) -> dict[str, float]:
    time.sleep(_SETTLE_S)
    before = Usage.now(processes)
    time.sleep(_IDLE_S)
    usage, cores = Usage.now(processes).since(before), defaultdict[str, float](float)
    for pid, title in titles(processes).items():
        cores[owner(title)] += usage.process_s.get(pid, 0) / usage.wall_s
    return dict(cores)


def bare_ray() -> dict[str, float]:
    """The cores that Ray uses with nothing to do, and the memory of a worker with no model."""

    def worker_bytes() -> int:
        import cluster.runtime.worker.preload  # noqa: F401

        return peak_bytes("self")

    with connected("local"):
        cores = sum(idle_cores([psutil.Process(), *descendants()]).values())
        return {"cores": cores, "worker_bytes": ray.get(ray.remote(worker_bytes).remote())}
