"""KV on a connection, from a worker or mirror to another."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cluster.errors import PipelineError
from cluster.kv_messages import KVData, KVQuery
from cluster.runtime.transport.calls import ReadKV
from cluster.runtime.transport.connection import Connection
from cluster.runtime.transport.links import Connector
from cluster.runtime.transport.messages import KVSource
from cluster.runtime.transport.peer import LinkError, decoder


class Header(NamedTuple):
    """A `KVData` but for its rows, which follow as they are in memory."""

    heads: range
    dtype: str
    shape: tuple[int, ...]
    rows: tuple[int, ...]

    @classmethod
    def of(cls, data: KVData) -> "Header":
        return cls(data.heads, data.dtype, data.shape, data.rows.shape)


def send(connection: Connection, answers: Iterable[KVData]) -> None:
    for data in answers:
        connection.send(Header.of(data), [data.rows.reshape(-1).data])


def fetch(connector: Connector, source: KVSource, queries: Sequence[KVQuery]) -> Iterator[KVData]:
    try:
        request = ReadKV(source.key, list(queries))
        with contextlib.closing(connector.open(source.peer, request)) as connection:
            for _ in queries:
                heads, dtype, shape, size = connection.receive(decoder(Header))
                connection.read_into((rows := np.empty(size, np.uint8)).reshape(-1).data)
                yield KVData(heads, dtype, shape, rows)
    except LinkError as error:
        raise PipelineError(f"the KV stopped arriving: {error}") from error
