"""Certificates for a Ray that `stagecoach up` did not start."""

from pathlib import Path

from cluster.runtime.membership import credentials
from cluster.runtime.transport import tls


def issue(folder: Path, address: str) -> tls.Files:
    """A new authority's, for a node at this address."""
    folder.mkdir(exist_ok=True)
    cluster = credentials.new_secrets()
    files = tls.Files(*(str(folder / name) for name in tls.Files._fields))
    texts = cluster.certificate, *credentials.new_node(cluster, address)
    for path, text in zip(files, texts, strict=True):
        Path(path).write_text(text)
    return files
