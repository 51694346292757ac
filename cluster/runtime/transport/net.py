"""This machine's interfaces and ports."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

import psutil

from cluster.errors import PipelineError


def interface_of(address: str) -> str:
    """The interface that owns `address`. The host's name may resolve to another, or to loopback."""
    wanted = ipaddress.ip_address(socket.getaddrinfo(address, None)[0][4][0])
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                own = ipaddress.ip_address(entry.address.partition("%")[0])
                if own == wanted or (own.is_loopback and wanted.is_loopback):
                    return name
    raise PipelineError(f"no interface of this machine has its node's address, {address}")


def use_interface_of(address: str) -> str | None:
    """Point Gloo and NCCL at it, unless the user has chosen for them."""
    try:
        interface = interface_of(address)
    except (PipelineError, OSError):  # Behind NAT, where only the `ray` link can work.
        return os.environ.get("GLOO_SOCKET_IFNAME")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # "=" asks for an exact match.
    return os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def use_only_interface_of(address: str) -> None:
    """The same, whatever the user has chosen."""
    for name in "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME":
        os.environ.pop(name, None)
    use_interface_of(address)


def listen(host: str) -> socket.socket:
    """On that address alone, and a port that the system picks."""
    return socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port that a server may still bind by number, but that the kernel will not hand out."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))  # It never listens. BSD shares a port only between unequal addresses.
        yield holder.getsockname()[1]


def keep_alive(sock: socket.socket, **options: int) -> None:
    """`options` are TCP's, without `TCP_`. Those that this system lacks are left out."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in options.items():
        if option := getattr(socket, f"TCP_{name}", None):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)


def free_port() -> int:
    with reserved_port() as port:
        return port


def why_not_listen(host: str, port: int) -> str | None:
    try:
        family, *_ = socket.getaddrinfo(host, port)[0]
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    except UnicodeError:
        return "that is not a host name"
    return None


def why_not_connect(host: str, port: int, timeout_s: float) -> str | None:
    try:
        socket.create_connection((host, port), timeout_s).close()
    except OSError as error:
        return error.strerror or f"no answer in {timeout_s:g} s"
    return None
