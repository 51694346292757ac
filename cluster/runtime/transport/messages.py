"""What workers are sent, and what they answer."""

import pickle
from typing import Any, Literal, NamedTuple

from cluster.checkpoint.source import ModelSource
from cluster.config import Settings
from cluster.messages import Batch, Span
from cluster.runtime.transport.tcp import Address

LinkKind = Literal["direct", "socket", "ray", "gloo", "nccl"]
CANCELLED = "cancelled"  # The error of a batch that a stage skipped, since nobody wants it.


class SessionSpec(NamedTuple):
    """One rank's part in one chain. Each chain of a pipeline has a higher `epoch` than the last."""

    epoch: int
    name: str
    source: ModelSource
    settings: Settings
    ranges: dict[int, tuple[int, int]]  # By position in the order of execution.
    device: str
    threads: int
    stage: int
    rank: int
    ranks: int


class Hop(NamedTuple):
    """The way into the range at `position`, which the actor `receiver` holds."""

    position: int
    kind: LinkKind
    receiver: Any
    door: Address | None


class BatchMessage(NamedTuple):
    """A batch on its way. One that has failed still travels on, so results keep their order."""

    number: int  # Counts from 0 in each chain.
    batch: Batch
    cargo: Any
    spans: list[Span]
    error: str | None = None

    def packed(self) -> bytes:
        # Ray passes bytes as they are, without its slower serialiser.
        return pickle.dumps(self, pickle.HIGHEST_PROTOCOL)


class Heartbeat(NamedTuple):
    """`progress` is what is being done, how much is done, and how much there is (0: unknown)."""

    progress: tuple[str, int, int]
    problems: dict[int, str]  # By epoch.
