"""Run llama.cpp for comparison, in another process, with a GGUF file for each precision."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gguf_file import write_gguf
from benchmarks.workloads import MODEL

KINDS = {None: "F16", "int8": "Q8_0", "int4": "Q4_0"}  # Its match for each `--quantize`.


class LlamaCpp(NamedTuple):
    python: str
    model: str
    folder: Path

    def file(self, kind: str) -> Path:
        """Made if it is missing."""
        path = self.folder / f"{Path(self.model).name}-{kind}.gguf"
        if not path.exists():
            unfinished = path.with_suffix(".part")
            if kind == "F16":
                write_gguf(self.model, unfinished)
            else:
                self.ask("quantize", "F16", [kind, str(unfinished)])
            unfinished.rename(path)
        return path

    def ask(self, job: str, kind: str, question: Any) -> Any:
        """One of `llama_peer`'s jobs, in a process that has ended by the time this returns."""
        command = [self.python, "-m", "benchmarks.llama_peer", job, str(self.file(kind))]
        return json.loads(subprocess.check_output(command, input=json.dumps(question).encode()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL, help="any size of SmolLM2")
    parser.add_argument("--peer-python", default=sys.executable, help="has llama-cpp-python")
    parser.add_argument("--folder", type=Path, help="keeps the GGUF files between runs")


@contextlib.contextmanager
def llama_cpp_peer(given: argparse.Namespace) -> Iterator[LlamaCpp]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := given.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        yield LlamaCpp(given.peer_python, given.model, folder)
