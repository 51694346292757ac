"""The other nodes, as sources of a model's files."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property
from typing import NamedTuple

import ray

from cluster.checkpoint.copies import Header, PeerError, Span, Wanted
from cluster.checkpoint.pinning import Report
from cluster.checkpoint.source import ModelSource
from cluster.disk.memo import Content
from cluster.runtime import file_server
from cluster.runtime.file_server import AskProgress, FileServer, Holdings
from cluster.runtime.ray_env.actors import RayPeer, answer_of
from cluster.runtime.ray_env.calls import failure, on_node
from cluster.runtime.ray_env.compat import HEAD_RESOURCE
from cluster.runtime.transport.connection import Connection, ignore, wait_for
from cluster.runtime.transport.links import Connector
from cluster.runtime.transport.peer import Answer, Call, Peer, WorkerError, decoder, encoder

_IN_FLIGHT, _SERVER_THREADS = 4, 4
_POLL_S, _SILENT_S = 0.5, 2.0
_LEAST_TIMEOUT_S = 60  # Several stages' chunks may share a slow link.
_BACKGROUND_TIMEOUT_S = 600  # On a busy node, its thread is the last to run.
_BEFORE_THE_HUB_S = 10  # A node that has died may not be known to have.


class NoCopyError(PeerError):
    """Its copy has been damaged or deleted. Its others may be sound."""


class Manner(NamedTuple):
    """How to copy."""

    timeout_s: float
    link: str = "auto"
    is_background: bool = False  # One small chunk at a time, and nothing from the Hub.
    on_wait: Callable[[], None] = ignore  # Called often. It may raise, to end the copy.


class FilePeer:
    """One node. Its calls raise `PeerError`."""

    def __init__(self, source: ModelSource, node_id: str, address: str, manner: Manner) -> None:
        self._source, self._node_id, self.address = encoder.encode(source), node_id, address
        least_s = _BACKGROUND_TIMEOUT_S if manner.is_background else _LEAST_TIMEOUT_S
        self._manner, self._timeout_s = manner, max(manner.timeout_s, least_s)
        self._connector = Connector(manner.link, self._timeout_s, self._on_bytes)
        self._connection: Connection | None = None
        self._has_answered = False
        self._ping: tuple[Future[tuple[str, int, int]], float] | None = None
        self.holdings: Holdings | None = None

    @cached_property
    def survey(self) -> Future[Holdings]:
        task = ray.remote(file_server.holdings).options(num_cpus=0, **on_node(self._node_id))
        return answer_of(task.remote(self._source), decoder(Holdings))

    def take_survey(self) -> None:
        self.holdings = self._get(self.survey)

    def small_files(self) -> dict[str, bytes]:
        return self._get(self._server.ask(file_server.ReadSmallFiles()))

    def header(self, filename: str) -> Header:
        if (header := self._get(self._server.ask(file_server.ReadHeader(filename)))) is None:
            raise NoCopyError(f"it has no header of {filename}")
        return header

    def prepare(self, filename: str, report: Report) -> str | None:
        """It must come before the first use of a whole file of weights."""
        return self._follow(file_server.PrepareFile(filename), report)

    def describe_gguf(self, report: Report) -> dict[str, Content]:
        return self._follow(file_server.DescribeGguf(), report)

    def fetch(self, span: Span, chunks: Iterable[Wanted]) -> Iterator[tuple[int, bytearray | None]]:
        is_background, unanswered = self._manner.is_background, 0
        connection, self._connection = self._connection, None
        try:
            request = file_server.ReadChunks(is_background)
            connection = connection or self._connector.open(self._server, request)
            self._has_answered = True
            for wanted in chunks:
                connection.send((span, wanted))
                if (unanswered := unanswered + 1) == (1 if is_background else _IN_FLIGHT):
                    yield _next_chunk(connection)
                    unanswered -= 1
            yield from (_next_chunk(connection) for _ in range(unanswered))
            connection, self._connection = None, connection
        except WorkerError as error:
            raise PeerError(failure(error)) from error
        finally:
            if connection:  # Its next answers would be taken for another tensor's.
                connection.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        if server := vars(self).get("_server"):
            with contextlib.suppress(ray.exceptions.RayError):
                server.kill()

    @cached_property
    def _server(self) -> Peer:
        return RayPeer.start(FileServer, _SERVER_THREADS, self._source, **on_node(self._node_id))

    def _follow(self, call: Call[Answer], report: Report) -> Answer:
        """It may take any time."""
        answer = self._server.ask(call)
        while not wait([answer], _POLL_S).done:
            what, done, total = self._get(self._server.ask(AskProgress()))
            report(f"{what} on {self.address}", done, total)
        return self._get(answer)

    def _get(self, answer: Future[Answer]) -> Answer:
        try:
            wait_for(lambda wait_s: wait([answer], wait_s).done, self._timeout_s, self._on_bytes)
            self._has_answered, self._ping = answer is not self.survey, None
            return answer.result()
        except WorkerError as error:
            raise PeerError(failure(error)) from error

    def _on_bytes(self, count: int) -> None:
        """It gives up early on a server that has started, and now answers no ping either."""
        self._manner.on_wait()
        if count or not self._has_answered or self._manner.is_background:
            self._ping = None
        elif not self._ping or self._ping[0].done():
            self._ping = self._server.ask(AskProgress()), time.monotonic()
        elif time.monotonic() - self._ping[1] > _SILENT_S:
            raise PeerError("it did not answer in time")


def _next_chunk(connection: Connection) -> tuple[int, bytearray | None]:
    if not (answer := connection.receive(decoder(tuple[int, int] | None))):
        raise NoCopyError("it has no sound copy")
    crc32, size = answer
    connection.read_into(memoryview(data := bytearray(size)))
    return crc32, data or None


class FilePeers:
    """All of them. None is asked anything until something is needed."""

    def __init__(self, source: ModelSource, manner: Manner) -> None:
        self._source, self._manner = source, manner
        self.failures: dict[FilePeer, str] = {}

    @property
    def usable(self) -> list[FilePeer]:
        return [peer for peer in self.all if peer not in self.failures]

    @cached_property
    def all(self) -> list[FilePeer]:
        """The head comes first, since it is the likeliest to have whole files."""
        if not ray.is_initialized():  # The next call would start a Ray.
            return []
        here = ray.get_runtime_context().get_node_id()
        nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
        nodes.sort(key=lambda node: HEAD_RESOURCE not in node["Resources"])
        return [
            FilePeer(self._source, node["NodeID"], node["NodeManagerAddress"], self._manner)
            for node in nodes
        ]

    def having(
        self, test: Callable[[FilePeer, Holdings], bool], is_last: bool = True
    ) -> FilePeer | None:
        """The first node to say that it has something. `is_last` if nothing else could give it."""
        waited_s = self._manner.timeout_s if is_last else _BEFORE_THE_HUB_S
        while True:
            self._manner.on_wait()
            peers = self.usable
            if found := next((p for p in peers if p.holdings and test(p, p.holdings)), None):
                return found
            pending = {peer.survey: peer for peer in peers if not peer.holdings}
            left_s = max(0, self._asked_at + waited_s - time.monotonic())
            done = wait(pending, min(left_s, _POLL_S), FIRST_COMPLETED).done
            if not pending or not (done or left_s):
                return None
            for peer in map(pending.__getitem__, done):
                with self.noting_failure(peer):
                    peer.take_survey()

    @contextlib.contextmanager
    def noting_failure(self, peer: FilePeer) -> Iterator[None]:
        try:
            yield
        except PeerError as error:
            self.failures[peer] = f"node {peer.address}: {error}"

    def close(self) -> None:
        for peer in vars(self).get("all", ()):
            peer.close()

    @cached_property
    def _asked_at(self) -> float:
        return time.monotonic()
