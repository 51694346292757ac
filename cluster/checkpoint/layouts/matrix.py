"""A stored quantized matrix, read as kernels take it: whole, one rank's part, or an expert."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from cluster.checkpoint.joined import Slice
from cluster.checkpoint.weights import ROW_MULTIPLE, Weights, rows_in_a_piece
from cluster.errors import ModelError
from cluster.quantization import BLOCK, Coding, Piece, QuantizedWeight, Scheme

SCATTERED_GROUP = 32  # Groups of unequal sizes are padded to multiples of this.


class Factors(NamedTuple):
    """The scales and zero points that dequantize a whole matrix."""

    scales: torch.Tensor  # [columns, groups]
    zeros: torch.Tensor | None = None
    gain: torch.Tensor | None = None  # One more scale, for the whole matrix.


class Packed(NamedTuple):
    """A quantized matrix being loaded. Each piece comes with its first column and depth."""

    shape: tuple[int, int]  # [columns, depth]
    scheme: Scheme
    pieces: Iterator[tuple[Piece, int, int]]
    # The input index for each position along the depth. One past the last means zero padding.
    inputs: torch.Tensor | None = None


@dataclass(frozen=True)
class Matrix(ABC):
    """A `part` is a slice of the weight in the model's layout."""

    weights: Weights
    tensors: list[str]  # The codes come first.
    shape: tuple[int, ...]  # [columns, depth], preceded by the number of experts if stacked.
    scheme: Scheme
    transposed: bool  # The model has [depth, columns].

    @property
    def model_shape(self) -> tuple[int, ...]:
        *experts, columns, depth = self.shape
        return (*experts, depth, columns) if self.transposed else self.shape

    @abstractmethod
    def stored(self, part: Slice | None) -> dict[str, Slice | None]:
        """The stored tensors needed to read `part`."""

    @abstractmethod
    def packed(self, part: Slice | None = None, expert: int = 0) -> Packed: ...

    def joined(self, experts: range) -> Packed | None:
        """The first few of them, one below another, where that is quicker than each apart."""
        return None

    def widened(self, part: Slice | None = None) -> torch.Tensor:
        """Dequantize to float32 in the model's shape, for a weight that no kernel multiplies."""
        experts = range(math.prod(self.shape[:-2]))
        whole = torch.stack(list(map(self.widened_expert, experts))).view(self.model_shape)
        return whole.narrow(part.axis, part.start, part.end - part.start) if part else whole

    def widened_expert(self, expert: int) -> torch.Tensor:
        wide = self._widen(self.packed(None, expert))
        return wide.T if self.transposed else wide

    def _widen(self, packed: Packed) -> torch.Tensor:
        wide = torch.cat([piece.widened(packed.scheme) for piece, _, _ in packed.pieces])
        if packed.inputs is None:
            return wide
        return wide[:, packed.inputs.argsort()[: self.shape[-1]]]

    def _spans(self, part: Slice | None) -> list[slice]:
        """The columns and the depth of `part`."""
        spans = [slice(0, size) for size in self.shape[-2:]]
        if part:
            spans[part.axis ^ self.transposed] = slice(part.start, part.end)
        return spans


