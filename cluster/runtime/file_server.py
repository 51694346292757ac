"""Give another node parts of a model's files, by Ray calls. No port is opened for it."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ray

from cluster.checkpoint import copies
from cluster.checkpoint.copies import PeerError, Span, Wanted
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import Form, read_header
from cluster.errors import ModelError
from cluster.runtime.ray_env.calls import failure, on_node

_IN_FLIGHT, _POLL_S = 4, 0.5
_LEAST_TIMEOUT_S = 60  # Several stages' chunks may share a slow link.


class Holdings(NamedTuple):
    """The sizes of the model's files on one node, by name."""

    small: dict[str, int]
    weights: dict[str, int]


def holdings(source: ModelSource) -> Holdings:
    kinds = source.small_files(), source.weight_files()
    return Holdings(*({name: p.stat().st_size for name, p in kind.items()} for kind in kinds))


class FileServer:
    """An actor on the node that has the files. It ends with the load that asked for it."""

    def __init__(self, source: ModelSource) -> None:
        self._source, self._progress = source, (0, 0)
        self._paths = source.small_files() | source.weight_files()

    def header(self, filename: str) -> dict[str, tuple[Form, int]]:
        found = read_header(self._path(filename))
        return {name: (tensor.form, tensor.offset) for name, tensor in found.items()}

    def read(self, chunk: Span, theirs: int | None) -> tuple[int, bytes | None]:
        return copies.answer(self._path(chunk.filename), chunk, theirs)

    def download(self, filename: str) -> Holdings:
        """For a node that cannot reach the Hub."""
        self._source.fetch(filename, lambda *done: setattr(self, "_progress", done))
        self._paths |= self._source.weight_files()
        return holdings(self._source)

    def progress(self) -> tuple[int, int]:
        return self._progress

    def _path(self, filename: str) -> Path:
        if filename not in self._paths:
            raise ModelError(f"{filename!r:.200} is not a file of the model")
        return self._paths[filename]


class FilePeer:
    """Another node, as a source of files. Its calls raise `PeerError`."""

    def __init__(self, source: ModelSource, node_id: str, address: str, timeout_s: float) -> None:
        self._source, self._place, self.address = source, on_node(node_id), address
        self._timeout_s, self._actor = max(timeout_s, _LEAST_TIMEOUT_S), None
        self.survey = ray.remote(holdings).options(num_cpus=0, **self._place).remote(source)
        self.holdings: Holdings | None = None

    def take_survey(self) -> None:
        self.holdings = self._get(self.survey)

    def header(self, filename: str) -> dict[str, tuple[Form, int]]:
        return self._get(self._server.header.remote(filename))

    def fetch(self, chunks: Iterable[Wanted]) -> Iterator[tuple[int, bytes | None]]:
        calls = deque[Any]()
        for wanted in chunks:
            calls.append(self._server.read.remote(*wanted))
            if len(calls) == _IN_FLIGHT:
                yield self._get(calls.popleft())
        while calls:
            yield self._get(calls.popleft())

    def download(self, filename: str, on_progress: Callable[[int, int], None]) -> None:
        call = self._server.download.remote(filename)
        while not ray.wait([call], timeout=_POLL_S)[0]:
            on_progress(*self._get(self._server.progress.remote()))
        self.holdings = self._get(call)

    def close(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.cancel(self.survey)
            if self._actor:
                ray.kill(self._actor)

    @property
    def _server(self) -> Any:
        if not self._actor:
            options = {"num_cpus": 0, "max_concurrency": _IN_FLIGHT, "enable_task_events": False}
            self._actor = (
                ray.remote(FileServer).options(**options, **self._place).remote(self._source)
            )
        return self._actor

    def _get(self, call: Any) -> Any:
        try:
            return ray.get(call, timeout=self._timeout_s)
        except ray.exceptions.RayError as error:
            raise PeerError(failure(error)) from error
