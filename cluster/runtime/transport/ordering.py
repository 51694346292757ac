"""Put numbered messages in order. Ray may reorder calls to a threaded actor, or repeat them."""

import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")


class ReorderBuffer(Generic[_T]):
    """Hold `lock` while using what `admit` yields, or two threads could swap items again."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._early: dict[int, _T] = {}
        self._next = 0

    def admit(self, number: int, item: _T) -> Iterator[_T]:
        """Yields the items whose turn has now come, each exactly once."""
        if number >= self._next:
            self._early[number] = item
        while self._next in self._early:
            self._next += 1
            yield self._early.pop(self._next - 1)
