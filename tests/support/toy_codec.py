"""A quantized type from outside the package, which is like none of its own.

Each four weights are a row of a grid, and share a sign. A lane has 36 bytes for 128 weights: the
rows' numbers, and then their signs.
"""

import zlib
from pathlib import Path

import numpy as np
import torch
from llvmlite import ir

from cluster.codecs.integers import Int8
from cluster.quantization import BlockType, Scheme

tl = None  # The kernels supply it.


class Grid(Int8):
    """Of four codes, the first is the row and the second the sign."""

    bits, takes_a_register = 2.25, True
    table = np.random.default_rng(0).integers(0, 100, (256, 4), np.int8)

    def pack(self, codes):
        rows, signs = codes.unflatten(-1, (-1, 32, 4)).unbind(-1)[:2]
        octets = (signs.unflatten(-1, (4, 8)) << torch.arange(8)).sum(-1).byte()
        return torch.cat([rows, octets], -1).flatten(-2)

    def unpack(self, lanes, column):
        rows, octets = np.split(lanes.reshape(len(lanes), -1, 36), [32], 2)
        signs = np.unpackbits(octets, 2, bitorder="little")
        return np.stack([rows, signs, 0 * rows, 0 * rows], 3).reshape(len(lanes), -1)

    def decode(self, codes):
        signs = 1 - 2 * codes[:, 1::4, None].astype(np.float32)
        return (self.table[codes[:, ::4]] * signs).reshape(codes.shape)

    def cpu_floats(self, cpu, load, k):
        builder, words = cpu.builder, cpu.vectors[torch.int32]
        four = self._four(cpu, lambda at: builder.zext(load(at), words), k)
        own = builder.trunc(_byte(cpu, four, k), ir.VectorType(ir.IntType(8), words.count))
        return super().cpu_floats(cpu, lambda _: own, k)

    def cpu_integers(self, cpu, load, k):
        def byte_at(at):
            return _byte(cpu, load(cpu.builder.and_(at, at.type(-4))), at)

        yield [self._four(cpu, byte_at, k)]

    def _four(self, cpu, byte_at, k):
        builder, words, number = cpu.builder, cpu.vectors[torch.int32], k.type
        start = builder.mul(builder.lshr(k, number(7)), number(36))
        four = builder.and_(builder.lshr(k, number(2)), number(31))
        signs = byte_at(builder.add(start, builder.add(builder.lshr(four, number(3)), number(32))))
        sign = builder.lshr(signs, _spread(cpu, builder.and_(four, number(7))))
        rows = byte_at(builder.add(start, four))
        rows = builder.or_(rows, builder.shl(builder.and_(sign, words(1)), words(8)))
        if not (grid := builder.module.globals.get("grid")):
            both = np.concatenate([self.table, -self.table]).view(np.int32).ravel().tolist()
            grid = ir.GlobalVariable(builder.module, ir.ArrayType(words.element, 512), "grid")
            grid.initializer, grid.linkage = grid.value_type(both), "private"
        found = words(0)
        for lane in map(number, range(words.count)):
            place = builder.gep(grid, [number(0), builder.extract_element(rows, lane)])
            found = builder.insert_element(found, builder.load(place), lane)
        return found

    def gpu_bytes(self, lanes, first, COUNT, depth, present, table):
        k = first + tl.arange(0, COUNT)[None, :]
        mask = present & (k < depth)
        start = lanes + k // 128 * 36
        row = tl.load(start + k % 128 // 4, mask, 0).to(tl.int32)
        sign = tl.load(start + 32 + k % 128 // 32, mask, 0) >> k % 32 // 4 & 1
        return (tl.load(table + row * 4 + k % 4) * (1 - 2 * sign)).to(tl.uint8)


def _spread(cpu, number):
    words = cpu.vectors[torch.int32]
    first = cpu.builder.insert_element(
        words(0), cpu.builder.trunc(number, words.element), number.type(0)
    )
    return cpu.builder.shuffle_vector(first, first, words(0))


def _byte(cpu, words, at):
    """Byte `at % 4` of each word."""
    shift = cpu.builder.shl(cpu.builder.and_(at, at.type(3)), at.type(3))
    return cpu.builder.and_(cpu.builder.lshr(words, _spread(cpu, shift)), words.type(255))


# The cache of kernels notices changes only to the package's own codecs.
Grid.__name__ += str(zlib.crc32(Path(__file__).read_bytes()))
SCHEME = Scheme(Grid(), 256, torch.float16)
# A block has the size of IQ2_XS's, so a GGUF file can hold it under that name.
BLOCK = BlockType(SCHEME, 256, (2, 72), lambda scale, lane: (Grid().unpack(lane, 0), scale))


def random_blocks(columns, depth, seed=0):
    draw = np.random.default_rng(seed)
    scales = draw.uniform(5e-4, 2e-3, (columns, depth // 256, 1)).astype(np.float16).view(np.uint8)
    lanes = draw.integers(0, 256, (columns, depth // 256, 72), np.uint8)
    return np.concatenate([scales, lanes], 2).reshape(columns, -1)
