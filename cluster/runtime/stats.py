"""What is recorded of finished batches, for metrics, the timeline and the rebalancer."""

from collections import Counter, defaultdict, deque

from cluster.engine_status import BatchTrace
from cluster.messages import Batch, blocks_for

KEPT_BATCHES = 4096


def size_of(batch: Batch) -> tuple[int, int]:
    """Its tokens, and its requests."""
    tokens = sum(len(chunk.token_ids) for chunk in batch.chunks)
    # A draft token's chunk begins where another chunk of the same request ends.
    ends = {(chunk.end, chunk.blocks[-1]) for chunk in batch.chunks}
    starts = [(c.start, c.blocks[blocks_for(c.start) - 1]) for c in batch.chunks]
    return tokens, sum(start not in ends for start in starts)


class StepStats:
    def __init__(self) -> None:
        self.steps = 0
        self.timeline = deque[BatchTrace](maxlen=KEPT_BATCHES)
        # By position in the chain, since the split last changed.
        self.busy_s = defaultdict[int, float](float)
        self.link_bytes = Counter[int]()

    def add(self, trace: BatchTrace) -> None:
        self.steps += 1
        self.timeline.append(trace)
        for position, span in enumerate(trace.spans):
            self.busy_s[position] += span.end_s - span.start_s
            self.link_bytes[position] += span.received_bytes

    def split_changed(self) -> None:
        self.busy_s.clear()
        self.link_bytes.clear()
