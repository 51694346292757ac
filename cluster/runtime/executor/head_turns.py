"""Which batches leave the LM head to the first stage. See `cluster.plan.head_sharing`."""

from cluster.messages import Batch


class HeadTurns:
    def __init__(self, stages: int) -> None:
        self._stages, self._was_first = stages, False
        self._in_flight: dict[int, Batch | None] = {}  # None for one that has more than decodes.

    def is_for_first(self, batch: Batch) -> bool:
        """Call this for each batch that is sent."""
        only_decodes = all(
            len(chunk.token_ids) == 1 and chunk.sampling and not (chunk.scoring or chunk.images)
            for chunk in batch.chunks
        )
        self._in_flight[batch.id] = batch if only_decodes else None
        # With a stage idle there is nothing to gain, and behind a prompt the head would wait.
        is_full = len(self._in_flight) >= self._stages and all(self._in_flight.values())
        self._was_first = is_full and not self._was_first
        return self._was_first

    def returned(self, batch_id: int) -> Batch | None:
        return self._in_flight.pop(batch_id)
