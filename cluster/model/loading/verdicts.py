"""Which kernel passed each of a stage's trials. Trials read a dense model's weights several times.

They are deterministic, so a stage with the same model, settings, code and processor skips them.
"""

import json
from collections.abc import Callable
from pathlib import Path

from cluster.disk import caches

_KEPT = 256
_Verdict = tuple[str, int | None]  # What was tried, and the index of the kernel that passed.


class Verdicts:
    def __init__(self, path: Path | None = None) -> None:
        stored = caches.read(path) if path else None
        self._known: list[_Verdict] = json.loads(stored or b"[]")
        self._path, self._found, self._is_new = path, list[_Verdict](), False

    def decide(self, what: str, trial: Callable[[], int | None]) -> int | None:
        """A trial that none passed is run again, since it may only have lacked memory."""
        turn = len(self._found)
        tried, verdict = self._known[turn] if turn < len(self._known) else (what, None)
        if tried != what:
            self._known, verdict = [], None
        self._found.append((what, verdict))
        if verdict is None and (verdict := trial()) is not None:
            self._found[turn], self._known, self._is_new = (what, verdict), [], True
        return verdict

    def save(self) -> None:
        if self._path and self._is_new:
            caches.write(self._path, json.dumps(self._found).encode())
            caches.keep_latest(self._path.parent.glob("*"), _KEPT)
