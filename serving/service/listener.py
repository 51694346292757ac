"""Where a front listens: at its machine's address if it can, and else on any port of loopback."""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp

from cluster.config.parts import ServerSettings
from cluster.errors import ConfigError
from cluster.runtime.transport import net
from serving.deploy.certificate import check_certificate
from serving.deploy.urls import urls_of

_KEEP_ALIVE_S = 90  # As Serve's.
_SOCKET_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")
_LISTENING = "0A"


class _Place(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 0
    certfile: str | None = None
    keyfile: str | None = None
    is_shared: bool = False
    written_ns: int = 0  # Of the certificate, so that a renewed one is taken up.


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """A front may have several, of which all but one are finishing their responses."""
        yield


class Listener:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self.problem = app, ""
        self._place: _Place | None = None
        self._server: _Server | None = None
        self._bound, self._listeners = ServerSettings.model_construct(), 0
        self._tasks: set[asyncio.Task[None]] = set()

    def urls(self, cluster_address: str) -> list[str]:
        return urls_of(self._bound, cluster_address)

    async def settle(self, address: ServerSettings, is_idle: bool, is_lent: bool) -> None:
        """Call it often. An idle front shares its port with a proxy of Serve's, and then leaves."""
        files = address.ssl_certfile, address.ssl_keyfile
        is_shared = is_idle and _SOCKET_TABLES[0].exists()
        wanted = _Place(address.host, address.port, *files, is_shared, _written_ns(files[0]))
        if is_idle and is_lent:
            problem = f"another server of Stagecoach's has port {address.port}"
        elif self._place != wanted:
            problem = await self._move(wanted, address)
        elif is_shared and _count_listeners(wanted.port) > self._listeners:
            problem = f"Ray Serve has port {address.port}"
        else:
            problem = ""
        if problem and self._place != _Place():
            await self._listen(_Place())
        self.problem = problem

    async def _move(self, wanted: _Place, address: ServerSettings) -> str:
        """Why it cannot, if it cannot."""
        try:
            check_certificate(address)
        except ConfigError as error:  # In the middle of a renewal, the old one goes on.
            return "" if self._place and self._place[:-1] == wanted[:-1] else str(error)
        if self._place and self._place.port == wanted.port:
            self._close()
        if not (why := await asyncio.to_thread(net.why_not_listen, wanted.host, wanted.port)):
            try:
                await self._listen(wanted)
                return ""
            except OSError as error:
                why = error.strerror
        return f"cannot listen on {wanted.host} port {wanted.port}: {why}"

    async def _listen(self, place: _Place) -> None:
        config = uvicorn.Config(
            self._app,
            interface="asgi3",
            http="h11",  # The default drops the body of a request that offers an upgrade to HTTP/2.
            ws="none",
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_S,
            ssl_certfile=place.certfile,
            ssl_keyfile=place.keyfile,
            log_config=None,
            log_level="critical",
            access_log=False,
        )
        config.load()
        family = socket.getaddrinfo(place.host, place.port)[0][0]
        sock = socket.create_server(
            (place.host, place.port),
            family=family,
            reuse_port=place.is_shared,
            dualstack_ipv6=place.host == "::" and socket.has_dualstack_ipv6(),
        )
        self._close()
        self._place, self._server = place, _Server(config)
        self._listeners = _count_listeners(place.port) if place.is_shared else 0
        self._bound = ServerSettings.model_construct(
            host=place.host, port=sock.getsockname()[1], ssl_certfile=place.certfile
        )
        self._tasks.add(task := asyncio.create_task(self._server.serve([sock])))
        task.add_done_callback(self._tasks.discard)
        while not self._server.started:
            await asyncio.wait([task], timeout=0.001)
            if task.done():
                task.result()

    def _close(self) -> None:
        """The port is free at once, and open responses go on."""
        if self._server:
            self._server.should_exit = True
            for listening in self._server.servers:
                listening.close()
        self._place = self._server = None


def _written_ns(path: str | None) -> int:
    with contextlib.suppress(OSError):
        return Path(path).stat().st_mtime_ns if path else 0
    return 0


def _count_listeners(port: int) -> int:
    """Linux lists them before its connections."""
    count = 0
    for table in _SOCKET_TABLES:
        with contextlib.suppress(OSError), table.open() as lines:
            rows = map(str.split, itertools.islice(lines, 1, None))
            listening = itertools.takewhile(lambda row: row[3] == _LISTENING, rows)
            count += sum(row[1].endswith(f":{port:04X}") for row in listening)
    return count
