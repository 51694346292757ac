"""KV on a connection, from one store to another."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cluster.errors import PipelineError
from cluster.kv_messages import KVData, KVForm, KVQuery
from cluster.runtime.transport.calls import ReadKV
from cluster.runtime.transport.connection import Connection
from cluster.runtime.transport.links import Connector
from cluster.runtime.transport.messages import KVSource
from cluster.runtime.transport.peer import LinkError, decoder


def send(connection: Connection, answers: Iterable[Sequence[KVData]]) -> None:
    for parts in answers:
        header = [(form, rows.shape) for form, rows in parts]
        connection.send(header, (data.rows.reshape(-1).data for data in parts))


def fetch(connector: Connector, source: KVSource, queries: list[KVQuery]) -> Iterator[list[KVData]]:
    """What the store's `get` returns for each query."""
    try:
        request = ReadKV(source.key, queries)
        with contextlib.closing(connector.open(source.peer, request)) as connection:
            for _ in queries:
                header = connection.receive(decoder(list[tuple[KVForm, tuple[int, int]]]))
                parts = [KVData(form, np.empty(shape, np.uint8)) for form, shape in header]
                for data in parts:
                    connection.read_into(data.rows.reshape(-1).data)
                yield parts
    except LinkError as error:
        raise PipelineError(f"the KV stopped arriving: {error}") from error
