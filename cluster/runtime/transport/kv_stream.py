"""KV from a worker or mirror to another: by TCP if it can be, since Ray copies it many times."""

import contextlib
import itertools
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import msgspec
import numpy as np

from cluster.errors import PipelineError, one_line
from cluster.kv_messages import KVData, KVParts, KVQuery
from cluster.runtime.transport import tcp
from cluster.runtime.transport.messages import KVSource, OfferedBlocks

_CALLS_AHEAD, _SLICE_BYTES, _POLL_S = 3, 1 << 18, 0.1
_T = TypeVar("_T")
# Called as bytes move, and with 0 while none do. It may raise, to end the wait.
OnBytes = Callable[[int], None]


def _ignore(count: int) -> None:
    pass


class _Header(msgspec.Struct, array_like=True):
    """A `KVData` but for its rows, which follow as they are in memory."""

    heads: tuple[int, int]
    dtype: str
    shape: tuple[int, ...]
    rows: tuple[int, int]


def offer(
    host: str,
    read: Callable[[KVQuery], KVData],
    queries: Sequence[KVQuery],
    timeout_s: float,
    on_bytes: OnBytes = _ignore,
) -> tcp.Endpoint:
    """Whoever connects within `timeout_s` is sent the answers in order."""

    def send(sock: socket.socket) -> None:
        with contextlib.suppress(OSError), sock:
            try:
                for heads, dtype, shape, rows in map(read, queries):
                    header = _Header((heads.start, heads.stop), dtype, shape, rows.shape)
                    sock.sendall(tcp.framed(msgspec.msgpack.encode(header)))
                    data = rows.reshape(-1).data
                    for start in range(0, len(data), _SLICE_BYTES):
                        sock.sendall(part := data[start : start + _SLICE_BYTES])
                        on_bytes(len(part))
            except Exception as error:
                sock.sendall(tcp.framed(msgspec.msgpack.encode(one_line(error))))

    return tcp.serve_once(host, timeout_s, send)


class Fetcher:
    def __init__(self, timeout_s: float, may_use_tcp: bool, on_bytes: OnBytes) -> None:
        self._timeout_s, self._may_use_tcp, self._on_bytes = timeout_s, may_use_tcp, on_bytes

    def answers(self, source: KVSource, queries: Sequence[KVQuery]) -> Iterator[KVData]:
        timeout_s = self._timeout_s
        if self._may_use_tcp:
            offered = source.peer.offer_kv(source.key, queries, timeout_s).future()
            if sock := tcp.connect(self._result(offered), timeout_s):
                return receive(sock, len(queries), timeout_s, self._on_bytes)
            self._may_use_tcp = False  # Behind a firewall, each try takes seconds.
        return self._by_ray(source, queries)

    def _by_ray(self, source: KVSource, queries: Sequence[KVQuery]) -> Iterator[KVData]:
        # Ray brings an answer from another node only once something waits for it.
        calls = (source.peer.read_kv(source.key, query).future() for query in queries)
        asked = deque(itertools.islice(calls, _CALLS_AHEAD))
        while asked:
            asked.extend(itertools.islice(calls, 1))
            data: KVData = self._result(asked.popleft())
            self._on_bytes(data.rows.nbytes)
            yield data

    def _result(self, call: Future[_T]) -> _T:
        return _polled(partial(call.result, _POLL_S), self._timeout_s, self._on_bytes)


def receive(
    sock: socket.socket, count: int, timeout_s: float, on_bytes: OnBytes = _ignore
) -> Iterator[KVData]:
    with reading(sock, timeout_s, on_bytes) as read:
        for _ in range(count):
            [size] = tcp.HEADER.unpack(read(np.empty(tcp.HEADER.size, np.uint8)))
            header = msgspec.msgpack.decode(read(np.empty(size, np.uint8)), type=_Header | str)
            if isinstance(header, str):
                raise PipelineError(header)
            read((rows := np.empty(header.rows, np.uint8)).reshape(-1))
            yield KVData(range(*header.heads), header.dtype, header.shape, rows)


def offer_blocks(host: str, parts: KVParts, count: int, timeout_s: float) -> OfferedBlocks:
    def send(sock: socket.socket) -> None:
        with contextlib.suppress(OSError), sock:
            for row, part in itertools.product(range(count), parts.values()):
                sock.sendall(part.rows[row].data)

    forms = {key: part._replace(rows=part.rows[:0].copy()) for key, part in parts.items()}
    return OfferedBlocks(forms, tcp.serve_once(host, timeout_s, send))


@contextlib.contextmanager
def reading(
    sock: socket.socket, timeout_s: float, on_bytes: OnBytes = _ignore
) -> Iterator[Callable[[np.ndarray], memoryview]]:
    """Gives a function that fills an array of bytes."""

    def read(array: np.ndarray) -> memoryview:
        rest = array.data
        while len(rest):
            if not (count := _polled(partial(sock.recv_into, rest), timeout_s, on_bytes)):
                raise ConnectionError("its connection was closed")
            on_bytes(count)
            rest = rest[count:]
        return array.data

    sock.settimeout(_POLL_S)
    try:
        with sock:
            yield read
    except OSError as error:
        raise PipelineError(f"the KV stopped arriving: {one_line(error)}") from error


def _polled(wait: Callable[[], _T], timeout_s: float, on_bytes: OnBytes) -> _T:
    """`wait` times out after `_POLL_S`."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with contextlib.suppress(TimeoutError):
            return wait()
        on_bytes(0)
    return wait()
