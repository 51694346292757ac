"""Batches and their results: the plain data that the scheduler and the stages exchange."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

# Tokens in a KV block. Block ids mean the same on every stage, so this must too.
BLOCK_TOKENS = 32
MOST_CHOICES = 128  # Of one prompt. Changing it changes what every seed samples.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def runs_of(numbers: Sequence[int]) -> Iterator[range]:
    """Of consecutive ones."""
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield range(run[0], run[-1] + 1)


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """How one layer attends. A `window` or `soft_cap` of 0 means none."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    soft_cap: float = 0.0
    is_chunked: bool = False  # The window does not slide: it begins at each multiple of its length.
    latent: int = 0  # If so, a value is this many leading columns of its key.
    selected: int = 0  # In sparse attention, about how many keys an index picks for each token.

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size


class LogitsEdits(NamedTuple):
    """Changes to the logits for one draw, in the order in which they apply."""

    bias: Mapping[int, float] = {}
    seen: bytes = b""  # The distinct int32 ids that `repetition_penalty` applies to.
    repetition_penalty: float = 1.0
    shifts: Mapping[int, float] = {}
    mask: bytes | None = None  # A bit for each token that is allowed, lowest bit first.
    min_p: float = 0.0


class Sampling(NamedTuple):
    """How to choose a token. A `temperature` of 0 is greedy and a `top_k` of 0 keeps all."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    logprobs: int | None = None
    logits_edits: LogitsEdits | None = None
    choice: int = 0  # Which of a request's `n`. Apart from `seed`, so that each fits in 64 bits.
    typical_p: float = 1.0

    @property
    def draw_seed(self) -> int:
        return self.seed * MOST_CHOICES + self.choice


class Scoring(NamedTuple):
    """Asks for the logprobs of `targets`, which follow the positions from `start` on."""

    start: int
    targets: list[int]
    top: int


class ChunkImage(NamedTuple):
    """An image's features, from the `first` on, take the place of these `rows` of a chunk."""

    digest: bytes
    data: bytes  # Its file. Only the first range is sent this.
    first: int
    rows: list[int]


class Chunk(NamedTuple):
    """Consecutive tokens of one request. With `sampling`, the next token is wanted.

    Both block tables are indexed by position. If the model has recurrent state, the chunk reads
    the state at `start` from `from_slot`, or else `slot`, and leaves the state at `end` in `slot`.
    A chunk that starts at 0 reads none.
    """

    token_ids: list[int]
    start: int
    blocks: list[int]
    sampling: Sampling | None
    slot: int | None = None
    scoring: Scoring | None = None
    window_blocks: list[int] | None = None  # None if the window pool uses the main pool's ids.
    from_slot: int | None = None
    next_token: int | None = None  # The one at `end`, if it is known. MTP layers read it.
    images: tuple[ChunkImage, ...] = ()
    # With M-RoPE an image advances RoPE by less than its tokens, and has three axes of positions.
    rope_shift: int = 0
    rope_axes: list[list[int]] | None = None

    @property
    def rope_positions(self) -> range:
        return range(self.start + self.rope_shift, self.end + self.rope_shift)

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def read_slot(self) -> int | None:
        return self.slot if self.from_slot is None else self.from_slot


def in_window_pool(chunks: list[Chunk]) -> list[Chunk] | None:
    """The chunks with `window_blocks` as their `blocks`, or None if that changes nothing."""
    if not any(chunk.window_blocks for chunk in chunks):
        return None
    return [chunk._replace(blocks=chunk.window_blocks or chunk.blocks) for chunk in chunks]


class Batch(NamedTuple):
    """One step's work. It describes itself: a stage keeps nothing but weights, KV and state."""

    id: int
    chunks: list[Chunk]


class BatchLayout(NamedTuple):
    """A batch as the attention kernels read it, with the chunks' tokens concatenated."""

    starts: np.ndarray  # [chunks + 1]
    positions: np.ndarray  # [tokens]
    blocks: np.ndarray  # [chunks, most blocks]

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "BatchLayout":
        starts, positions = [0], list[int]()
        blocks = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int64)
        for row, chunk in enumerate(chunks):
            positions += range(chunk.start, chunk.end)
            starts.append(len(positions))
            blocks[row, : len(chunk.blocks)] = chunk.blocks
        return cls(np.array(starts, np.int64), np.array(positions, np.int64), blocks)


def rope_positions(chunks: list[Chunk], layout: BatchLayout) -> np.ndarray:
    if not any(chunk.rope_shift for chunk in chunks):
        return layout.positions
    return np.array([position for chunk in chunks for position in chunk.rope_positions], np.int64)


class Sample(NamedTuple):
    """A chosen token, or the reason that none could be chosen."""

    token_id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    error: str | None = None
    guess: tuple[int, float] | None = None  # An MTP layer's token after this one, and its logprob.


class Span(NamedTuple):
    """When one layer range worked on a batch, by its own machine's clock."""

    start_s: float
    end_s: float
    received_bytes: int = 0  # The size of the activations that it received.


@dataclass(slots=True)
class BatchResult:
    """A sample for each chunk that wanted one, then for each scored token. Or else an error."""

    batch_id: int
    samples: list[Sample] = field(default_factory=list)
    error: str | None = None
    spans: list[Span] = field(default_factory=list)
