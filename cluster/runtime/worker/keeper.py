"""The Ray actor that copies weights to its node before any stage needs them. It has no torch."""

import contextlib
import threading
import time
from functools import partial

from cluster.checkpoint.copies import Header, Room, Span
from cluster.checkpoint.pieces import pieces_of
from cluster.checkpoint.source import ModelSource
from cluster.disk import volumes
from cluster.errors import ModelError, one_line
from cluster.runtime.file_peers import Manner
from cluster.runtime.file_server import yield_to_steps
from cluster.runtime.peer_files import PeerFiles
from cluster.runtime.ray_env.actors import Actor
from cluster.runtime.transport.peer import decoder
from cluster.runtime.transport.stock import Keep, Piece, Share, Stock

_LOOK_EVERY_S = 10, 300  # The least and the most.
_MOST_REST_S = 0.5
_REST_PER_LOOK = 100  # A look at a giant's copies takes seconds.


class _WithdrawnError(Exception):
    """The piece that is being copied is no longer wanted."""


class Keeper(Actor):
    def __init__(self, encoded_sources: bytes, timeout_s: float, link: str) -> None:
        """The sources are the model's, and then any draft's."""
        super().__init__()
        self._sources: list[ModelSource] = decoder(list[ModelSource]).decode(encoded_sources)
        self._manner = Manner(timeout_s, link, is_background=True, on_wait=self._check_wanted)
        self._order, self._ordered = Keep([], 0), threading.Event()
        self._pieces: dict[Piece, list[Span]] = {}
        self._headless = set[tuple[int, str]]()  # Files of which no node had any part.
        self._rested_at = 0.0
        self._copying: Piece | None = None
        self._stock: Stock | None = None
        threading.Thread(target=self._work_forever, name="keeper", daemon=True).start()

    def on_keep(self, call: Keep) -> Stock | None:
        is_news = call.epoch != self._order.epoch or not set(call.pieces) <= set(self._order.pieces)
        self._order = call
        if is_news:
            self._ordered.set()
        return self._stock

    def _work_forever(self) -> None:
        yield_to_steps()
        least_s, most_s = _LOOK_EVERY_S
        while True:
            if self._ordered.is_set():
                self._ordered.clear()
                self._headless.clear()
            began, trouble, look_s = time.thread_time(), "", 0.0
            try:
                with contextlib.ExitStack() as stack:
                    files = [
                        stack.enter_context(contextlib.closing(self._files_of(source)))
                        for source in self._sources
                    ]
                    copied = self._look(files)
                    look_s = time.thread_time() - began
                    trouble = self._copy_wanted(files, copied)
            except Exception as error:  # Whatever it is, `status` should say so.
                trouble, self._stock = one_line(error), None
            self._update(trouble=trouble, begun_bytes=0)
            self._ordered.wait(min(max(least_s, _REST_PER_LOOK * look_s), most_s))

    def _files_of(self, source: ModelSource) -> PeerFiles:
        return PeerFiles(source, lambda *_: None, self._manner)

    def _look(self, files: list[PeerFiles]) -> list[set[str]]:
        """It fetches the small files and the headers too. Returns the names of the copies."""
        pieces, shares = dict[Piece, list[Span]](), dict[Piece, Share]()
        copied, rooms = [own.copies.names() for own in files], [f.copies.room() for f in files]
        cache_server = volumes.server_of(files[0].copies.folder)
        for is_draft, own in enumerate(files):
            own.ensure_folder()
            found = pieces_of(own.source, partial(self._header, is_draft, own))
            sound = {name: file for name, _ in found if (file := own.sound(name))}
            servers = {name: volumes.server_of(file.path) for name, file in sound.items()}
            for (filename, layer), spans in found.items():
                pieces[piece := Piece(bool(is_draft), filename, layer)] = spans
                total = sum(span.nbytes for span in spans)
                held = sum(span.nbytes for span in spans if span.name in copied[is_draft])
                if filename in servers and not (servers[filename] and held == total):
                    shares[piece] = Share(total, total, True, servers[filename])
                else:
                    shares[piece] = Share(total, held, False, cache_server)
        self._pieces = pieces
        self._update(shares=shares, room=rooms[-1], cache_server=cache_server)
        return copied

    def _header(self, is_draft: int, files: PeerFiles, filename: str) -> Header | None:
        if (is_draft, filename) in self._headless:
            return None
        if (header := files.stored_header(filename)) is None:
            self._headless.add((is_draft, filename))
        return header

    def _copy_wanted(self, files: list[PeerFiles], copied: list[set[str]]) -> str:
        """Returns why a piece could not be copied, if one could not."""
        tried, trouble = set[Piece](), ""
        while piece := next((one for one in self._order.pieces if one not in tried), None):
            if self._ordered.is_set():  # A node may have been lost, so the others are asked afresh.
                break
            tried.add(piece)
            self._copying = piece
            try:
                self._copy(piece, files[piece.is_draft], copied[piece.is_draft])
            except ModelError as error:
                trouble = str(error)
            except _WithdrawnError:
                pass
            finally:
                self._copying = None
        return trouble

    def _copy(self, piece: Piece, files: PeerFiles, copied: set[str]) -> None:
        spans = self._pieces.get(piece, [])
        missing = [span for span in spans if span.name not in copied]
        total, lacking = (sum(span.nbytes for span in some) for some in (spans, missing))
        for span in missing:
            self._check_wanted()
            files.copies.make_spare_room(span)
            files.copy(span, self._on_progress)
            stock = self._stock
            assert stock
            lacking -= span.nbytes
            room = stock.room._replace(free_bytes=stock.room.free_bytes - span.nbytes)
            share = Share(total, total - lacking, False, stock.cache_server)
            if lacking and stock.shares[piece].is_in_file:  # On a mounted disk, it has it all.
                share = stock.shares[piece]
            self._update(shares=stock.shares | {piece: share}, room=room, begun_bytes=0, trouble="")

    def _on_progress(self, nbytes: int) -> None:
        """A rest as long as each chunk took leaves half of the link and of both disks."""
        self._check_wanted()
        self._update(begun_bytes=nbytes)
        time.sleep(min(time.monotonic() - self._rested_at, _MOST_REST_S))
        self._rested_at = time.monotonic()

    def _check_wanted(self) -> None:
        if self._copying and self._copying not in self._order.pieces:
            raise _WithdrawnError

    def _update(self, **changes: object) -> None:
        stock = self._stock or Stock({}, Room(0, 0), volumes.machine_id(), volumes.own_names())
        self._stock = stock._replace(**changes)  # type: ignore[arg-type]
