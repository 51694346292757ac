"""Without a key, answer only to this server's own names.

A site can point its name at 127.0.0.1 (DNS rebinding), and its pages may then read our answers as
their own. But their `Host` is still the site's name.
"""

import asyncio
import ipaddress
import re
import socket
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.config.parts import ServerSettings
from serving.api.guards.refusal import Guard, Refusal

# No site can have these. The last two are what a container calls the machine that it runs on.
_LOCAL = "localhost", "*.localhost", "host.docker.internal", "host.containers.internal"


def host_of(headers: Headers) -> str:
    """Without its port, its brackets or a final dot."""
    return re.sub(r":\d*$", "", headers.get("host", "")).strip("[]").removesuffix(".").lower()


class OwnHosts(Guard):
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        super().__init__(app)
        short = (machine := socket.gethostname()).partition(".")[0]
        names = *_LOCAL, machine, short, f"{short}.local", settings.host, *settings.allowed_hosts
        self._names = [name.lower() for name in names]
        self._full_name: asyncio.Task[str] | None = None

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not await self._is_own(host := host_of(Headers(scope=scope))):
            raise Refusal(
                403,
                f"a server with no API key answers only to its own names, not to {host!r:.260}: "
                "add that name with --allowed-hosts, or start the server with --api-key",
            )
        await self.app(scope, receive, send)

    async def _is_own(self, host: str) -> bool:
        """A probe may send no `Host`, which a browser always does."""
        if not host or _is_address(host) or any(fnmatchcase(host, own) for own in self._names):
            return True
        # Only now, since a resolver may take seconds.
        self._full_name = self._full_name or asyncio.create_task(asyncio.to_thread(socket.getfqdn))
        return host == (await asyncio.shield(self._full_name)).lower()


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
