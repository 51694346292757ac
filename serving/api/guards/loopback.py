"""Whether a name or an address can only mean this machine."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Names are not resolved: whoever owns a domain can point it at 127.0.0.1."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
