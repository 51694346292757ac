"""The text of the files in a request: PDFs, and plain text."""

import base64
import codecs
import contextlib
import hashlib
import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import OrderedDict
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from cluster.errors import RequestError
from serving.core import pdf_text
from serving.core.threads import HUGE, checkpoint, costing

MOST_CPU_S, MOST_MEMORY_BYTES, MOST_CHARACTERS = 20, 512 << 20, 2_000_000  # For one PDF.
MOST_PDFS, MOST_REQUEST_S, MOST_REQUEST_CHARACTERS = 100, 120, 8_000_000  # For a request's.
# An agent sends all its files again in every turn.
_REMEMBERED, _REMEMBERED_CHARACTERS = 1024, 2 * MOST_REQUEST_CHARACTERS


class Document(NamedTuple):
    text: str = ""
    problem: str = ""  # Why it has no text.


class KnownPdfs:
    """Those used last, by their digests."""

    def __init__(self) -> None:
        self._known, self._size, self._lock = OrderedDict[bytes, Document](), 0, threading.Lock()

    def get(self, digest: bytes) -> Document | None:
        with self._lock:
            if digest in self._known:
                self._known.move_to_end(digest)
            return self._known.get(digest)

    def put(self, digest: bytes, document: Document) -> None:
        with self._lock:
            self._size += len(document.text) * (digest not in self._known)
            self._known.setdefault(digest, document)
            while len(self._known) > _REMEMBERED or self._size > _REMEMBERED_CHARACTERS:
                self._size -= len(self._known.popitem(last=False)[1].text)


class DocumentReader:
    """For one request, whose files share its limits."""

    def __init__(self, known: KnownPdfs) -> None:
        self._known, self._pdfs, self._characters, self._seconds = known, 0, 0, 0.0

    def read(self, given: str) -> Document:
        """`given` is a data URL, or base64 alone. The bytes decide its kind, whatever it claims."""
        header, _, encoded = given.partition(",") if is_data_url(given) else (";base64", "", given)
        try:
            is_base64 = header.lower().endswith(";base64")
            data = base64.b64decode(encoded + "==") if is_base64 else unquote_to_bytes(encoded)
        except ValueError:
            return Document(problem="it is not valid base64")
        # Readers allow a little before a PDF's header, but a text may just mention it.
        if (start := data.find(b"%PDF-", 0, 1024)) == 0 or (start > 0 and b"%%EOF" in data[-1024:]):
            return self._pdf(data)
        return _plain(data, is_text=header.lower().startswith("data:text/"))

    def _pdf(self, data: bytes) -> Document:
        self._pdfs += 1
        if self._pdfs > MOST_PDFS:
            raise RequestError(f"a request may have {MOST_PDFS} PDFs at most", "messages")
        digest = hashlib.sha256(data).digest()
        if not (document := self._known.get(digest)):
            with costing(HUGE):  # One at a time. The one before may have read this very file.
                document = self._known.get(digest) or self._extracted(data)
                self._known.put(digest, document)
        self._characters += len(document.text)
        if self._characters > MOST_REQUEST_CHARACTERS:
            problem = f"a request's PDFs may have {MOST_REQUEST_CHARACTERS} characters at most"
            raise RequestError(problem, "messages")
        return document

    def _extracted(self, data: bytes) -> Document:
        limits = map(str, (MOST_CPU_S, MOST_MEMORY_BYTES, MOST_CHARACTERS))
        command = [sys.executable, "-P", pdf_text.__file__, *limits]
        with tempfile.TemporaryFile() as file:
            file.write(data)
            file.seek(0)
            with subprocess.Popen(
                command, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            ) as child:
                try:
                    output = self._output_of(child)
                finally:
                    child.kill()
        if child.returncode == -signal.SIGXCPU:
            return Document(problem=f"it takes over {MOST_CPU_S} s to read")
        if child.returncode:
            return Document(problem="it is a damaged PDF")
        return Document(**json.loads(output))

    def _output_of(self, child: subprocess.Popen[bytes]) -> bytes:
        start = time.monotonic() - self._seconds
        while self._seconds < MOST_REQUEST_S:
            checkpoint()
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return child.communicate(timeout=0.1)[0]
            finally:
                self._seconds = time.monotonic() - start
        raise RequestError(f"the request's PDFs take over {MOST_REQUEST_S} s to read", "messages")


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def _plain(data: bytes, is_text: bool) -> Document:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Text that is not Unicode is most often from Windows.
    for encoding in "utf-16" if is_wide else "utf-8-sig", *["cp1252"] * is_text:
        with contextlib.suppress(UnicodeError):
            if "\0" not in (text := data.decode(encoding)):
                return Document(text) if text or is_text else Document(problem="it is empty")
    return Document(problem="it is neither a PDF nor text")
