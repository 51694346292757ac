"""Run llama.cpp and OpenVINO in other processes, with a GGUF file for each precision."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import MODEL

KINDS = {None: "F16", "int8": "Q8_0", "int4": "Q4_0"}  # Its match for each `--quantize`.
LLAMA_CPP, OPENVINO = "llama.cpp", "OpenVINO"
_MODULES = {LLAMA_CPP: "llama_peer", OPENVINO: "openvino_peer"}


class Peers(NamedTuple):
    python: str
    model: str
    folder: Path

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

    def ask(self, job: str, kind: str, question: Any, engine: str = LLAMA_CPP) -> Any:
        """One of a peer's jobs, in a process that has ended by the time this returns."""
        command = [self.python, "-m", f"benchmarks.{_MODULES[engine]}", job, str(self.file(kind))]
        return json.loads(
            subprocess.check_output(command, input=json.dumps(question).encode()).splitlines()[-1]
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL, help="any size of SmolLM2")
    parser.add_argument("--peer-python", default=sys.executable, help="has the peers")
    parser.add_argument("--folder", type=Path, help="keeps the GGUF files between runs")


@contextlib.contextmanager
def peers(given: argparse.Namespace) -> Iterator[Peers]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := given.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        yield Peers(given.peer_python, given.model, folder)
