"""Get a model's files from the nodes that have them, and of the weights only the tensors needed.

This node's own files come first, then other nodes' files and copies, then the Hub, and last another
node's download. A file counts only if it holds what was pinned, so a chain never mixes two models.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path

import numpy as np

from cluster.checkpoint import copies, pinning, small_files
from cluster.checkpoint.copies import Copies, Header, Span
from cluster.checkpoint.files import Files
from cluster.checkpoint.pinning import Report
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import Box, Form, Readable, StoredTensor
from cluster.disk import caches
from cluster.disk.memo import Content, Version
from cluster.errors import ModelError
from cluster.runtime.file_peers import FilePeer, FilePeers, Manner, NoCopyError
from cluster.runtime.file_server import Holdings

_BACKGROUND_CHUNK_BYTES = 256 << 10  # A step's activations wait behind no more than this.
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
def loading(
    source: ModelSource, report: Report, timeout_s: float, link: str = "auto"
) -> Iterator["PeerFiles"]:
    """The files for one load. Within it, the source's `folder` works on this node."""
    with contextlib.closing(PeerFiles(source, report, Manner(timeout_s, link))) as files:
        folder = files.ensure_folder()
        yield files
    if changed := source.changed_in(folder):
        raise ModelError(f"{folder / changed[0]} was changed while it was being read")


