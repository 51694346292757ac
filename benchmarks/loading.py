"""A stage's start against reading its weights, and its peak memory against their size.

    python -m benchmarks.loading MODEL
    python -m benchmarks.loading q4_k --layers 60 --experts 256 --size 2048    # or fp8: random

One stage holds the whole model. Each start is forked from a process that has done the imports, as a
worker is, and ends with its first token. A cold one packs the weights, and then writes the weight
cache, which a warm one reads. The kernels are compiled and the files are hashed beforehand.
"""

import argparse
import cProfile
import gc
import multiprocessing
import os
import pstats
import re
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

import cluster.runtime.worker.preload  # noqa: F401
from benchmarks.speed_report import table
from benchmarks.synthetic import WRITERS
from cluster.config import load_settings
from cluster.kernels.cpu import precompile
from cluster.messages import Chunk, Sampling
from cluster.model.loading import weight_cache
from cluster.model.spec import StageSpec, activations_for
from cluster.model.stage import Stage
from cluster.runtime import saved_trace
from cluster.runtime.model_info import inspect_model
from cluster.runtime.transport.messages import SavedTrace

_PHASES = "Model", "Weights", "Warm-up", "First token"
_READ_BYTES = 16 << 20
_T = TypeVar("_T")


class Start(NamedTuple):
    seconds: list[float]  # Of each phase.
    weight_bytes: int
    peak_bytes: int  # Resident, over the idle process.
    mapped_bytes: int  # The part of that which is files.


def forked(work: Callable[[], _T]) -> _T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work).result()


def inspect(model: str) -> SavedTrace | None:
    return inspect_model(load_settings(model)).trace


def read(paths: list[Path], threads: int) -> float:
    """The seconds that it takes to read the files into new memory, and do nothing else."""

    def one(path: Path, start: int, memory: np.ndarray) -> None:
        with path.open("rb", 0) as file:
            os.preadv(file.fileno(), [memory[start : start + _READ_BYTES].data], start)

    began, held = time.perf_counter(), {p: np.empty(p.stat().st_size, np.uint8) for p in paths}
    with ThreadPoolExecutor(threads) as pool:
        for path, memory in held.items():
            list(pool.map(partial(one, path, memory=memory), range(0, len(memory), _READ_BYTES)))
    return time.perf_counter() - began


def start(trace: SavedTrace, threads: int, saves: bool, profiles: bool = False) -> Start:
    source = trace.source
    gc.freeze()
    precompile.use_children(threads)
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    idle, idle_mapped, profile = _status("VmRSS"), _status("RssFile"), cProfile.Profile()
    if profiles:
        profile.enable()
    times = [time.perf_counter()]
    model = saved_trace.load(trace)
    assert source and model
    times.append(time.perf_counter())
    layers = 0, len(model.layers)
    spec = StageSpec(source, [layers], threads=threads, activations=activations_for(source))
    cache = weight_cache.WeightCache(source, (spec.dtype, spec.activations), 1 << 60)
    stage = Stage(spec, weight_cache=cache, traced_model=model)
    times.append(time.perf_counter())
    stage.warm_up()
    times.append(time.perf_counter())
    stage.allocate(1)
    stage.step(layers, [Chunk([5], 0, [0], Sampling(), 0)], {})
    times.append(time.perf_counter())
    if profiles:
        pstats.Stats(profile).sort_stats("cumulative").print_stats(90)
    cache.save(lambda: saves)
    seconds, peak = [end - began for began, end in pairwise(times)], _status("VmHWM") - idle
    return Start(seconds, stage.weight_bytes, peak, _status("RssFile") - idle_mapped)


def _status(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _forget(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(model: str, given: argparse.Namespace) -> None:
    trace = forked(partial(inspect, model))
    assert trace and trace.source
    source = trace.source
    paths = [path for name in source.weight_names() if (path := source.local(name))]
    saved_trace.prepare(trace)

    def run(work: Callable[[], _T]) -> _T:
        _forget([*paths, *weight_cache.folder().glob("*")] * given.from_disk)
        return forked(work)

    def best(saves: bool) -> Start:
        each = (partial(start, trace, given.threads, saves and not n) for n in rounds)
        found = [run(work) for work in each]
        peak = max(one.peak_bytes for one in found)
        return min(found, key=lambda one: sum(one.seconds))._replace(peak_bytes=peak)

    forked(partial(start, trace, given.threads, False, given.profile == "cold"))
    rounds = range(given.rounds)[::-1]
    read_s = min(run(partial(read, paths, given.threads)) for _ in rounds)
    starts, stored = {"Cold": best(True), "Warm": best(False)}, sum(map(os.path.getsize, paths))
    if given.profile == "warm":
        forked(partial(start, trace, given.threads, False, True))
    print(f"{stored / 1e9:.2f} GB, which {given.threads} threads read in {read_s:.2f} s")
    rows = (
        [
            name,
            *(f"{seconds:.2f} s" for seconds in one.seconds),
            f"**{sum(one.seconds) / read_s:.1f}**",
            f"{one.weight_bytes / 1e9:.2f} GB",
            f"{one.peak_bytes / 1e9:.2f} GB ({one.mapped_bytes / 1e9:.2f})",
            f"**{one.peak_bytes / one.weight_bytes:.2f}**",
        ]
        for name, one in starts.items()
    )
    table(["Start", *_PHASES, "Over reading", "Held", "Peak (mapped)", "Over held"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--experts", type=int, default=256, help="a multiple of 16")
    parser.add_argument("--size", type=int, default=1024, help="a multiple of 256")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--from-disk", action="store_true", help="empty the page cache each time")
    parser.add_argument("--profile", choices=["cold", "warm"])
    parser.add_argument("--scratch", help="a folder with room for the weight cache, and any model")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        weight_cache.folder, weight_cache._FREE_SHARE = partial(Path, scratch, "weights"), 0
        model = given.model
        if model in WRITERS:
            sizes = given.layers, given.experts, given.size
            model = str(forked(partial(WRITERS[model], Path(scratch), *sizes)))
        report(model, given)


if __name__ == "__main__":
    main()
