"""The head's address, and the one at which other machines reach this one."""

import contextlib
import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

import psutil

from cluster.errors import ConfigError, PipelineError

ALONE = "127.0.0.1"  # The address of a cluster that no other machine can join.
_CONNECT_S = 4
# Bridges to this machine's own containers and virtual machines.
_INTERNAL = "docker", "br-", "virbr", "veth", "cni", "flannel", "lxcbr", "lxdbr", "podman", "vmnet"


def head_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            parts.hostname.encode("idna")
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ConfigError(
        f"the head should be HOST:PORT, as `stagecoach up` prints it, not {address!r:.100}"
    )


def outward_addresses() -> list[str]:
    """Those that another machine may reach."""
    return [address for address, name in _addresses().items() if not name.startswith(_INTERNAL)]


def own_address(asked: str | None) -> str:
    """`asked` is an address or an interface. Without it, there must be only one to choose."""
    if asked == ALONE:
        return asked
    found = _addresses()
    if asked:
        chosen = [address for address, name in found.items() if asked in (address, name)]
    else:
        chosen = outward_addresses()
    chosen = [address for address in chosen if ":" not in address] or chosen
    if len(chosen) == 1:
        return chosen[0]
    if not found:
        raise ConfigError("this machine is on no network: `stagecoach serve` alone needs none")
    listed = ", ".join(f"{address} ({found[address]})" for address in chosen or found)
    wrong = f"no address {asked!r:.100}" if asked and not chosen else "several addresses"
    raise ConfigError(
        f"this machine has {wrong}: give --host the one that the others can reach, of {listed}"
    )


def address_now(asked: str | None, usual: str, last: str, others: Sequence[str]) -> str:
    """After a reboot, a new lease or a pulled cable. With none, the last stays until one comes.

    It returns to its `usual` interface, since another may be slow or may not reach the others.
    """
    found = {one: name for one, name in _addresses().items() if _family(one) == _family(last)}
    outward = [one for one in found if not found[one].startswith(_INTERNAL)]
    likely = [last, *filter(None, map(_source_for, others)), *outward * (len(outward) == 1)]
    fitting = [one for one in (*likely, *found) if (asked or usual) in (one, found.get(one))]
    usable = (one for one in (*fitting, *([] if asked else likely)) if one in found)
    return last if last == ALONE else next(usable, last)


def interface_with(address: str) -> str:
    return _addresses().get(address, "")


def hardware(only_used: bool = False) -> set[str]:
    """Its network cards' addresses. Docker gives the same ones out on every machine."""
    used = {name for name in _addresses().values() if not name.startswith(_INTERNAL)}
    return {
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in (entries if name in used or not only_used else ())
        if entry.family == psutil.AF_LINK and not entry.address.startswith(("00:00:00", "02:42"))
    }


def connection_to(address: str) -> socket.socket:
    host, port = host_and_port(address)
    try:
        return socket.create_connection((host, port), _CONNECT_S)
    except socket.gaierror as error:
        why, advice = error.strerror, "use the address that `stagecoach up` printed"
    except ConnectionRefusedError:
        why, advice = f"port {port} is closed", f"run `stagecoach up` on {host}, or open the port"
    except OSError as error:
        why = error.strerror or f"no answer in {_CONNECT_S} s"
        advice = f"check that {host} is on this network, and that no firewall drops port {port}"
    raise PipelineError(f"cannot reach {address} ({why}): {advice}")


def _source_for(other: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket(_family(other), socket.SOCK_DGRAM) as sock:
        sock.connect((other, 9))  # It sends nothing, but chooses a route.
        return str(sock.getsockname()[0])
    return None


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _addresses() -> dict[str, str]:
    """Each one's interface."""
    states, found = psutil.net_if_stats(), {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries if name in states and states[name].isup else ():
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(entry.address)
                # Two machines joined by a cable have only IPv4's link-local addresses.
                if not (address.is_loopback or (address.is_link_local and address.version == 6)):
                    found[entry.address] = name
    return found
