"""The `socket` link: TCP, with TLS if Ray has it. A Ray call takes several times as long.

A listener accepts one caller, which must first send a random key that it was given through Ray.
Nothing else that a stranger sends is read. A caller that gives up tries the next link, so the
listener does not take the connection until the caller has confirmed that it is still there.
"""

import asyncio
import contextlib
import hmac
import secrets
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable

from cluster.runtime.transport import net, tls
from cluster.runtime.transport.connection import Endpoint, Stream, unless_ended
from cluster.runtime.transport.peer import Peer

_KEY_BYTES, _ACCEPTED, _CONFIRMED = 32, b"\1", b"\2"
_HANDSHAKE_S = 2.0  # A firewall may drop packets without an answer.
# Heartbeats can tell a lost node from a cut link, so TCP's own timeout comes after theirs.
_AFTER_HEARTBEATS_S = 3
_READ_BYTES = 1 << 16
_BATCH_BYTES = 1 << 18  # Encrypted or received at once. Its copies stay in the processor's cache.
_WRITE_BYTES = 1 << 22  # After this much, a writer reports its progress and lets the reader in.


class TcpLink:
    def is_allowed(self, setting: str) -> bool:
        return setting != "ray"

    def offer(self, host: str, timeout_s: float, serve: Callable[[Stream], None]) -> Endpoint:
        context = files.server_context() if (files := tls.of_ray()) else None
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
                stream = _opened(caller, timeout_s, context)
                if hmac.compare_digest(_heard(stream, _KEY_BYTES, _HANDSHAKE_S), key):
                    stream.write(memoryview(_ACCEPTED), 0)
                    if _heard(stream, 1, timeout_s) == _CONFIRMED:
                        _shut_down(listener)
                        serve(stream)

        endpoint = Endpoint(key, host, listener.getsockname()[1])
        threading.Thread(target=accept, daemon=True).start()
        return endpoint

    def take(self, peer: Peer, endpoint: Endpoint, timeout_s: float) -> Stream:
        context = files.client_context() if (files := tls.of_ray()) else None
        with contextlib.ExitStack() as stack:
            sock = stack.enter_context(socket.create_connection(endpoint[1:], _HANDSHAKE_S))
            stream = _opened(sock, timeout_s, context, endpoint.host)
            stream.write(memoryview(endpoint.key), 0)
            if _heard(stream, 1, _HANDSHAKE_S) != _ACCEPTED:
                raise ConnectionRefusedError
            stream.write(memoryview(_CONFIRMED), 0)
            stack.pop_all()
            return stream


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


class TlsStream(SocketStream):
    """OpenSSL works on buffers, and never on the socket.

    So one thread can wait to read while another writes, and a system call moves many records.
    """

    def __init__(self, sock: socket.socket, context: ssl.SSLContext, server: str | None) -> None:
        """`server` is the address that was called, or None at the listening end."""
        super().__init__(sock)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server, server)
        self._lock = threading.Lock()  # For those three. It is never held during a wait.
        self._received = memoryview(bytearray(_BATCH_BYTES))
        self._unsent, self._unsent_count = memoryview(b""), 0
        deadline = time.monotonic() + _HANDSHAKE_S
        while not self._shake_hands():
            if not self._receive(max(0, deadline - time.monotonic())):
                raise TimeoutError

    def write(self, data: memoryview, wait_s: float | None) -> int:
        """Bytes count once all their records are sent. Until then, they must be given again."""
        if wait_s != 0:
            self._wait(select.POLLOUT, wait_s)
        count = 0
        with self._lock:
            while count < min(len(data), _WRITE_BYTES):
                if not self._unsent:
                    self._encrypt(data[count : count + _BATCH_BYTES])
                self._unsent = self._unsent[super().write(self._unsent, 0) :]
                if self._unsent:
                    break
                count += self._unsent_count
        return count

    def read_into(self, buffer: memoryview, wait_s: float | None) -> int:
        while not (count := self._decrypt(buffer)):
            if not self._receive(wait_s):
                break
        return count

    async def read(self) -> bytes:
        while not (count := self._decrypt(self._received)):
            self._feed(await super().read())
        return bytes(self._received[:count])

    def _shake_hands(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self._socket.sendall(self._outgoing.read())
        return True

    def _encrypt(self, data: memoryview) -> None:
        self._unsent_count = len(data)
        while data:
            data = data[self._tls.write(data) :]
        self._unsent = memoryview(self._outgoing.read())

    def _receive(self, wait_s: float | None) -> int:
        return self._feed(self._received[: super().read_into(self._received, wait_s)])

    def _feed(self, records: bytes | memoryview) -> int:
        with self._lock:
            return self._incoming.write(records)

    def _decrypt(self, buffer: memoryview) -> int:
        count, size = 0, len(buffer)
        read: Callable[..., int] = self._tls.read  # type: ignore[assignment]
        with self._lock, contextlib.suppress(ssl.SSLWantReadError):  # A record is incomplete.
            while count < size and (self._incoming.pending or self._tls.pending()):
                count += unless_ended(read(size - count, buffer[count:]))
        return count


def _heard(stream: Stream, size: int, wait_s: float) -> bytes:
    buffer = memoryview(bytearray(size))
    return bytes(buffer[: stream.read_into(buffer, wait_s)])


def _opened(
    sock: socket.socket, timeout_s: float, context: ssl.SSLContext | None, server: str | None = None
) -> SocketStream:
    """Heartbeats use other connections, so TCP itself must notice if only this one is cut."""
    sock.settimeout(None)
    limit_ms = round(1000 * min(timeout_s + _AFTER_HEARTBEATS_S, 86_400))
    net.keep_alive(sock, NODELAY=1, KEEPIDLE=1, KEEPINTVL=1, USER_TIMEOUT=limit_ms)
    return TlsStream(sock, context, server) if context else SocketStream(sock)


def _shut_down(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)  # `close` alone would not wake a thread blocked on it.
    sock.close()
