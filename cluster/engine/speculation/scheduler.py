"""The scheduler, with draft tokens sent right behind each request's last token.

A draft token travels as a one-token chunk that samples. The token sampled before it verifies it:
if the two are the same, the chunk is the very one that the scheduler would have sent next, and
is already under way. If not, the request's attempt ends, which makes every later chunk stale.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from cluster.engine.request import Output, Request, ScheduledChunk
from cluster.engine.scheduler import Scheduler
from cluster.engine.speculation.drafter import Drafter, DraftToken
from cluster.engine.speculation.policy import MOST_ROWS, AcceptanceRates, Timings
from cluster.messages import Batch, Chunk, Sample, blocks_for

_OWN_BATCH_CHANCE = 0.25  # A draft token this likely to be accepted may have a batch of its own.
_PROBE_EVERY, _PROBE_TOKENS = 16, 2  # While drafting does not pay, a few probes keep measuring.


@dataclass(eq=False)
class _Lookahead:
    """The draft tokens that follow a request's tokens. The first `sent` are in flight."""

    attempt: int
    draft_tokens: list[DraftToken] = field(default_factory=list)
    sent: int = 0
    is_growing: bool = False  # Its next batch waits for the drafter.

    @property
    def token_ids(self) -> list[int]:
        return [draft_token.token_id for draft_token in self.draft_tokens]


