"""The interface between a stage and whatever runs its ranges."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from torch.distributed import ProcessGroup

from cluster.messages import Chunk
from cluster.model.backends.base import Array, Boundary, Inputs, Outputs, Wanted
from cluster.model.runner import Runner, Tensors
from cluster.model.spec import Layers, StageSpec
from cluster.model.steps.eager import EagerStep


class Step(Protocol):
    """Runs one range on any batch. A fast step passes what it cannot run to an eager one."""

    def run(self, chunks: list[Chunk], boundary: Boundary, wanted: Wanted) -> Outputs[Array]:
        """`boundary` may be on any device and in any dtype, and is left as it is."""


@dataclass
class Compiler(ABC):
    """Keeps in `steps` the fastest step that its device has for each of a stage's ranges."""

    spec: StageSpec
    runner: Runner
    eager: Mapping[Layers, EagerStep]
    group: ProcessGroup | None

    def __post_init__(self) -> None:
        self.steps = dict[Layers, Step](self.eager)
        self.fused = set[int]()  # The layers that fused kernels run.

    @abstractmethod
    def fuse(self, layers: Layers, inputs: Inputs, boundary: Tensors) -> None:
        """Fuse what matches Transformers on this trial batch, under `Backend.compiling`."""

    def capture(self, sizes: tuple[int, int, int], wanted: Mapping[Layers, Wanted]) -> None:
        """New pools have these blocks, slots and window blocks. Decodes will ask for `wanted`."""
        return

    def release(self) -> None:
        """The pools are about to be freed."""
        return

    def peak_bytes(self, largest_step: Callable[[], None]) -> int:
        """The memory for activations, if they count against the stage's budget."""
        return 0
