"""A request as the scheduler sees it, and the scheduler's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.engine.images import ImageFields, PromptImages
from cluster.engine.kv_cache import Allocation
from cluster.engine.logits_processor import LogitsProcessor
from cluster.engine.prefix_cache import BlockHashes
from cluster.engine_client import Finish
from cluster.messages import Chunk, Sample, Sampling, Scoring


@dataclass(eq=False)
class PromptScores:
    """Gathers a sample for each prompt token after the first. A replay skips those it has."""

    prompt_length: int
    top: int
    samples: list[Sample] = field(default_factory=list)

    def wanted(self, tokens: list[int], start: int, end: int) -> Scoring | None:
        start = max(start, len(self.samples))
        targets = tokens[start + 1 : min(end + 1, self.prompt_length)]
        return Scoring(start, targets, self.top) if targets else None


@dataclass(eq=False)
class Request:
    """`tokens` is the prompt, then everything generated. All KV can be rebuilt from it."""

    tokens: list[int]
    max_length: int
    sampling: Sampling
    stop_ids: frozenset[int] = frozenset()
    logits_processor: LogitsProcessor | None = None
    scores: PromptScores | None = None
    block_hashes: BlockHashes = field(default_factory=BlockHashes)
    priority: int = 0  # The lowest goes first.
    images: PromptImages | None = None
    id: int = 0  # Its front's name for it.

    arrival: int = 0  # Its number among the scheduler's requests.
    overtakes: int = 0  # Younger requests that were admitted while it was the oldest waiting.
    is_overdue: bool = False  # It has been overtaken too often, and now ranks first.
    cached_tokens: int | None = None  # Prompt tokens found in the prefix cache at first admission.
    sent: int = 0  # Tokens handed to the pipeline so far.
    attempt: int = 0  # Results from an earlier attempt are ignored.
    lone_failures: int = 0
    failed_at: int = 0  # The end of a failed chunk that a replay from 0 has yet to get past.
    crashes: int = 0  # Chains that failed with it in flight, since it last made progress.
    crashed_at: int = 0  # The furthest that it had been sent at any of those crashes.
    allocation: Allocation = field(default_factory=Allocation)

    @property
    def unsent(self) -> int:
        return len(self.tokens) - self.sent

    def reusable(self) -> list[bytes]:
        """Hashes of the blocks that may come from the cache: not those whose logits it needs."""
        needed_from = len(self.scores.samples) if self.scores else len(self.tokens)
        return self.block_hashes.within(self.tokens, min(needed_from, len(self.tokens) - 1))

    def next_sampling(self, draft_tokens: Sequence[int] = ()) -> Sampling:
        """For the token after `tokens` and `draft_tokens`."""
        if not self.logits_processor:
            return self.sampling
        return self.sampling._replace(
            logits_edits=self.logits_processor.logits_edits(self.tokens, draft_tokens)
        )

    def image_fields(self, start: int, end: int) -> ImageFields:
        """Of its chunk with these positions."""
        return self.images.chunk_fields(start, end) if self.images else {}

    def rewind(self, position: int) -> None:
        self.sent = position
        self.attempt += 1


def rank(request: Request) -> tuple[bool, int, int]:
    """The lowest is admitted first, and the highest is preempted first."""
    return not request.is_overdue, request.priority, request.arrival


class ScheduledChunk(NamedTuple):
    """A request's chunk in a batch that is in flight."""

    request: Request
    attempt: int
    allocation: Allocation
    chunk: Chunk


class Output(NamedTuple):
    """A request's next token. When `finish` is "error", `sample.error` says why."""

    request: Request
    sample: Sample
    finish: Finish | None
