"""An event loop that jumps to its next timer, where a real one would wait for it."""

import asyncio
import selectors


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task is waiting, and no timer is set"
        self.now += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


class VirtualClock:
    """The pipeline's `Clock`. Its wall time can be stepped, as NTP does."""

    def __init__(self):
        self.monotonic, self.wall_offset_s = asyncio.get_running_loop().time, 1e9

    def time(self):
        return self.monotonic() + self.wall_offset_s
