"""A request as the engine sees it, and what the engine says about it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cluster.engine.blocks import Lease
from cluster.messages import Sample, Sampling

Finish = Literal["stop", "length", "error"]


@dataclass(eq=False)
class Request:
    """`tokens` is the truth: the prompt, then everything generated. KV can be rebuilt from it."""

    tokens: list[int]
    max_length: int
    sampling: Sampling
    stop_ids: frozenset[int] = frozenset()

    sent: int = 0  # Tokens handed to the pipeline so far.
    attempt: int = 0  # Results from an earlier attempt are ignored.
    lone_failures: int = 0
    failed_at: int = 0  # The end of a failed chunk that a replay from 0 has yet to get past.
    crashes: int = 0  # Pipelines lost with it in flight, since it last got further.
    crashed_at: int = 0  # How far it had been sent by then.
    lease: Lease = field(default_factory=Lease)

    @property
    def unsent(self) -> int:
        return len(self.tokens) - self.sent

    def rewind(self, position: int) -> None:
        self.sent = position
        self.attempt += 1


class Output(NamedTuple):
    """A request's next token. When `finish` is "error", `sample.error` says why."""

    request: Request
    sample: Sample
    finish: Finish | None