@dataclass(frozen=True)
class StoredMatrix(Matrix):
    """One whose codes and scales are separate tensors."""

    depth_first: bool  # The tensor of codes has the depth first.
    per_word: tuple[int, int]  # The columns and the depth that one value of that tensor spans.
    unpack: Callable[[torch.Tensor], torch.Tensor]  # Maps those values, columns first, to codes.
    factors: Callable[[int], Factors]  # Takes an expert's index. A plain matrix is expert 0.
    # Each input's group. None if groups are consecutive.
    groups: Callable[[], torch.Tensor | None] = lambda: None

    def stored(self, part: Slice | None) -> dict[str, Slice | None]:
        """Scales are small, and stay whole."""
        return dict.fromkeys(self.tensors) | {self.tensors[0]: self._words(part)}

    def packed(self, part: Slice | None = None, expert: int = 0) -> Packed:
        columns, depth = self._spans(part)
        scheme, inputs, owners = self._regroup(self.groups(), depth)

        def pieces() -> Iterator[tuple[QuantizedWeight, int, int]]:
            # No sooner, since one thread opens every matrix to allocate it, even if it is cached.
            scales, zeros, gain = self.factors(expert)
            step = rows_in_a_piece(self.shape[-1])
            for first, codes in self._codes(part, expert, columns, depth, step):
                own = slice(columns.start + first, columns.start + first + len(codes))
                if inputs is not None:
                    codes = torch.nn.functional.pad(codes, (0, 1)).index_select(1, inputs)
                own_zeros = None if zeros is None else zeros[own][:, owners].half()
                gains = None if gain is None else gain.expand(len(codes))
                factors = scales[own][:, owners], own_zeros, gains
                yield QuantizedWeight(codes.contiguous(), *factors), first, 0

        width = depth.stop - depth.start if inputs is None else len(inputs)
        return Packed((columns.stop - columns.start, width), scheme, pieces(), inputs)

    def _words(self, part: Slice | None) -> Slice | None:
        """The slice of the codes' tensor that is `part`, unless that would split a word."""
        if not part:
            return None
        axis = part.axis ^ self.transposed
        size = self.per_word[axis]
        if part.start % size or part.end % size:
            return None
        return Slice(axis ^ self.depth_first, part.start // size, part.end // size)

    def _codes(
        self, part: Slice | None, expert: int, columns: slice, depth: slice, step: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Unpack `step` columns at a time, so that only the packed words are ever held whole."""
        if len(self.shape) == 3:
            words = self.weights.read(self.tensors[0], Slice(0, expert, expert + 1))[0].flatten(1)
        else:
            words = self.weights.read(self.tensors[0], self._words(part))
        if self._words(part):
            columns, depth = (slice(0, span.stop - span.start) for span in (columns, depth))
        words, size = words.T if self.depth_first else words, self.per_word[0]
        for first in range(columns.start, columns.stop, step):
            count = min(step, columns.stop - first)
            codes = self.unpack(words[first // size : -(-(first + count) // size)])
            yield first - columns.start, codes[first % size :][:count, depth]

    def _regroup(
        self, groups: torch.Tensor | None, depth: slice
    ) -> tuple[Scheme, torch.Tensor | None, torch.Tensor]:
        """Equal-sized groups for `depth`: their scheme, input order and stored group indices."""
        in_order = torch.arange(self.shape[-1]) // self.scheme.group
        if groups is None or torch.equal(groups.long(), in_order):
            scheme = scheme_of_part(self.scheme, self.shape[-1], depth.stop - depth.start)
            return scheme, None, in_order[depth][:: scheme.group]
        if groups.min() < 0 or groups.max() > in_order[-1]:
            raise ModelError(f"tensor {self.tensors[-1]} names a group that has no scale")
        groups, order = groups[depth].long().sort(stable=True)
        present, sizes = groups.unique_consecutive(return_counts=True)
        step = self.scheme.group
        if (sizes[:-1] % step).any():  # A rank has a random share of each group.
            step = min(step, SCATTERED_GROUP)
        runs = [
            torch.nn.functional.pad(run, (0, -len(run) % step), value=len(order))
            for run in order.split(sizes.tolist())
        ]
        owners = present.repeat_interleave(-(-sizes // step))
        return self.scheme._replace(group=step), torch.cat(runs).int(), owners


def scheme_of_part(scheme: Scheme, depth: int, width: int) -> Scheme:
    """The scheme for equal parts of the depth, which may begin within a group or a pack."""
    if width == depth:
        return scheme
    codec = scheme.codec.fitting(width)
    if codec != scheme.codec or (scheme.is_nested and width % BLOCK):
        scheme = scheme._replace(codec=codec, scale_dtype=torch.float32, coding=Coding.PLAIN)
    return scheme._replace(group=width if scheme.group >= depth else math.gcd(scheme.group, width))


def side_by_side(name: str, matrices: Sequence[Packed]) -> Packed:
    """Concatenate the matrices' columns, as for an expert's gate and up projections."""
    first, *others = matrices
    if not others:
        return first

    def signature(packed: Packed) -> tuple[object, ...]:
        inputs = None if packed.inputs is None else packed.inputs.tolist()
        return packed.shape[1], packed.scheme, inputs

    if any(signature(other) != signature(first) for other in others):
        raise ModelError(f"the matrices that make up {name} are not quantized alike")
    *starts, columns = accumulate((packed.shape[0] for packed in matrices), initial=0)

    def pieces() -> Iterator[tuple[Piece, int, int]]:
        if not any(start % ROW_MULTIPLE for start in starts):
            for start, packed in zip(starts, matrices, strict=True):
                yield from ((piece, start + at, depth) for piece, at, depth in packed.pieces)
            return
        own = [piece.unpacked() for packed in matrices for piece, _, _ in packed.pieces]
        fields = [None if f[0] is None else torch.cat(f) for f in zip(*own, strict=True)]
        yield QuantizedWeight._make(fields), 0, 0

    return first._replace(shape=(columns, first.shape[1]), pieces=pieces())
