"""Open GGUF files for their metadata. Of a file on the Hub, only the start is downloaded."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from cluster.checkpoint import hub
from cluster.checkpoint.download import read_range
from cluster.checkpoint.gguf.header import Part
from cluster.disk import digests
from cluster.errors import ModelError

# The first part has the vocabulary, and the others only their tables of tensors.
_FIRST_BYTES, _LATER_BYTES = 32 << 20, 2 << 20


def open_parts(
    paths: Mapping[str, Path | None],
    repository: str,
    commit: str | None,
    scratch: Path,
    has_vocabulary: bool = True,
) -> dict[str, Part]:
    """`paths` has None for a file that is not on this node."""

    def from_hub(name: str, offset: int, length: int) -> tuple[bytes, int]:
        try:
            return read_range(repository, str(commit), name, offset, length)
        except Exception as error:
            raise ModelError(f"cannot get {name} of {repository}: {hub.reason(error)}") from error

    def read(name: str, offset: int, length: int) -> bytes:
        if not (path := paths[name]):
            return from_hub(name, offset, length)[0]
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    parts = dict[str, Part]()
    for name, path in paths.items():
        if path:
            parts[name] = Part(path, partial(read, name))
            continue
        known = _FIRST_BYTES if has_vocabulary and not parts else _LATER_BYTES
        start, size = from_hub(name, 0, known)
        with (path := scratch / digests.of_values(name)).open("wb") as file:
            file.write(start)
            file.truncate(size)  # The rest is a hole, which takes no disk.
        parts[name] = Part(path, partial(read, name), known)
    return parts
