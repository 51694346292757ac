"""From launch to serving, and to a plan or a refusal: `python -m benchmarks.startup`.

A cold start has none of Stagecoach's own caches. The model has been downloaded either way.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from huggingface_hub.constants import HF_HOME

from benchmarks.launch import checkout_of, served
from benchmarks.speed_report import table
from benchmarks.workloads import MODEL

_PLAN = "plan", MODEL, "--cluster=configs/clusters/home.yaml"
_COMMANDS = {
    "`serve`": None,
    "`plan --cluster`": _PLAN,
    "A refusal that needs the model's shape": (*_PLAN, "--stages=99"),
    "A refusal of a flag": ("serve", MODEL, "--port=-1"),
}


def seconds(arguments: tuple[str, ...] | None, checkout: str, cache: str) -> float:
    own = {"PYTHONPATH": checkout, "XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
    began, environment = time.monotonic(), os.environ | own
    if arguments:
        command = [sys.executable, "-m", "serving", *arguments]
        subprocess.run(command, env=environment, cwd=checkout, capture_output=True)
        return time.monotonic() - began
    with served(MODEL, "--stages=2", environment=environment, cwd=checkout):
        return time.monotonic() - began


def cold_and_warm(arguments: tuple[str, ...] | None, checkout: str, rounds: int) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (seconds(arguments, checkout, cache) for _ in range(1 + rounds))
    return [cold, median(warm)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of warm starts")
    parser.add_argument("--against", metavar="COMMIT")
    given, rows = parser.parse_args(), []
    with checkout_of(given.against) if given.against else contextlib.nullcontext() as other:
        if other:  # As an installation would.
            subprocess.run([sys.executable, "-m", "compileall", "-q", other], check=True)
        for name, arguments in _COMMANDS.items():
            ours = cold_and_warm(arguments, os.getcwd(), given.rounds)
            cells = [f"{value:.1f} s" for value in ours]
            if other:
                pairs = zip(cells, ours, cold_and_warm(arguments, other, given.rounds), strict=True)
                cells = [f"{cell} against {old:.1f} s: {new / old:.2f}" for cell, new, old in pairs]
            rows.append([name, *cells])
    table(["Command", "Cold", "Warm"], rows)


if __name__ == "__main__":
    main()
