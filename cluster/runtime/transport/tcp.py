"""Plain TCP connections for batches and results. A Ray call takes several times as long.

A listener accepts one caller, which must first send a random key that it was given through Ray.
Nothing else that a stranger sends is read. A caller that gives up uses Ray calls instead, so
neither end takes the connection until the caller has confirmed that it is still there.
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
_KEY_BYTES, _ACCEPTED, _CONFIRMED, _READY = 32, b"\1", b"\2", b"\3"
_HANDSHAKE_S = 2.0  # A firewall may drop packets without an answer.
# Heartbeats can tell a lost node from a cut link, so TCP's own timeout comes after theirs.
_AFTER_HEARTBEATS_S = 3


class Endpoint(NamedTuple):
    host: str
    port: int
    key: bytes


class Listener:
    """Passes the first connection that sends the key to `on_accept`, and then closes."""

    def __init__(
        self,
        host: str,
        timeout_s: float,
        on_accept: Callable[[socket.socket], None],
        on_ready: Callable[[socket.socket], None] = lambda _: None,
    ) -> None:
        """`on_accept` runs before the caller goes on. Only `on_ready`, which follows, may send."""
        self._socket, self._timeout_s, self._on_ready = net.listen(host), timeout_s, on_ready
        port = self._socket.getsockname()[1]
        self.endpoint = Endpoint(host, port, secrets.token_bytes(_KEY_BYTES))
        threading.Thread(target=self._accept, args=[on_accept], daemon=True).start()

    def close(self) -> None:
        _shut_down(self._socket)

    def _accept(self, on_accept: Callable[[socket.socket], None]) -> None:
        with contextlib.suppress(OSError), self._socket:
            while True:  # On threads, so that a silent stranger holds up no one.
                args = self._socket.accept()[0], on_accept
                threading.Thread(target=self._greet, args=args, daemon=True).start()

    def _greet(self, caller: socket.socket, on_accept: Callable[[socket.socket], None]) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.enter_context(caller).settimeout(_HANDSHAKE_S)
            if not hmac.compare_digest(caller.recv(_KEY_BYTES), self.endpoint.key):
                return
            caller.sendall(_ACCEPTED)
            caller.settimeout(self._timeout_s)
            if caller.recv(1) == _CONFIRMED:
                self.close()
                stack.pop_all()
                on_accept(_configured(caller, self._timeout_s))
                caller.sendall(_READY)
                self._on_ready(caller)


def serve_once(host: str, timeout_s: float, serve: Callable[[socket.socket], None]) -> Endpoint:
    """For a caller that will connect within `timeout_s`, or never."""
    listener = Listener(host, timeout_s, lambda _: timer.cancel(), serve)
    timer = threading.Timer(timeout_s, listener.close)
    timer.daemon = True
    timer.start()
    return listener.endpoint


def connect(endpoint: Endpoint | None, timeout_s: float) -> socket.socket | None:
    """None if the endpoint cannot be reached, as when a firewall opens only Ray's own ports."""
    if endpoint is None:
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        sock = stack.enter_context(socket.create_connection(endpoint[:2], _HANDSHAKE_S))
        sock.sendall(endpoint.key)
        if sock.recv(1) == _ACCEPTED:
            sock.sendall(_CONFIRMED)
            stack.pop_all()
            sock.settimeout(timeout_s)
            # It is too late to give up. If this fails, the first use reports a cut link.
            with contextlib.suppress(OSError):
                if sock.recv(1) == _READY:
                    return _configured(sock, timeout_s)
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            return _configured(sock, timeout_s)
    return None


class Connection:
    """A worker's end of a connection. Messages arrive whole and in order."""

    def __init__(self, sock: socket.socket, on_break: Callable[[], None]) -> None:
        self._socket, self._on_break = sock, on_break
        self._sender = ThreadPoolExecutor(1, "tcp-send")
        self._backlog: Future[None] | None = None

    def send(self, message: bytes) -> None:
        """Never blocks: what the socket's buffer cannot take is sent from another thread."""
        rest = memoryview(framed(message))
        if not self._backlog or self._backlog.done():
            with contextlib.suppress(OSError):  # A lasting error comes again in `_send_all`.
                rest = rest[self._socket.send(rest, socket.MSG_DONTWAIT) :]
        if rest:
            self._backlog = self._sender.submit(self._send_all, rest)

    def listen(self, on_message: Callable[[bytes], None]) -> None:
        """A message that `on_message` refuses, by raising, breaks the connection."""
        threading.Thread(target=self._read, args=[on_message], daemon=True).start()

    def close(self) -> None:
        _shut_down(self._socket)
        self._sender.shutdown(wait=False)

    def _send_all(self, rest: memoryview) -> None:
        try:
            self._socket.sendall(rest)
        except OSError:
            self._on_break()

    def _read(self, on_message: Callable[[bytes], None]) -> None:
        try:
            with contextlib.suppress(OSError, struct.error), self._socket.makefile("rb") as stream:
                while True:
                    [size] = HEADER.unpack(stream.read(HEADER.size))
                    if len(message := stream.read(size)) < size:
                        return
                    on_message(message)
        finally:
            self._on_break()


def framed(message: bytes) -> bytes:
    return HEADER.pack(len(message)) + message


def _configured(sock: socket.socket, timeout_s: float) -> socket.socket:
    """Heartbeats use other connections, so TCP itself must notice if only this one is cut."""
    sock.settimeout(None)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    limit_ms = round(1000 * min(timeout_s + _AFTER_HEARTBEATS_S, 86_400))
    options = {"NODELAY": 1, "KEEPIDLE": 1, "KEEPINTVL": 1, "USER_TIMEOUT": limit_ms}
    for name, value in options.items():
        if option := getattr(socket, f"TCP_{name}", None):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return sock


def _shut_down(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)  # `close` alone would not wake a thread blocked on it.
    sock.close()
