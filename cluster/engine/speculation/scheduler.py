"""The scheduler, with guesses riding behind each request's last token.

A guess travels as a chunk of one token that samples. The token drawn before it is its verdict:
if the two are the same, the chunk is the very one that the scheduler would have sent next, and
is already under way. If not, the request's attempt ends, which voids everything behind.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from cluster.engine.request import Output, Request, ScheduledChunk
from cluster.engine.scheduler import Scheduler
from cluster.engine.speculation.drafter import Drafter, Guess
from cluster.engine.speculation.policy import MOST_ROWS, Odds, Timings
from cluster.messages import Batch, BatchResult, Chunk, Sample, blocks_for

_FOR_A_BATCH = 0.25  # The chance of being right that earns a guess a batch of its own.
_PROBE_EVERY, _PROBE_GUESSES = 16, 2  # While guesses do not pay, these show when they would.


@dataclass(eq=False)
class _Lookahead:
    """The guesses that follow a request's tokens. The first `sent` are in flight."""

    attempt: int
    guesses: list[Guess] = field(default_factory=list)
    sent: int = 0
    is_growing: bool = False  # Its next batch waits for the drafter.

    @property
    def token_ids(self) -> list[int]:
        return [guess.token_id for guess in self.guesses]


class SpeculativeScheduler(Scheduler):
    """Call `next_batch` whenever the drafter has news too, and report steps to `timings`."""

    def __init__(
        self, drafter: Drafter, blocks: int, depth: int, max_tokens: int, max_running: int
    ) -> None:
        super().__init__(blocks, depth, max_tokens, max_running)
        self.drafter, self.odds, self.timings = drafter, Odds(), Timings()
        self.drafted = self.accepted = self.cancelled = 0  # Guesses sent, and right; batches.
        self._ahead: dict[Request, _Lookahead] = {}
        self._stale: set[int] = set()
        self._share = 0  # See `_rows_each`.
        self._unjudged = 0  # Tokens since the last that had a guess.

    def next_batch(self) -> Batch | None:
        self._share = self._rows_each()
        for request, ahead in self._ahead.items():
            ahead.is_growing &= self._may_guess(request)
        for request in filter(self._may_guess, self.running if self._share else ()):
            self._draft(request, self._lookahead(request))
        return super().next_batch() or self._follow_up()

    def newly_stale(self) -> list[int]:
        """Batches in flight that nobody wants any more. They may come back with an error."""
        found = [
            batch_id
            for batch_id, entries in self._in_flight.items()
            if batch_id not in self._stale and all(e.attempt != e.request.attempt for e in entries)
        ]
        self._stale = (self._stale & self._in_flight.keys()) | set(found)
        self.cancelled += len(found)
        return found

    def complete(self, result: BatchResult) -> list[Output]:
        if result.batch_id not in self._stale:
            return super().complete(result)
        for entry in self._in_flight.pop(result.batch_id, ()):
            self.pool.batch_returned(entry.allocation)
        return []

    def switch(
        self, blocks: int, depth: int, max_tokens: int, moved: Sequence[int] = (), cached: int = 0
    ) -> None:
        super().switch(blocks, depth, max_tokens, moved, cached)
        self.timings = Timings()

    @property
    def _width(self) -> int:
        """Every guess has logits, and a GPU keeps room for those of `_max_running` rows."""
        return min(self.timings.width, self._budget, max(self._max_running, MOST_ROWS))

    def _rows_each(self) -> int:
        """Rows that a request may have in a batch, or 0 if there is better work than guessing."""
        if self.waiting or any(request.unsent > 1 or request.crashes for request in self.running):
            return 0
        if self.drafter.guess_s and len(self.running) > self._depth:
            return 0  # The stages are all busy, and would stand idle for the draft.
        together = -(-len(self.running) // self._depth) or 1
        rows = min(MOST_ROWS, self._width // together)
        return rows if rows > 1 else 0

    def _may_guess(self, request: Request) -> bool:
        """A grammar cannot take a token back."""
        return bool(self._share) and not (
            request.logits_processor and request.logits_processor.constraint
        )

    def _lookahead(self, request: Request) -> _Lookahead:
        ahead = self._ahead.get(request)
        if not ahead or ahead.attempt != request.attempt:
            ahead = self._ahead[request] = _Lookahead(request.attempt)
        return ahead

    def _chance(self, request: Request, guesses: list[Guess]) -> float:
        """That all of them are right."""
        is_drawn = bool(request.sampling.temperature)
        return math.prod(self.odds.of(guess, is_drawn) for guess in guesses)

    def _draft(self, request: Request, ahead: _Lookahead) -> None:
        ahead.is_growing = False
        while self._wants_another(request, ahead):
            answer = self.drafter.guess(request, ahead.token_ids)
            if not isinstance(answer, Guess):
                ahead.is_growing = answer == "soon" and self._can_wait(request, ahead)
                return
            ahead.guesses.append(answer)

    def _wants_another(self, request: Request, ahead: _Lookahead) -> bool:
        guesses, guess_s = ahead.guesses, self.drafter.guess_s
        if len(request.tokens) + len(guesses) + 1 >= request.max_length:
            return False  # The last token is never run.
        if len(guesses) - ahead.sent + request.unsent >= self._share:
            return False
        if guesses and guesses[-1].token_id in request.stop_ids:
            return False
        if not request.unsent and len(guesses) < _PROBE_GUESSES and self._is_probing:
            return True
        chance = self._chance(request, guesses)
        if not guess_s:
            return chance >= self.timings.row_cost
        if not request.unsent and self._depth == 1:
            return False  # It would take the only stage's cores.
        # The deeper the pipe, the sooner it could follow the token without holding it up.
        cost_s = guess_s * ((1 + self._depth) / 2 if request.unsent else 1)
        cost_s += self.timings.row_cost * self.timings.trip_s
        # A guess that is right saves a token's time.
        return chance * self.odds.usual * self.timings.token_s(guess_s, self.odds.usual) > cost_s

    @property
    def _is_probing(self) -> bool:
        return self._unjudged % _PROBE_EVERY == _PROBE_EVERY - 1

    def _can_wait(self, request: Request, ahead: _Lookahead) -> bool:
        """A batch of guesses alone is due by the time that the first stage is free."""
        waited_s = (len(ahead.guesses) - ahead.sent + 1) * self.drafter.guess_s
        return bool(request.unsent) or waited_s <= self.timings.trip_s / self._depth

    def _holds_back(self, request: Request, entries: list[ScheduledChunk]) -> bool:
        ahead = self._ahead.get(request)
        is_waiting = bool(ahead and ahead.is_growing and ahead.attempt == request.attempt)
        return is_waiting or super()._holds_back(request, entries)

    def _launch(self, entries: list[ScheduledChunk]) -> Batch | None:
        room = self._width - sum(len(e.chunk.token_ids) for e in entries)
        guesses: list[ScheduledChunk] = []
        for request, *_ in entries:
            if not request.unsent and request in self._ahead:
                guesses += self._take_guesses(request, min(self._share - 1, room - len(guesses)))
        return super()._launch(entries + guesses)

    def _follow_up(self) -> Batch | None:
        """Guesses alone, for a stage that would otherwise be idle."""
        if self.in_flight + sum(bool(r.unsent) for r in self.running) >= self._depth:
            return None
        for request in filter(self._may_guess, self.running):
            ahead = self._lookahead(request)
            chance = self._chance(request, ahead.guesses[: ahead.sent + 1])
            is_due = not (request.unsent or ahead.is_growing) and chance >= _FOR_A_BATCH
            if is_due and (entries := self._take_guesses(request, self._share)):
                return super()._launch(entries)
        return None

    def _take_guesses(self, request: Request, most: int) -> list[ScheduledChunk]:
        ahead, allocation, entries = (
            self._lookahead(request),
            request.allocation,
            list[ScheduledChunk](),
        )
        while len(entries) < most and ahead.sent < len(ahead.guesses):
            start, token_ids = len(request.tokens) + ahead.sent, ahead.token_ids[: ahead.sent + 1]
            chance = self._chance(request, ahead.guesses[: ahead.sent + 1])
            if chance < self.timings.row_cost or token_ids[-1] in request.stop_ids:
                break
            if not self.pool.grow(allocation, blocks := blocks_for(start + 1)):
                break  # Nobody is preempted for a guess.
            chunk = Chunk(
                token_ids[-1:], start, allocation.blocks[:blocks], request.next_sampling(token_ids)
            )
            self.pool.batch_sent(allocation)
            entries.append(ScheduledChunk(request, request.attempt, allocation, chunk))
            ahead.sent += 1
        self.drafted += len(entries)
        return entries

    def _append(self, request: Request, sample: Sample) -> Output:
        ahead = self._lookahead(request)
        self._unjudged += 1
        if ahead.guesses and not sample.error:
            self._judge(request, ahead, sample.token_id)
        return super()._append(request, sample)

    def _judge(self, request: Request, ahead: _Lookahead, token_id: int) -> None:
        """A guess that was never sent teaches as much as one that was."""
        guess = ahead.guesses.pop(0)
        self.odds.learn(guess, bool(request.sampling.temperature), guess.token_id == token_id)
        self._unjudged = 0
        if guess.token_id != token_id:
            request.rewind(request.sent)
        elif ahead.sent:
            ahead.sent -= 1
            request.sent += 1
            self.accepted += 1

    def _evict(self, request: Request) -> None:
        self._ahead.pop(request, None)
        self.drafter.forget(request)
        super()._evict(request)
