"""Get a model's files from a node that has them, and of the weights only the tensors needed.

This node's own files come first, then other nodes', then the Hub, and last another node's download.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import ray

from cluster.checkpoint.copies import Copies, PeerError, Span
from cluster.checkpoint.files import Files
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import Box, Form, Readable, StoredTensor, read_header
from cluster.errors import ModelError
from cluster.runtime.file_server import FilePeer, Holdings
from cluster.runtime.ray_env.compat import HEAD_RESOURCE

_BEFORE_THE_HUB_S = 10  # A node that has died may not be known to have.


@dataclass(eq=False)
class _Remote:
    """A tensor that is copied here before its first read."""

    form: Form
    span: Span
    files: "PeerFiles"

    @cached_property
    def _stored(self) -> StoredTensor:
        return StoredTensor(self.form, *self.files.copied(self.span))

    def read(self, box: Box) -> np.ndarray:
        return self._stored.read(box)


class PeerFiles(Files):
    def __init__(
        self, source: ModelSource, on_progress: Callable[[str, int, int], None], timeout_s: float
    ) -> None:
        super().__init__(source, lambda name, *done: on_progress(f"downloading {name}", *done))
        self._on_progress, self._timeout_s = on_progress, timeout_s
        self._copies, self._origins = Copies(source.copies), dict[str, Path | FilePeer | None]()
        self._failures: dict[FilePeer, str] = {}
        self._hub_failure: ModelError | None = None

    def close(self) -> None:
        for peer in vars(self).get("_peers", ()):
            peer.close()

    def ensure_folder(self) -> None:
        """After this, the source's `folder` works here."""
        while not self.source.local_folder():
            if not (peer := self._having(lambda held: "config.json" in held.small, is_last=True)):
                try:
                    self.source.folder()
                except ModelError as error:
                    raise (self._with_peers_failures(error) or error) from None
                return
            assert peer.holdings
            spans = {name: Span(name, 0, size) for name, size in peer.holdings.small.items()}
            self._on_progress(f"copying the config from {peer.address}", 0, 0)
            with self._noting_failure(peer):
                paths = {
                    n: self._copies.copy(s, peer.fetch, lambda _: None) for n, s in spans.items()
                }
                self._copies.keep_small_files(self.source.copies / "small", paths)

    def whole(self, filename: str) -> Path | None:
        if not isinstance(origin := self._origin(filename), FilePeer):
            return origin
        assert origin.holdings
        self._copy_all([span := Span(filename, 0, origin.holdings.weights[filename])])
        return self.copied(span)[0]

    def header(self, filename: str) -> dict[str, Readable] | None:
        while isinstance(origin := self._origin(filename), FilePeer):
            with self._noting_failure(origin):
                return {n: self.tensor(filename, *at) for n, at in origin.header(filename).items()}
        return dict(read_header(origin)) if origin else None

    def tensor(self, filename: str, form: Form, offset: int) -> Readable:
        if isinstance(path := self._origins.get(filename) or self.source.local(filename), Path):
            return StoredTensor(form, path, offset)
        return _Remote(form, Span(filename, offset, form.nbytes), self)

    def prefetch(self, tensors: Iterable[Readable]) -> None:
        self._copy_all(sorted({tensor.span for tensor in tensors if isinstance(tensor, _Remote)}))

    def copied(
        self, span: Span, on_progress: Callable[[FilePeer, int], None] = lambda *_: None
    ) -> tuple[Path, int]:
        """A file on this node that has those bytes, and their offset in it."""
        while not (path := self._copies.path(span)).exists():
            if not (origin := self._origin(span.filename)):
                raise ModelError(f"no node has {span.filename} of {self.source.name}")
            if isinstance(origin, Path):
                return origin, span.offset
            with self._noting_failure(origin):
                self._copies.copy(span, origin.fetch, partial(on_progress, origin))
        return path, 0

    def _copy_all(self, spans: list[Span]) -> None:
        missing = [span for span in spans if not self._copies.path(span).exists()]
        if not (missing := [s for s in missing if isinstance(self._origin(s.filename), FilePeer)]):
            return
        self._copies.make_room(missing)
        done, total = 0, sum(span.nbytes for span in missing)

        def report(peer: FilePeer, more: int) -> None:
            self._on_progress(f"copying weights from {peer.address}", done + more, total)

        for span in missing:
            self.copied(span, report)
            done += span.nbytes

    def _origin(self, filename: str) -> Path | FilePeer | None:
        """None if the model has no such file."""
        if filename not in self._origins or self._origins[filename] in self._failures:
            self._origins[filename] = self._find(filename)
        return self._origins[filename]

    def _find(self, filename: str) -> Path | FilePeer | None:
        def has_it(held: Holdings) -> bool:
            return filename in held.weights

        is_last = not self.source.commit or bool(self._hub_failure)
        if found := self.source.local(filename) or self._having(has_it, is_last):
            return found
        if not is_last:
            try:
                return super().whole(filename)
            except ModelError as error:
                self._hub_failure = error
                return self._find(filename)
        for peer in self._usable() if self.source.commit else ():
            with self._noting_failure(peer):
                what = f"downloading {filename} on {peer.address}"
                peer.download(filename, partial(self._on_progress, what))
                return peer if peer.holdings and has_it(peer.holdings) else None
        own = self._hub_failure or f"this node has no {filename} of {self.source.name}"
        if failure := self._with_peers_failures(own) or self._hub_failure:
            raise failure
        return None

    def _with_peers_failures(self, own: object) -> ModelError | None:
        """This node's own reason with the others', if any of them failed."""
        silent = [
            f"node {peer.address} does not answer" for peer in self._usable() if not peer.holdings
        ]
        if others := [*self._failures.values(), *silent]:
            return ModelError(f"{own}, and no other could give it: {'; '.join(others[:3])}")
        return None

    @cached_property
    def _peers(self) -> list[FilePeer]:
        """The head comes first, since it cannot be lost."""
        here = ray.get_runtime_context().get_node_id()
        nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
        nodes.sort(key=lambda node: HEAD_RESOURCE not in node["Resources"])
        return [
            FilePeer(self.source, node["NodeID"], node["NodeManagerAddress"], self._timeout_s)
            for node in nodes
        ]

    def _usable(self) -> list[FilePeer]:
        return [peer for peer in self._peers if peer not in self._failures]

    def _having(self, test: Callable[[Holdings], bool], is_last: bool) -> FilePeer | None:
        """The first node to say that it has something. `is_last` if nothing else could give it."""
        waited_s = self._timeout_s if is_last else _BEFORE_THE_HUB_S
        while True:
            peers = self._usable()
            if found := next((p for p in peers if p.holdings and test(p.holdings)), None):
                return found
            pending = {peer.survey: peer for peer in peers if not peer.holdings}
            left_s = max(0, self._asked_at + waited_s - time.monotonic())
            if not pending or not (done := ray.wait(list(pending), timeout=left_s)[0]):
                return None
            with self._noting_failure(peer := pending[done[0]]):
                peer.take_survey()

    @cached_property
    def _asked_at(self) -> float:
        return time.monotonic()

    @contextlib.contextmanager
    def _noting_failure(self, peer: FilePeer) -> Iterator[None]:
        try:
            yield
        except PeerError as error:
            self._failures[peer] = f"node {peer.address}: {error}"
