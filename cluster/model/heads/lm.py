"""Sample the next tokens, and give the logprobs of a prompt's own."""

from cluster.messages import Chunk, Sample
from cluster.model.backends.base import Array, Outputs, Wanted, sampled_rows
from cluster.model.heads.base import Head

ROWS_AT_ONCE = 64  # A row of logits can take a megabyte, and a batch has thousands of tokens.


class LmHead(Head):
    def wanted(self, chunks: list[Chunk]) -> Wanted:
        if any(chunk.scoring for chunk in chunks):
            return Wanted(logits_of=True)
        return Wanted(logits=any(chunk.sampling for chunk in chunks))

    def answer(self, chunks: list[Chunk], outputs: Outputs[Array]) -> list[Sample]:
        """A sample for each chunk that wants one, then for each scored token."""
        return self._sample(chunks, outputs) + self._score(chunks, outputs)

    def _sample(self, chunks: list[Chunk], outputs: Outputs[Array]) -> list[Sample]:
        if not (wanted := [(chunk.sampling, chunk.end) for chunk in chunks if chunk.sampling]):
            return []
        if outputs.logits is None and outputs.logits_of:
            return self.backend.sample(outputs.logits_of(sampled_rows(chunks)), wanted)
        return self.backend.sample(outputs.sampled, wanted)

    def _score(self, chunks: list[Chunk], outputs: Outputs[Array]) -> list[Sample]:
        if not (logits_of := outputs.logits_of):
            return []
        (rows, wanted), scores = _scored_rows(chunks), []
        for first in range(0, len(rows), ROWS_AT_ONCE):
            part = slice(first, first + ROWS_AT_ONCE)
            scores += self.backend.score(logits_of(rows[part]), wanted[part])
        return scores


def _scored_rows(chunks: list[Chunk]) -> tuple[list[int], list[tuple[int, int]]]:
    """The rows to score, and for each its next token and how many top logprobs to list."""
    rows, wanted, offset = list[int](), list[tuple[int, int]](), 0
    for chunk in chunks:
        if scoring := chunk.scoring:
            first = offset + scoring.start - chunk.start
            rows += range(first, first + len(scoring.targets))
            wanted += ((target, scoring.top) for target in scoring.targets)
        offset += len(chunk.token_ids)
    return rows, wanted
