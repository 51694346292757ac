"""Check and time the GPU path in under 9 minutes, with no network: `python -m benchmarks.gpu`.

Each part runs in processes of its own, so that one that fails or hangs does not stop the rest.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_CHECKS = {
    "kernels": ["attention", "block", "experts", "quantized_kernels", "router", "sampler"],
    "graphs": ["graphs", "no_waiting"],
    "parity": ["stage", "quantized"],
}
PARTS = [*_CHECKS, "speed", "pipeline"]
_PIPELINE_NEEDS = "ray", "pydantic", "msgspec", "psutil", "platformdirs", "xxhash"
_GRACE_S = 3  # For a part that is out of time to end its own processes.


class Job(NamedTuple):
    part: str
    name: str
    arguments: list[str]  # Python's.


def waves(rehearse: bool, dtype: str) -> list[tuple[float, list[Job]]]:
    """Jobs that run together, and their seconds. Time that one wave leaves goes to the next."""
    # No plugin or `conftest.py`, since those may need other packages.
    pytest = ["-m", "pytest", "--noconftest", "-v", "--no-header", "--tb=short", "-m", "smoke"]
    checks = [
        Job(part, part, [*pytest, *(f"tests/gpu/test_{name}.py" for name in names)])
        for part, names in _CHECKS.items()
    ]
    speed = ["-m", "benchmarks.gpu.speed", f"--dtype={dtype}", *["--tiny"] * rehearse]
    pipelines = [
        Job("pipeline", f"pipeline, {link}", ["-m", "benchmarks.gpu.pipeline", link])
        for link in ("socket", "nccl")
    ]
    return [
        (140, checks),
        (100, [Job("speed", "speed, dense", [*speed, "dense"])]),
        (160, [Job("speed", "speed, experts", [*speed, "experts"])]),
        (120, pipelines),
    ]


def run_job(job: Job, seconds: float, environment: dict[str, str], say: Callable) -> str:
    """Passes on each line as it comes, and returns the verdict."""
    process = subprocess.Popen(
        [sys.executable, "-u", *job.arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def relay() -> None:
        for line in filter(str.strip, process.stdout):
            say(f"[{job.name}] {line.rstrip()}")

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        verdict = f"FAILED with status {process.returncode}" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        verdict = f"FAILED: stopped after {seconds:.0f} s"
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    reader.join(1)
    say(f"[{job.name}] {verdict}")
    return verdict


def run_waves(
    planned: list[tuple[float, list[Job]]], environment: dict[str, str], say: Callable
) -> dict[str, str]:
    verdicts, deadline = {}, time.monotonic()
    for seconds, jobs in planned:
        deadline += seconds
        left_s = deadline - time.monotonic()
        with ThreadPoolExecutor(len(jobs) or 1) as threads:
            running = {j.name: threads.submit(run_job, j, left_s, environment, say) for j in jobs}
        verdicts |= {name: verdict.result() for name, verdict in running.items()}
    return verdicts


def describe_gpu() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--output", type=Path, default=Path("build/gpu.log"), help="a copy")
    parser.add_argument("--rehearse", action="store_true", help="tiny, on a CPU, with no deadline")
    parser.add_argument("--audit", action="store_true", help="count launches, waits and spills")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--skip-tests", action="store_true", help="the same as the part speed")
    given = parser.parse_args(arguments)
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}: choose from {', '.join(PARTS)}")

    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if given.audit or given.rehearse:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    if given.audit:
        command = [sys.executable, "-m", "benchmarks.gpu.audit"]
        return subprocess.run(command, cwd=ROOT, env=environment).returncode
    if not (machine := "Triton's interpreter" if given.rehearse else describe_gpu()):
        print("There is no GPU here. --rehearse and --audit need none.")
        return 1

    given.output.parent.mkdir(parents=True, exist_ok=True)
    with given.output.open("w") as log:

        def say(line: str) -> None:
            for stream in sys.stdout, log:
                print(f"{line}\n", end="", file=stream, flush=True)

        say(machine)
        parts = set(given.parts or (["speed"] if given.skip_tests else PARTS))
        absent = [name for name in _PIPELINE_NEEDS if not importlib.util.find_spec(name)]
        if absent and "pipeline" in parts and not given.parts:
            parts.remove("pipeline")
            say(f"[pipeline] left out, since it needs {', '.join(absent)}")
        planned = [
            (3600 if given.rehearse else seconds, [job for job in jobs if job.part in parts])
            for seconds, jobs in waves(given.rehearse, given.dtype)
        ]
        verdicts = run_waves(planned, environment, say)
        for name, verdict in verdicts.items():
            say(f"{name}: {verdict}")
    return int(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
