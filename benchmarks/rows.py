"""What `benchmarks.speed` and `benchmarks.compare` time: a server and a workload for each row."""

from pathlib import Path
from typing import NamedTuple

from benchmarks.peer import IK_LLAMA_CPP, KINDS, LLAMA_CPP, OPENVINO, OPENVINO_FLOAT32
from benchmarks.slices import IQ, SLICES, file_of, four_bits
from benchmarks.workloads import EXPERT_MODEL, WORKLOADS

FLAGS = (
    "--kv-cache-tokens=6144",  # Just what deep needs, so that an unused pool hides no waste.
    "--prefix-cache-tokens=1024",  # So that the warm-up fills it, as time does in any server.
    "--stage-timeout=600",  # It must not take a peer's turn for a lost stage.
    "--spares=0",
    "--weight-cache-gb=0",  # Writing it would take CPU from the first row.
    "--rebalance=never",
    "--address=local",
)
THAW_S = 0.5  # For every timer that came due while a server was frozen.


class Server(NamedTuple):
    stages: int
    peers: tuple[str, ...]
    model: str | None = None  # A slice's name or a Hub id. None is the one that `--model` names.
    quantize: str | None = None
    activations: str | None = None
    kind: str = KINDS[None]  # Of the peers' GGUF file. We serve a slice from that too.

    @property
    def is_slice(self) -> bool:
        return self.model in SLICES

    @property
    def flags(self) -> list[str]:
        given = {"stages": self.stages, "quantize": self.quantize, "activations": self.activations}
        return [f"--{name}={value}" for name, value in given.items() if value]

    @property
    def label(self) -> str:
        if self.is_slice:
            return f"{self.model}, {self.kind}"
        rounding = self.quantize or self.activations
        words = f"{self.stages} stage{'s' * (self.stages > 1)}", rounding, self.model and "experts"
        return ", ".join(filter(None, words))

    def served(self, small: str, slices: Path) -> str:
        return str(file_of(slices, self.model, self.kind)) if self.is_slice else self.model or small


def _quantized(stages: int, bits: str) -> Server:
    """With activations in 8 bits, as both peers have them."""
    return Server(stages, (LLAMA_CPP, OPENVINO), None, bits, "int8", KINDS[bits])


_SHORT = "solo", "long", "crowd"
_SERVERS = {
    f"{name}-{'iq-' * (kind == IQ)}": (
        Server(1, (LLAMA_CPP, IK_LLAMA_CPP), name, kind=kind),
        WORKLOADS,
    )
    for name in SLICES
    for kind in (four_bits(name), IQ)
} | {
    "": (Server(2, (LLAMA_CPP, OPENVINO_FLOAT32)), (*_SHORT, "deep")),
    "bfloat16-": (Server(2, (OPENVINO,), activations="bfloat16"), ("long", "crowd", "deep")),
    "int8-": (_quantized(2, "int8"), _SHORT),
    "int4-": (_quantized(2, "int4"), _SHORT),
    "experts-": (Server(2, (LLAMA_CPP,), EXPERT_MODEL), _SHORT),  # OpenVINO cannot read its file.
    "single-": (Server(1, (LLAMA_CPP, OPENVINO_FLOAT32)), ["solo"]),
    "single-int8-": (_quantized(1, "int8"), ["solo"]),
    "single-int4-": (_quantized(1, "int4"), ["solo"]),
    "single-experts-": (Server(1, (LLAMA_CPP,), EXPERT_MODEL), ["solo"]),
}
ROWS = {
    prefix + workload: (server, workload)
    for prefix, (server, workloads) in _SERVERS.items()
    for workload in workloads
}
