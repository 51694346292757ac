"""Give another node parts of a model, from this node's own files or from what it has copied."""

import contextlib
import sys
import threading
from functools import lru_cache
from typing import NamedTuple

import psutil

from cluster.checkpoint import copies, pinning, small_files
from cluster.checkpoint.copies import Copies, Header, Span, Wanted
from cluster.checkpoint.files import Files
from cluster.checkpoint.source import ModelSource
from cluster.disk.memo import Content, Version
from cluster.errors import ModelError
from cluster.runtime.ray_env.actors import Actor
from cluster.runtime.transport.connection import Connection
from cluster.runtime.transport.peer import Call, decoder, encoder

_LOWEST_PRIORITY = 19


class Holdings(NamedTuple):
    """What one node has of a model. Its weights have yet to be checked."""

    has_small_files: bool
    weights: list[str]  # Whole files.
    copies: set[str]  # Of tensors and of headers, by their names in its cache.


class PrepareFile(Call[str | None]):
    """Check a file of weights, or download it. The answer is why it cannot be given, if so."""

    filename: str


class DescribeGguf(Call[dict[str, Content]]):
    """Make the small files again, from the weights."""


class AskProgress(Call[tuple[str, int, int]]):
    pass


class ReadSmallFiles(Call[dict[str, bytes]]):
    pass


class ReadHeader(Call[Header | None]):
    filename: str


class ReadChunks(Call[None]):
    """Opens a connection, on which the caller sends a tensor's span with each chunk that it wants.

    The answer is a CRC-32, and the number of bytes that follow. It is None if this node has
    neither the whole file nor a sound copy.
    """

    is_background: bool


def holdings(encoded_source: bytes) -> bytes:
    source = decoder(ModelSource).decode(encoded_source)
    copied = Copies.of(pinning.identity_of(source)).names() | copies.header_names()
    has_small_files = bool(source.local_folder())
    return encoder.encode(Holdings(has_small_files, list(source.weight_files()), copied))


def yield_to_steps() -> None:
    """This thread, and any that it starts, gets the processor and the disk last."""
    if sys.platform == "linux":  # Elsewhere a thread has no priority of its own.
        with contextlib.suppress(psutil.Error, OSError):
            thread = psutil.Process(threading.get_native_id())
            thread.nice(_LOWEST_PRIORITY)
            thread.ionice(psutil.IOPRIO_CLASS_IDLE)


class FileServer(Actor):
    """On a node that has some of the model. It ends with the copying that asked for it."""

    def __init__(self, encoded_source: bytes) -> None:
        super().__init__()
        source = decoder(ModelSource).decode(encoded_source)
        self._source, self._progress = source, ("checking the files", 0, 0)
        self._identity = pinning.identity_of(source)
        self._files = Files(source, lambda *progress: setattr(self, "_progress", progress))
        self._offered: dict[str, Version] = {}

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

    def on_describe_gguf(self, call: DescribeGguf) -> dict[str, Content]:
        return self._source.described_again()

    def on_ask_progress(self, call: AskProgress) -> tuple[str, int, int]:
        return self._progress

    def on_read_small_files(self, call: ReadSmallFiles) -> dict[str, bytes]:
        return small_files.read(self._source)

    def on_read_header(self, call: ReadHeader) -> Header | None:
        if file := self._offered.get(call.filename):
            return copies.header_of(file)
        return copies.kept_header(self._identity, call.filename)

    def on_read_chunks(self, call: ReadChunks, connection: Connection) -> None:
        if call.is_background:
            yield_to_steps()
        copy_of = lru_cache(1)(Copies.of(self._identity).get)  # It reads all of the copy.
        for span, (chunk, theirs) in connection.messages(decoder(tuple[Span, Wanted])):
            if not (file := self._offered.get(span.filename)):
                file, chunk = copy_of(span), chunk._replace(offset=chunk.offset - span.offset)
            if not file:
                connection.send(None)
                continue
            crc32, data = copies.answer(file, chunk, theirs)
            connection.send((crc32, len(data or b"")), [memoryview(data)] if data else ())
