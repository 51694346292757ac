"""Choose the draft tokens that go right behind each request's last token, and verify them.

A draft token travels as a one-token chunk that samples. The token sampled before it verifies it:
if the two are the same, the chunk is the very one that the scheduler would have sent next, and
is already under way. If not, the request's attempt ends, which makes every later chunk stale.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.engine.kv_cache import KVCacheManager
from cluster.engine.request import Request, ScheduledChunk
from cluster.engine.speculation.drafter import Drafter, DraftToken
from cluster.engine.speculation.policy import MOST_ROWS, AcceptanceRates, Timings
from cluster.messages import Chunk, Sample, blocks_for

_OWN_BATCH_CHANCE = 0.25  # A draft token this likely to be accepted may have a batch of its own.
_PROBE_EVERY, _PROBE_TOKENS = 16, 2  # While drafting does not pay, a few probes keep measuring.


class Load(NamedTuple):
    """What the scheduler has to do, as it begins a batch."""

    running: Sequence[Request]
    waiting: int
    in_flight: int
    depth: int
    budget: int
    max_running: int


@dataclass(eq=False)
class _Lookahead:
    """The draft tokens that follow a request's tokens. The first `sent` are in flight."""

    attempt: int
    draft_tokens: list[DraftToken] = field(default_factory=list)
    sent: int = 0

    @property
    def token_ids(self) -> list[int]:
        return [draft_token.token_id for draft_token in self.draft_tokens]


