"""How a batch's time and memory grow with its length: `python -m benchmarks.batch`."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support import tiny

_LOOK_S, _WEIGH_S = 0.05, 1.0


class Run(NamedTuple):
    start_up_s: float  # Until the first row.
    rows_s: float  # From the first row to the last.
    command_bytes: int  # Peaks of resident memory while rows were written.
    children_bytes: int
    tenths_s: list[float]  # For each tenth of the output.


def write_input(path: Path, lines: int) -> None:
    with path.open("w") as file:
        for index in range(lines):
            # Few distinct words, or the tokenizer's cache filling up would look like growth.
            body = {"prompt": f"Line {index % 100:06}", "max_tokens": 2, "ignore_eos": True}
            line = {"custom_id": f"request-{index}", "method": "POST", "url": "/v1/completions"}
            print(json.dumps(line | {"body": body}), file=file)


def check_output(path: Path, lines: int) -> None:
    with path.open() as file:
        rows = [(row["custom_id"], row["response"]["status_code"]) for row in map(json.loads, file)]
    if sorted(rows) != sorted((f"request-{index}", 200) for index in range(lines)):
        raise RuntimeError("not every line was answered exactly once")


def watch(command: list[str], output: Path) -> Run:
    start_s, first_s, last_s, weighed_s = time.perf_counter(), 0.0, 0.0, 0.0
    size = own = children = 0
    sizes: list[tuple[float, int]] = []
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(command, stderr=log) as process:
        while process.poll() is None:
            time.sleep(_LOOK_S)
            if not output.exists() or size == (size := output.stat().st_size):
                continue
            last_s = time.perf_counter()
            first_s = first_s or last_s
            sizes.append((last_s, size))
            if last_s - weighed_s >= _WEIGH_S:
                weighed_s = last_s
                with contextlib.suppress(psutil.NoSuchProcess):
                    own = max(own, process.memory_info().rss)
                    family = process.children(recursive=True)
                    children = max(children, sum(child.memory_info().rss for child in family))
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(f"the batch failed:\n{log.read()}")
    marks = [next(at for at, n in sizes if 10 * n >= tenth * size) for tenth in range(11)]
    tenths_s = [b - a for a, b in pairwise(marks)]
    return Run(first_s - start_s, last_s - first_s, own, children, tenths_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs=2, default=[5_000, 50_000], metavar="N")
    parser.add_argument("--stages", type=int, default=2)
    arguments = parser.parse_args()

    runs = []
    print("| Lines | Start-up | First row to last | Lines/s | Command's memory | Ray and stages |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save_model(Path(folder, "model"))
        for number, lines in enumerate(arguments.lines):
            source, output = Path(folder, "in.jsonl"), Path(folder, f"out-{number}.jsonl")
            write_input(source, lines)
            command = [sys.executable, "-m", "serving", "batch", model, "--address=local"]
            command += [f"-i{source}", f"-o{output}", f"--stages={arguments.stages}", "--spares=0"]
            runs.append(run := watch(command, output))
            check_output(output, lines)
            print(
                f"| {lines:,} | {run.start_up_s:.1f} s | {run.rows_s:.1f} s "
                f"| {lines / run.rows_s:.0f} | {run.command_bytes / 1e6:.0f} MB "
                f"| {run.children_bytes / 1e6:.0f} MB |",
                flush=True,
            )
    (few, many), (short, long) = arguments.lines, runs
    growth = (long.command_bytes - short.command_bytes) / (many - few)
    print(
        f"\n{many / few:.0f} times the lines took {long.rows_s / short.rows_s:.1f} times as long. "
        f"The command held {growth:.0f} bytes more for each further line."
    )
    print("Seconds for each tenth of the longer run:", *(f"{s:.1f}" for s in long.tenths_s))


if __name__ == "__main__":
    main()
