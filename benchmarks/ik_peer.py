"""ik_llama.cpp's side, through its own `llama-batched-bench`.

Its tokens are random and nothing is sampled, which favours it.
"""

import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.workloads import Workload

_OPTIONS = [], ["--run-time-repack"]
_fastest: dict[tuple[Path, Workload], list[str]] = {}


def tokens_per_second(program: Path, path: Path, work: Workload, prompt_tokens: int) -> float:
    """The first call tries each of its options, and later calls keep the fastest. 0 if all fail."""
    sizes = {"npp": prompt_tokens, "ntg": work.new_tokens, "npl": work.clients, "c": 8192}
    sizes |= {"b": 2048, "t": len(os.sched_getaffinity(0)), "m": path.absolute()}
    command = [
        program.absolute(),
        *(str(word) for key, value in sizes.items() for word in (f"-{key}", value)),
    ]
    tried = [_fastest[path, work]] if (path, work) in _fastest else _OPTIONS
    seconds, _fastest[path, work] = min((_seconds([*command, *own]), own) for own in tried)
    return work.rate(work.clients * work.waves * prompt_tokens, work.waves * seconds)


def _seconds(command: list[str | Path]) -> float:
    with tempfile.TemporaryDirectory() as logs:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=logs)
    rows = [line.split(b"|") for line in done.stdout.splitlines() if line.startswith(b"|")]
    if done.returncode or len(rows) < 3:
        return float("inf")
    return float(rows[-1][[head.strip() for head in rows[0]].index(b"T s")])
