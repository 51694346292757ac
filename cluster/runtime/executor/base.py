"""All that the control plane needs from outside itself.

`ray_executor.py` implements it with Ray actors, and `tests/sim` with fakes in virtual time.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from cluster.errors import PipelineError
from cluster.kv_messages import KVManifest, MirrorOrder
from cluster.messages import Batch, BatchResult
from cluster.plan.devices import Device
from cluster.plan.nodes import Node, Speed
from cluster.runtime.clock import Clock
from cluster.runtime.nodes.base import Cluster
from cluster.runtime.transport.messages import (
    FormedLink,
    Heartbeat,
    Hop,
    KVSource,
    SavedTrace,
    SessionSpec,
    WorkerInfo,
)
from cluster.runtime.transport.tcp import Endpoint

_T = TypeVar("_T")


class WorkerError(PipelineError):
    """A call to a worker failed: it raised, or the worker is dead or cannot be reached."""


class LinkError(WorkerError):
    """The connection between the engine and a worker broke."""

    def __init__(self, message: str = "its link to the engine is cut") -> None:
        super().__init__(message)


class StageError(PipelineError):
    """Something failed on one node."""

    def __init__(self, message: str, node_id: str) -> None:
        super().__init__(message)
        self.node_id = node_id


class Process(Protocol):
    """A call that is awaited may raise `WorkerError`, or never return.

    The others wait for nothing, and may arrive late, twice or out of order.
    """

    @property
    def peer(self) -> Any:
        """How workers call this one. The control plane only passes it on."""

    async def prepare(self) -> WorkerInfo:
        """Import the libraries and load the kernels. A spare has done this much."""

    async def heartbeat(self, wait_s: float) -> Heartbeat:
        """Answers after `wait_s`, or as soon as a session has a problem. Steps do not delay it.

        It raises if the worker's GPU can no longer be used.
        """

    def kill(self) -> None: ...


class Mirror(Process, Protocol):
    """A process that keeps copies of workers' KV, a shard for each."""

    async def copy(self, order: MirrorOrder, source: Any, epoch: int, timeout_s: float) -> None:
        """`source` is the `peer` of the worker that has the blocks, in its session of `epoch`."""

    def end_shards(self, newest: int, keep: list[int]) -> None:
        """Free every shard up to the number `newest`, but for those in `keep`."""


class Worker(Process, Protocol):
    """A chain makes these calls in this order. Each names its epoch, so it can affect no other."""

    async def open_session(self, spec: SessionSpec, keep: int | None, beside: bool = False) -> None:
        """End every other session, and reuse their weights.

        That of epoch `keep` keeps its KV and, if the new one is to load `beside` it, goes on.
        """

    async def rendezvous(self, epoch: int, address: tuple[str, int] | None) -> tuple[str, int]:
        """Join the chain's torch.distributed store, or host it if `address` is None."""

    async def load(self, epoch: int) -> None: ...

    async def listen(self, epoch: int) -> dict[int, Endpoint]:
        """Open a TCP port for each incoming link, by position. The engine's comes last."""

    async def connect(self, epoch: int, hops: list[Hop], followers: list[Any]) -> list[FormedLink]:
        """Form its links. Returns those that it sends on."""

    async def warm_up(self, epoch: int) -> None: ...

    async def profile_kv_blocks(self, epoch: int, budget_bytes: int, max_tokens: int) -> int:
        """Run the largest step, and return how many KV blocks fit in what it leaves."""

    async def allocate(self, epoch: int, blocks: int, old_epoch: int | None = None) -> None:
        """Make the KV pool. Layers that stay share their old one, if it has the same size."""

    async def import_kv(
        self, epoch: int, manifest: KVManifest, sources: list[list[KVSource]]
    ) -> None:
        """Copy KV and recurrent state into the other layers. `sources` are by layer."""

    async def time_kernels(self, epoch: int) -> Speed:
        """As a survey does, but on this rank's own threads or GPU, between two steps."""

    async def free_memory(self) -> int:
        """Its machine's, in bytes, as a survey would find it now."""

    def cancel(self, epoch: int, batch_ids: list[int]) -> None:
        """Pass these batches on without running them, if they have not begun."""

    async def offload_kv(self, epoch: int, manifest: KVManifest) -> None:
        """Copy a GPU's KV to the host and free the pool. The session can run no more steps."""

    def halt(self, epoch: int) -> None:
        """Drop the session's batches and close its links. Its weights stay."""

    def end_sessions(self, newest: int, keep: int | None) -> None:
        """Free every session up to epoch `newest`, but for that of epoch `keep`."""


class Channel(Protocol):
    """The engine's two ends of one chain: batches go in at one, and results come from the other."""

    async def connect(
        self, first: Endpoint | None, last: Endpoint | None, timeout_s: float
    ) -> None:
        """An end that is not connected uses Ray calls."""

    def send(self, batch: Batch) -> None: ...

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

    def start_worker(self, device: Device, reservation: Any, trace: SavedTrace | None) -> Worker:
        """`reservation` is one that `reserve` returned. Its sessions all use `trace`."""

    def start_mirror(self, node: Node) -> Mirror: ...

    def channel(self, epoch: int, first: Worker, last: Worker) -> Channel: ...

    async def run_blocking(self, work: Callable[..., _T], *args: Any) -> _T:
        """Run slow, pure work such as planning, without holding up the event loop."""
