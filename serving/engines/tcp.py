"""Connections between fronts and engines: MessagePack over the cluster's mutual TLS."""

import asyncio
import struct
from types import UnionType
from typing import Any

import msgspec

from cluster.errors import ConfigError, PipelineError, RequestError, one_line
from cluster.runtime.membership import record
from cluster.runtime.transport import net, tls
from cluster.runtime.transport.peer import decoder, encoder
from serving.engines.messages import Connection, ToEngine, ToFront
from serving.engines.port import EnginePort

_HEADER = struct.Struct("!I")
_CONNECT_S = 10
# The daemon tells a front of a lost head sooner. These free an engine of a lost front's requests.
_KEEP_ALIVE = {"KEEPIDLE": 10, "KEEPINTVL": 2, "KEEPCNT": 5, "USER_TIMEOUT": 20_000}


class _Stream:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, received: UnionType
    ) -> None:
        self._reader, self._writer, self._decoder = reader, writer, decoder(received)
        net.keep_alive(writer.get_extra_info("socket"), **_KEEP_ALIVE)

    def send(self, message: ToEngine | ToFront) -> None:
        try:
            data = encoder.encode(message)
        except (OverflowError, UnicodeError, RecursionError) as error:
            raise RequestError(f"a value is out of range ({one_line(error)})") from None
        if not self._writer.is_closing():
            self._writer.write(_HEADER.pack(len(data)) + data)

    async def receive(self) -> Any:
        try:
            [size] = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
            return self._decoder.decode(await self._reader.readexactly(size))
        except (EOFError, OSError) as error:
            raise PipelineError("the connection to its engine has ended") from error
        except msgspec.DecodeError as error:
            raise PipelineError(f"its engine's message cannot be read ({error})") from error

    def close(self) -> None:
        self._writer.transport.abort()


async def connect(host: str, port: int) -> Connection[ToEngine, ToFront]:
    try:
        async with asyncio.timeout(_CONNECT_S):
            ends = await asyncio.open_connection(host, port, ssl=_files().client_context())
        return _Stream(*ends, ToFront)
    except OSError as error:
        why = error.strerror or "no answer"
        raise PipelineError(
            f"its engine at {host} port {port} cannot be reached ({why})"
        ) from error


async def offer(port: EnginePort, host: str) -> asyncio.Server:
    """On a port that the system picks."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await port.serve(_Stream(reader, writer, ToEngine))

    if not (files := tls.of_ray()):
        raise ConfigError("fronts reach an engine only over TLS, which `stagecoach up` sets up")
    return await asyncio.start_server(serve, sock=net.listen(host), ssl=files.server_context())


def _files() -> tls.Files:
    """A front outlives the secrets, so these are read at each connection."""
    return tls.Files(*(str(record.machine_file(end)) for end in ("ca.crt", "node.crt", "node.key")))
