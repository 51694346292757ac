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


class Mailbox(Generic[_T]):
    """One reader takes items in rising order of their numbers, which may have gaps."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._items: dict[int, _T] = {}
        self._taken, self._is_closed = -1, False

    def put(self, number: int, item: _T) -> None:
        with self._changed:
            if number > self._taken:
                self._items[number] = item
                self._changed.notify()

    def take(self, number: int) -> _T | None:
        """Waits for the item. Returns None if the mailbox is closed first."""
        with self._changed:
            self._changed.wait_for(lambda: number in self._items or self._is_closed)
            self._taken = number
            return self._items.pop(number, None)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
