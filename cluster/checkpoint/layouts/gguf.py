"""GGUF's quantized matrices, whose rows are blocks that hold both codes and scales."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf.blocks import FLOATS, TYPES
from cluster.checkpoint.joined import JoinedTensor, Slice
from cluster.checkpoint.layouts.layout import Layout, Role
from cluster.checkpoint.layouts.matrix import Matrix, Packed, scheme_of_part
from cluster.checkpoint.weights import ROW_MULTIPLE, Weights, rows_in_a_piece
from cluster.errors import ModelError
from cluster.quantization import Blocks, BlockType, Coding, Piece, Scheme

# Blocks are repacked so fast that threads would queue for the GIL between pieces of the usual size.
_LONGER_PIECES = 4
_READ_BYTES = 4 << 20  # For the same reason, several pieces of a low-bit type are read at once.


class Gguf(Layout):
    """Its config is the one that `gguf/folder.py` writes, with each matrix's type."""

    def __init__(self, settings: dict[str, Any], config: PreTrainedConfig) -> None:
        super().__init__(settings, config)
        self._types: dict[str, str] = settings["types"]
        if unknown := set(self._types.values()) - {*TYPES, *FLOATS}:
            raise self.refusal(f"type {min(unknown)!r}")
        self._scaled = set(settings.get("scaled", ()))
        self._stored_names = {name: name for name in self._types}
        self._embedding = settings["embedding"]  # A tied LM head is this matrix.

    def scheme(self, module: str, role: Role, depth: int) -> Scheme | None:
        return self.scheme_of(module, "weight", role, depth)

    def scheme_of(self, module: str, parameter: str, role: Role, depth: int) -> Scheme | None:
        held = self.held_as(f"{module}.{parameter}", role == "embedding")
        return held if isinstance(held, Scheme) else None

    def held_as(self, name: str, is_tied: bool = False) -> Scheme | torch.dtype | None:
        """None unless the file has it as a matrix of one type."""
        stored = self._stored_names.get(name, self._embedding if is_tied else "")
        if (kind := self._types.get(stored, "")) in TYPES:
            return TYPES[kind].scheme._replace(has_gains=stored in self._scaled)
        return getattr(torch, FLOATS[kind]) if kind in FLOATS else None

    def renamed(self, own_name: Callable[[str], str | None]) -> "Gguf":
        other = copy.copy(self)
        other._stored_names = {own_name(name) or "": name for name in self._types}
        return other

    def find(self, weights: Weights) -> dict[str, list[str]]:
        return {name: [name] for name, kind in self._types.items() if kind in TYPES}

    def open(self, weights: Weights, tensors: list[str], transposed: bool) -> Matrix:
        kind, (*outer, row_bytes) = TYPES[self._types[tensors[0]]], weights.form(tensors[0]).shape
        shape = *outer, row_bytes // sum(kind.sizes) * kind.weights
        scheme = kind.scheme._replace(has_gains=tensors[0] in self._scaled)
        return _Blocks(weights, tensors, shape, scheme, transposed, kind)


@dataclass(frozen=True)
class _Blocks(Matrix):
    kind: BlockType

    def stored(self, part: Slice | None) -> dict[str, Slice | None]:
        return dict.fromkeys(self.tensors)

    def packed(self, part: Slice | None = None, expert: int = 0) -> Packed:
        return self._packed(part, range(expert, expert + 1))

    def joined(self, experts: range) -> Packed | None:
        count, rest = self._run // self.shape[-2], self.shape[-2] % ROW_MULTIPLE
        return self._packed(None, experts[:count]) if count and not rest else None

    @cached_property
    def _gains(self) -> torch.Tensor:
        assert self.weights.gguf
        return torch.from_numpy(self.weights.gguf.gains(self.tensors[0]))

    @cached_property
    def _tensor(self) -> JoinedTensor:
        return self.weights.tensor(self.tensors[0])

    @cached_property
    def _inputs(self) -> torch.Tensor | None:
        inputs = self.weights.gguf.inputs(self.tensors[0]) if self.weights.gguf else None
        return None if inputs is None else inputs.int()

    @property
    def _step(self) -> int:
        """The rows of a piece."""
        return _LONGER_PIECES * rows_in_a_piece(self.shape[-1])

    @property
    def _run(self) -> int:
        """The rows that are read at once."""
        row_bytes = self.shape[-1] // self.kind.weights * sum(self.kind.sizes)
        return self._step * max(1, _READ_BYTES // (self._step * row_bytes))

    def _packed(self, part: Slice | None, experts: range) -> Packed:
        """Several experts must fit in one run."""
        columns, depth = self._spans(part)
        scheme = scheme_of_part(self.scheme, self.shape[-1], width := depth.stop - depth.start)

        def pieces() -> Iterator[tuple[Piece, int, int]]:
            for first in range(columns.start, columns.stop, self._run):
                rows = range(first, min(first + self._run, columns.stop))
                data, gains = self._read(experts, rows)
                for at in range(0, len(data), self._step):
                    piece = self._cut(data[(own := slice(at, at + self._step))], depth, scheme)
                    piece = piece if gains is None else piece._replace(gains=gains[own])
                    yield piece, first - columns.start + at, 0

        shape = len(experts) * (columns.stop - columns.start), width
        return Packed(shape, scheme, pieces(), self._inputs)

    def _read(self, experts: range, rows: range) -> tuple[np.ndarray, torch.Tensor | None]:
        """Those rows of each expert, and any gain of each row."""
        outer, whole_rows = [experts][: len(self.shape) - 2], self._tensor.box(None)[-2:]
        data = self._tensor.read((*outer, rows, *whole_rows)).reshape(-1, len(whole_rows[0]))
        if self.scheme.coding == Coding.E8M0:
            data = _without_nan(self.tensors[0], data, sum(self.kind.sizes))
        if not self.scheme.has_gains:
            return data, None
        return data, self._gains[experts.start : experts.stop, rows.start : rows.stop].flatten()

    def _cut(self, rows: np.ndarray, depth: slice, scheme: Scheme) -> Piece:
        weights, size = self.kind.weights, sum(self.kind.sizes)
        if scheme != self.scheme or depth.start % weights or depth.stop % weights:
            return self.kind.unpacked(rows).narrowed(self.scheme, depth, scheme)
        own = rows[:, depth.start // weights * size : depth.stop // weights * size]
        return Blocks(self.kind, own)


def _without_nan(name: str, rows: np.ndarray, size: int) -> np.ndarray:
    """ggml reads MXFP4's exponent 255 as 2^128, which no float32 holds. Only zeros can have it."""
    if not (is_nan := rows[:, ::size] == 255).any():
        return rows
    blocks = rows.reshape(len(rows), -1, size).copy()
    if (blocks[is_nan, 1:] & 0x77).any():
        raise ModelError(f"tensor {name} is damaged: it has weights too large for a float")
    blocks[is_nan] = 0
    return blocks.reshape(rows.shape)
