"""Run the peers in other processes, with a GGUF file for each precision."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import ik_peer
from benchmarks.workloads import MODEL, Workload

KINDS = {None: "F16", "int8": "Q8_0", "int4": "Q4_0"}  # Its match for each `--quantize`.
LLAMA_CPP, IK_LLAMA_CPP = "llama.cpp", "ik_llama.cpp"
OPENVINO, OPENVINO_FLOAT32 = "OpenVINO", "OpenVINO in float32"
_TIMERS = {
    LLAMA_CPP: ("llama_peer", "time"),
    OPENVINO: ("openvino_peer", "time"),
    OPENVINO_FLOAT32: ("openvino_peer", "time-float32"),
}


class Peers(NamedTuple):
    python: str
    model: str
    folder: Path
    ik_program: Path | None

    def file(self, kind: str) -> Path:
        """Made if it is missing."""
        path = self.folder / f"{Path(self.model).name}-{kind}.gguf"
        if not path.exists():
            unfinished = path.with_suffix(".part")
            if kind == "F16":
                from benchmarks.gguf_file import write_gguf  # Only this needs `gguf`.

                write_gguf(self.model, unfinished)
            else:
                self.ask("quantize", "F16", [kind, str(unfinished)])
            unfinished.rename(path)
        return path

    def ask(self, job: str, kind: str, question: Any) -> Any:
        """One of llama.cpp's jobs."""
        return run_peer(self.python, "llama_peer", job, self.file(kind), question)

    def tokens_per_second(self, peer: str, kind: str, work: Workload, prompt_tokens: int) -> float:
        """0 if that peer cannot run it."""
        if peer != IK_LLAMA_CPP:
            return run_peer(self.python, *_TIMERS[peer], self.file(kind), work)
        terms = self.file(kind), work, prompt_tokens
        return ik_peer.tokens_per_second(self.ik_program, *terms) if self.ik_program else 0


def run_peer(python: str, module: str, job: str, path: Path, question: Any) -> Any:
    """In a process that has ended by the time this returns."""
    command = [python, "-m", f"benchmarks.{module}", job, str(path)]
    return json.loads(
        subprocess.check_output(command, input=json.dumps(question).encode()).splitlines()[-1]
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL, help="any size of SmolLM2")
    parser.add_argument("--peer-python", default=sys.executable, help="has the peers")
    parser.add_argument("--folder", type=Path, help="has the slices, and keeps other GGUF files")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-batched-bench")


@contextlib.contextmanager
def peers(given: argparse.Namespace) -> Iterator[Peers]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := given.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        yield Peers(given.peer_python, given.model, folder, given.ik)
