"""The engine's ends of a chain: TCP connections where they can be made, else Ray calls."""

import asyncio
import itertools
from typing import NamedTuple

import msgspec

from cluster.messages import Batch, BatchResult
from cluster.runtime.executor.base import LinkError, WorkerError
from cluster.runtime.ray_env.calls import ray_errors_as
from cluster.runtime.threads import in_thread
from cluster.runtime.transport import messages, tcp
from cluster.runtime.transport.peer import Peer


class _Stream(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send(self, message: bytes) -> None:
        if not self.writer.is_closing():  # The worker reports a broken connection.
            self.writer.write(tcp.framed(message))

    async def receive(self) -> bytes:
        [size] = tcp.HEADER.unpack(await self.reader.readexactly(tcp.HEADER.size))
        return await self.reader.readexactly(size)


class RayChannel:
    def __init__(self, epoch: int, first: Peer, last: Peer) -> None:
        self._epoch, self._first, self._last = epoch, first, last
        self._numbers = itertools.count()
        self._to_first: _Stream | None = None
        self._to_last: _Stream | None = None

    async def connect(
        self, first: tcp.Endpoint | None, last: tcp.Endpoint | None, timeout_s: float
    ) -> None:
        self._to_first = await _open(first, timeout_s)
        self._to_last = await _open(last, timeout_s)

    def send(self, batch: Batch) -> None:
        message, edits = messages.split_edits(next(self._numbers), batch)
        if self._to_first:
            self._to_first.send(messages.encode(message))
        else:
            self._first.send_batch(self._epoch, 0, messages.encode(message))
        if edits and self._to_last:
            self._to_last.send(messages.encode(edits))
        elif edits:
            self._last.send_edits(self._epoch, messages.encode(edits))

    async def results(self) -> list[BatchResult]:
        if not self._to_last:
            with ray_errors_as(WorkerError):
                return messages.decode_results(await self._last.results(self._epoch))
        try:
            return messages.decode_results(await self._to_last.receive())
        except (OSError, EOFError, msgspec.DecodeError) as error:
            raise LinkError from error

    def close(self) -> None:
        for stream in filter(None, (self._to_first, self._to_last)):
            stream.writer.transport.abort()


async def _open(endpoint: tcp.Endpoint | None, timeout_s: float) -> _Stream | None:
    sock = await in_thread(tcp.connect, endpoint, timeout_s)
    return _Stream(*await asyncio.open_connection(sock=sock)) if sock else None
