"""The calls that a worker answers. A chain makes them in this order."""

from cluster.kv_messages import CopyOrder, KVManifest, KVQuery, Receipt
from cluster.plan.nodes import Speed
from cluster.runtime.transport.messages import (
    FormedLink,
    Heartbeat,
    Hop,
    KVSource,
    SavedTrace,
    SessionSpec,
    WorkerInfo,
)
from cluster.runtime.transport.peer import Answer, Call, Peer


class Prepare(Call[WorkerInfo]):
    """Import the libraries and load the kernels. A spare has done this much."""

    is_gpu: bool = False
    trace: SavedTrace | None = None  # For all its sessions.


class AskHeartbeat(Call[Heartbeat]):
    """Answered after `wait_s`, or as soon as a session has a problem. Steps do not delay it.

    It fails if the worker's GPU can no longer be used.
    """

    is_idempotent = True
    wait_s: float


class OpenSession(Call[None]):
    """End every other session, and reuse their weights.

    That of epoch `keep` keeps its KV and, if the new one is to load `beside` it, goes on.
    """

    spec: SessionSpec
    keep: int | None = None
    beside: bool = False


class SessionCall(Call[Answer]):
    """It names its epoch, so it can affect no other."""

    epoch: int


class Meet(SessionCall[tuple[str, int]]):
    """Join the chain's torch.distributed store, or host it if there is no `address`."""

    address: tuple[str, int] | None = None


class Load(SessionCall[None]):
    pass


class OpenLink(SessionCall[None]):
    """Opens a connection for a step's messages. Results go back on the engine's."""

    sender: str


class Connect(SessionCall[list[FormedLink]]):
    """Form its links. The answer has those that it sends on."""

    hops: list[Hop]
    followers: list[Peer]


class Ping(Call[None]):
    """The previous stage keeps one open, to learn that it can still reach this one."""

    is_idempotent = True
    wait_s: float


class WarmUp(SessionCall[None]):
    pass


class ProfileBlocks(SessionCall[int]):
    """Run the largest step, and answer how many KV blocks fit in what it leaves."""

    budget_bytes: int
    max_tokens: int


class Allocate(SessionCall[None]):
    """Make the KV pool. Layers that stay share their old one, if it has the same size."""

    blocks: int
    old_epoch: int | None = None


class ImportKV(SessionCall[None]):
    """Copy KV and recurrent state into the other layers. `sources` are by layer."""

    manifest: KVManifest
    sources: list[list[KVSource]]


class TimeKernels(SessionCall[Speed]):
    """As a survey does, but on this rank's own threads or GPU, between two steps."""


class FreeMemory(Call[int]):
    """Its machine's, in bytes, as a survey would find it now."""


class OffloadKV(SessionCall[None]):
    """Copy a GPU's KV to the host and free the pool. The session can run no more steps."""

    manifest: KVManifest


class Halt(SessionCall[None]):
    """Drop the session's batches and close its links. Its weights stay."""

    is_idempotent = True


class EndSessions(Call[None]):
    """Free every session up to epoch `newest`, but for that of epoch `keep`."""

    is_idempotent = True
    newest: int
    keep: int | None


class ReadKV(Call[None]):
    """Opens a connection for the answers. `key` is a `KVSource`'s."""

    key: int | Receipt
    queries: list[KVQuery]


class CopyBlocks(Call[None]):
    """To a store's process. `source` is the worker that has the blocks."""

    order: CopyOrder
    shards: list[int]  # All that the process is to have.
    source: KVSource
    link: str
    timeout_s: float
