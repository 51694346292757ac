"""Certificates such as a user gives, for HTTPS or for a Ray of their own."""

import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from cluster.runtime.membership import credentials
from cluster.runtime.transport import tls


def certificate(folder, name="own", password=None):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string("CN=llm.example"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    lock = serialization.BestAvailableEncryption(password) if password else None
    paths = folder / f"{name}.crt", folder / f"{name}.key"
    paths[0].write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    paths[1].write_bytes(key.private_bytes(pem, form, lock or serialization.NoEncryption()))
    return {"ssl_certfile": str(paths[0]), "ssl_keyfile": str(paths[1])}


def issue(folder: Path, address: str) -> tls.Files:
    """A new authority's, for a node at this address."""
    folder.mkdir(exist_ok=True)
    cluster = credentials.new_secrets()
    files = tls.Files(*(str(folder / name) for name in tls.Files._fields))
    texts = cluster.certificate, *credentials.new_node(cluster, address)
    for path, text in zip(files, texts, strict=True):
        Path(path).write_text(text)
    return files
