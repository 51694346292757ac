"""Run one of Ray's HTTP servers only once it is called, and for this machine alone.

Its dashboard and agents take seconds to start and gigabytes to run, and have no TLS. This file
stands in for one, so it imports only the standard library.
"""

import contextlib
import ctypes
import os
import runpy
import select
import socket
import struct
import sys
from collections.abc import Sequence

Address = tuple[str, int]

_PARENT_S = 5
_SO_ATTACH_FILTER, _ARRIVED_ON, _LOOPBACK = 26, 0xFFFFF008, 1
# In classic BPF: load the packet's interface, keep all of it if that is loopback, or else none.
_ONLY_LOOPBACK = (
    (0x20, 0, 0, _ARRIVED_ON),
    (0x15, 0, 1, _LOOPBACK),
    (6, 0, 0, 2**32 - 1),
    (6, 0, 0, 0),
)


def command(own: Address, *woken: Address) -> list[str]:
    """What goes before the script. When it wakes, it wakes those at the other addresses."""
    addresses = ",".join(f"{host}@{port}" for host, port in (own, *woken))
    return [sys.executable, "-u", "-P", __file__, addresses]


def wake(address: Address) -> None:
    with contextlib.suppress(OSError):  # Its node has not started, or is ending.
        socket.create_connection(address).close()


def _confine(sock: socket.socket) -> None:
    """Ray calls its agents at the node's own address, so they cannot simply bind to loopback."""
    if sys.platform == "linux":
        code = ctypes.create_string_buffer(
            b"".join(struct.pack("HBBI", *op) for op in _ONLY_LOOPBACK)
        )
        program = struct.pack("HP", len(_ONLY_LOOPBACK), ctypes.addressof(code))
        sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def _confine_servers(waiting: dict[Address, socket.socket]) -> None:
    """A server gets the socket that is `waiting` at its address, with the callers in its queue.

    gRPC makes its own sockets, which have TLS.
    """
    usual = socket.socket.bind

    def bind(sock: socket.socket, address: Address) -> None:
        if sock.family == socket.AF_UNIX:
            usual(sock, address)
        elif listener := waiting.pop(address[:2], None):
            os.dup2(listener.fileno(), sock.fileno(), inheritable=False)
            sock.settimeout(sock.gettimeout())
            listener.close()
        else:
            _confine(sock)
            usual(sock, address)

    socket.socket.bind = bind  # type: ignore[assignment, method-assign]


def _run(own: Address, woken: Sequence[Address], arguments: list[str]) -> None:
    parent, waiting = os.getppid(), dict[Address, socket.socket]()
    _confine_servers(waiting)
    family = socket.AF_INET6 if ":" in own[0] else socket.AF_INET
    waiting[own] = socket.create_server(own, family=family)
    while not select.select([waiting[own]], [], [], _PARENT_S)[0]:
        if os.getppid() != parent:
            return
    for address in woken:
        wake(address)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    pairs = (one.split("@") for one in sys.argv[1].split(","))
    first, *others = ((host, int(port)) for host, port in pairs)
    _run(first, others, sys.argv[2:])