class PeerFiles(Files):
    def __init__(self, source: ModelSource, report: Report, manner: Manner) -> None:
        super().__init__(pinning.pinned(source, report), report)
        self._identity, self._is_background = pinning.identity_of(self.source), manner.is_background
        self.copies, self._peers = Copies.of(self._identity), FilePeers(self.source, manner)
        self._chunk_bytes = _BACKGROUND_CHUNK_BYTES if manner.is_background else copies.CHUNK_BYTES
        self._located: dict[Span, tuple[Version, int]] = {}
        # Why a peer does not give a whole file. None if it does.
        self._prepared: dict[tuple[FilePeer, str], str | None] = {}
        self._wrong: dict[str, ModelError] = {}  # This node's own files.
        self._hub_failure: ModelError | None = None
        self.lock = threading.Lock()  # Many threads read, and one at a time looks for a tensor.

    def close(self) -> None:
        self._peers.close()

    def ensure_folder(self) -> Path:
        """It also keeps a copy, so that an edit of the config cannot stop a recovery."""
        source = self.source
        while not (folder := source.local_folder()):
            if not (peer := self._peers.having(lambda _, held: held.has_small_files)):
                try:
                    folder = source.folder()
                    break
                except ModelError as error:
                    peer, described = self._described_by_a_peer()
                    if not peer or described != self._identity.small:
                        raise self._failure(error, "config.json") from None
            self._report(f"copying the config from {peer.address}", 0, 0)
            with self._peers.noting_failure(peer):
                small_files.store(source, peer.small_files())
        if source.changed_in(source.kept_folder):
            with contextlib.suppress(ModelError):  # The disk may be full.
                small_files.store(source, small_files.read(source))
        caches.mark_used(source.kept_folder)
        return folder

    def described_again(self) -> dict[str, Content] | None:
        """The small files that this code makes of a GGUF model, if some node has its files."""
        with contextlib.suppress(ModelError):
            return self.source.described_again()
        return self._described_by_a_peer()[1]

    def whole(self, filename: str) -> Version | None:
        if not (content := self._identity.weights.get(filename)):
            raise ModelError(f"{self.source.name} has no {filename}")
        self._copy_all([span := Span(filename, 0, content.size)])
        if not self.copies.path(span).exists() and not self._origin(filename, span.name):
            return None
        return self.located(span)[0]

    def sound(self, filename: str) -> Version | None:
        """This node's own file, if that holds what was pinned."""
        try:
            return None if filename in self._wrong else self.own(filename)
        except ModelError as error:
            self._wrong[filename] = error
            return None

    def header(self, filename: str) -> dict[str, Readable] | None:
        if (header := self.stored_header(filename)) is None:
            return None
        return {name: self.tensor(filename, *at) for name, at in header.items()}

    def stored_header(self, filename: str) -> Header | None:
        """It is kept, so that a stage that has its weights in memory or in copies needs no file."""
        header = copies.kept_header(self._identity, filename)
        if header is None and (header := self._read_header(filename)) is not None:
            copies.keep_header(self._identity, filename, header)
        return header

    def tensor(self, filename: str, form: Form, offset: int) -> Readable:
        return _Lazy(form, Span(filename, offset, form.nbytes), self)

    def prefetch(self, tensors: Iterable[Readable]) -> None:
        self._copy_all(sorted({tensor.span for tensor in tensors if isinstance(tensor, _Lazy)}))

    def is_on_a_node(self, span: Span) -> bool:
        return self.copies.path(span).exists() or bool(self._on_a_node(span.filename, span.name))

    def located(
        self, span: Span, on_progress: Callable[[FilePeer, int], None] = lambda *_: None
    ) -> tuple[Version, int]:
        """A file on this node that has those bytes, and their offset in it."""
        if span not in self._located and (copy := self.copies.get(span)):
            self._located[span] = copy, 0
        while span not in self._located:
            if not (origin := self._origin(span.filename, span.name)):
                raise ModelError(f"no node has {span.filename} of {self.source.name}")
            if isinstance(origin, Version):
                self._located[span] = origin, span.offset
                continue
            fetch, progress = partial(origin.fetch, span), partial(on_progress, origin)
            with self._taking(origin, span.name):
                self._located[span] = self.copies.copy(span, fetch, progress, self._chunk_bytes), 0
        return self._located[span]

    def copy(self, span: Span, on_progress: Callable[[int], None]) -> None:
        """Even if this node has the file, since that may be on another machine's disk."""
        if own := self.sound(span.filename):
            fetch = partial(starmap, partial(copies.answer, own))
            self.copies.copy(span, fetch, on_progress, self._chunk_bytes)
        else:
            self.located(span, lambda _, nbytes: on_progress(nbytes))

    def _described_by_a_peer(self) -> tuple[FilePeer, dict[str, Content]] | tuple[None, None]:
        names = set(self.source.gguf)
        while names and (peer := self._peers.having(lambda _, held: names <= set(held.weights))):
            with self._peers.noting_failure(peer):
                return peer, peer.describe_gguf(self._report)
        return None, None

    def _read_header(self, filename: str) -> Header | None:
        name = copies.header_name(self._identity, filename)
        while isinstance(origin := self._origin(filename, name), FilePeer):
            with self._taking(origin, name):
                return origin.header(filename)
        return copies.header_of(origin) if origin else None

    def _copy_all(self, spans: list[Span]) -> None:
        missing = [span for span in spans if not self.copies.path(span).exists()]
        self.check_together(span.filename for span in missing)
        missing = [s for s in missing if isinstance(self._origin(s.filename, s.name), FilePeer)]
        if not missing:
            return
        self.copies.make_room({*spans, *self._located}, missing, self._is_whole_elsewhere)
        done, total = 0, sum(span.nbytes for span in missing)

        def report(peer: FilePeer, more: int) -> None:
            self._report(f"copying weights from {peer.address}", done + more, total)

        for span in missing:
            self.located(span, report)
            done += span.nbytes

    def _is_whole_elsewhere(self) -> bool:
        names = self._identity.weights or self.source.weight_names()
        return all(self._on_a_node(name, copy_name="") for name in names)

    def _origin(self, filename: str, copy_name: str) -> Version | FilePeer | None:
        """Of that file, or of that copy of a part of it. None if the model has no such file."""
        is_last = not self.source.commit or bool(self._hub_failure) or self._is_background
        if found := self._on_a_node(filename, copy_name, is_last):
            return found
        if not is_last:
            try:
                if found := super().whole(filename):
                    self._wrong.pop(filename, None)
                return found
            except ModelError as error:
                self._hub_failure = error
                return self._origin(filename, copy_name)
        for peer in self._peers.usable if self._hub_failure else ():
            if self._gives(peer, filename):
                return peer
        reason = self._wrong.get(filename) or self._hub_failure
        if reason or self._others_failures(filename):
            absent = f"this node has no {filename} of {self.source.name}"
            raise self._failure(reason or absent, filename)
        return None

    def _on_a_node(
        self, filename: str, copy_name: str, is_last: bool = True
    ) -> Version | FilePeer | None:
        def may_have(peer: FilePeer, held: Holdings) -> bool:
            is_whole = filename in held.weights and not self._prepared.get((peer, filename))
            return is_whole or copy_name in held.copies

        if own := self.sound(filename):
            return own
        while peer := self._peers.having(may_have, is_last):
            if (peer.holdings and copy_name in peer.holdings.copies) or self._gives(peer, filename):
                return peer
        return None

    def _gives(self, peer: FilePeer, filename: str) -> bool:
        if (peer, filename) not in self._prepared:
            with self._peers.noting_failure(peer):
                self._prepared[peer, filename] = peer.prepare(filename, self._report)
        return peer not in self._peers.failures and not self._prepared[peer, filename]

    @contextlib.contextmanager
    def _taking(self, peer: FilePeer, copy_name: str) -> Iterator[None]:
        """A peer with one damaged copy may be the only one that has the next."""
        with self._peers.noting_failure(peer):
            try:
                yield
            except NoCopyError:
                if not (peer.holdings and copy_name in peer.holdings.copies):
                    raise
                peer.holdings.copies.remove(copy_name)

    def _failure(self, own: object, filename: str) -> ModelError:
        """This node's own reason, with the others' if any of them failed."""
        if others := self._others_failures(filename):
            own = f"{own}, and no other could give it: {'; '.join(others[:3])}"
        is_silent = any(not peer.holdings for peer in self._peers.all)
        return ModelError(str(own) if self.source.commit or is_silent else f"{own}. {_REMEDY}")

    def _others_failures(self, filename: str) -> list[str]:
        refused = [
            f"node {peer.address}: {why}"
            for (peer, name), why in self._prepared.items()
            if why and name == filename
        ]
        silent = [f"node {p.address} does not answer" for p in self._peers.usable if not p.holdings]
        return [*refused, *self._peers.failures.values(), *silent]
