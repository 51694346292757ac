"""Give another node parts of a model's files, by Ray calls. No port is opened for it."""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property
from typing import NamedTuple

import ray

from cluster.checkpoint import copies
from cluster.checkpoint.copies import PeerError, Wanted
from cluster.checkpoint.files import Files
from cluster.checkpoint.pinning import Report
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import Form, read_header
from cluster.disk.memo import Version
from cluster.errors import ModelError
from cluster.runtime.ray_env.actors import Actor, RayPeer, answer_of
from cluster.runtime.ray_env.calls import failure, on_node
from cluster.runtime.transport.peer import Answer, Call, WorkerError, decoder, encoder

_IN_FLIGHT, _POLL_S, _SILENT_S = 4, 0.5, 2.0
_LEAST_TIMEOUT_S = 60  # Several stages' chunks may share a slow link.

# Each tensor's form and offset.
Header = dict[str, tuple[Form, int]]


class Holdings(NamedTuple):
    """The names of the model's files on one node. Its weights have yet to be checked."""

    small: list[str]
    weights: list[str]


class PrepareFile(Call[str | None]):
    """Check a file of weights, or download it. The answer is why it cannot be given, if so."""

    filename: str


class AskProgress(Call[tuple[str, int, int]]):
    pass


class ReadHeader(Call[Header]):
    filename: str


class ReadChunk(Call[tuple[int, bytes | None]]):
    wanted: Wanted


def holdings(encoded_source: bytes) -> bytes:
    source = decoder(ModelSource).decode(encoded_source)
    return encoder.encode(Holdings(list(source.small_files()), list(source.weight_files())))


def header_of(file: Version) -> Header:
    return {name: (tensor.form, tensor.offset) for name, tensor in read_header(file).items()}


class FileServer(Actor):
    """On the node that has the files. It ends with the load that asked for it."""

    def __init__(self, encoded_source: bytes) -> None:
        super().__init__()
        source = decoder(ModelSource).decode(encoded_source)
        self._source, self._progress = source, ("checking the files", 0, 0)
        self._files = Files(source, lambda *progress: setattr(self, "_progress", progress))
        self._offered = {name: Version(path) for name, path in source.small_files().items()}

    def on_prepare_file(self, call: PrepareFile) -> str | None:
        filename = call.filename
        try:
            is_the_models = self._source.commit or filename in self._source.weight_files()
            if not (is_the_models and (found := self._files.whole(filename))):
                return "it has no such file"
        except ModelError as error:
            return str(error)
        self._offered[filename] = found
        return None

    def on_ask_progress(self, call: AskProgress) -> tuple[str, int, int]:
        return self._progress

    def on_read_header(self, call: ReadHeader) -> Header:
        return header_of(self._file(call.filename))

    def on_read_chunk(self, call: ReadChunk) -> tuple[int, bytes | None]:
        chunk, theirs = call.wanted
        return copies.answer(self._file(chunk.filename), chunk, theirs)

    def _file(self, filename: str) -> Version:
        if filename not in self._offered:
            raise ModelError(f"{filename!r:.200} is not a file of the model")
        return self._offered[filename]


class FilePeer:
    """Another node, as a source of files. Its calls raise `PeerError`."""

    def __init__(self, source: ModelSource, node_id: str, address: str, timeout_s: float) -> None:
        self._source, self._place, self.address = encoder.encode(source), on_node(node_id), address
        self._timeout_s = max(timeout_s, _LEAST_TIMEOUT_S)
        task = ray.remote(holdings).options(num_cpus=0, **self._place).remote(self._source)
        self.survey = answer_of(task, decoder(Holdings))
        self.holdings: Holdings | None = None
        self._has_answered = False

    def take_survey(self) -> None:
        self.holdings = self._get(self.survey)

    def header(self, filename: str) -> Header:
        return self._get(self._server.ask(ReadHeader(filename)))

    def fetch(self, chunks: Iterable[Wanted]) -> Iterator[tuple[int, bytes | None]]:
        asked = deque[Future[tuple[int, bytes | None]]]()
        for wanted in chunks:
            asked.append(self._server.ask(ReadChunk(wanted)))
            if len(asked) == _IN_FLIGHT:
                yield self._get(asked.popleft())
        while asked:
            yield self._get(asked.popleft())

    def prepare(self, filename: str, report: Report) -> str | None:
        """It must come before the first use of a file of weights."""
        answer = self._server.ask(PrepareFile(filename))
        while not wait([answer], _POLL_S).done:
            what, done, total = self._get(self._server.ask(AskProgress()))
            report(f"{what} on {self.address}", done, total)
        return self._get(answer)

    def close(self) -> None:
        if server := vars(self).get("_server"):
            with contextlib.suppress(ray.exceptions.RayError):
                server.kill()

    @cached_property
    def _server(self) -> RayPeer:
        threads = _IN_FLIGHT + 1  # One answers pings.
        return RayPeer.start(FileServer, threads, self._source, **self._place)

    def _get(self, answer: Future[Answer]) -> Answer:
        """It gives up early on a server that has started, and now answers no ping either."""
        deadline = time.monotonic() + self._timeout_s
        while not wait([answer], _POLL_S).done and time.monotonic() < deadline:
            if self._has_answered:
                either: list[Future] = [answer, self._server.ask(AskProgress())]
                if not wait(either, _SILENT_S, FIRST_COMPLETED).done:
                    break
        self._has_answered = answer is not self.survey
        try:
            return answer.result(0)
        except (WorkerError, TimeoutError) as error:
            raise PeerError(failure(error)) from error
