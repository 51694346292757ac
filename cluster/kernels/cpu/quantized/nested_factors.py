"""Scales or mins in two levels, packed into panels.

For each block, a panel has one line of floats, and then a line of signed bytes for each group.
"""

import numpy as np
import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT64, PANEL
from cluster.kernels.cpu.dense.matmul import padded
from cluster.quantization import BLOCK

# These follow `tile`'s kinds of floats, and have the number of groups in a block.
NESTED = {3: BLOCK // 32, 4: BLOCK // 16}
_OUTER = tile.FLOAT16 if simd.WIDENS_FLOAT16 else tile.FLOAT32
_OUTER_DTYPE = torch.float16 if simd.WIDENS_FLOAT16 else torch.float32
_OUTER_BYTES = tile.line_bytes(_OUTER)


def group_bytes(kind: int) -> int:
    """What a panel's factors of any kind take for each group."""
    return PANEL + _OUTER_BYTES // NESTED[kind] if kind in NESTED else tile.line_bytes(kind)


def load_factors(builder: IRBuilder, kind: int, base: Value, group: Value) -> list[Value]:
    """A group's factors of any kind, as two float32 vectors. `group` counts on across panels."""
    count = NESTED.get(kind, 1)
    block = builder.udiv(group, INT64(count))
    address = builder.add(base, builder.mul(block, INT64(count * group_bytes(kind))))
    if kind not in NESTED:
        tile.prefetch(builder, address, 4 * CACHE_LINE)
        return tile.load_line(builder, kind, address)
    inner = builder.add(address, builder.mul(builder.urem(group, INT64(count)), INT64(PANEL)))
    tile.prefetch(builder, inner, 8 * CACHE_LINE)
    halves = []
    for half, outer in enumerate(tile.load_line(builder, _OUTER, address)):
        octets = ir.VectorType(ir.IntType(8), LANES)
        place = tile.pointer(builder, inner, octets, _OUTER_BYTES + LANES * half)
        numbers = builder.sitofp(builder.sext(builder.load(place, align=1), WORDS), FLOATS)
        halves.append(builder.fmul(outer, numbers))
    return halves


class NestedFactors:
    def __init__(self, columns: int, depth: int, group: int, arena: Arena) -> None:
        count = BLOCK // group
        [self.kind] = (kind for kind, groups in NESTED.items() if groups == count)
        shape = padded(columns) // PANEL, depth // BLOCK, count * group_bytes(self.kind)
        memory = arena.zeros(shape, np.uint8)
        self.address, self.nbytes = memory.ctypes.data, memory.nbytes
        outer, inner = torch.from_numpy(memory).tensor_split([_OUTER_BYTES], 2)
        # Both are indexed by panel, column and block, and the second then by group.
        self._outer = outer.view(_OUTER_DTYPE).transpose(1, 2)
        self._inner = inner.view(torch.int8).unflatten(2, (count, PANEL)).permute(0, 3, 1, 2)

    def write(self, piece: torch.Tensor, column: int, depth: int) -> None:
        assert not depth, "a piece has whole rows"
        piece = torch.nn.functional.pad(piece, (0, 0, 0, -len(piece) % PANEL))
        blocks = piece.reshape(-1, PANEL, self._outer.shape[2], 2 + self._inner.shape[3])
        panels = slice(column // PANEL, column // PANEL + len(blocks))
        self._outer[panels] = blocks[..., :2].contiguous().view(torch.float16)[..., 0]
        self._inner[panels] = blocks[..., 2:]

    def rows(self, ids: np.ndarray) -> np.ndarray:
        outer, inner = (a.numpy()[ids // PANEL, ids % PANEL] for a in (self._outer, self._inner))
        return (outer[..., None].astype(np.float32) * inner).reshape(len(ids), -1)
