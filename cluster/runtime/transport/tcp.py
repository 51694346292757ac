"""Plain TCP connections for batches and results. A Ray call takes several times as long.

A door is open only until its one caller has shown the key, which it was given through Ray.
Nothing that anyone else sends is read.
"""

import contextlib
import hmac
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from cluster.runtime.transport import net

HEADER = struct.Struct("!Q")  # The length of the message that follows.
_KEY_BYTES, _WELCOME = 32, b"\1"
_GREETING_S = 2.0  # A firewall may drop the call without a word.
_AFTER_HEARTBEATS_S = 3  # They can tell a lost node from a cut link, so they speak first.


class Address(NamedTuple):
    host: str
    port: int
    key: bytes


class Listener:
    """Gives `on_caller` the first connection that shows the key, and then closes."""

    def __init__(
        self, host: str, timeout_s: float, on_caller: Callable[[socket.socket], None]
    ) -> None:
        self._listener, self._timeout_s = net.listen(host), timeout_s
        self.address = Address(
            host, self._listener.getsockname()[1], secrets.token_bytes(_KEY_BYTES)
        )
        threading.Thread(target=self._wait, args=[on_caller], daemon=True).start()

    def close(self) -> None:
        _hang_up(self._listener)

    def _wait(self, on_caller: Callable[[socket.socket], None]) -> None:
        with contextlib.suppress(OSError), self._listener:
            while not self._shows_key(caller := self._listener.accept()[0]):
                caller.close()
            self._listener.close()
            on_caller(_tuned(caller, self._timeout_s))
            caller.sendall(_WELCOME)

    def _shows_key(self, caller: socket.socket) -> bool:
        caller.settimeout(_GREETING_S / 4)
        try:
            return hmac.compare_digest(caller.recv(_KEY_BYTES), self.address.key)
        except OSError:
            return False


def connect(address: Address | None, timeout_s: float) -> socket.socket | None:
    """None if there is no way through, as where only Ray's own ports are open."""
    if address is None:
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        line = stack.enter_context(socket.create_connection(address[:2], _GREETING_S))
        line.sendall(address.key)
        if line.recv(1) == _WELCOME:
            stack.pop_all()
            return _tuned(line, timeout_s)
    return None


class Connection:
    """A worker's end of a connection. Messages go one way, whole and in order."""

    def __init__(self, line: socket.socket, on_break: Callable[[], None]) -> None:
        self._line, self._on_break = line, on_break
        self._sender = ThreadPoolExecutor(1, "wire")
        self._backlog: Future[None] | None = None

    def send(self, message: bytes) -> None:
        """Never waits: what the system has no room for follows from another thread."""
        rest = memoryview(framed(message))
        if not self._backlog or self._backlog.done():
            with contextlib.suppress(OSError):  # The thread meets any lasting error again.
                rest = rest[self._line.send(rest, socket.MSG_DONTWAIT) :]
        if rest:
            self._backlog = self._sender.submit(self._send_all, rest)

    def listen(self, on_message: Callable[[bytes], None]) -> None:
        threading.Thread(target=self._read, args=[on_message], daemon=True).start()

    def close(self) -> None:
        _hang_up(self._line)
        self._sender.shutdown(wait=False)

    def _send_all(self, rest: memoryview) -> None:
        try:
            self._line.sendall(rest)
        except OSError:
            self._on_break()

    def _read(self, on_message: Callable[[bytes], None]) -> None:
        try:
            with contextlib.suppress(OSError, struct.error), self._line.makefile("rb") as stream:
                while True:
                    [size] = HEADER.unpack(stream.read(HEADER.size))
                    if len(message := stream.read(size)) < size:
                        return
                    on_message(message)
        finally:
            self._on_break()


def framed(message: bytes) -> bytes:
    return HEADER.pack(len(message)) + message


def _tuned(line: socket.socket, timeout_s: float) -> socket.socket:
    """Heartbeats use other connections, so the system must notice if only this one is cut."""
    line.settimeout(None)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    limit_ms = round(1000 * min(timeout_s + _AFTER_HEARTBEATS_S, 86_400))
    options = {"NODELAY": 1, "KEEPIDLE": 1, "KEEPINTVL": 1, "USER_TIMEOUT": limit_ms}
    for name, value in options.items():
        if option := getattr(socket, f"TCP_{name}", None):
            line.setsockopt(socket.IPPROTO_TCP, option, value)
    return line


def _hang_up(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)  # Closing alone would wake no thread that waits on it.
    line.close()
