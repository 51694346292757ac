"""Write a file's blocks straight into panels, by `bit_moves`, a vector of columns at a time."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc

from cluster.codecs.base import WORD
from cluster.kernels.bit_moves import effects_of, terms_of
from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.jit import compiled_once
from cluster.kernels.cpu.base.routine import compile_routine, emitter
from cluster.kernels.cpu.base.simd import LANES, WORDS
from cluster.kernels.cpu.base.tile import INT32, INT64, PANEL
from cluster.kernels.cpu.quantized.factors import item_sizes, kind_of
from cluster.quantization import BlockType

_RECORD = np.dtype(
    [(name, np.int64) for name in ("offsets", "terms", "stores", "words", "vectors")]
)
_CALL = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 9)  # It releases the GIL.
_TOGETHER = 4  # Blocks that share the reading of each term.
_WORD_BYTES, _TERM_BYTES = _TOGETHER * PANEL * WORD, 12


class Moves(NamedTuple):
    """They make a panel's lines for one block, half a line at a time, as XORs of terms."""

    offsets: np.ndarray  # Of the words that are read from a block.
    # For each term: where a half of the panel's words was gathered, a rotation and a mask. Each
    # word has `_WORD_BYTES` there, and one more is all ones.
    terms: np.ndarray
    # For each vector: where its terms end, its array, its values' size, its place in a block's
    # bytes of that array, and how many those are.
    stores: np.ndarray


@cache
def moves_of(kind: BlockType, word: int) -> Moves | None:
    """For lanes that are interleaved by `word` bytes. None if the type needs arithmetic."""
    if not (arrays := effects_of(kind)):
        return None
    size, fields = sum(kind.sizes), np.cumsum([0, *kind.sizes[:-1]]).repeat(kind.sizes)
    # Words that begin with their field take the fewest terms.
    starts = np.minimum(fields + (np.arange(size) - fields) // WORD * WORD, size - WORD)
    offsets, words = np.unique(starts, return_inverse=True)
    terms, stores = list[tuple[int, ...]](), []
    for array, effects in enumerate(arrays):
        sizes, first = item_sizes(kind_of(kind.scheme)) if array else [word], 0
        place, step = 0, effects[0].shape[1] * PANEL // len(effects)
        for item in sizes * (effects[0].shape[1] // sum(sizes)):
            found = [terms_of(own[:, first : first + item], words, starts) for own in effects]
            halves = [
                [(w * _WORD_BYTES + h * LANES * WORD, *rest) for w, *rest in found[h % len(found)]]
                for h in (0, 1)
            ]
            for own in [halves[0] + halves[1]] if found[1:] else halves:
                terms += own
                stores.append((len(terms), array, item, place, step))
                place += LANES * item
            first += item
    return Moves(offsets, np.array(terms, np.uint32), np.array(stores))


def repack(moves: Moves, rows: np.ndarray, size: int, targets: Sequence[np.ndarray]) -> None:
    """`rows` has blocks of `size` bytes. `targets` begin with their first panels' lines."""
    if padding := -len(rows) % PANEL:
        rows = np.pad(rows, ((0, padding), (0, 0)))
    rows, record = np.ascontiguousarray(rows), np.zeros(1, _RECORD)
    record[0] = *(part.ctypes.data for part in moves), len(moves.offsets), len(moves.stores)
    addresses = [target.ctypes.data for target in targets]
    numbers = rows.ctypes.data, *rows.shape, size, *addresses, *[0] * (3 - len(targets))
    address = routine().address
    assert address, "the routine is only being compiled ahead"
    if not _CALL(address)(record.ctypes.data, *numbers):
        raise MemoryError


def _emit_store(builder: IRBuilder, size: Value, vectors: list[Value], places: list[Value]) -> None:
    for own in 1, 2, 4:
        with builder.if_then(builder.icmp_signed("==", size, INT64(own))):
            narrow = ir.VectorType(ir.IntType(8 * own), LANES)
            for vector, place in zip(vectors, places, strict=True):
                values = builder.trunc(vector, narrow)
                builder.store(values, tile.pointer(builder, place, narrow), align=1)


def _emit_vectors(
    _: str,
    builder: IRBuilder,
    vectors: Value,
    first: Value,
    end: Value,
    size: Value,
    *places: Value,
) -> None:
    """One vector of each of the blocks, from the terms between two addresses."""
    totals = [cgutils.alloca_once_value(builder, WORDS(0)) for _ in places]
    with cgutils.for_range_slice(builder, first, end, INT64(_TERM_BYTES)) as (term, _count):
        at, *numbers = (builder.load(tile.pointer(builder, term, INT32, 4 * i)) for i in range(3))
        rotation, mask = (simd.emit_splat(builder, number) for number in numbers)
        start = builder.add(vectors, builder.zext(at, INT64))
        for block, total in enumerate(totals):
            words = builder.load(tile.pointer(builder, start, WORDS, block * PANEL * WORD))
            words = simd.emit_call(builder, f"llvm.fshl.v{LANES}i32", WORDS, words, words, rotation)
            builder.store(builder.xor(builder.load(total), builder.and_(words, mask)), total)
    _emit_store(builder, size, list(map(builder.load, totals)), list(places))


def _emit_gather(builder: IRBuilder, target: Value, source: Value, step: Value) -> None:
    for lane in range(PANEL):
        word = builder.load(tile.pointer(builder, source, INT32), align=1)
        builder.store(word, tile.pointer(builder, target, INT32, WORD * lane))
        source = builder.add(source, step)


_vectors = emitter(_emit_vectors)
_gather = simd.operation(types.void(types.int64, types.int64, types.int64), _emit_gather)


@compiled_once
def routine() -> CFunc:
    def run(
        moves: np.record, source: int, rows: int, row_bytes: int, size: int, lanes: int,
        scales: int, mins: int,
    ) -> int:  # fmt: skip
        offsets, stores = simd.integers_at(moves.offsets), simd.integers_at(moves.stores)
        scratch, vectors = simd.aligned_bytes((moves.words + 1) * _WORD_BYTES)
        for index in range(len(scratch)):
            scratch[index] = 255
        per_row = row_bytes // size
        last = rows // PANEL * per_row - 1
        for first in range(0, last + 1, _TOGETHER):
            blocks = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
            for index, block in enumerate(blocks):
                start = source + block // per_row * PANEL * row_bytes + block % per_row * size
                for word in range(moves.words):
                    target = vectors + word * _WORD_BYTES + index * PANEL * WORD
                    _gather(target, start + offsets[word], row_bytes)
            terms = moves.terms
            for store in range(0, 5 * moves.vectors, 5):
                end, array = moves.terms + _TERM_BYTES * stores[store], stores[store + 1]
                at, step = (lanes, scales, mins)[array] + stores[store + 3], stores[store + 4]
                _vectors("", (
                    vectors, terms, end, stores[store + 2], at + blocks[0] * step,
                    at + blocks[1] * step, at + blocks[2] * step, at + blocks[3] * step,
                ))  # fmt: skip
                terms = end
        simd.keep(scratch)
        return 1

    return compile_routine(run, "repack", _RECORD)
