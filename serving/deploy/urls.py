"""The URLs at which a server can be reached."""

import contextlib
import ipaddress
import socket

from cluster.config.parts import ServerSettings
from cluster.runtime.membership.addresses import head_address, outward_addresses


def urls_of(settings: ServerSettings, cluster_address: str) -> list[str]:
    """Call it on the machine that listens. Others are known to reach `cluster_address`."""
    hosts = [host := settings.host]
    if (bound := _wildcard(host)) is not None:
        takes_ipv4 = bound.version == 4 or _is_dual_stack()
        hosts = [a for a in outward_addresses() if (bound.version == 6 if ":" in a else takes_ipv4)]
        hosts.sort(key=lambda address: (address != cluster_address, ":" in address))
        hosts = hosts or ["127.0.0.1" if bound.version == 4 else "::1"]
    scheme, route = "https" if settings.ssl_certfile else "http", settings.route_prefix.rstrip("/")
    return [f"{scheme}://{head_address(one, settings.port)}{route}" for one in hosts]


def _wildcard(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """No name is looked up, since a front calls this on its event loop."""
    with contextlib.suppress(OSError):
        [(*_, place), *_] = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)
        if (address := ipaddress.ip_address(place[0])).is_unspecified:
            return address
    return None


def _is_dual_stack() -> bool:
    """Serve leaves this as the system has it."""
    with socket.socket(socket.AF_INET6) as probe:
        return not probe.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
