"""The `ray` link: a stream's bytes inside calls. It needs no port, and has Ray's TLS.

Only the serving end need be an actor. The other delivers what it writes, and polls for the rest.
"""

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from cluster.runtime.threads import in_thread
from cluster.runtime.transport.connection import Endpoint, Stream, unless_ended
from cluster.runtime.transport.ordering import ReorderBuffer
from cluster.runtime.transport.peer import Call, Peer

_WINDOW_BYTES = 16 << 20  # A writer waits while this much has not been collected.


class Deliver(Call[None]):
    """Empty `data` ends the stream."""

    is_idempotent = True
    key: bytes
    number: int
    data: memoryview


class Collect(Call[memoryview]):
    """Waits for what the serving end has written. An empty answer ends the stream."""

    key: bytes


class RayLink:
    def is_allowed(self, setting: str) -> bool:
        return True

    def offer(self, host: str, timeout_s: float, serve: Callable[[Stream], None]) -> Endpoint:
        for key, stream in list(_served.items()):
            if time.monotonic() > stream.closed_at + timeout_s:  # Its other end has died.
                _served.pop(key, None)
        _served[key := secrets.token_bytes(16)] = stream = _ServingEnd()
        threading.Thread(target=serve, args=[stream], daemon=True).start()
        return Endpoint(key)

    def take(self, peer: Peer, endpoint: Endpoint, timeout_s: float) -> Stream:
        return _CallingEnd(peer, endpoint.key)


def deliver(call: Deliver) -> None:
    if stream := _served.get(call.key):
        with stream.order.lock, contextlib.suppress(OSError):
            for data in stream.order.admit(call.number, call.data):
                if data:
                    stream.inbox.put(data, None)
                else:
                    _served.pop(call.key, stream).close()


def collect(call: Collect) -> memoryview:
    with contextlib.suppress(KeyError, OSError):
        return _served[call.key].outbox.take(None)
    return memoryview(b"")


class _Pipe:
    """Bytes from one thread to another."""

    def __init__(self) -> None:
        self._data, self._is_closed, self._changed = bytearray(), False, threading.Condition()

    def put(self, data: memoryview, wait_s: float | None) -> int:
        with self._changed:
            if not self._changed.wait_for(self._has_room, wait_s):
                return 0
            unless_ended(not self._is_closed)
            self._data += data
            self._changed.notify_all()
            return len(data)

    def take(self, wait_s: float | None) -> memoryview:
        with self._changed:
            if not self._changed.wait_for(lambda: self._data or self._is_closed, wait_s):
                return memoryview(b"")
            data, self._data = self._data, bytearray()
            self._changed.notify_all()
            return memoryview(unless_ended(data))

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _has_room(self) -> bool:
        return len(self._data) < _WINDOW_BYTES or self._is_closed


class _End:
    def __init__(self, take: Callable[[float | None], memoryview]) -> None:
        self._take, self._rest = take, memoryview(b"")

    def read_into(self, buffer: memoryview, wait_s: float | None) -> int:
        rest = self._rest or self._take(wait_s)
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


class _ServingEnd(_End):
    def __init__(self) -> None:
        self.inbox, self.outbox, self.order = _Pipe(), _Pipe(), ReorderBuffer[memoryview]()
        self.closed_at = float("inf")
        super().__init__(self.inbox.take)

    def write(self, data: memoryview, wait_s: float | None) -> int:
        return self.outbox.put(data, wait_s)

    async def read(self) -> bytes:
        return bytes(await in_thread(self.inbox.take, None))

    def close(self) -> None:
        self.closed_at = time.monotonic()
        self.inbox.close()
        self.outbox.close()


class _CallingEnd(_End):
    def __init__(self, peer: Peer, key: bytes) -> None:
        self._peer, self._key, self._numbers = peer, key, itertools.count()
        self._asked: Future[memoryview] | None = None
        super().__init__(self._collect)

    def write(self, data: memoryview, wait_s: float | None) -> int:
        self._peer.tell(Deliver(self._key, next(self._numbers), data))
        return len(data)

    async def read(self) -> bytes:
        return bytes(unless_ended(await self._peer.call(Collect(self._key))))

    def close(self) -> None:
        self.write(memoryview(b""), 0)

    def _collect(self, wait_s: float | None) -> memoryview:
        self._asked = self._asked or self._peer.ask(Collect(self._key))
        if not wait([self._asked], wait_s).done:
            return memoryview(b"")
        data = unless_ended(self._asked.result())
        self._asked = self._peer.ask(Collect(self._key))  # It travels while this is used.
        return data


_served: dict[bytes, _ServingEnd] = {}
