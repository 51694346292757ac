"""Read chosen tensors, or slices of them, without holding any of them whole."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from cluster.checkpoint.files import Files
from cluster.checkpoint.identity import META_FILE, MODEL_FILE
from cluster.checkpoint.joined import JoinedTensor, Slice, form_of
from cluster.checkpoint.pinning import Report
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import DTYPES, Form, Readable
from cluster.errors import ModelError

if TYPE_CHECKING:
    from cluster.checkpoint.gguf.tensors import GgufTensors
    from cluster.checkpoint.shards import Shards

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_PIECE_VALUES = 1 << 20
ROW_MULTIPLE = 32  # Pieces begin on a panel of the packed layout.


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Weights:
    """Safetensors, shards or GGUF. A file is downloaded when it is first needed."""

    def __init__(self, source: ModelSource, report: Report, files: Files | None = None) -> None:
        """`files` take the place of this node's own."""
        self._source, self._access = source, files or Files(source, report)
        self._headers: dict[str, dict[str, Readable]] = {}
        self._files: dict[str, str] = {}
        self._shards: Shards | None = None
        self.gguf: GgufTensors | None = None
        folder = source.folder()
        if source.gguf:
            from cluster.checkpoint.gguf import tensors

            self.gguf = tensors.GgufTensors(folder, self._access.tensor)
            self._files = dict.fromkeys(self.gguf.parameters, source.gguf[0])
            return
        if has_meta := os.path.lexists(folder / META_FILE):
            # Imported here, so that an ordinary model loads on a machine without pydantic.
            from cluster.checkpoint import meta, shards

            if isinstance(found := meta.read_meta(folder), meta.PipelineMeta):
                self._shards = shards.Shards(source.root, found, report, self._access.whole)
                return
        if (index := source.index()) is not None:
            self._files = index
        elif has_meta and self._access.header(MODEL_FILE) is None:
            raise ModelError(
                f"{source.name} is a training checkpoint: merge it with `stagecoach consolidate`"
            )
        else:
            self._files = dict.fromkeys(self._header(MODEL_FILE), MODEL_FILE)

    @property
    def are_shards(self) -> bool:
        return self._shards is not None

    def __contains__(self, name: str) -> bool:
        return name in (self._shards.meta.tensors if self._shards else self._files)

    def names(self) -> list[str]:
        """Read from the index, so no weights are downloaded."""
        return list(self._shards.meta.tensors if self._shards else self._files)

    def forms(self) -> dict[str, Form]:
        """Every tensor, of whatever type, with any that a file holds but the index omits."""
        for filename in sorted(set(self._files.values())):
            self._files = dict.fromkeys(self._header(filename), filename) | self._files
        return {name: self.form(name) for name in self.names()}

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
        tensor = self.tensor(name, part)
        shape, dtype = tensor.form.shape, getattr(torch, DTYPES[tensor.form.dtype][0])
        rows, *rest = tensor.box(part)
        step = rows_in_a_piece(math.prod(shape[1:]))
        for first in range(0, len(rows), step):
            piece = tensor.read((rows[first : first + step], *rest))
            yield first, torch.from_numpy(piece).view(dtype).squeeze(-1)

    def runs(self, name: str, part: Slice | None = None) -> Iterator[np.ndarray]:
        """The bytes of a tensor of any type, or of its `part`, in order."""
        return self.tensor(name, part).runs(part)

    def form(self, name: str) -> Form:
        if self.gguf:
            return self.gguf.form(name)
        return (self._shards.meta.tensors[name] if self._shards else self.tensor(name)).form

    def prefetch(self, names: Iterable[str]) -> None:
        """Get these together, if they are on another node. Shards come as whole files."""
        if self.gguf:
            self._access.prefetch(part for name in names for part in self.gguf.stored(name))
        elif not self._shards:
            self._access.prefetch(self.tensor(name).parts[0][1] for name in names)

    def tensor(self, name: str, part: Slice | None = None) -> JoinedTensor:
        """It can be read at least within `part`."""
        if self._shards:
            return self._shards.tensor(name, part)
        if self.gguf:
            return JoinedTensor.whole(self.gguf.tensor(name))
        filename = self._files[name]
        if name not in (header := self._header(filename)):
            raise ModelError(
                f"{filename} of {self._source.name} has no tensor {name}, though its index says so"
            )
        return JoinedTensor.whole(header[name])

    def _header(self, filename: str) -> dict[str, Readable]:
        if filename not in self._headers:
            if (header := self._access.header(filename)) is None:
                if filename == MODEL_FILE:
                    raise self._source.no_weights()
                raise ModelError(f"{self._source.name} has no {filename}")
            self._headers[filename] = header
        return self._headers[filename]


def rows_in_a_piece(row_values: int) -> int:
    return ROW_MULTIPLE * max(1, _PIECE_VALUES // (ROW_MULTIPLE * row_values))


def tensor_from(form: Form, runs: Iterable[np.ndarray]) -> torch.Tensor:
    data = torch.empty(form.nbytes, dtype=torch.uint8)
    unfilled = data.numpy()
    for run in runs:
        unfilled[: len(run)] = run
        unfilled = unfilled[len(run) :]
    return data.view(getattr(torch, DTYPES[form.dtype][0])).view(form.shape)
