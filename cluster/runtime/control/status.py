"""A pipeline's state, the reason for it, and its recent events."""

import asyncio
import logging
from collections import Counter, deque
from typing import Literal, get_args

from cluster.engine_status import Event
from cluster.runtime.clock import Clock

logger = logging.getLogger("stagecoach")

State = Literal["starting", "ready", "recovering", "moving", "failed", "closed"]
_Notice = Literal["recovered", "returned", "moving", "moved", "stopping", "draft_replaced"]
_Warning = Literal[
    "lost", "waiting", "move_failed", "draft_lost", "link_fallback", "context_lowered", "degraded"
]
EventKind = _Notice | _Warning
_KEPT_EVENTS = 100


class Status:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.state: State = "starting"
        self.detail = "planning"
        self.is_stuck = False  # The latest try at recovery failed, and no other has begun.
        self.events: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self.counts = Counter[EventKind]()
        self._changed = asyncio.Event()

    @property
    def has_ended(self) -> bool:
        return self.state in ("failed", "closed")

    def set(self, state: State, detail: str = "", is_stuck: bool = False) -> None:
        if not self.has_ended:
            self.state, self.detail, self.is_stuck = state, detail, is_stuck
            self._changed.set()
            self._changed.clear()

    def record(self, kind: EventKind, detail: str) -> None:
        if self.events and (self.events[-1]["kind"], self.events[-1]["detail"]) == (kind, detail):
            return  # A retry that fails every second is recorded once.
        self.events.append({"time": self._clock.time(), "kind": kind, "detail": detail})
        self.counts[kind] += 1
        level = logging.WARNING if kind in get_args(_Warning) else logging.INFO
        logger.log(level, "%s: %s", kind.replace("_", " "), detail)

    async def changed(self) -> None:
        await self._changed.wait()
