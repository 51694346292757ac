"""Write a file's blocks straight into panels, by `bit_moves`, a vector of columns at a time."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core.ccallback import CFunc

from cluster.codecs.base import WORD
from cluster.kernels.bit_moves import effects_of, terms_of
from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.jit import compiled_once
from cluster.kernels.cpu.base.routine import compile_routine
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import INT32, PANEL
from cluster.kernels.cpu.quantized.factors import item_sizes, kind_of
from cluster.quantization import BlockType

_RECORD = np.dtype(
    [(name, np.int64) for name in ("offsets", "terms", "stores", "words", "vectors")]
)
_CALL = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 9)  # It releases the GIL.


class Moves(NamedTuple):
    """They make a panel's lines for one block, half a line at a time, as XORs of terms."""

    offsets: np.ndarray  # Of the words that are read from a block.
    # For each term: a vector of those words, a rotation and a mask. Word `i` of each half of the
    # panel is vector `2 * i + half`, and the last two vectors are all ones.
    terms: np.ndarray
    stores: np.ndarray  # For each vector: where its terms end, its array, and its values' size.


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
        for item in sizes * (effects[0].shape[1] // sum(sizes)):
            found = [terms_of(own[:, first : first + item], words, starts) for own in effects]
            halves = [[(2 * w + h, *rest) for w, *rest in found[h % len(found)]] for h in (0, 1)]
            for own in [halves[0] + halves[1]] if found[1:] else halves:
                terms += own
                stores.append((len(terms), array, item))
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


def _emit_term(builder: IRBuilder, total: Value, vectors: Value, term: Value) -> Value:
    index, *numbers = (builder.load(tile.pointer(builder, term, INT32, 4 * i)) for i in range(3))
    rotation, mask = (simd.emit_splat(builder, number) for number in numbers)
    words = builder.load(builder.gep(tile.pointer(builder, vectors, WORDS), [index]), align=4)
    words = simd.emit_call(builder, f"llvm.fshl.v{LANES}i32", WORDS, words, words, rotation)
    total = builder.xor(builder.bitcast(total, WORDS), builder.and_(words, mask))
    return builder.bitcast(total, FLOATS)


def _emit_store(builder: IRBuilder, address: Value, size: Value, vector: Value) -> None:
    for own in 1, 2, 4:
        with builder.if_then(builder.icmp_signed("==", size, size.type(own))):
            narrow = ir.VectorType(ir.IntType(8 * own), LANES)
            values = builder.trunc(builder.bitcast(vector, WORDS), narrow)
            builder.store(values, tile.pointer(builder, address, narrow), align=1)


def _emit_gather(builder: IRBuilder, target: Value, source: Value, step: Value) -> None:
    for lane in range(PANEL):
        word = builder.load(tile.pointer(builder, source, INT32), align=1)
        builder.store(word, tile.pointer(builder, target, INT32, WORD * lane))
        source = builder.add(source, step)


_VECTOR, _NUMBER = simd.VectorType(), types.int64
_with_term = simd.operation(_VECTOR(_VECTOR, _NUMBER, _NUMBER), _emit_term)
_store = simd.operation(types.void(_NUMBER, _NUMBER, _VECTOR), _emit_store)
_gather = simd.operation(types.void(_NUMBER, _NUMBER, _NUMBER), _emit_gather)


@compiled_once
def routine() -> CFunc:
    def run(
        moves: np.record, source: int, rows: int, row_bytes: int, size: int, lanes: int,
        scales: int, mins: int,
    ) -> int:  # fmt: skip
        offsets, stores = simd.integers_at(moves.offsets), simd.integers_at(moves.stores)
        # Where each array's next line goes, and then the vectors that terms read.
        scratch = np.empty((moves.words + 1) * PANEL * WORD // 8 + 3, np.int64)
        for index in range(len(scratch)):
            scratch[index] = -1
        scratch[0], scratch[1], scratch[2] = lanes, scales, mins
        vectors = np.int64(scratch.ctypes.data) + 24
        for panel in range(rows // PANEL):
            for block in range(row_bytes // size):
                start, term = source + panel * PANEL * row_bytes + block * size, 0
                for word in range(moves.words):
                    _gather(vectors + word * PANEL * WORD, start + offsets[word], row_bytes)
                for store in range(0, 3 * moves.vectors, 3):
                    total, array, item = simd.splat(0), stores[store + 1], stores[store + 2]
                    while term < stores[store]:
                        total = _with_term(total, vectors, moves.terms + 12 * term)
                        term += 1
                    _store(scratch[array], item, total)
                    scratch[array] += LANES * item
        return 1

    return compile_routine(run, "repack", _RECORD)
