"""The certificate with which the API is served over HTTPS."""

import ssl
from pathlib import Path
from typing import NoReturn

from cluster.config.parts import ServerSettings
from cluster.errors import ConfigError, os_errors_as

_MOST_BYTES = 1 << 20


def check_certificate(settings: ServerSettings) -> None:
    """Call it on the machine that listens. `ssl` itself names neither the file nor its fault."""
    if not (certfile := settings.ssl_certfile):
        if settings.ssl_keyfile:
            raise ConfigError("--ssl-keyfile needs its certificate, as --ssl-certfile")
        return
    keyfile = settings.ssl_keyfile or certfile
    _check_holds(certfile, "certificate")
    _check_holds(keyfile, "private key", "" if settings.ssl_keyfile else ": give --ssl-keyfile")

    def refuse_password() -> NoReturn:
        raise ConfigError(f"the private key {keyfile} has a password: give one that has none")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError(f"{keyfile} is not the key of the certificate {certfile}") from None
        why = (error.reason or "damaged").lower().replace("_", " ")
        raise ConfigError(f"cannot use the certificate {certfile} with {keyfile}: {why}") from None


def _check_holds(path: str, kind: str, advice: str = "") -> None:
    with os_errors_as(ConfigError, f"cannot read the {kind} {path}"), Path(path).open("rb") as file:
        if f"{kind.upper()}-----".encode() not in file.read(_MOST_BYTES):
            raise ConfigError(f"{path} holds no {kind} in PEM format{advice}")
