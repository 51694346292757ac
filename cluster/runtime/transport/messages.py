"""What workers are sent, and what they answer: the parts of calls, and a step's messages."""

from typing import Literal, NamedTuple

import msgspec

from cluster.cache_spec import PoolSpec
from cluster.checkpoint.source import ModelSource
from cluster.kv_messages import Receipt
from cluster.messages import Batch, Chunk, LogitsEdits, Span
from cluster.model.spec import Layers, StageSpec
from cluster.runtime.transport.peer import Peer, decoder

# How activations travel. `inline` is inside the batch's message.
LinkKind = Literal["direct", "inline", "gloo", "nccl"]
ENGINE = "the engine"
CANCELLED = "cancelled"  # The error of a batch that a stage skipped at the scheduler's request.


class SavedTrace(NamedTuple):
    """A model's `Trace` as MessagePack, and the versions of the code that made it."""

    versions: str
    module: str  # Of the model's class.
    data: bytes
    quantize: str | None = None
    source: ModelSource | None = None  # Once it is pinned.


class SessionSpec(NamedTuple):
    """One rank's part in one chain. It is all that a worker learns of the settings."""

    epoch: int
    name: str  # For error messages.
    stage_spec: StageSpec
    positions: tuple[int, ...]  # Of the stage's ranges, in the chain.
    range_count: int  # In the whole chain.
    timeout_s: float
    max_num_seqs: int = 1
    stage: int = 0
    rank: int = 0
    ranks: int = 1
    pools: PoolSpec = PoolSpec()
    weight_cache_bytes: int = 0
    resident_bytes: int | None = None  # If so, weights past these are paged from disk.
    link: str = "auto"

    @property
    def ranges(self) -> dict[int, Layers]:
        """By position."""
        return dict(zip(self.positions, self.stage_spec.ranges, strict=True))


class KVSource(NamedTuple):
    """A store of one rank's KV: a worker's pool, by its epoch, or a copy, by its last receipt."""

    peer: Peer
    key: int | Receipt


class Hop(NamedTuple):
    """The link into the range at `position`."""

    position: int
    kind: LinkKind
    receiver: Peer
    may_fall_back: bool = False  # From NCCL, to values inside the batch's message.


class FormedLink(NamedTuple):
    """What became of a hop, as its sender reports it."""

    position: int
    kind: str  # For `inline`, the link that carries the message.
    nccl_failure: str | None = None  # Why it fell back, if it did.


class WorkerInfo(NamedTuple):
    pid: int
    interface: str | None  # The one that Gloo and NCCL use.


class Progress(NamedTuple):
    what: str = "starting"
    done: int = 0
    total: int = 0  # 0 if unknown.


class Heartbeat(NamedTuple):
    progress: Progress
    problems: dict[int, str]  # By epoch: why a session cannot go on.
    resident_bytes: int = 0
    kv_moved_bytes: int = 0  # Given or taken in handovers.
    stalled_s: float = 0.0  # Of the step that it is running. See `StepWatch`.


class TensorMessage(msgspec.Struct, array_like=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview | None = None  # None if the values travel by Gloo or NCCL.


Activations = dict[str, TensorMessage]


class BatchMessage(msgspec.Struct, array_like=True, tag=0):
    """A batch on its way to the next range. A failed one travels on, to keep results in order."""

    position: int
    batch: Batch  # Without its logits edits.
    has_edits: bool = False  # If so, the last range waits for the next `EditsMessage`.
    activations: Activations = {}
    spans: list[Span] = []
    error: str | None = None


class EditsMessage(msgspec.Struct, array_like=True, tag=1):
    """A batch's grammar masks, penalties and biases, by chunk.

    A mask has a bit for each token of the vocabulary, so these go only to the stage that samples.
    """

    edits: list[LogitsEdits | None]


class FollowMessage(msgspec.Struct, array_like=True, tag=2):
    """Rank 0 of a stage tells the other ranks which step to run next."""

    position: int
    chunks: list[Chunk]
    activations: Activations


class CancelMessage(msgspec.Struct, array_like=True, tag=3):
    batch_ids: list[int]


StepMessage = BatchMessage | EditsMessage | FollowMessage | CancelMessage
STEP_MESSAGES = decoder(StepMessage)


def split_edits(batch: Batch) -> tuple[BatchMessage, EditsMessage | None]:
    """The message for the first range and, if any chunk has edits, the one for the last."""
    edits = [chunk.sampling.logits_edits if chunk.sampling else None for chunk in batch.chunks]
    if not any(edits):
        return BatchMessage(0, batch), None
    plain = Batch(batch.id, with_edits(batch.chunks, [None] * len(edits)))
    return BatchMessage(0, plain, has_edits=True), EditsMessage(edits)


def without_image_files(batch: Batch) -> Batch:
    """Ranges after the first need to know only where the images are."""
    if not any(chunk.images for chunk in batch.chunks):
        return batch
    chunks = [
        chunk._replace(images=tuple(image._replace(data=b"") for image in chunk.images))
        for chunk in batch.chunks
    ]
    return Batch(batch.id, chunks)


def with_edits(chunks: list[Chunk], edits: list[LogitsEdits | None]) -> list[Chunk]:
    return [
        chunk._replace(sampling=chunk.sampling._replace(logits_edits=own))
        if chunk.sampling
        else chunk
        for chunk, own in zip(chunks, edits, strict=True)
    ]
