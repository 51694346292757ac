"""Get a model's files from a node that has them, and of the weights only the tensors needed.

This node's own files come first, then other nodes', then the Hub, and last another node's download.
A file counts only if it holds what was pinned, so a chain never mixes two models.
"""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import msgspec
import numpy as np
import ray

from cluster.checkpoint import copies, own_folders, pinning
from cluster.checkpoint.copies import Copies, PeerError, Span
from cluster.checkpoint.files import Files
from cluster.checkpoint.pinning import Report
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import Box, Form, Readable, StoredTensor
from cluster.disk import caches, digests
from cluster.disk.memo import Version
from cluster.errors import ModelError
from cluster.runtime.file_server import FilePeer, Header, Holdings, header_of
from cluster.runtime.ray_env.compat import HEAD_RESOURCE

_BEFORE_THE_HUB_S = 10  # A node that has died may not be known to have.
_KEPT_HEADERS = 2048
_REMEDY = "Put the files back, or restart to serve the new ones"


@dataclass(eq=False)
class _Lazy:
    """A tensor that is looked for only at its first read, since the stage may hold it already."""

    form: Form
    span: Span
    files: "PeerFiles"

    def read(self, box: Box) -> np.ndarray:
        with self.files.lock:
            stored = StoredTensor(self.form, *self.files.located(self.span))
        return stored.read(box)


@contextlib.contextmanager
def loading(source: ModelSource, report: Report, timeout_s: float) -> Iterator["PeerFiles"]:
    """The files for one load. Within it, the source's `folder` works on this node."""
    with contextlib.closing(PeerFiles(source, report, timeout_s)) as files:
        folder = files.ensure_folder()
        yield files
    if changed := source.changed_in(folder):
        raise ModelError(f"{folder / changed[0]} was changed while it was being read")


