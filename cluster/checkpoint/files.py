"""How one load of a model gets at its weight files: on this node's disk, or else from the Hub."""

from collections.abc import Iterable
from functools import partial

from huggingface_hub import constants

from cluster.checkpoint import hub, pinning
from cluster.checkpoint.pinning import Report
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import Form, Readable, StoredTensor, read_header
from cluster.disk.memo import Version
from cluster.errors import ModelError


class Files:
    """Of a pinned source, it gives only files that hold what was pinned."""

    def __init__(self, source: ModelSource, report: Report) -> None:
        self.source, self._report = source, report
        self._checked: dict[str, Version] = {}

    def own(self, filename: str) -> Version | None:
        """None if this node has no such file. It raises if the one that it has is wrong."""
        if filename not in self._checked and (path := self.source.local(filename)):
            on_progress = partial(self._report, f"checking {filename}")
            self._checked[filename] = pinning.checked(self.source, filename, path, on_progress)
        return self._checked.get(filename)

    def whole(self, filename: str) -> Version | None:
        """None if the model has no such file."""
        try:
            if found := self.own(filename):
                return found
        except ModelError:
            # Only a link to a blob is known to be the Hub client's, and not the user's own work.
            path = self.source.root / filename
            if not self.source.commit or constants.HF_HUB_OFFLINE or not hub.is_blob(path):
                raise
            path.resolve().unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        on_progress = partial(self._report, f"downloading {filename}")
        if self.source.fetch(filename, on_progress, lambda why: self._report(why, 0, 0)):
            return self.own(filename)
        return None

    def header(self, filename: str) -> dict[str, Readable] | None:
        """The tensors of a safetensors file."""
        return dict(read_header(found)) if (found := self.whole(filename)) else None

    def tensor(self, filename: str, form: Form, offset: int) -> Readable:
        if not (found := self.whole(filename)):
            raise ModelError(f"{self.source.name} has no {filename}")
        return StoredTensor(form, found, offset)

    def prefetch(self, tensors: Iterable[Readable]) -> None:
        """These will soon be read."""
