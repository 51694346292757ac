"""How one load of a model gets at its weight files: on this node's disk, or else from the Hub."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from huggingface_hub import constants

from cluster.checkpoint import hub, pinning
from cluster.checkpoint.identity import Identity
from cluster.checkpoint.pinning import Report
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import Form, Readable, StoredTensor, read_header
from cluster.disk.memo import Version
from cluster.errors import ModelError

_CHECKED_AT_ONCE = 4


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

    def check_together(self, filenames: Iterable[str]) -> None:
        """The Hub's digest takes one core a file. `own` says later which of them are wrong."""
        paths = {n: p for n in set(filenames) - set(self._checked) if (p := self.source.local(n))}
        done, total = dict.fromkeys(paths, 0), sum(path.stat().st_size for path in paths.values())

        def check(filename: str) -> None:
            def on_progress(nbytes: int, _: int) -> None:
                done[filename] = nbytes
                self._report("checking the weights", sum(done.values()), total)

            with contextlib.suppress(ModelError):
                found = pinning.checked(self.source, filename, paths[filename], on_progress)
                self._checked[filename] = found

        with ThreadPoolExecutor(_CHECKED_AT_ONCE, "checks") as threads:
            list(threads.map(check, paths))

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


def with_sound_parts(source: ModelSource, report: Report) -> ModelSource:
    """A GGUF file from the Hub is checked before its config is read, since it holds that too."""
    if not (source.commit and source.gguf):
        return source
    files = Files(replace(source, identity=Identity({}, {}, source.commit, source.gguf)), report)
    files.check_together(names := source.weight_files())
    for name in names:
        files.whole(name)
    return replace(source, found_as=source.version())
