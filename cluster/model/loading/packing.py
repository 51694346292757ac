"""Write a weight into a backend's matrix: as floats, quantized on load, or already quantized."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from cluster.checkpoint.joined import Slice
from cluster.checkpoint.layouts.matrix import Packed, scheme_of_part
from cluster.checkpoint.rounding import rounded
from cluster.errors import ModelError
from cluster.model.backends.base import Backend, Reordered, Weight
from cluster.model.loading.weight_map import Entry
from cluster.quantization import QuantizedWeight, Scheme


class Floats(NamedTuple):
    """A float weight in the model's layout, as runs of rows, each with its first row's index."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool  # It is [depth, columns].
    runs: Iterable[tuple[int, torch.Tensor]]

    def pieces(self) -> Iterator[tuple[torch.Tensor, int, int]]:
        """As `[columns, depth]`, each with its first column and depth."""
        for first, run in self.runs:
            yield (run.T, 0, first) if self.transposed else (run, first, 0)


def pack(
    backend: Backend, weight: Floats | Packed, rounding: Scheme | None, writes: bool = True
) -> Weight:
    """Without `writes`, the matrix is only allocated, and no piece is read."""
    if isinstance(weight, Floats):
        columns, depth = weight.shape[::-1] if weight.transposed else weight.shape
        if not rounding:
            floats = backend.matrix(columns, depth, weight.dtype)
            for run in weight.pieces() if writes else ():
                floats.write(*run)
            return floats
        weight = Packed((columns, depth), rounding, _rounded(backend, weight, rounding))
    matrix = backend.quantized_matrix(*weight.shape, weight.scheme)
    for piece in weight.pieces if writes else ():
        matrix.write(*piece)
    return matrix if weight.inputs is None else Reordered(matrix, weight.inputs.to(backend.device))


def pack_part(
    backend: Backend,
    entry: Entry,
    part: Slice | None,
    transposed: bool,
    rounding: Scheme | None,
    writes: bool = True,
) -> Weight:
    """A checkpoint's matrix, or one rank's part of it."""
    if packed := entry.packed(part):
        return pack(backend, packed, None, writes)
    if rounding and part and part.axis == 1 and not transposed:
        return pack(backend, _rounded_inputs(backend, entry, part, rounding), None, writes)
    shape = part.shape_in(entry.shape) if part else entry.shape
    weight = Floats(entry.name, shape, entry.dtype, transposed, entry.pieces(part))
    return pack(backend, weight, rounding, writes)


def _rounded(
    backend: Backend, weight: Floats, scheme: Scheme
) -> Iterator[tuple[QuantizedWeight, int, int]]:
    for piece, column, depth in weight.pieces():
        quantized = rounded(piece.to(backend.device), scheme)
        if not quantized.scales.isfinite().all():
            raise ModelError(f"tensor {weight.name} cannot be quantized: it has a NaN or infinity")
        yield quantized, column, depth


def _rounded_inputs(backend: Backend, entry: Entry, part: Slice, whole: Scheme) -> Packed:
    """Both ranks that share a group quantize all of it, so the split changes no code."""
    (columns, depth), group = entry.shape, whole.group
    read = Slice(1, part.start // group * group, min(depth, whole.groups(part.end) * group))
    own = slice(part.start - read.start, part.end - read.start)
    scheme = scheme_of_part(whole, depth, part.end - part.start)
    weight = Floats(entry.name, read.shape_in(entry.shape), entry.dtype, False, entry.pieces(read))
    pieces = (
        (piece.narrowed(whole, own, scheme), at, 0)
        for piece, at, _ in _rounded(backend, weight, whole)
    )
    return Packed((columns, part.end - part.start), scheme, pieces)
