"""A machine's own certificate, the cluster's authority, and the token that pins that authority."""

import hashlib
import ipaddress
import re
import secrets
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from cluster.errors import ConfigError
from cluster.runtime.membership.roster import Secrets

# A machine that lost power may not know the date. Certificates are revoked by removal, not by age.
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
_TOKEN = re.compile("sc1([0-9a-f]{32})[0-9a-f]{32}")  # The authority's fingerprint, then a secret.


class KeyPair(NamedTuple):
    certificate: str  # Both are PEM.
    key: str


def fingerprint(certificate: str | bytes) -> str:
    """Of PEM text or DER bytes. A machine's is its id."""
    der = ssl.PEM_cert_to_DER_cert(certificate) if isinstance(certificate, str) else certificate
    return hashlib.sha256(der).hexdigest()[:32]


def pin_of(token: str) -> str:
    if not (found := _TOKEN.fullmatch(token)):
        raise ConfigError(
            "the token is incomplete, or is from an earlier version: run `stagecoach up` on a "
            "machine of the cluster to see the right one"
        )
    return found[1]


def new_machine() -> KeyPair:
    """It signs itself, since a removed machine still knows the authority's old key."""
    return _issue("machine", None, [x509.BasicConstraints(ca=False, path_length=None)])


def new_secrets(excluded: frozenset[str] = frozenset()) -> Secrets:
    uses = x509.KeyUsage(True, False, False, False, False, True, False, False, False)
    authority = _issue("cluster", None, [x509.BasicConstraints(ca=True, path_length=0), uses])
    pin = fingerprint(authority.certificate)
    return Secrets(pin, f"sc1{pin}{secrets.token_hex(16)}", *authority, excluded)


def new_node(cluster: Secrets, address: str) -> KeyPair:
    """For Ray and our own links. gRPC checks the address that it calls against the certificate."""
    addresses = {ipaddress.ip_address(one) for one in (address, "127.0.0.1", "::1")}
    names = x509.SubjectAlternativeName(
        [*map(x509.IPAddress, addresses), x509.DNSName("localhost")]
    )
    return _issue("node", KeyPair(cluster.certificate, cluster.key), [names])


def _issue(kind: str, signer: KeyPair | None, extensions: Sequence[x509.ExtensionType]) -> KeyPair:
    signing_key = key = ec.generate_private_key(ec.SECP256R1())
    # OpenSSL finds a trusted certificate by its name, so no two may share one.
    issuer = name = x509.Name.from_rfc4514_string(f"CN=stagecoach {kind} {secrets.token_hex(8)}")
    if signer:
        loaded = serialization.load_pem_private_key(signer.key.encode(), None)
        assert isinstance(loaded, ec.EllipticCurvePrivateKey)
        signing_key = loaded
        issuer = x509.load_pem_x509_certificate(signer.certificate.encode()).subject
    builder = x509.CertificateBuilder(
        issuer, name, key.public_key(), x509.random_serial_number(), _EARLIEST, _LATEST
    )
    own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    signer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key())
    for extension in *extensions, own_id, signer_id:
        is_critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, is_critical)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    certificate = builder.sign(signing_key, hashes.SHA256()).public_bytes(pem)
    return KeyPair(certificate.decode(), private.decode())
