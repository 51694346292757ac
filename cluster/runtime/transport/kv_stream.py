"""KV from a worker or mirror to another: by TCP if it can be, since Ray copies it many times."""

import contextlib
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import ray

from cluster.errors import PipelineError, one_line
from cluster.kv_messages import KVData, KVQuery
from cluster.runtime.transport import tcp
from cluster.runtime.transport.messages import KVSource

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
    sock.settimeout(timeout_s)
    try:
        with sock, sock.makefile("rb") as stream:
            for _ in range(count):
                [size] = tcp.HEADER.unpack(_read(stream, tcp.HEADER.size))
                header = msgspec.msgpack.decode(_read(stream, size), type=_Header | str)
                if isinstance(header, str):
                    raise PipelineError(header)
                rows = _read(stream, header.rows[0] * header.rows[1])
                rows_2d = np.asarray(rows).reshape(header.rows)
                yield KVData(range(*header.heads), header.dtype, header.shape, rows_2d)
    except OSError as error:
        raise PipelineError(f"the KV stopped arriving: {one_line(error)}") from error


def _read(stream: Any, size: int) -> memoryview:
    buffer = np.empty(size, np.uint8).data
    if stream.readinto(buffer) < size:
        raise ConnectionError("its connection was closed")
    return buffer


def _by_ray(source: KVSource, queries: Sequence[KVQuery], timeout_s: float) -> Iterator[KVData]:
    asked = deque[Any]()
    for query in queries:
        # Ray brings an answer from another node only once something waits for it.
        asked.append(source.peer.read_kv(source.key, query).future())
        if len(asked) > _CALLS_AHEAD:
            yield asked.popleft().result(timeout_s)
    while asked:
        yield asked.popleft().result(timeout_s)
