"""Count and time generations as they run. It all happens on one event loop, so needs no locks."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from time import monotonic

from serving.core.choice import Piece
from serving.core.generation import Generation
from serving.monitoring.request_log import Exchange, current_exchange

# Histogram buckets, from one step on a GPU to a long answer on CPUs.
BOUNDS_S = (
    0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75,
    1.0, 1.5, 2.5, 5.0, 7.5, 10.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0,
)  # fmt: skip


class Durations:
    """A histogram that, unlike prometheus-client's, records many equal values in one call."""

    def __init__(self) -> None:
        self.counts, self.total_s = [0] * (len(BOUNDS_S) + 1), 0.0

    def add(self, total_s: float, count: int = 1) -> None:
        self.counts[bisect_left(BOUNDS_S, total_s / count)] += count
        self.total_s += total_s


@dataclass(slots=True)
class _Progress:
    exchange: Exchange
    unfinished: int
    heard_s: dict[int, float] = field(default_factory=dict)  # When each choice last advanced.


class Traffic:
    """An observer of generations. Each choice counts as a request, as in the scheduler."""

    def __init__(self) -> None:
        self.prompt_tokens = self.generated_tokens = 0
        self.finished = Counter(stop=0, length=0)
        self.unfinished = Counter(cancelled=0, error=0)
        self.statuses = Counter[str]()
        self.first_token, self.between_tokens, self.whole = Durations(), Durations(), Durations()
        self._open: dict[Generation, _Progress] = {}

    def began(self, generation: Generation) -> None:
        self._open[generation] = _Progress(current_exchange.get() or Exchange(), generation.size)

    def advanced(self, generation: Generation, pieces: list[Piece]) -> None:
        now_s, progress = monotonic(), self._open[generation]
        exchange = progress.exchange
        for piece in pieces:
            gaps = len(piece.samples)
            self.generated_tokens += gaps
            if piece.index not in progress.heard_s:
                self.prompt_tokens += len(generation.prompt_of(piece.index))
                self.first_token.add(now_s - exchange.start_s)
                exchange.first_token_s = exchange.first_token_s or now_s
                gaps -= 1
            if gaps > 0:  # Tokens that arrived together divide the interval equally.
                self.between_tokens.add(now_s - progress.heard_s.get(piece.index, now_s), gaps)
            progress.heard_s[piece.index] = now_s
            if piece.finish_reason:
                progress.unfinished -= 1
                self.finished[piece.finish_reason] += 1
                self.whole.add(now_s - exchange.start_s)
                exchange.endings.add(piece.finish_reason)

    def ended(self, generation: Generation, error: BaseException | None) -> None:
        progress = self._open.pop(generation)
        exchange = progress.exchange
        exchange.prompt_tokens += generation.prompt_tokens
        exchange.generated_tokens += generation.completion_tokens
        if progress.unfinished:
            reason = "error" if error else "cancelled"
            self.unfinished[reason] += progress.unfinished
            exchange.endings.add(reason)
