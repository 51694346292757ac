"""Scales, mins or zero points, packed into panels. A line has one value for each column.

Nested ones have, for each block, a line of float16 and then the lines of its groups' bytes.
"""

from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT32, INT64, PANEL
from cluster.kernels.cpu.dense.matmul import padded
from cluster.quantization import BLOCK, Coding, Scheme


class Nested(NamedTuple):
    groups: int  # In a block.
    coding: Coding

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest multiple."""
        narrow = {Coding.NIBBLES: (0, 15), Coding.ODD_NIBBLES: (1, 31), Coding.SIX_BITS: (-32, 31)}
        return narrow.get(self.coding, (-128, 127))

    @property
    def lines(self) -> int:
        """Of bytes, in a block."""
        return self.groups // (2 if self.coding.has_nibbles else 1)


# The kinds of factors, by which a routine is compiled.
FLOAT_KINDS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
BFLOAT16, FLOAT16, FLOAT32 = FLOAT_KINDS.values()
_BYTE_KINDS = {Coding.E8M0: 3, Coding.UE4M3: 4}
_INNER_CODINGS = Coding.PLAIN, Coding.NIBBLES, Coding.ODD_NIBBLES, Coding.SIX_BITS
NESTED = dict(enumerate((Nested(BLOCK // g, c) for c in _INNER_CODINGS for g in (32, 16)), 5))


def kind_of(scheme: Scheme) -> int:
    if scheme.is_nested:
        return next(k for k, own in NESTED.items() if own == (BLOCK // scheme.group, scheme.coding))
    return _BYTE_KINDS.get(scheme.coding) or FLOAT_KINDS[scheme.scale_dtype]


def item_sizes(kind: int) -> list[int]:
    """The bytes of a value in each line of a block or, unless nested, of a group."""
    if kind in NESTED:
        return [2] + [1] * NESTED[kind].lines
    return [{FLOAT32: 4, BFLOAT16: 2, FLOAT16: 2}.get(kind, 1)]


def group_bytes(kind: int) -> int:
    """What a panel's factors take for each group."""
    return PANEL * sum(item_sizes(kind)) // (NESTED[kind].groups if kind in NESTED else 1)


def load_factors(builder: IRBuilder, kind: int, base: Value, group: Value) -> list[Value]:
    """A group's factors of any kind, as two float32 vectors. `group` counts on across panels."""
    address = builder.add(base, builder.mul(group, INT64(group_bytes(kind))))
    tile.prefetch(builder, address, 8 * CACHE_LINE)
    if kind not in NESTED:
        return [_as_floats(builder, kind, half) for half in _line(builder, address, kind)]
    count = INT64(NESTED[kind].groups)
    block, index = builder.udiv(group, count), builder.urem(group, count)
    levels = load_outer(builder, kind, base, block), load_inner(builder, kind, base, block, index)
    return [builder.fmul(a, builder.sitofp(b, FLOATS)) for a, b in zip(*levels, strict=True)]


def load_outer(builder: IRBuilder, kind: int, base: Value, block: Value) -> list[Value]:
    halves = _line(builder, _block_at(builder, kind, base, block), FLOAT16)
    return [_as_floats(builder, FLOAT16, half) for half in halves]


def load_inner(
    builder: IRBuilder, kind: int, base: Value, block: Value, index: Value
) -> list[Value]:
    """The multiples for group `index` of a block, as two vectors of signed words."""
    coding = NESTED[kind].coding
    line = builder.add(builder.lshr(index, INT64(int(coding.has_nibbles))), INT64(2))
    address = builder.add(_block_at(builder, kind, base, block), builder.mul(line, INT64(PANEL)))
    if not coding.has_nibbles:
        return [builder.sext(half, WORDS) for half in _line(builder, address)]
    shift = builder.trunc(builder.shl(builder.and_(index, INT64(1)), INT64(2)), INT32)
    halves = []
    for half in _line(builder, address):
        own = builder.lshr(builder.zext(half, WORDS), simd.emit_splat(builder, shift))
        own = builder.and_(own, WORDS(15))
        is_odd = coding == Coding.ODD_NIBBLES
        halves.append(builder.or_(builder.add(own, own), WORDS(1)) if is_odd else own)
    return halves


