"""How messages reach one rank and leave it: by TCP where it can connect, else by Ray call."""

import contextlib
import queue
import socket
import threading
from collections.abc import Callable
from functools import partial

from cluster.errors import PipelineError
from cluster.messages import BatchResult
from cluster.runtime.transport import messages, tcp
from cluster.runtime.transport.messages import BatchMessage, EditsMessage, Hop, SessionSpec
from cluster.runtime.transport.ordering import Mailbox


class WorkerChannel:
    def __init__(
        self, spec: SessionSpec, halted: threading.Event, on_error: Callable[[BaseException], None]
    ) -> None:
        self._spec, self._halted, self._on_error = spec, halted, on_error
        self._sockets: list[tcp.Listener | tcp.Connection] = []
        self._senders: dict[int, Callable[[bytes], None]] = {}  # By the position that they feed.
        self._to_engine: tcp.Connection | None = None
        self._results: queue.SimpleQueue[BatchResult | None] = queue.SimpleQueue()
        self.edits = Mailbox[EditsMessage]()

    def listen(self, host: str, on_batch: Callable[[int, bytes], None]) -> dict[int, tcp.Endpoint]:
        """Returns endpoints by position: one for each range that another process feeds.

        The last range has one more, at `range_count`. There results go out and edits come in.
        """

        def accept_batches(position: int, sock: socket.socket) -> None:
            sender = "the previous stage" if position else "the engine"
            self._connection(sock, sender).listen(partial(on_batch, position))

        def accept_engine(sock: socket.socket) -> None:
            self._to_engine = self._connection(sock, "the engine")
            self._to_engine.listen(self.receive_edits)

        ranges, end, endpoints = self._spec.ranges, self._spec.range_count, {}
        wanted: dict[int, Callable[[socket.socket], None]] = {
            at: partial(accept_batches, at) for at in ranges if at - 1 not in ranges
        }
        if end - 1 in ranges:
            wanted[end] = accept_engine
        for position, on_accept in wanted.items():
            with contextlib.suppress(OSError):  # Behind NAT, the node's address cannot be bound.
                self._track(listener := tcp.Listener(host, self._spec.timeout_s, on_accept))
                endpoints[position] = listener.endpoint
        return endpoints

    def connect(self, hop: Hop) -> bool:
        """Prepare to send to the next range. Returns whether that will be by TCP."""
        if sock := tcp.connect(hop.endpoint, self._spec.timeout_s):
            send = self._connection(sock, "the next stage").send
        else:
            send = partial(hop.receiver.send_batch, self._spec.epoch, hop.position)
        self._senders[hop.position] = send
        return sock is not None

    def receive_edits(self, encoded: bytes) -> None:
        message = messages.decode_edits(encoded)
        self.edits.put(message.number, message)

    def send_batch(self, position: int, message: BatchMessage) -> None:
        self._senders[position](messages.encode(message))

    def send_result(self, result: BatchResult) -> None:
        if self._to_engine:
            self._to_engine.send(messages.encode([result]))
        else:
            self._results.put(result)

    def results(self) -> bytes:
        """Waits for the next results. The engine calls this when it has no TCP connection."""
        results = [] if self._halted.is_set() else [self._results.get()]
        while not self._results.empty():
            results.append(self._results.get())
        return messages.encode(list(filter(None, results)))

    def close(self) -> None:
        self._results.put(None)
        self.edits.close()
        for sock in list(self._sockets):
            sock.close()

    def _connection(self, sock: socket.socket, far_end: str) -> tcp.Connection:
        cut = PipelineError(f"its link to {far_end} is cut")
        self._track(connection := tcp.Connection(sock, partial(self._on_error, cut)))
        return connection

    def _track(self, sock: tcp.Listener | tcp.Connection) -> None:
        self._sockets.append(sock)
        if self._halted.is_set():
            sock.close()
