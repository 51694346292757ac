"""Peak memory of sharding and consolidating a model: `python -m benchmarks.shards`.

Each step runs in a new process. The idle process imports the same code and does nothing.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.config import load_settings
from cluster.model.hf.traced_model import TracedModel
from cluster.model.loading.sharding import write_shards
from cluster.plan.choosing.planner import ranges_for_equal_stages
from cluster.training.consolidate import consolidate_checkpoint

LIMIT = 0.25  # Of the model's size.


def idle() -> None:
    """The baseline."""


def shard(source: ModelSource, out: Path, stages: int, degree: int) -> None:
    model = TracedModel(source.folder()).describe("auto")
    ranges = ranges_for_equal_stages(model, load_settings(source.name, stages=stages))
    write_shards(source, out, ranges, [degree] * stages)


def measure(step, *arguments) -> tuple[int, float]:
    """Peak resident bytes, and seconds."""
    start = time.perf_counter()
    step(*arguments)
    seconds = time.perf_counter() - start
    # Not getrusage, whose figure starts from the parent's.
    peak_kb = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    return 1024 * int(peak_kb), seconds


def in_new_process(step, *arguments) -> tuple[int, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, step, *arguments).result()


def same_bits(one: Weights, other: Weights) -> bool:
    return one.forms() == other.forms() and all(
        all(map(np.array_equal, one.runs(name), other.runs(name))) for name in one.forms()
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--scratch", help="a folder with room for three times the model")
    options = parser.parse_args()

    source = ModelSource.find(options.model)
    original = Weights(source, lambda *_: None)
    size = sum(form.nbytes for form in original.forms().values())  # Downloads it, too.
    baseline, _ = in_new_process(idle)
    print(f"{options.model}: {size / 1e6:.0f} MB, {options.stages} stages x {options.tp} ranks")
    print(f"idle process: {baseline / 1e6:.0f} MB; limit over that: {LIMIT * size / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        shards, whole = Path(scratch, "shards"), Path(scratch, "whole")
        results = {
            "shard": in_new_process(shard, source, shards, options.stages, options.tp),
            "consolidate": in_new_process(consolidate_checkpoint, shards, whole),
        }
        identical = same_bits(original, Weights(ModelSource.find(str(whole)), lambda *_: None))
    for name, (peak, seconds) in results.items():
        over = peak - baseline
        print(f"{name}: {over / 1e6:.0f} MB over idle ({over / size:.1%} of size), {seconds:.0f} s")
    print(f"bit-identical: {'yes' if identical else 'NO'}")
    within = all(peak - baseline < LIMIT * size for peak, _ in results.values())
    return 0 if identical and within else 1


if __name__ == "__main__":
    sys.exit(main())
