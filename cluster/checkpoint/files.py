"""How one load of a model gets at its weight files: on this node's disk, or else from the Hub."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import Form, Readable, StoredTensor, read_header
from cluster.errors import ModelError

# Called with a file's name, its bytes done and its total bytes.
OnFile = Callable[[str, int, int], None]


class Files:
    def __init__(self, source: ModelSource, on_download: OnFile) -> None:
        self.source, self._on_download = source, on_download

    def whole(self, filename: str) -> Path | None:
        """None if the model has no such file."""
        return self.source.fetch(filename, partial(self._on_download, filename))

    def header(self, filename: str) -> dict[str, Readable] | None:
        """The tensors of a safetensors file."""
        return dict(read_header(path)) if (path := self.whole(filename)) else None

    def tensor(self, filename: str, form: Form, offset: int) -> Readable:
        if not (path := self.whole(filename)):
            raise ModelError(f"{self.source.name} has no {filename}")
        return StoredTensor(form, path, offset)

    def prefetch(self, tensors: Iterable[Readable]) -> None:
        """These will soon be read."""
