"""Write a weight into a backend's matrix: as floats, quantized on load, or already quantized."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import torch

from cluster.checkpoint.joined import Slice
from cluster.checkpoint.layouts.matrix import Packed, scheme_of_part
from cluster.checkpoint.rounding import rounded
from cluster.errors import ModelError
from cluster.model.backends.base import Backend, Reordered, Weight
from cluster.model.loading.weight_map import Entry
from cluster.quantization import QuantizedWeight, Scheme

Key = tuple[str, Slice | None, str]  # A weight's stored name, its part and its form.
Advance = Callable[[int], None]  # Called with how many more values have been loaded.


class Floats(NamedTuple):
    """A float weight in the model's layout, as runs of rows, each with its first row's index."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool  # It is [depth, columns].
    runs: Iterable[tuple[int, torch.Tensor]]

    @property
    def pieces(self) -> Iterator[tuple[torch.Tensor, int, int]]:
        """As `[columns, depth]`, each with its first column and depth."""
        for first, run in self.runs:
            yield (run.T, 0, first) if self.transposed else (run, first, 0)


class Stack(NamedTuple):
    """A linear layer's matrix, or one matrix of each of a layer's experts."""

    key: Key
    matrices: int
    values: int  # Of each.
    # Pieces are read only as they are taken. Matrices of whole panels may come one below another.
    open: Callable[[range], Iterator[Floats | Packed]]
    are_alike: bool = True  # In shape and type.
    is_read_whole: bool = False
    is_multiplied: bool = True  # An embedding is only looked up, unless it is tied.
    bands: int = 1  # Equal runs of all its columns, each of which kernels divide among threads.


class Packer:
    """Makes each matrix only as it is taken, since a GPU copies experts into one tensor."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.paged = backend, set[Key]()

    def pack(self, stacks: Sequence[Stack], model: str, advance: Advance) -> list[Iterable[Weight]]:
        """The matrices of each stack. Keys are unique only within a `model`."""

        def matrices(stack: Stack) -> Iterator[Weight]:
            every = range(stack.matrices)
            runs = [every] if stack.is_read_whole else (every[at : at + 1] for at in every)
            for weight in chain.from_iterable(map(stack.open, runs)):
                matrix = allocate(self._backend, weight, shape_of(weight)[0])
                write(matrix, weight)
                advance(stack.values)
                yield matrix

        return list(map(matrices, stacks))


def shape_of(weight: Floats | Packed) -> tuple[int, int]:
    columns, depth = weight.shape[:: -1 if isinstance(weight, Floats) and weight.transposed else 1]
    return columns, depth


def allocate(backend: Backend, weight: Floats | Packed, columns: int) -> Weight:
    if isinstance(weight, Floats):
        return backend.matrix(columns, shape_of(weight)[1], weight.dtype)
    matrix = backend.quantized_matrix(columns, weight.shape[1], weight.scheme)
    return matrix if weight.inputs is None else Reordered(matrix, weight.inputs.to(backend.device))


def write(matrix: Weight, weight: Floats | Packed, first_column: int = 0) -> None:
    own = matrix.matrix if isinstance(matrix, Reordered) else matrix
    for piece, column, depth in weight.pieces:
        own.write(piece, first_column + column, depth)  # type: ignore[arg-type]


def linear_stack(
    backend: Backend, entry: Entry, part: Slice | None, transposed: bool, rounding: Scheme | None
) -> Stack:
    """A checkpoint's matrix, or one rank's part of it."""
    shape = part.shape_in(entry.shape) if part else entry.shape

    def open_it(_: range) -> Iterator[Floats | Packed]:
        if packed := entry.packed(part):
            yield packed
        elif rounding and part and part.axis == 1 and not transposed:
            yield _rounded_inputs(backend, entry, part, rounding)
        else:
            weight = Floats(entry.name, shape, entry.dtype, transposed, entry.pieces(part))
            yield _as_held(backend, weight, rounding)

    return Stack((entry.name, part, f"packed {rounding}"), 1, math.prod(shape), open_it)


def experts_stack(
    backend: Backend, entry: Entry, transposed: bool, rounding: Scheme | None
) -> Stack:
    count, *shape = entry.shape

    def open_them(experts: range) -> Iterator[Floats | Packed]:
        read = enumerate(entry.unstacked(experts), experts.start)

        def runs(index: int) -> Iterator[tuple[int, torch.Tensor]]:
            yield 0, next(weight for at, weight in read if at == index)

        while experts:
            if joined := entry.joined(experts):
                yield joined
            else:
                floats = Floats(entry.name, tuple(shape), entry.dtype, transposed, runs(experts[0]))
                yield entry.packed(None, experts[0]) or _as_held(backend, floats, rounding)
            experts = experts[math.prod(joined.shape) // math.prod(shape) if joined else 1 :]

    key = entry.name, None, f"experts {rounding}"
    return Stack(key, count, math.prod(shape), open_them, entry.are_alike, entry.is_read_whole)


def rows_stack(entry: Entry, index: int, firsts: range, rows: int) -> Stack:
    """One of those into which a quantized weight is split, if each matrix is a run of its rows."""

    def open_them(groups: range) -> Iterator[Packed]:
        parts = (Slice(0, firsts[group], firsts[group] + rows) for group in groups)
        return filter(None, map(entry.packed, parts))

    key = entry.name, None, f"grouped {index}"
    return Stack(key, len(firsts), rows * entry.shape[1], open_them)


def split_stack(
    entry: Entry, split: Callable[[torch.Tensor], list[torch.Tensor]], index: int, shape: torch.Size
) -> Stack:
    """One of those into which a weight is `split`. In floats, since it may cut across groups."""

    @cache
    def dtype() -> torch.dtype:
        if not (packed := entry.packed(None)):
            return entry.dtype
        pieces = (piece.widened(packed.scheme) for piece, _, _ in packed.pieces)
        is_exact = all(torch.equal(one.to(entry.dtype).float(), one) for one in pieces)
        return entry.dtype if is_exact else torch.float32

    def open_them(groups: range) -> Iterator[Floats]:
        whole = cache(lambda: split(entry.read(None).to(dtype()))[index])
        for group in groups:
            runs = ((0, whole()[at]) for at in [group])
            yield Floats(entry.name, tuple(shape[1:]), dtype(), False, runs)

    key = entry.name, None, f"grouped {index}"
    return Stack(key, shape[0], shape[1:].numel(), open_them, is_read_whole=True)


def _as_held(backend: Backend, weight: Floats, rounding: Scheme | None) -> Floats | Packed:
    if not rounding:
        return weight
    return Packed(shape_of(weight), rounding, _rounded(backend, weight, rounding))


def _rounded(
    backend: Backend, weight: Floats, scheme: Scheme
) -> Iterator[tuple[QuantizedWeight, int, int]]:
    for piece, column, depth in weight.pieces:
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
