"""The `socket` link: plain TCP. A Ray call takes several times as long.

A listener accepts one caller, which must first send a random key that it was given through Ray.
Nothing else that a stranger sends is read. A caller that gives up tries the next link, so the
listener does not take the connection until the caller has confirmed that it is still there.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable

from cluster.runtime.transport import net
from cluster.runtime.transport.connection import Endpoint, Stream, unless_ended
from cluster.runtime.transport.peer import Peer

_KEY_BYTES, _ACCEPTED, _CONFIRMED = 32, b"\1", b"\2"
_HANDSHAKE_S = 2.0  # A firewall may drop packets without an answer.
# Heartbeats can tell a lost node from a cut link, so TCP's own timeout comes after theirs.
_AFTER_HEARTBEATS_S = 3
_READ_BYTES = 1 << 16


class TcpLink:
    def is_allowed(self, setting: str) -> bool:
        """It is not encrypted, so under Ray's TLS the prompts stay in Ray calls."""
        return setting != "ray" and os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true")

    def offer(self, host: str, timeout_s: float, serve: Callable[[Stream], None]) -> Endpoint:
        listener, key = net.listen(host), secrets.token_bytes(_KEY_BYTES)
        deadline = time.monotonic() + timeout_s

        def accept() -> None:
            with contextlib.suppress(OSError), listener:
                while (left_s := deadline - time.monotonic()) > 0:
                    listener.settimeout(left_s)
                    # On threads, so that a silent stranger holds up no one.
                    threading.Thread(target=greet, args=listener.accept()[:1], daemon=True).start()

        def greet(caller: socket.socket) -> None:
            with contextlib.suppress(OSError), caller:
                caller.settimeout(_HANDSHAKE_S)
                if hmac.compare_digest(caller.recv(_KEY_BYTES), key):
                    caller.sendall(_ACCEPTED)
                    caller.settimeout(timeout_s)
                    if caller.recv(1) == _CONFIRMED:
                        _shut_down(listener)
                        serve(_configured(caller, timeout_s))

        endpoint = Endpoint(key, host, listener.getsockname()[1])
        threading.Thread(target=accept, daemon=True).start()
        return endpoint

    def take(self, peer: Peer, endpoint: Endpoint, timeout_s: float) -> Stream:
        with contextlib.ExitStack() as stack:
            sock = stack.enter_context(socket.create_connection(endpoint[1:], _HANDSHAKE_S))
            sock.sendall(endpoint.key)
            if sock.recv(1) != _ACCEPTED:
                raise ConnectionRefusedError
            sock.sendall(_CONFIRMED)
            stack.pop_all()
            return _configured(sock, timeout_s)


class SocketStream:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._loop: asyncio.AbstractEventLoop | None = None
        self._arrived = asyncio.Queue[bytes]()

    def write(self, data: memoryview, wait_s: float | None) -> int:
        if wait_s != 0:
            self._wait(select.POLLOUT, wait_s)
        try:
            return self._socket.send(data, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return 0

    def read_into(self, buffer: memoryview, wait_s: float | None) -> int:
        if wait_s is not None and not self._wait(select.POLLIN, wait_s):
            return 0
        return unless_ended(self._socket.recv_into(buffer))

    async def read(self) -> bytes:
        if not self._loop:  # It stays registered, which saves two system calls for each message.
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._socket, self._on_readable)
        return unless_ended(await self._arrived.get())

    def close(self) -> None:
        if self._loop and self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._arrived.put_nowait(b"")
        _shut_down(self._socket)

    def _on_readable(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES, socket.MSG_DONTWAIT)
            self._arrived.put_nowait(unless_ended(data))
        except BlockingIOError:
            pass
        except OSError:
            self.close()

    def _wait(self, event: int, wait_s: float | None) -> bool:
        if (descriptor := self._socket.fileno()) < 0:
            return True  # It is closed, as the call that follows will find.
        poll = select.poll()
        poll.register(descriptor, event)
        return bool(poll.poll(wait_s and 1000 * wait_s))


def _configured(sock: socket.socket, timeout_s: float) -> SocketStream:
    """Heartbeats use other connections, so TCP itself must notice if only this one is cut."""
    sock.settimeout(None)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    limit_ms = round(1000 * min(timeout_s + _AFTER_HEARTBEATS_S, 86_400))
    options = {"NODELAY": 1, "KEEPIDLE": 1, "KEEPINTVL": 1, "USER_TIMEOUT": limit_ms}
    for name, value in options.items():
        if option := getattr(socket, f"TCP_{name}", None):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return SocketStream(sock)


def _shut_down(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)  # `close` alone would not wake a thread blocked on it.
    sock.close()
