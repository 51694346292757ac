"""What is remembered of the latest batches."""

from collections.abc import Sequence
from typing import NamedTuple

from cluster.messages import Batch, Span, blocks_for
from cluster.plan.split import LayerRange

KEPT_BATCHES = 4096


class BatchTrace(NamedTuple):
    """One batch's way through the chain. `sent_s` and `back_s` are by the engine's clock."""

    batch_id: int
    tokens: int
    requests: int
    sent_s: float
    back_s: float
    spans: list[Span]
    ranges: Sequence[LayerRange]  # Whose each span is, since the split may change.

    @classmethod
    def of(
        cls,
        batch: Batch,
        sent_s: float,
        back_s: float,
        spans: list[Span],
        ranges: Sequence[LayerRange],
    ) -> "BatchTrace":
        tokens = sum(len(chunk.token_ids) for chunk in batch.chunks)
        # A guess is a chunk that begins where another of its request's ends.
        ends = {(chunk.end, chunk.blocks[-1]) for chunk in batch.chunks}
        starts = [(c.start, c.blocks[blocks_for(c.start) - 1]) for c in batch.chunks]
        requests = sum(start not in ends for start in starts)
        return cls(batch.id, tokens, requests, sent_s, back_s, spans, ranges)
