"""Sample the next tokens, and give the logprobs of a prompt's own."""

from cluster.messages import Chunk, Sample
from cluster.model.backends.base import Array, Outputs, Wanted, sampled_rows
from cluster.model.heads.base import Head

ROWS_AT_ONCE = 64  # A row of logits can take a megabyte, and a batch has thousands of tokens.
_NOTHING, _SAMPLED, _ANY_ROWS = Wanted(), Wanted(logits=True), Wanted(logits_of=True)


class LmHead(Head):
    def wanted(self, chunks: list[Chunk]) -> Wanted:
        if any(chunk.scoring for chunk in chunks):
            return _ANY_ROWS
        return _SAMPLED if any(chunk.sampling for chunk in chunks) else _NOTHING

    def answer(self, chunks: list[Chunk], outputs: Outputs[Array]) -> list[Sample]:
        """A sample for each chunk that wants one, then for each scored token."""
        wanted = [(chunk.sampling, chunk.end) for chunk in chunks if chunk.sampling]
        if not (logits_of := outputs.logits_of):
            return self.backend.sample(outputs.sampled, wanted) if wanted else []
        samples = self.backend.sample(logits_of(sampled_rows(chunks)), wanted) if wanted else []
        rows, targets = _scored_rows(chunks)
        for first in range(0, len(rows), ROWS_AT_ONCE):
            part = slice(first, first + ROWS_AT_ONCE)
            samples += self.backend.score(logits_of(rows[part]), targets[part])
        return samples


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
