"""Give another node parts of a model's files, by Ray calls. No port is opened for it."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import ray

from cluster.checkpoint import copies
from cluster.checkpoint.copies import PeerError, Span, Wanted
from cluster.checkpoint.files import Files
from cluster.checkpoint.pinning import Report
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import Form, read_header
from cluster.disk.memo import Version
from cluster.errors import ModelError
from cluster.runtime.ray_env.calls import failure, get_unless_silent, on_node

_IN_FLIGHT, _POLL_S = 4, 0.5
_LEAST_TIMEOUT_S = 60  # Several stages' chunks may share a slow link.

# Each tensor's form and offset.
Header = dict[str, tuple[Form, int]]


class Holdings(NamedTuple):
    """The names of the model's files on one node. Its weights have yet to be checked."""

    small: list[str]
    weights: list[str]


def holdings(source: ModelSource) -> Holdings:
    return Holdings(list(source.small_files()), list(source.weight_files()))


def header_of(file: Version) -> Header:
    return {name: (tensor.form, tensor.offset) for name, tensor in read_header(file).items()}


class FileServer:
    """An actor on the node that has the files. It ends with the load that asked for it."""

    def __init__(self, source: ModelSource) -> None:
        self._source, self._progress = source, ("checking the files", 0, 0)
        self._files = Files(source, lambda *progress: setattr(self, "_progress", progress))
        self._offered = {name: Version(path) for name, path in source.small_files().items()}

    def prepare(self, filename: str) -> str | None:
        """Check a file of weights, or download it. Returns why it cannot be given, if so."""
        try:
            is_the_models = self._source.commit or filename in self._source.weight_files()
            if not (is_the_models and (found := self._files.whole(filename))):
                return "it has no such file"
        except ModelError as error:
            return str(error)
        self._offered[filename] = found
        return None

    def progress(self) -> tuple[str, int, int]:
        return self._progress

    def header(self, filename: str) -> Header:
        return header_of(self._file(filename))

    def read(self, chunk: Span, theirs: int | None) -> tuple[int, bytes | None]:
        return copies.answer(self._file(chunk.filename), chunk, theirs)

    def _file(self, filename: str) -> Version:
        if filename not in self._offered:
            raise ModelError(f"{filename!r:.200} is not a file of the model")
        return self._offered[filename]


class FilePeer:
    """Another node, as a source of files. Its calls raise `PeerError`."""

    def __init__(self, source: ModelSource, node_id: str, address: str, timeout_s: float) -> None:
        self._source, self._place, self.address = source, on_node(node_id), address
        self._timeout_s, self._actor = max(timeout_s, _LEAST_TIMEOUT_S), None
        self.survey = ray.remote(holdings).options(num_cpus=0, **self._place).remote(source)
        self.holdings: Holdings | None = None
        self._has_answered = False

    def take_survey(self) -> None:
        self.holdings = self._get(self.survey)

    def header(self, filename: str) -> Header:
        return self._get(self._server.header.remote(filename))

    def fetch(self, chunks: Iterable[Wanted]) -> Iterator[tuple[int, bytes | None]]:
        calls = deque[Any]()
        for wanted in chunks:
            calls.append(self._server.read.remote(*wanted))
            if len(calls) == _IN_FLIGHT:
                yield self._get(calls.popleft())
        while calls:
            yield self._get(calls.popleft())

    def prepare(self, filename: str, report: Report) -> str | None:
        """It must come before the first use of a file of weights."""
        call = self._server.prepare.remote(filename)
        while not ray.wait([call], timeout=_POLL_S)[0]:
            what, done, total = self._get(self._server.progress.remote())
            report(f"{what} on {self.address}", done, total)
        return self._get(call)

    def close(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.cancel(self.survey)
            if self._actor:
                ray.kill(self._actor)

    @property
    def _server(self) -> Any:
        if not self._actor:
            threads = _IN_FLIGHT + 1  # One answers pings.
            options = {"num_cpus": 0, "max_concurrency": threads, "enable_task_events": False}
            self._actor = (
                ray.remote(FileServer).options(**options, **self._place).remote(self._source)
            )
        return self._actor

    def _get(self, call: Any) -> Any:
        try:
            if self._has_answered:  # Until then, the actor may still be starting.
                return get_unless_silent(call, self._server.progress.remote, self._timeout_s)
            answer = ray.get(call, timeout=self._timeout_s)
            self._has_answered = call is not self.survey
            return answer
        except ray.exceptions.RayError as error:
            raise PeerError(failure(error)) from error
