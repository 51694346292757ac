"""The control plane reads the time through this, and waits on the event loop's timers.

So a simulation can run it in virtual time. The `time` module is the real one.
"""

from typing import Protocol


class Clock(Protocol):
    def monotonic(self) -> float:
        """For every duration and deadline."""

    def time(self) -> float:
        """Only for timestamps that people read."""
