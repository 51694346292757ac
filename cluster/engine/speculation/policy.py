"""Whether a guess is worth its time, from how guesses have fared and how long steps have taken."""

from collections import defaultdict, deque

from cluster.engine.speculation.drafter import Guess

MOST_ROWS = 16  # Of one request, in one batch.
_CHEAP = 1.5  # Rows ride almost free until they make a step this much longer.
_STEPS, _TRIPS = 256, 16  # How many of the latest are remembered.
_BANDS = 5  # Of confidence.
_FORGETTING = 1 / 32


class Odds:
    """How often guesses are right, given that those before them were."""

    def __init__(self) -> None:
        self.usual = 0.6
        self._excess = defaultdict[tuple[int, bool], float](float)  # Over their own confidence.

    def of(self, guess: Guess, is_drawn: bool) -> float:
        return min(1.0, max(0.0, guess.confidence + self._excess[_band(guess), is_drawn]))

    def learn(self, guess: Guess, is_drawn: bool, was_right: bool) -> None:
        self.usual += _FORGETTING * (was_right - self.usual)
        key = _band(guess), is_drawn
        self._excess[key] += 2 * _FORGETTING * (was_right - guess.confidence - self._excess[key])


def _band(guess: Guess) -> int:
    return min(_BANDS - 1, int(guess.confidence * _BANDS))


class Timings:
    """Of one pipeline. It goes by the best of the latest, since noise only adds time."""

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
        limit_s = _CHEAP * min(best_s.values())
        proven = max(count for count, seconds in best_s.items() if seconds <= limit_s)
        # A slow step bounds the width, since fewer rows take at least their share of its time.
        bounds = [int(n * limit_s / seconds) for n, seconds in best_s.items() if n > proven]
        # One row more is always allowed, or a single late step would rule it out for long.
        self.width = max(proven + 1, min(bounds, default=MOST_ROWS))

    @property
    def row_cost(self) -> float:
        """As a share of a step."""
        return (_CHEAP - 1) / (min(self.width, MOST_ROWS) - 1)

    def token_s(self, guess_s: float, odds: float) -> float:
        """What a token takes if each batch waits for the best number of guesses."""
        best_s, tokens, each_s = self.trip_s, 1.0, guess_s + self.row_cost * self.trip_s
        for count in range(1, min(self.width, MOST_ROWS)):
            tokens += odds**count
            best_s = min(best_s, (self.trip_s + count * each_s) / tokens)
        return best_s
