"""How the `serve` command and its replicas exchange state, logs and the order to stop."""

import asyncio
import contextlib
import logging
from collections import deque
from typing import Any

States = dict[int, dict[str, Any]]  # Each replica's answer to /v1/pipeline.

_MOST_LINES = 10_000


class Owner:
    """An actor that lives exactly as long as the command.

    Serve's replicas outlive the job that made them. They report to this, and leave when it dies.
    """

    def __init__(self) -> None:
        self._states: States = {}
        self._lines: deque[str] = deque(maxlen=_MOST_LINES)
        self._stopping = asyncio.Event()

    async def report(
        self, replica: int, state: dict[str, Any], lines: list[str], wait_s: float
    ) -> bool:
        """Whether the replica should stop."""
        self._states[replica] = state
        self._lines += lines
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), wait_s)
        return self._stopping.is_set()

    async def poll(self) -> tuple[States, list[str]]:
        return self._states, take_all(self._lines)

    async def stop(self) -> None:
        self._stopping.set()


class LogLines(logging.Handler):
    """Keeps a replica's log until its next report."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=_MOST_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))


def take_all(lines: deque[str]) -> list[str]:
    return [lines.popleft() for _ in range(len(lines))]
