"""Read our pipeline- and tensor-parallel shards from whichever rank folders are present."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cluster.checkpoint.identity import META_FILE, MODEL_FILE
from cluster.checkpoint.joined import JoinedTensor, Slice, form_of
from cluster.checkpoint.meta import PipelineMeta, present_ranks, rank_name, rank_names
from cluster.checkpoint.output import OnProgress
from cluster.checkpoint.tensor_file import StoredTensor, read_header
from cluster.disk.memo import Content, Version, verified
from cluster.errors import ModelError


def rank_files(meta: PipelineMeta) -> dict[str, Content]:
    """What each rank's file should hold, by its name."""
    return {
        f"{rank_name(rank)}/{MODEL_FILE}": Content(file.bytes, f"{file.crc32:08x}", "crc32")
        for rank, file in enumerate(meta.files)
    }


class Shards:
    """A rank's file is checked in full before the first byte of it is used."""

    def __init__(
        self,
        folder: Path,
        meta: PipelineMeta,
        report: OnProgress,
        fetch: Callable[[str], Version | None] | None = None,
    ) -> None:
        """`fetch` finds a file that may not be in `folder` yet."""
        self._folder, self.meta, self._report, self._fetch = folder, meta, report, fetch
        self._headers: dict[int, dict[str, StoredTensor]] = {}
        self._lock = threading.Lock()  # Many threads read, and one fetches and checks a file.

    def tensor(self, name: str, part: Slice | None = None) -> JoinedTensor:
        """Return the tensor, readable at least within `part`."""
        record = self.meta.tensors[name]
        holders: dict[int, list[int]] = {}  # By where their slice begins.
        for rank, held in record.parts().items():
            if not (held and part and _disjoint(held, part)):
                holders.setdefault(held.start if held else 0, []).append(rank)
        with self._lock:
            found = {start: self._any_of(ranks) for start, ranks in holders.items()}
        if needed := [holders[start] for start, header in found.items() if header is None]:
            absent = sorted(set(range(self.meta.world_size)) - set(present_ranks(self._folder)))
            raise ModelError(
                f"{self._folder} is missing {rank_names(absent)}; tensor {name} needs "
                + " and ".join(rank_names(ranks, " or ") for ranks in needed)
            )
        parts = [(start, header[name]) for start, header in found.items() if header]
        return JoinedTensor(record.form, record.axis, parts)

    def header(self, rank: int) -> dict[str, StoredTensor] | None:
        """The tensors that a rank holds. None if its file is not available."""
        if rank in self._headers:
            return self._headers[rank]
        filename = f"{rank_name(rank)}/{MODEL_FILE}"
        found = self._fetch(filename) if self._fetch else Version(self._folder / filename)
        if found is None or not (path := found.path).is_file():
            return None
        on_progress = partial(self._report, f"checking {filename}")
        header = read_header(verified(path, rank_files(self.meta)[filename], on_progress))
        listed = {
            name: form_of(record.form, record.parts()[rank])
            for name, record in self.meta.tensors.items()
            if rank in record.ranks
        }
        if mismatched := listed.items() ^ {(name, stored.form) for name, stored in header.items()}:
            raise ModelError(f"{path} and {META_FILE} disagree about tensor {min(mismatched)[0]}")
        self._headers[rank] = header
        return header

    def _any_of(self, ranks: list[int]) -> dict[str, StoredTensor] | None:
        # Prefer a file that is already verified.
        by_cost = sorted(ranks, key=lambda rank: rank not in self._headers)
        return next(filter(None, map(self.header, by_cost)), None)


def _disjoint(one: Slice, other: Slice) -> bool:
    return one.axis == other.axis and (one.end <= other.start or other.end <= one.start)
