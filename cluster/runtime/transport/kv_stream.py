"""KV from a worker or mirror to another: by TCP if it can be, since Ray copies it many times."""

import contextlib
import itertools
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import ray

from cluster.errors import PipelineError, one_line
from cluster.kv_messages import KVData, KVParts, KVQuery
from cluster.runtime.transport import tcp
from cluster.runtime.transport.messages import KVSource, OfferedBlocks

_CALLS_AHEAD = 3


class _Header(msgspec.Struct, array_like=True):
    """A `KVData` but for its rows, which follow as they are in memory."""

    heads: tuple[int, int]
    dtype: str
    shape: tuple[int, ...]
    rows: tuple[int, int]


def offer(
    host: str, read: Callable[[KVQuery], KVData], queries: Sequence[KVQuery], timeout_s: float
) -> tcp.Endpoint:
    """Whoever connects within `timeout_s` is sent the answers in order."""

    def send(sock: socket.socket) -> None:
        with contextlib.suppress(OSError), sock:
            try:
                for heads, dtype, shape, rows in map(read, queries):
                    header = _Header((heads.start, heads.stop), dtype, shape, rows.shape)
                    sock.sendall(tcp.framed(msgspec.msgpack.encode(header)))
                    sock.sendall(rows.reshape(-1).data)
            except Exception as error:
                sock.sendall(tcp.framed(msgspec.msgpack.encode(one_line(error))))

    return tcp.serve_once(host, timeout_s, send)


class Fetcher:
    def __init__(self, timeout_s: float, may_use_tcp: bool) -> None:
        self._timeout_s, self._may_use_tcp = timeout_s, may_use_tcp

    def answers(self, source: KVSource, queries: Sequence[KVQuery]) -> Iterator[KVData]:
        timeout_s = self._timeout_s
        if self._may_use_tcp:
            offered = source.peer.offer_kv(source.key, queries, timeout_s)
            if sock := tcp.connect(ray.get(offered, timeout=timeout_s), timeout_s):
                return receive(sock, len(queries), timeout_s)
            self._may_use_tcp = False  # Behind a firewall, each try takes seconds.
        return _by_ray(source, queries, timeout_s)


def receive(sock: socket.socket, count: int, timeout_s: float) -> Iterator[KVData]:
    with reading(sock, timeout_s) as read:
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
def reading(sock: socket.socket, timeout_s: float) -> Iterator[Callable[[np.ndarray], memoryview]]:
    """Gives a function that fills an array of bytes."""

    def read(array: np.ndarray) -> memoryview:
        if stream.readinto(array.data) < array.size:
            raise ConnectionError("its connection was closed")
        return array.data

    sock.settimeout(timeout_s)
    try:
        with sock, sock.makefile("rb") as stream:
            yield read
    except OSError as error:
        raise PipelineError(f"the KV stopped arriving: {one_line(error)}") from error


def _by_ray(source: KVSource, queries: Sequence[KVQuery], timeout_s: float) -> Iterator[KVData]:
    asked = deque[Any]()
    for query in queries:
        # Ray brings an answer from another node only once something waits for it.
        asked.append(source.peer.read_kv(source.key, query).future())
        if len(asked) > _CALLS_AHEAD:
            yield asked.popleft().result(timeout_s)
    while asked:
        yield asked.popleft().result(timeout_s)