def _block_at(builder: IRBuilder, kind: int, base: Value, block: Value) -> Value:
    return builder.add(base, builder.mul(block, INT64(PANEL * sum(item_sizes(kind)))))


def _line(builder: IRBuilder, address: Value, kind: int | None = None) -> list[Value]:
    """Its two halves, as integers. With no kind, they are bytes."""
    size = 1 if kind is None else item_sizes(kind)[0]
    vector = ir.VectorType(ir.IntType(8 * size), LANES)
    places = (tile.pointer(builder, address, vector, LANES * size * half) for half in range(2))
    return [builder.load(place, align=1) for place in places]


def _as_floats(builder: IRBuilder, kind: int, bits: Value) -> Value:
    if kind == FLOAT16 and simd.WIDENS_FLOAT16:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    if kind == FLOAT32:
        return builder.bitcast(bits, FLOATS)
    words = builder.zext(bits, WORDS)

    def where(test: str, tested: Value, number: int, then: Value, otherwise: Value) -> Value:
        return builder.select(builder.icmp_unsigned(test, tested, WORDS(number)), then, otherwise)

    def moved(value: Value, shift: int, added: int = 0) -> Value:
        return builder.bitcast(builder.add(builder.shl(value, WORDS(shift)), WORDS(added)), FLOATS)

    if kind == BFLOAT16:
        return moved(words, 16)
    if kind == _BYTE_KINDS[Coding.E8M0]:
        return where("==", words, 0, FLOATS(2.0**-127), moved(words, 23))
    fraction, bias = (10, 15) if kind == FLOAT16 else (3, 7)
    magnitude = builder.and_(words, WORDS(0x7FFF if kind == FLOAT16 else 0x7F))
    subnormal = builder.fmul(
        builder.sitofp(magnitude, FLOATS), FLOATS(2.0 ** (1 - bias - fraction))
    )
    normal = moved(magnitude, 23 - fraction, 127 - bias << 23)
    values = where("<", magnitude, 1 << fraction, subnormal, normal)
    if kind != FLOAT16:
        return where("==", words, 0x7F, FLOATS(0.0), values)
    values = where("<", magnitude, 0x7C00, values, moved(magnitude, 13, 255 - 31 << 23))
    return where("<", words, 0x8000, values, builder.fneg(values))


class Factors:
    def __init__(self, columns: int, depth: int, scheme: Scheme, arena: Arena) -> None:
        self.kind, self._scheme = kind_of(scheme), scheme
        first, *inner = self.sizes = item_sizes(self.kind)
        count = depth // BLOCK if inner else scheme.groups(depth)
        self.memory = arena.zeros((padded(columns) // PANEL, count, PANEL * sum(self.sizes)), "u1")
        self.address, self.nbytes = self.memory.ctypes.data, self.memory.nbytes
        # Both are indexed by panel, column, block or group, and byte.
        lines, shape = np.split(self.memory, [PANEL * first], 2), self.memory.shape[:2]
        self._first = lines[0].reshape(*shape, PANEL, first).transpose(0, 2, 1, 3)
        self._inner = lines[1].reshape(*shape, len(inner), PANEL).transpose(0, 3, 1, 2)

    def write(self, piece: torch.Tensor, column: int, group: int) -> None:
        assert not (group and self._scheme.is_nested), "a piece has whole rows"
        data = piece.to(self._scheme.scale_dtype).flatten().contiguous().view(torch.uint8).numpy()
        data = np.pad(data.reshape(len(piece), -1), ((0, -len(piece) % PANEL), (0, 0)))
        items, first = data.reshape(len(data) // PANEL, PANEL, -1, sum(self.sizes)), self.sizes[0]
        panel, whole = column // PANEL, f"u{first}"
        own = np.s_[panel : panel + len(items), :, group : group + items.shape[2]]
        self._first.view(whole)[own] = items[..., :first].view(whole)
        self._inner[own] = items[..., first:]

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """A float32 for each group of those columns."""
        parts = [part[ids // PANEL, ids % PANEL] for part in (self._first, self._inner)]
        data = np.concatenate(parts, 2).reshape(len(ids), self.memory.shape[1] * sum(self.sizes))
        return self._scheme.by_group(torch.from_numpy(data).view(self._scheme.scale_dtype)).numpy()
