"""All that the control plane needs from outside itself.

`ray_executor.py` implements it with Ray actors, and `tests/sim` with fakes in virtual time.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from cluster.checkpoint.source import ModelSource
from cluster.config.parts import ClusterSettings
from cluster.errors import PipelineError
from cluster.messages import Batch, BatchResult
from cluster.plan.devices import Device
from cluster.plan.nodes import Node
from cluster.runtime.clock import Clock
from cluster.runtime.nodes.base import Cluster
from cluster.runtime.transport.messages import SessionSpec
from cluster.runtime.transport.peer import Peer
from cluster.runtime.worker.shard_table import CopyStore

_T = TypeVar("_T")


class StageError(PipelineError):
    """Something failed on one node."""

    def __init__(self, message: str, node_id: str) -> None:
        super().__init__(message)
        self.node_id = node_id


class Channel(Protocol):
    """The engine's ends of one chain: batches go in at one, and results come from the other."""

    async def connect(self, worker: Peer, spec: SessionSpec) -> None:
        """To rank 0 of each stage, once it has loaded. It may raise `WorkerError`."""

    def send(self, batch: Batch) -> None: ...

    def cancel(self, batch_ids: list[int]) -> None:
        """Stages pass these batches on without running them, if they have not begun."""

    async def results(self) -> list[BatchResult]:
        """The next finished batches, in the order sent. It may raise `WorkerError`."""

    def close(self) -> None: ...


class Reservation(Protocol):
    """A CPU node's free cores, which all its workers share, or one worker's share of a GPU."""

    async def granted(self, timeout_s: float) -> None:
        """Raises `StageError` if the devices are not free in time."""

    def release(self) -> None: ...


class Executor(Protocol):
    @property
    def clock(self) -> Clock: ...

    @property
    def cluster(self) -> Cluster: ...

    def reserve(self, device: Device) -> Reservation: ...

    def start_worker(self, reservation: Any) -> Peer:
        """`reservation` is one that `reserve` returned. It answers `transport/calls.py`."""

    def start_store(self, node: Node, kind: type[CopyStore]) -> Peer:
        """A process that keeps copies of KV, in a store for each rank."""

    def start_keeper(
        self, node: Node, sources: list[ModelSource], settings: ClusterSettings
    ) -> Peer:
        """A process that copies their weights to its node's disk. It answers `Keep`."""

    def channel(self) -> Channel: ...

    async def run_blocking(self, work: Callable[..., _T], *args: Any) -> _T:
        """Run slow, pure work such as planning, without holding up the event loop."""
