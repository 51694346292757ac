"""Read chosen tensors, or slices of them, without holding any of them whole."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from cluster.checkpoint.joined import JoinedTensor, Slice, form_of
from cluster.checkpoint.source import INDEX_FILE, META_FILE, MODEL_FILE, ModelSource
from cluster.checkpoint.tensor_file import DTYPES, Form, StoredTensor, read_header
from cluster.errors import ModelError, one_line

if TYPE_CHECKING:
    from cluster.checkpoint.shards import Shards

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_PIECE_VALUES = 1 << 20
ROW_MULTIPLE = 32  # Pieces begin on a panel of the packed layout.

# Called with a file's name, its bytes done and its total bytes.
OnFile = Callable[[str, int, int], None]


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Weights:
    """An ordinary model or a shard folder. A file is downloaded when it is first needed."""

    def __init__(
        self, source: ModelSource, on_download: OnFile, on_verify: OnFile = lambda *_: None
    ) -> None:
        self._source, self._on_download = source, on_download
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        self._files: dict[str, str] = {}
        self._shards: Shards | None = None
        folder = source.folder()
        if has_meta := os.path.lexists(folder / META_FILE):
            # Imported here, so that an ordinary model loads on a machine without pydantic.
            from cluster.checkpoint import meta, shards

            if isinstance(found := meta.read_meta(folder), meta.PipelineMeta):
                self._shards = shards.Shards(folder, found, on_verify, self._fetch)
                return
        if (index := folder / INDEX_FILE).is_file():
            try:
                self._files = dict(json.loads(index.read_bytes())["weight_map"])
            except (ValueError, KeyError, TypeError) as error:
                raise ModelError(f"{index} is malformed: {one_line(error)}") from error
        elif has_meta and not self._fetch(MODEL_FILE):
            raise ModelError(
                f"{source.name} is a training checkpoint: merge it with `stagecoach consolidate`"
            )
        else:
            self._files = dict.fromkeys(self._header(MODEL_FILE), MODEL_FILE)

    def __contains__(self, name: str) -> bool:
        return name in (self._shards.meta.tensors if self._shards else self._files)

    def names(self) -> list[str]:
        """Read from the index, so no weights are downloaded."""
        return list(self._shards.meta.tensors if self._shards else self._files)

    def forms(self) -> dict[str, Form]:
        """Every tensor, of whatever type, with any that a file holds but the index omits."""
        for filename in sorted(set(self._files.values())):
            self._files = dict.fromkeys(self._header(filename), filename) | self._files
        names = self._shards.meta.tensors if self._shards else self._files
        return {name: self.form(name) for name in names}

    def info(self, name: str) -> TensorInfo:
        dtype, shape = self.form(name)
        if dtype not in _DTYPES:
            raise ModelError(
                f"tensor {name} is stored as {dtype}: "
                "only bfloat16, float16 and float32 weights can be served"
            )
        return TensorInfo(shape, _DTYPES[dtype])

    def read(self, name: str, part: Slice | None = None) -> torch.Tensor:
        return tensor_from(form_of(self.form(name), part), self.runs(name, part))

    def pieces(self, name: str, part: Slice | None = None) -> Iterator[tuple[int, torch.Tensor]]:
        """Runs of the rows of a tensor or of its `part`, each with its first row's index there."""
        tensor = self._tensor(name, part)
        shape, dtype = tensor.form.shape, getattr(torch, DTYPES[tensor.form.dtype][0])
        rows, *rest = tensor.box(part)
        step = rows_in_a_piece(math.prod(shape[1:]))
        for first in range(0, len(rows), step):
            piece = tensor.read((rows[first : first + step], *rest))
            yield first, torch.from_numpy(piece).view(dtype).squeeze(-1)

    def runs(self, name: str, part: Slice | None = None) -> Iterator[np.ndarray]:
        """The bytes of a tensor of any type, or of its `part`, in order."""
        return self._tensor(name, part).runs(part)

    def form(self, name: str) -> Form:
        return (self._shards.meta.tensors[name] if self._shards else self._tensor(name)).form

    def _tensor(self, name: str, part: Slice | None = None) -> JoinedTensor:
        if self._shards:
            return self._shards.tensor(name, part)
        filename = self._files[name]
        if name not in (header := self._header(filename)):
            raise ModelError(
                f"{filename} of {self._source.name} has no tensor {name}, though its index says so"
            )
        return JoinedTensor.whole(header[name])

    def _header(self, filename: str) -> dict[str, StoredTensor]:
        if filename not in self._headers:
            if (path := self._fetch(filename)) is None:
                if filename == MODEL_FILE:
                    raise self._source.no_weights()
                raise ModelError(f"{self._source.name} has no {filename}")
            self._headers[filename] = read_header(path)
        return self._headers[filename]

    def _fetch(self, filename: str) -> Path | None:
        return self._source.fetch(filename, lambda *done: self._on_download(filename, *done))


def rows_in_a_piece(row_values: int) -> int:
    return ROW_MULTIPLE * max(1, _PIECE_VALUES // (ROW_MULTIPLE * row_values))


def tensor_from(form: Form, runs: Iterable[np.ndarray]) -> torch.Tensor:
    data = torch.empty(form.nbytes, dtype=torch.uint8)
    unfilled = data.numpy()
    for run in runs:
        unfilled[: len(run)] = run
        unfilled = unfilled[len(run) :]
    return data.view(getattr(torch, DTYPES[form.dtype][0])).view(form.shape)
