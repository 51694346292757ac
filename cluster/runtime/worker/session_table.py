"""A worker's sessions by epoch, and the rules that make late or repeated calls harmless."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from cluster.errors import PipelineError

_Session = TypeVar("_Session")


class SessionTable(Generic[_Session]):
    """`open` and `end` return the sessions that they removed, for the caller to shut down."""

    def __init__(self) -> None:
        self._sessions: dict[int, _Session] = {}
        self._newest, self._lock = 0, threading.Lock()

    def open(
        self, epoch: int, keep: int | None, make: Callable[[list[_Session]], _Session]
    ) -> list[_Session]:
        """Every other session but `keep` is removed. `make` is given the existing sessions."""
        with self._lock:
            if epoch <= self._newest:
                return []
            self._sessions[epoch] = make(list(self._sessions.values()))
            self._newest = epoch
            return self._remove(epoch - 1, keep)

    def end(self, newest: int, keep: int | None) -> list[_Session]:
        """Remove the sessions up to epoch `newest`, but for `keep`. None of them can reopen."""
        with self._lock:
            self._newest = max(self._newest, newest)
            return self._remove(newest, keep)

    def get(self, epoch: int) -> _Session | None:
        return self._sessions.get(epoch)

    def __getitem__(self, epoch: int) -> _Session:
        if not (session := self.get(epoch)):
            raise PipelineError("its chain was given up")
        return session

    def items(self) -> list[tuple[int, _Session]]:
        return list(self._sessions.items())

    def _remove(self, newest: int, keep: int | None) -> list[_Session]:
        epochs = [epoch for epoch in self._sessions if epoch <= newest and epoch != keep]
        return [self._sessions.pop(epoch) for epoch in epochs]
