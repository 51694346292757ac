"""The engine's connections to a chain: one to each stage."""

import msgspec

from cluster.messages import Batch, BatchResult
from cluster.runtime.threads import in_thread
from cluster.runtime.transport import messages
from cluster.runtime.transport.calls import OpenLink
from cluster.runtime.transport.connection import Connection
from cluster.runtime.transport.links import Connector
from cluster.runtime.transport.messages import ENGINE, CancelMessage, SessionSpec
from cluster.runtime.transport.peer import LinkError, Peer, decoder

_RESULT = decoder(BatchResult)


class EngineChannel:
    """A worker reports a connection that breaks, so nothing that is sent here can fail."""

    def __init__(self) -> None:
        self._connections: list[Connection] = []

    async def connect(self, worker: Peer, spec: SessionSpec) -> None:
        request = OpenLink(spec.epoch, ENGINE)
        connection = await in_thread(Connector(spec.link, spec.timeout_s).open, worker, request)
        self._connections.append(connection)
        if 0 in spec.positions:
            self._first = connection
        if spec.range_count - 1 in spec.positions:
            self._last = connection

    def send(self, batch: Batch) -> None:
        message, edits = messages.split_edits(batch)
        self._first.post(message)
        if edits:
            self._last.post(edits)

    def cancel(self, batch_ids: list[int]) -> None:
        for connection in self._connections:
            connection.post(CancelMessage(batch_ids))

    async def results(self) -> list[BatchResult]:
        try:
            return [await self._last.next_message(_RESULT)]
        except (LinkError, msgspec.DecodeError) as error:
            raise LinkError(f"its link to {ENGINE} is cut") from error

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
