"""Mutual TLS 1.3 between processes whose certificates one authority has signed."""

import os
import ssl
from typing import NamedTuple

from cluster.errors import ConfigError

_VARIABLES = "RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY"


class Files(NamedTuple):
    """Paths of PEM files. They are read anew for each context."""

    authority: str
    certificate: str
    key: str

    def variables(self) -> dict[str, str]:
        """With these, a Ray encrypts its calls, and we our links."""
        return {"RAY_USE_TLS": "1", **dict(zip(_VARIABLES, self, strict=True))}

    def server_context(self) -> ssl.SSLContext:
        context = self._context(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0  # No session is resumed.
        return context

    def client_context(self) -> ssl.SSLContext:
        """As Ray does, it checks the address that is called against the server's certificate."""
        return self._context(ssl.PROTOCOL_TLS_CLIENT)

    def _context(self, side: int) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
        context.load_verify_locations(self.authority)
        context.load_cert_chain(self.certificate, self.key)
        return context


def of_ray() -> Files | None:
    """None if this process's Ray has no TLS."""
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return None
    if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
        raise ConfigError(f"RAY_USE_TLS is set, so {' and '.join(missing)} must be too")
    return Files(*(os.environ[name] for name in _VARIABLES))
