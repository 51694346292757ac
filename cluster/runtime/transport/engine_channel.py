"""The engine's way into a chain and its way out: wires where they can be laid, else Ray calls."""

import asyncio
import itertools
import pickle
from typing import Any

from cluster.messages import Batch, BatchResult
from cluster.runtime.transport import tcp
from cluster.runtime.transport.messages import BatchMessage

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class EngineChannel:
    def __init__(self, epoch: int, first: Any, last: Any) -> None:
        """`first` and `last` are the actors with the first and the last range."""
        self._epoch, self._first, self._last = epoch, first, last
        self._numbers = itertools.count()
        self._in: _Streams | None = None
        self._out: _Streams | None = None

    async def lay_wires(
        self, way_in: tcp.Address | None, way_out: tcp.Address | None, timeout_s: float
    ) -> None:
        self._in = await _open(way_in, timeout_s)
        self._out = await _open(way_out, timeout_s)

    def send(self, batch: Batch) -> None:
        message = BatchMessage(next(self._numbers), batch, {}, []).packed()
        if not self._in:
            self._first.receive.remote(self._epoch, 0, message)
        elif not self._in[1].is_closing():  # The worker reports a break.
            self._in[1].write(tcp.framed(message))

    async def results(self) -> list[BatchResult]:
        """The next finished batches. A broken wire raises `OSError` or `EOFError`."""
        if not self._out:
            return pickle.loads(await self._last.results.remote(self._epoch))
        [size] = tcp.HEADER.unpack(await self._out[0].readexactly(tcp.HEADER.size))
        return [pickle.loads(await self._out[0].readexactly(size))]

    def close(self) -> None:
        for _, writer in filter(None, (self._in, self._out)):
            writer.transport.abort()


async def _open(address: tcp.Address | None, timeout_s: float) -> _Streams | None:
    line = await asyncio.to_thread(tcp.connect, address, timeout_s)
    return await asyncio.open_connection(sock=line) if line else None