class PeerFiles(Files):
    def __init__(self, source: ModelSource, report: Report, timeout_s: float) -> None:
        super().__init__(pinning.pinned(source, report), report)
        self._identity, self._timeout_s = pinning.identity_of(self.source), timeout_s
        self._copies = Copies(caches.folder("copies") / self._identity.weights_digest)
        self._origins: dict[str, Version | FilePeer | None] = {}
        self._located: dict[Span, tuple[Version, int]] = {}
        self._failures: dict[FilePeer, str] = {}
        self._refusals: dict[tuple[FilePeer, str], str] = {}  # Of single files.
        self._hub_failure: ModelError | None = None
        self.lock = threading.Lock()  # Many threads read, and one at a time looks for a tensor.

    def close(self) -> None:
        for peer in vars(self).get("_peers", ()):
            peer.close()

    def ensure_folder(self) -> Path:
        """It also keeps a copy, so that an edit of the config cannot stop a recovery."""
        source, kept = self.source, self.source.kept_folder
        while not (folder := source.local_folder()):
            if not (peer := self._having(lambda peer, held: bool(held.small), is_last=True)):
                try:
                    folder = source.folder()
                except ModelError as error:
                    raise self._failure(error, "config.json") from None
                break
            self._report(f"copying the config from {peer.address}", 0, 0)
            with self._noting_failure(peer):
                own_folders.make(kept, partial(self._write_small_files, peer))
        if source.changed_in(kept):
            with contextlib.suppress(ModelError, PeerError):  # The disk may be full.
                own_folders.make(kept, partial(self._write_small_files, folder))
        caches.mark_used(kept)
        return folder

    def whole(self, filename: str) -> Version | None:
        if not (content := self._identity.weights.get(filename)):
            raise ModelError(f"{self.source.name} has no {filename}")
        self._copy_all([span := Span(filename, 0, content.size)])
        if not self._copies.path(span).exists() and not self._origin(filename):
            return None
        return self.located(span)[0]

    def header(self, filename: str) -> dict[str, Readable] | None:
        """It is kept, so that a stage that has its weights in memory or in copies needs no file."""
        name = digests.of_values(self._identity.weights_digest, filename)
        if stored := caches.read(entry := caches.folder("headers") / name):
            header = msgspec.msgpack.decode(stored, type=Header)
        elif (found := self._read_header(filename)) is not None:
            caches.write(entry, msgspec.msgpack.encode(header := found))
            caches.keep_latest(entry.parent.glob("*"), _KEPT_HEADERS)
        else:
            return None
        return {name: self.tensor(filename, *at) for name, at in header.items()}

    def tensor(self, filename: str, form: Form, offset: int) -> Readable:
        return _Lazy(form, Span(filename, offset, form.nbytes), self)

    def prefetch(self, tensors: Iterable[Readable]) -> None:
        self._copy_all(sorted({tensor.span for tensor in tensors if isinstance(tensor, _Lazy)}))

    def located(
        self, span: Span, on_progress: Callable[[FilePeer, int], None] = lambda *_: None
    ) -> tuple[Version, int]:
        """A file on this node that has those bytes, and their offset in it."""
        if span not in self._located and (copy := self._copies.get(span)):
            self._located[span] = copy, 0
        while span not in self._located:
            if not (origin := self._origin(span.filename)):
                raise ModelError(f"no node has {span.filename} of {self.source.name}")
            if isinstance(origin, Version):
                self._located[span] = origin, span.offset
                continue
            with self._noting_failure(origin):
                copy = self._copies.copy(span, origin.fetch, partial(on_progress, origin))
                self._located[span] = copy, 0
        return self._located[span]

    def _write_small_files(self, origin: FilePeer | Path, folder: Path) -> None:
        for name, content in self._identity.small.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(origin, Path):
                shutil.copyfile(origin / name, path)
            else:
                copies.receive(Span(name, 0, content.size), path, origin.fetch, lambda _: None)
        if changed := self.source.changed_in(folder):
            raise PeerError(f"its {changed[0]} was changed while it was being read")

    def _read_header(self, filename: str) -> Header | None:
        while isinstance(origin := self._origin(filename), FilePeer):
            with self._noting_failure(origin):
                return origin.header(filename)
        return header_of(origin) if origin else None

    def _copy_all(self, spans: list[Span]) -> None:
        missing = [span for span in spans if not self._copies.path(span).exists()]
        self.check_together(span.filename for span in missing)
        if not (missing := [s for s in missing if isinstance(self._origin(s.filename), FilePeer)]):
            return
        self._copies.make_room(missing)
        done, total = 0, sum(span.nbytes for span in missing)

        def report(peer: FilePeer, more: int) -> None:
            self._report(f"copying weights from {peer.address}", done + more, total)

        for span in missing:
            self.located(span, report)
            done += span.nbytes

    def _origin(self, filename: str) -> Version | FilePeer | None:
        """None if the model has no such file."""
        if filename not in self._origins or self._origins[filename] in self._failures:
            self._origins[filename] = self._find(filename)
        return self._origins[filename]

    def _find(self, filename: str) -> Version | FilePeer | None:
        def has_it(peer: FilePeer, held: Holdings) -> bool:
            return filename in held.weights and (peer, filename) not in self._refusals

        wrong = None
        try:
            if own := self.own(filename):
                return own
        except ModelError as error:
            wrong = error
        is_last = not self.source.commit or bool(self._hub_failure)
        while peer := self._having(has_it, is_last):
            if self._gives(peer, filename):
                return peer
        if not is_last:
            try:
                return super().whole(filename)
            except ModelError as error:
                self._hub_failure = error
                return self._find(filename)
        for peer in self._usable() if self.source.commit else ():
            if (peer, filename) not in self._refusals and self._gives(peer, filename):
                return peer
        if (reason := wrong or self._hub_failure) or self._others_failures(filename):
            absent = f"this node has no {filename} of {self.source.name}"
            raise self._failure(reason or absent, filename)
        return None

    def _gives(self, peer: FilePeer, filename: str) -> bool:
        with self._noting_failure(peer):
            if not (why_not := peer.prepare(filename, self._report)):
                return True
            self._refusals[peer, filename] = f"node {peer.address}: {why_not}"
        return False

    def _failure(self, own: object, filename: str) -> ModelError:
        """This node's own reason, with the others' if any of them failed."""
        if others := self._others_failures(filename):
            own = f"{own}, and no other could give it: {'; '.join(others[:3])}"
        is_silent = any(not peer.holdings for peer in self._peers)
        return ModelError(str(own) if self.source.commit or is_silent else f"{own}. {_REMEDY}")

    def _others_failures(self, filename: str) -> list[str]:
        refused = [why for (_, name), why in self._refusals.items() if name == filename]
        silent = [f"node {p.address} does not answer" for p in self._usable() if not p.holdings]
        return [*refused, *self._failures.values(), *silent]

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

    def _having(self, test: Callable[[FilePeer, Holdings], bool], is_last: bool) -> FilePeer | None:
        """The first node to say that it has something. `is_last` if nothing else could give it."""
        waited_s = self._timeout_s if is_last else _BEFORE_THE_HUB_S
        while True:
            peers = self._usable()
            if found := next((p for p in peers if p.holdings and test(p, p.holdings)), None):
                return found
            pending = {peer.survey: peer for peer in peers if not peer.holdings}
            left_s = max(0, self._asked_at + waited_s - time.monotonic())
            if not pending or not (done := wait(pending, left_s, FIRST_COMPLETED).done):
                return None
            with self._noting_failure(peer := next(pending[one] for one in pending if one in done)):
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
