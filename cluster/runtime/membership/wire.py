"""Calls to a daemon, over TLS 1.3. A caller pins the certificate that it expects before it speaks.

A member shows its own certificate. To a caller that asks for `JOINING` by name, a daemon shows
the cluster's, which the token pins.
"""

import asyncio
import contextlib
import socket
import ssl
import struct
from collections.abc import Iterator
from pathlib import Path

import msgspec

from cluster.errors import PipelineError
from cluster.runtime.membership.credentials import fingerprint
from cluster.runtime.transport.net import keep_alive
from cluster.runtime.transport.peer import Answer, Call, LinkError, decoder, encode_call, encoder

JOINING = "join.stagecoach"
MOST_BYTES, MOST_BYTES_OF_STRANGERS = 256 << 20, 16 << 10
CONNECT_S = 2.0
FROZEN_S = 30.0  # The kernel of a busy machine answers at once, but its daemon may be slow.
_SILENT_MS = 3000
_HEADER = struct.Struct("!?I")  # Whether what follows is an error's text, and its length.


class ImpostorError(LinkError):
    """What answered has another certificate than the one that was pinned."""


def context(is_server: bool, pair: Path | None) -> ssl.SSLContext:
    """`pair` holds a certificate and its key."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version, made.check_hostname = ssl.TLSVersion.TLSv1_3, False
    made.verify_mode = ssl.CERT_OPTIONAL if is_server else ssl.CERT_NONE  # A caller pins instead.
    if pair:
        made.load_cert_chain(pair)
    return made


def certificate_id(connection: ssl.SSLObject | ssl.SSLSocket) -> str | None:
    certificate = connection.getpeercert(binary_form=True)
    return fingerprint(certificate) if certificate else None


def notice_silence(sock: socket.socket) -> None:
    """The kernels exchange a probe each second, whatever their processes are doing."""
    keep_alive(sock, NODELAY=1, KEEPIDLE=1, KEEPINTVL=1, KEEPCNT=3, USER_TIMEOUT=_SILENT_MS)


def framed(data: bytes, is_error: bool = False) -> bytes:
    return _HEADER.pack(is_error, len(data)) + data


def framed_answer(answer: object) -> bytes:
    return framed(encoder.encode(answer))


async def read_frame(reader: asyncio.StreamReader, most_bytes: int = MOST_BYTES) -> bytes:
    is_error, size = _unpacked(await reader.readexactly(_HEADER.size), most_bytes)
    return _content(is_error, await reader.readexactly(size))


class Line:
    """For a daemon's own calls."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, host: str, port: int, own: ssl.SSLContext, pin: str) -> "Line":
        with _as_link_errors("it is silent"):
            line = cls(*await asyncio.wait_for(asyncio.open_connection(host, port), CONNECT_S))
        with contextlib.ExitStack() as stack, _as_link_errors("its daemon is frozen"):
            stack.callback(line.close)
            notice_silence(line._writer.get_extra_info("socket"))
            await asyncio.wait_for(line._writer.start_tls(own), FROZEN_S)
            _check(line._writer.get_extra_info("ssl_object"), pin)
            stack.pop_all()
        return line

    async def ask(self, call: Call[Answer]) -> Answer:
        with _as_link_errors("its daemon is frozen"):
            self._writer.write(framed(encode_call(call)[0]))
            answer = await asyncio.wait_for(read_frame(self._reader), FROZEN_S)
            return decoder(call.answer_type).decode(answer)

    def close(self) -> None:
        self._writer.transport.abort()


class BlockingLine:
    """For commands and other processes. One thread may use it at a time."""

    def __init__(
        self, sock: socket.socket, own: Path | None, pin: str, timeout_s: float | None
    ) -> None:
        """It takes over `sock`. With no `own` certificate, it asks to see the cluster's."""
        with contextlib.ExitStack() as stack, _as_link_errors("it does not answer"):
            stack.enter_context(sock).settimeout(timeout_s)
            name = None if own else JOINING
            self._socket = context(False, own).wrap_socket(sock, server_hostname=name)
            _check(stack.enter_context(self._socket), pin)
            self._reader = self._socket.makefile("rb")
            stack.pop_all()

    def ask(self, call: Call[Answer]) -> Answer:
        """Raises `LinkError` if the daemon has gone, or `PipelineError` with its refusal."""
        with _as_link_errors("it does not answer"):
            self._socket.sendall(framed(encode_call(call)[0]))
            is_error, size = _unpacked(self._reader.read(_HEADER.size), MOST_BYTES)
            return decoder(call.answer_type).decode(_content(is_error, self._reader.read(size)))

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


def _check(connection: ssl.SSLObject | ssl.SSLSocket, pin: str) -> None:
    if certificate_id(connection) != pin:
        raise ImpostorError("another machine has its address")


def _unpacked(header: bytes, most_bytes: int) -> tuple[bool, int]:
    if len(header) < _HEADER.size:
        raise EOFError
    is_error, size = _HEADER.unpack(header)
    if size > most_bytes:
        raise LinkError(f"a message has {size} bytes, and may have {most_bytes}")
    return is_error, size


def _content(is_error: bool, data: bytes) -> bytes:
    if is_error:
        raise PipelineError(data.decode(errors="replace"))
    return data


@contextlib.contextmanager
def _as_link_errors(timed_out: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:  # The kernel's has a number, and ours has none.
        raise LinkError("it is silent" if error.errno else timed_out) from error
    except ConnectionRefusedError as error:
        raise LinkError("its daemon is not running") from error
    except (EOFError, ConnectionError) as error:
        raise LinkError("its daemon closed the connection") from error
    except ssl.SSLError as error:
        raise LinkError(f"TLS failed ({error.reason})") from error
    except OSError as error:
        raise LinkError(f"it cannot be reached ({error.strerror or error})") from error
    except msgspec.DecodeError as error:
        raise LinkError(f"its answer cannot be read ({error})") from error
