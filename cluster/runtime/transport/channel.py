"""How parcels reach one rank and leave it: by wire where there is one, else by Ray call."""

import contextlib
import pickle
import queue
import socket
import threading
from collections.abc import Callable
from functools import partial

import ray

from cluster.errors import PipelineError
from cluster.messages import BatchResult
from cluster.runtime.transport import tcp
from cluster.runtime.transport.messages import BatchMessage, Hop, SessionSpec


class WorkerChannel:
    def __init__(
        self, job: SessionSpec, halted: threading.Event, on_error: Callable[[BaseException], None]
    ) -> None:
        self._job, self._halted, self._on_error = job, halted, on_error
        self._held: list[tcp.Listener | tcp.Connection] = []
        self._ways: dict[int, Callable[[bytes], object]] = {}  # By the position that each leads to.
        self._way_out: tcp.Connection | None = None
        self._results: queue.SimpleQueue[BatchResult | None] = queue.SimpleQueue()

    def open_doors(
        self, end: int, on_parcel: Callable[[int, BatchMessage], None]
    ) -> dict[int, tcp.Address]:
        """One before each range that others feed, and one at position `end` for the results."""

        def way_in(position: int, line: socket.socket) -> None:
            wire = self._wire(line, "the previous stage" if position else "the engine")
            wire.listen(lambda packed: on_parcel(position, pickle.loads(packed)))

        def way_out(line: socket.socket) -> None:
            self._way_out = self._wire(line, "the engine")

        ranges, addresses = self._job.ranges, {}
        wanted: dict[int, Callable[[socket.socket], None]] = {
            position: partial(way_in, position) for position in ranges if position - 1 not in ranges
        }
        for position, on_caller in (wanted | ({end: way_out} if end - 1 in ranges else {})).items():
            with contextlib.suppress(OSError):  # Behind address translation.
                host, timeout_s = ray.util.get_node_ip_address(), self._job.settings.stage_timeout
                self._hold(door := tcp.Listener(host, timeout_s, on_caller))
                addresses[position] = door.address
        return addresses

    def connect(self, hop: Hop) -> bool:
        """Find the way to the next range. True if it is a wire."""
        if line := tcp.connect(hop.door, self._job.settings.stage_timeout):
            self._ways[hop.position] = self._wire(line, "the next stage").send
        else:
            self._ways[hop.position] = partial(
                hop.receiver.receive.remote, self._job.epoch, hop.position
            )
        return line is not None

    def forward(self, position: int, message: BatchMessage) -> None:
        self._ways[position](message.packed())

    def finish(self, result: BatchResult) -> None:
        if self._way_out:
            self._way_out.send(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
        else:
            self._results.put(result)

    def results(self) -> bytes:
        """Waits for the next finished batches, if they have no wire to leave by."""
        results = [] if self._halted.is_set() else [self._results.get()]
        while not self._results.empty():
            results.append(self._results.get())
        return pickle.dumps(list(filter(None, results)), pickle.HIGHEST_PROTOCOL)

    def close(self) -> None:
        self._results.put(None)
        for held in list(self._held):
            held.close()

    def _wire(self, line: socket.socket, far_end: str) -> tcp.Connection:
        cut = PipelineError(f"its link to {far_end} is cut")
        self._hold(wire := tcp.Connection(line, partial(self._on_error, cut)))
        return wire

    def _hold(self, held: tcp.Listener | tcp.Connection) -> None:
        self._held.append(held)
        if self._halted.is_set():
            held.close()
