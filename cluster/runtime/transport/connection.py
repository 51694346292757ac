"""Typed messages between two processes, whole and in order, whatever link carries them."""

import contextlib
import io
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from msgspec.msgpack import Decoder

from cluster.errors import one_line
from cluster.runtime.transport.peer import LinkError, Peer, WorkerError, encoder

_HEADER = struct.Struct("!?Q")  # Whether what follows is an error's text, and its length.
_POLL_S = 0.1
_T = TypeVar("_T")
# Called as bytes move, and with 0 while none do. It may raise, to end the wait.
OnBytes = Callable[[int], None]


class Stream(Protocol):
    """Bytes in both directions. Once it is closed or cut, its calls raise `OSError`.

    Those that take `wait_s` return how many bytes they moved in that time. None has no limit.
    """

    def write(self, data: memoryview, wait_s: float | None) -> int: ...

    def read_into(self, buffer: memoryview, wait_s: float | None) -> int: ...

    async def read(self) -> bytes:
        """For an end that is used only on the event loop."""

    def close(self) -> None:
        """It wakes any thread that waits. What was written still arrives."""


class Endpoint(NamedTuple):
    key: bytes
    host: str = ""
    port: int = 0


class Link(Protocol):
    """A way to make streams. `links.py` lists them."""

    def is_allowed(self, setting: str) -> bool:
        """With this value of `--link`."""

    def offer(self, host: str, timeout_s: float, serve: Callable[[Stream], None]) -> Endpoint:
        """Call `serve`, on a thread of its own, if the endpoint is taken within `timeout_s`."""

    def take(self, peer: Peer, endpoint: Endpoint, timeout_s: float) -> Stream:
        """This and `offer` raise `OSError` where the link cannot be used."""


def unless_ended(read: _T) -> _T:
    if not read:
        raise ConnectionError("its connection was closed")
    return read


def ignore(count: int = 0) -> None:
    pass


class Connection:
    """Waits raise `LinkError`, or `WorkerError` with the reason that the far end gave."""

    def __init__(
        self, stream: Stream, link: str, timeout_s: float, on_bytes: OnBytes = ignore
    ) -> None:
        self._stream, self.link, self.on_bytes = stream, link, on_bytes
        self._timeout_s = timeout_s
        self.on_break: Callable[[], None] = ignore  # Called if a posted message cannot be sent.
        self._reader = io.BufferedReader(_Raw(lambda into: self._move(stream.read_into, into)))
        self._is_patient, self._unread = False, bytearray()
        self._sender = ThreadPoolExecutor(1, "send")  # Its thread starts only if it is needed.
        self._backlog: Future[None] | None = None

    def post(self, message: object) -> None:
        """Never blocks: what the stream cannot take at once is sent from another thread."""
        rest = _framed(message)
        if not self._backlog or self._backlog.done():
            with contextlib.suppress(OSError):  # A lasting error comes again in the backlog.
                rest = rest[self._stream.write(rest, 0) :]
        if rest:
            self._backlog = self._sender.submit(self._write_backlog, rest)

    def send(self, message: object, raw: Iterable[memoryview] = ()) -> None:
        """Waits for a slow reader. The `raw` bytes follow with no copy, for `read_into`."""
        try:
            self._write(_framed(message))
            for data in raw:
                self._write(data)
        except BaseException:
            self.close()  # Whatever came next would be taken for the missing bytes.
            raise

    def refuse(self, error: Exception) -> None:
        text = one_line(error).encode()
        with contextlib.suppress(WorkerError):
            self._write(memoryview(_HEADER.pack(True, len(text)) + text))

    def receive(self, decoder: Decoder[_T]) -> _T:
        is_error, size = _HEADER.unpack(self._reader.read(_HEADER.size))
        return _decoded(is_error, self._reader.read(size), decoder)

    def read_into(self, buffer: memoryview) -> None:
        self._reader.readinto(buffer)

    def messages(self, decoder: Decoder[_T]) -> Iterator[_T]:
        """For as long as the connection lasts, however far apart they are."""
        self._is_patient = True
        while True:
            yield self.receive(decoder)

    async def next_message(self, decoder: Decoder[_T]) -> _T:
        """The same, on the event loop."""
        is_error, size = _HEADER.unpack(await self._next_bytes(_HEADER.size))
        return _decoded(is_error, await self._next_bytes(size), decoder)

    def close(self) -> None:
        self._stream.close()

    async def _next_bytes(self, size: int) -> bytearray:
        try:
            while len(self._unread) < size:
                self._unread += await self._stream.read()
        except OSError as error:
            raise LinkError(one_line(error)) from error
        taken = self._unread[:size]
        del self._unread[:size]
        return taken

    def _write(self, rest: memoryview) -> None:
        while rest:
            rest = rest[self._move(self._stream.write, rest) :]

    def _write_backlog(self, rest: memoryview) -> None:
        try:
            while rest:
                rest = rest[self._stream.write(rest, None) :]
        except OSError:
            self.on_break()

    def _move(self, move: Callable[[memoryview, float | None], int], data: memoryview) -> int:
        try:
            if self._is_patient:
                return move(data, None)
            count = wait_for(partial(move, data), self._timeout_s, self.on_bytes)
        except OSError as error:
            raise LinkError(one_line(error)) from error
        self.on_bytes(count)
        return count


def wait_for(attempt: Callable[[float], _T], timeout_s: float, on_bytes: OnBytes) -> _T:
    """The first true result of `attempt`, which waits for as long as it is told."""
    deadline = time.monotonic() + timeout_s
    while not (result := attempt(_POLL_S)):
        on_bytes(0)
        if time.monotonic() > deadline:
            raise LinkError("it did not answer in time")
    return result


class _Raw(io.RawIOBase):
    """What `BufferedReader` needs. It takes a header and a small message in one system call."""

    def __init__(self, read_into: Callable[[memoryview], int]) -> None:
        vars(self).update(readinto=read_into, readable=lambda: True)


def _framed(message: object) -> memoryview:
    encoder.encode_into(message, frame := bytearray(_HEADER.size), _HEADER.size)
    _HEADER.pack_into(frame, 0, False, len(frame) - _HEADER.size)
    return memoryview(frame)


def _decoded(is_error: bool, data: bytes | bytearray, decoder: Decoder[_T]) -> _T:
    if is_error:
        raise WorkerError(data.decode())
    return decoder.decode(data)
