"""Speed against llama.cpp, in turn, and each stage's peak memory: `python -m benchmarks.speed`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import ray

from benchmarks.gguf_file import write_gguf
from benchmarks.launch import served
from benchmarks.workloads import MODEL, WARM_UP, WORKLOADS, get, tokens_per_second
from cluster.runtime.connection import connected

KV_TOKENS = 2048  # Just what the crowd needs, so that an unused pool hides no waste.


def peak_bytes(pid: int | str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def idle_worker_bytes() -> int:
    """A Ray worker that has loaded the libraries and the kernels, and holds no model."""

    def measure() -> int:
        import cluster.model.stage  # noqa: F401
        from cluster.kernels.cpu.precompile import load_kernels

        load_kernels()
        return peak_bytes("self")

    with connected("local"):
        return ray.get(ray.remote(measure).remote())


def our_turn(stages: int) -> tuple[dict[str, float], list[dict]]:
    with served(
        MODEL, f"--stages={stages}", f"--kv-cache-tokens={KV_TOKENS}", "--address=local"
    ) as port:
        tokens_per_second(port, WARM_UP)
        rates = {name: tokens_per_second(port, work) for name, work in WORKLOADS.items()}
        split = get(port, "/v1/pipeline")["stages"]
        return rates, [stage | {"peak": peak_bytes(stage["pids"][0])} for stage in split]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="has llama-cpp-python")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    ours, theirs, splits = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(MODEL, gguf := Path(folder, "model.gguf"))
        peer = [arguments.peer_python, "-m", "benchmarks.llama_peer", str(gguf)]
        for _ in range(arguments.rounds):  # Ray is stopped for the peer's turn.
            theirs.append(json.loads(subprocess.check_output(peer)))
            rates, split = our_turn(arguments.stages)
            ours.append(rates)
            splits.append(split)
            print(f"llama.cpp {theirs[-1]}\nours      {rates}", file=sys.stderr)

    print("| Workload | Stagecoach | llama.cpp F16 | Ratio |\n|---|---|---|---|")
    for name in WORKLOADS:
        mine, other = (statistics.median(run[name] for run in runs) for runs in (ours, theirs))
        print(f"| {name} | {mine:.1f} | {other:.1f} | {mine / other:.2f} |")

    idle = idle_worker_bytes()
    print("\n| Layers | Weights | KV pool | Idle worker | Allowed | Peak | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for runs in zip(*splits, strict=True):
        stage, peak = runs[0], max(run["peak"] for run in runs)
        allowed = 1.25 * stage["weight_bytes"] + stage["kv_bytes"] + idle
        sizes = stage["weight_bytes"], stage["kv_bytes"], idle, allowed, peak
        cells = " | ".join(f"{size / 1e6:.0f} MB" for size in sizes)
        print(
            f"| {stage['start_layer']}-{stage['end_layer'] - 1} | {cells} | {peak / allowed:.2f} |"
        )


if __name__ == "__main__":
    main()