class Speculator:
    """For each batch, call `draft` and then `chunks_behind`. Report each step to `timings`."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter, self.acceptance, self.timings = drafter, AcceptanceRates(), Timings()
        self.drafted = self.accepted = 0  # Tokens.
        self._ahead: dict[Request, _Lookahead] = {}
        self._since_verified = 0  # Tokens since a draft token was last verified.

    def draft(self, load: Load) -> set[Request]:
        """Lengthen each request's run. Returns those whose next token should wait for theirs."""
        # Each row needs logits, and a GPU has room for `max_running` of those.
        self._width = min(self.timings.width, load.budget, max(load.max_running, MOST_ROWS))
        self._load = load
        self._share = self._rows_each()
        self._growing = {request for request in self._drafting() if self._lengthen(request)}
        return self._growing

    def chunks_behind(
        self, entries: list[ScheduledChunk], kv: KVCacheManager
    ) -> list[ScheduledChunk]:
        """Draft tokens to add to a batch, or to make one for a stage that would be idle."""
        room = self._width - sum(len(entry.chunk.token_ids) for entry in entries)
        chunks: list[ScheduledChunk] = []
        for request, *_ in entries:
            if not request.unsent and request in self._ahead:
                chunks += self._take(request, min(self._share - 1, room - len(chunks)), kv)
        return chunks if entries else self._follow_up(kv)

    def verify(self, request: Request, samples: Sequence[Sample]) -> tuple[int, bool]:
        """`samples` are the request's next tokens: its run as far as it was right, and one more.

        Returns how many of them are already in flight, and whether the rest of the run is wrong.
        """
        ahead, is_drawn = self._lookahead(request), bool(request.sampling.temperature)
        verified, right = ahead.draft_tokens[: len(samples)], 0
        # One that was never sent still counts towards the acceptance rates.
        for draft_token, sample in zip(verified, samples, strict=False):
            right += (is_right := draft_token.token_id == sample.token_id)
            self.acceptance.learn(draft_token, is_drawn, is_right)
        self._since_verified = 0 if verified else self._since_verified + 1
        self.drafter.observe(request, samples[-1])
        del ahead.draft_tokens[: len(samples)]
        ahead.sent -= (accepted := min(right, ahead.sent))
        self.accepted += accepted
        return accepted, right < len(verified)

    def forget(self, request: Request) -> None:
        self._ahead.pop(request, None)
        self.drafter.forget(request)

    def _rows_each(self) -> int:
        """Rows that a request may have in a batch, or 0 if real work should go first."""
        running, depth = self._load.running, self._load.depth
        if self._load.waiting or any(request.unsent > 1 or request.crashes for request in running):
            return 0
        if self.drafter.propose_s and len(running) > depth:
            return 0  # The stages are all busy, and would stand idle for the draft.
        together = -(-len(running) // depth) or 1
        rows = min(MOST_ROWS, self._width // together)
        return rows if rows > 1 else 0

    def _drafting(self) -> list[Request]:
        """A grammar cannot take a token back."""
        running = self._load.running if self._share else ()
        return [r for r in running if not (r.logits_processor and r.logits_processor.constraint)]

    def _lookahead(self, request: Request) -> _Lookahead:
        ahead = self._ahead.get(request)
        if not ahead or ahead.attempt != request.attempt:
            ahead = self._ahead[request] = _Lookahead(request.attempt)
        return ahead

    def _chance(self, request: Request, draft_tokens: list[DraftToken]) -> float:
        """The chance that all of them are accepted."""
        is_drawn = bool(request.sampling.temperature)
        return math.prod(self.acceptance.of(draft_token, is_drawn) for draft_token in draft_tokens)

    def _lengthen(self, request: Request) -> bool:
        """Returns whether to wait for more."""
        ahead = self._lookahead(request)
        run = self.drafter.propose(request, ahead.token_ids)
        while self._wants_another(request, ahead) and (answer := next(run, None)):
            if not isinstance(answer, DraftToken):
                return self._can_wait(request, ahead)
            ahead.draft_tokens.append(answer)
        return False

    def _wants_another(self, request: Request, ahead: _Lookahead) -> bool:
        draft_tokens, propose_s = ahead.draft_tokens, self.drafter.propose_s
        if len(request.tokens) + len(draft_tokens) + 1 >= request.max_length:
            return False  # The last token is never run.
        if len(draft_tokens) - ahead.sent + request.unsent >= self._share:
            return False
        if draft_tokens and draft_tokens[-1].token_id in request.stop_ids:
            return False
        is_probing = self._since_verified % _PROBE_EVERY == _PROBE_EVERY - 1
        if not request.unsent and len(draft_tokens) < _PROBE_TOKENS and is_probing:
            return True
        chance, usual = self._chance(request, draft_tokens), self.acceptance.usual
        if not propose_s:
            return chance >= self.timings.row_cost
        if not request.unsent and self._load.depth == 1:
            return False  # It would take the only stage's cores.
        # Waiting costs more in a deep pipeline, where the draft could follow in its own batch.
        cost_s = propose_s * ((1 + self._load.depth) / 2 if request.unsent else 1)
        cost_s += self.timings.row_cost * self.timings.trip_s
        # An accepted draft token saves one token's time.
        return chance * usual * self.timings.token_s(propose_s, usual) > cost_s

    def _can_wait(self, request: Request, ahead: _Lookahead) -> bool:
        """A batch of only draft tokens must be ready by the time that the first stage is free."""
        waited_s = (len(ahead.draft_tokens) - ahead.sent + 1) * self.drafter.propose_s
        return bool(request.unsent) or waited_s <= self.timings.trip_s / self._load.depth

    def _follow_up(self, kv: KVCacheManager) -> list[ScheduledChunk]:
        load = self._load
        if load.in_flight + sum(bool(request.unsent) for request in load.running) >= load.depth:
            return []
        for request in self._drafting():
            ahead = self._lookahead(request)
            chance = self._chance(request, ahead.draft_tokens[: ahead.sent + 1])
            is_due = not request.unsent and request not in self._growing
            is_likely = chance >= _OWN_BATCH_CHANCE
            if is_due and is_likely and (chunks := self._take(request, self._share, kv)):
                return chunks
        return []

    def _take(self, request: Request, most: int, kv: KVCacheManager) -> list[ScheduledChunk]:
        ahead, allocation = self._lookahead(request), request.allocation
        chunks: list[ScheduledChunk] = []
        while len(chunks) < most and ahead.sent < len(ahead.draft_tokens):
            start, token_ids = len(request.tokens) + ahead.sent, ahead.token_ids[: ahead.sent + 1]
            chance = self._chance(request, ahead.draft_tokens[: ahead.sent + 1])
            if chance < self.timings.row_cost or token_ids[-1] in request.stop_ids:
                break
            end = start + 1
            has_room = kv.grow(allocation, blocks_for(end))
            if not has_room or kv.chunk_end(allocation, start, end, is_draft=True) < end:
                break  # No request is preempted for a draft token.
            place = kv.place(allocation, start, end, is_draft=True)
            sampling, images = request.next_sampling(token_ids), request.image_fields(start, end)
            chunk = Chunk(token_ids[-1:], start, sampling=sampling, **place, **images)
            chunks.append(ScheduledChunk(request, request.attempt, allocation, chunk))
            ahead.sent += 1
        self.drafted += len(chunks)
        return chunks
