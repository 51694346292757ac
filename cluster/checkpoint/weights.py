"""Read chosen tensors from safetensors files without holding any of them whole."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from cluster.checkpoint.source import ModelSource
from cluster.errors import ModelError, one_line

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_PIECE_VALUES = 1 << 20
_ROW_MULTIPLE = 32  # Pieces begin on a panel of the packed layout.


class Slice(NamedTuple):
    """Indices `start` to `end`, exclusive, along one axis of a tensor as it is stored."""

    axis: int
    start: int
    end: int

    def shape_in(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return (*whole[: self.axis], self.end - self.start, *whole[self.axis + 1 :])


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Weights:
    """A file is downloaded when one of its tensors is first asked about."""

    def __init__(self, source: ModelSource, on_download: Callable[[str, int, int], None]) -> None:
        self._source, self._on_download = source, on_download
        self._paths: dict[str, Path] = {}
        if (index := source.folder() / _INDEX_FILE).is_file():
            try:
                self._files = dict(json.loads(index.read_bytes())["weight_map"])
            except (ValueError, KeyError, TypeError) as error:
                raise ModelError(f"{index} is malformed: {one_line(error)}") from error
        else:
            with self._open(_SINGLE_FILE) as file:
                self._files = dict.fromkeys(file.keys(), _SINGLE_FILE)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def info(self, name: str) -> TensorInfo:
        with self._open(self._files[name]) as file:
            tensor = file.get_slice(name)
            if tensor.get_dtype() not in _DTYPES:
                raise ModelError(
                    f"tensor {name} is stored as {tensor.get_dtype()}: "
                    "only bfloat16, float16 and float32 weights can be served"
                )
            return TensorInfo(tuple(tensor.get_shape()), _DTYPES[tensor.get_dtype()])

    def read(self, name: str, part: Slice | None = None) -> torch.Tensor:
        if part:
            return torch.cat([piece for _, piece in self.pieces(name, part)])
        with self._open(self._files[name]) as file:
            return file.get_tensor(name).clone()

    def pieces(self, name: str, part: Slice | None = None) -> Iterator[tuple[int, torch.Tensor]]:
        """Runs of the rows of a tensor or of its `part`, each with the index there of its first."""
        shape = self.info(name).shape
        spans = [slice(0, size) for size in shape]
        if part:
            spans[part.axis] = slice(part.start, part.end)
        top, bottom = spans[0].start, spans[0].stop
        step = _ROW_MULTIPLE * max(1, _PIECE_VALUES // (_ROW_MULTIPLE * math.prod(shape[1:])))
        for first in range(top, bottom, step):
            # Opened anew for each piece, since mapped pages count as ours until it is closed.
            with self._open(self._files[name]) as file:
                rows = slice(first, min(bottom, first + step))
                yield first - top, file.get_slice(name)[(rows, *spans[1:])]

    @contextmanager
    def _open(self, filename: str) -> Iterator[Any]:
        if filename not in self._paths:
            path = self._source.fetch(filename, lambda *n: self._on_download(filename, *n))
            if path is None:
                only = " (only safetensors weights are read)" if filename == _SINGLE_FILE else ""
                raise ModelError(f"{self._source.name} has no {filename}{only}")
            self._paths[filename] = path
        try:
            with safe_open(self._paths[filename], framework="pt") as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise ModelError(f"cannot read {self._paths[filename]}: {error}") from error