class SpeculativeScheduler(Scheduler):
    """Also call `next_batch` after each of the drafter's steps, and report steps to `timings`."""

    def __init__(self, drafter: Drafter, *sizes: Any) -> None:
        """`sizes` are `Scheduler`'s arguments."""
        super().__init__(*sizes)
        self.drafter, self.acceptance, self.timings = drafter, AcceptanceRates(), Timings()
        self.drafted = self.accepted = 0  # Tokens.
        self._ahead: dict[Request, _Lookahead] = {}
        self._share = 0  # See `_rows_each`.
        self._since_verified = 0  # Tokens since a draft token was last verified.

    def next_batch(self) -> Batch | None:
        self._share = self._rows_each()
        for request, ahead in self._ahead.items():
            ahead.is_growing &= self._may_speculate(request)
        for request in filter(self._may_speculate, self.running if self._share else ()):
            self._draft(request, self._lookahead(request))
        return super().next_batch() or self._follow_up()

    def switch(self, *args: Any, **named: Any) -> None:
        super().switch(*args, **named)
        self.timings = Timings()

    @property
    def _width(self) -> int:
        """The most rows in a batch. Each needs logits, and a GPU has room for `max_running`."""
        return min(self.timings.width, self._budget, max(self.max_running, MOST_ROWS))

    def _rows_each(self) -> int:
        """Rows that a request may have in a batch, or 0 if real work should go first."""
        if self.waiting or any(request.unsent > 1 or request.crashes for request in self.running):
            return 0
        if self.drafter.propose_s and len(self.running) > self._depth:
            return 0  # The stages are all busy, and would stand idle for the draft.
        together = -(-len(self.running) // self._depth) or 1
        rows = min(MOST_ROWS, self._width // together)
        return rows if rows > 1 else 0

    def _may_speculate(self, request: Request) -> bool:
        """A grammar cannot take a token back."""
        return bool(self._share) and not (
            request.logits_processor and request.logits_processor.constraint
        )

    def _lookahead(self, request: Request) -> _Lookahead:
        ahead = self._ahead.get(request)
        if not ahead or ahead.attempt != request.attempt:
            ahead = self._ahead[request] = _Lookahead(request.attempt)
        return ahead

    def _chance(self, request: Request, draft_tokens: list[DraftToken]) -> float:
        """The chance that all of them are accepted."""
        is_drawn = bool(request.sampling.temperature)
        return math.prod(self.acceptance.of(draft_token, is_drawn) for draft_token in draft_tokens)

    def _draft(self, request: Request, ahead: _Lookahead) -> None:
        ahead.is_growing = False
        while self._wants_another(request, ahead):
            answer = self.drafter.propose(request, ahead.token_ids)
            if not isinstance(answer, DraftToken):
                ahead.is_growing = answer == "soon" and self._can_wait(request, ahead)
                return
            ahead.draft_tokens.append(answer)

    def _wants_another(self, request: Request, ahead: _Lookahead) -> bool:
        draft_tokens, propose_s = ahead.draft_tokens, self.drafter.propose_s
        if len(request.tokens) + len(draft_tokens) + 1 >= request.max_length:
            return False  # The last token is never run.
        if len(draft_tokens) - ahead.sent + request.unsent >= self._share:
            return False
        if draft_tokens and draft_tokens[-1].token_id in request.stop_ids:
            return False
        if not request.unsent and len(draft_tokens) < _PROBE_TOKENS and self._is_probing:
            return True
        chance = self._chance(request, draft_tokens)
        if not propose_s:
            return chance >= self.timings.row_cost
        if not request.unsent and self._depth == 1:
            return False  # It would take the only stage's cores.
        # Waiting costs more in a deep pipeline, where the draft could follow in its own batch.
        cost_s = propose_s * ((1 + self._depth) / 2 if request.unsent else 1)
        cost_s += self.timings.row_cost * self.timings.trip_s
        # An accepted draft token saves one token's time.
        return (
            chance * self.acceptance.usual * self.timings.token_s(propose_s, self.acceptance.usual)
            > cost_s
        )

    @property
    def _is_probing(self) -> bool:
        return self._since_verified % _PROBE_EVERY == _PROBE_EVERY - 1

    def _can_wait(self, request: Request, ahead: _Lookahead) -> bool:
        """A batch of only draft tokens must be ready by the time that the first stage is free."""
        waited_s = (len(ahead.draft_tokens) - ahead.sent + 1) * self.drafter.propose_s
        return bool(request.unsent) or waited_s <= self.timings.trip_s / self._depth

    def _holds_back(self, request: Request, entries: list[ScheduledChunk]) -> bool:
        ahead = self._ahead.get(request)
        is_waiting = bool(ahead and ahead.is_growing and ahead.attempt == request.attempt)
        return is_waiting or super()._holds_back(request, entries)

    def _launch(self, entries: list[ScheduledChunk]) -> Batch | None:
        room = self._width - sum(len(e.chunk.token_ids) for e in entries)
        draft_tokens: list[ScheduledChunk] = []
        for request, *_ in entries:
            if not request.unsent and request in self._ahead:
                draft_tokens += self._take_draft_tokens(
                    request, min(self._share - 1, room - len(draft_tokens))
                )
        return super()._launch(entries + draft_tokens)

    def _follow_up(self) -> Batch | None:
        """A batch of only draft tokens, for a stage that would otherwise be idle."""
        if self.in_flight + sum(bool(r.unsent) for r in self.running) >= self._depth:
            return None
        for request in filter(self._may_speculate, self.running):
            ahead = self._lookahead(request)
            chance = self._chance(request, ahead.draft_tokens[: ahead.sent + 1])
            is_due = not (request.unsent or ahead.is_growing) and chance >= _OWN_BATCH_CHANCE
            if is_due and (entries := self._take_draft_tokens(request, self._share)):
                return super()._launch(entries)
        return None

    def _take_draft_tokens(self, request: Request, most: int) -> list[ScheduledChunk]:
        ahead, allocation, entries = (
            self._lookahead(request),
            request.allocation,
            list[ScheduledChunk](),
        )
        while len(entries) < most and ahead.sent < len(ahead.draft_tokens):
            start, token_ids = len(request.tokens) + ahead.sent, ahead.token_ids[: ahead.sent + 1]
            chance = self._chance(request, ahead.draft_tokens[: ahead.sent + 1])
            if chance < self.timings.row_cost or token_ids[-1] in request.stop_ids:
                break
            end = start + 1
            has_room = self.kv.grow(allocation, blocks_for(end))
            if not has_room or self.kv.chunk_end(allocation, start, end, is_draft=True) < end:
                break  # No request is preempted for a draft token.
            place = self.kv.place(allocation, start, end, is_draft=True)
            place |= request.image_fields(start, end)
            chunk = Chunk(token_ids[-1:], start, sampling=request.next_sampling(token_ids), **place)
            entries.append(ScheduledChunk(request, request.attempt, allocation, chunk))
            ahead.sent += 1
        self.drafted += len(entries)
        return entries

    def _append(self, request: Request, sample: Sample) -> Output:
        ahead = self._lookahead(request)
        self._since_verified += 1
        if ahead.draft_tokens and not sample.error:
            self._verify(request, ahead, sample.token_id)
        self.drafter.observe(request, sample)
        return super()._append(request, sample)

    def _verify(self, request: Request, ahead: _Lookahead, token_id: int) -> None:
        """A draft token that was never sent still counts towards the acceptance rates."""
        draft_token = ahead.draft_tokens.pop(0)
        self.acceptance.learn(
            draft_token, bool(request.sampling.temperature), draft_token.token_id == token_id
        )
        self._since_verified = 0
        if draft_token.token_id != token_id:
            request.rewind(request.sent)
            self.kv.rewind(request.allocation, request.sent)
        elif ahead.sent:
            ahead.sent -= 1
            request.sent += 1
            self.accepted += 1

    def _evict(self, request: Request) -> None:
        self._ahead.pop(request, None)
        self.drafter.forget(request)
        super()._evict(request)
