"""Whether a draft token is worth its time, from recent acceptance rates and step times."""

from collections import defaultdict, deque

from cluster.engine.speculation.drafter import DraftToken

MOST_ROWS = 16  # Of one request, in one batch.
_CHEAP_STEP = 1.5  # Extra rows count as almost free until they make a step this much longer.
_STEPS, _TRIPS = 256, 16  # How many of the latest are remembered.
_BANDS = 5  # Of confidence.
_FORGETTING = 1 / 32


class AcceptanceRates:
    """How often a draft token is accepted, given that those before it were."""

    def __init__(self) -> None:
        self.usual = 0.6
        self._excess = defaultdict[tuple[int, bool], float](float)  # Over the stated confidence.

    def of(self, draft_token: DraftToken, is_drawn: bool) -> float:
        return min(
            1.0, max(0.0, draft_token.confidence + self._excess[_band(draft_token), is_drawn])
        )

    def learn(self, draft_token: DraftToken, is_drawn: bool, was_right: bool) -> None:
        self.usual += _FORGETTING * (was_right - self.usual)
        key = _band(draft_token), is_drawn
        self._excess[key] += (
            2 * _FORGETTING * (was_right - draft_token.confidence - self._excess[key])
        )


def _band(draft_token: DraftToken) -> int:
    return min(_BANDS - 1, int(draft_token.confidence * _BANDS))


class Timings:
    """One chain's step times. It uses the best recent ones, since noise only adds time."""

    def __init__(self) -> None:
        self.trip_s = 0.0  # For a batch to pass through every stage and come back.
        self.width = MOST_ROWS  # The rows that a step carries almost for the price of one.
        self._trips: deque[float] = deque(maxlen=_TRIPS)
        self._steps: deque[tuple[int, float]] = deque(maxlen=_STEPS)

    def add(self, rows: int, work_s: float, trip_s: float) -> None:
        self._trips.append(trip_s)
        self._steps.append((rows, work_s))
        self.trip_s = min(self._trips)
        best_s = dict(sorted(self._steps, reverse=True))  # By rows.
        limit_s = _CHEAP_STEP * min(best_s.values())
        proven = max(count for count, seconds in best_s.items() if seconds <= limit_s)
        # A slow step bounds the width, since fewer rows take at least their share of its time.
        bounds = [int(n * limit_s / seconds) for n, seconds in best_s.items() if n > proven]
        # One row more is always allowed, or a single late step would rule it out for long.
        self.width = max(proven + 1, min(bounds, default=MOST_ROWS))

    @property
    def row_cost(self) -> float:
        """As a share of a step."""
        return (_CHEAP_STEP - 1) / (min(self.width, MOST_ROWS) - 1)

    def token_s(self, propose_s: float, acceptance: float) -> float:
        """The time for each token, if each batch waits for the best number of draft tokens."""
        best_s, tokens, each_s = self.trip_s, 1.0, propose_s + self.row_cost * self.trip_s
        for count in range(1, min(self.width, MOST_ROWS)):
            tokens += acceptance**count
            best_s = min(best_s, (self.trip_s + count * each_s) / tokens)
        return best_s
