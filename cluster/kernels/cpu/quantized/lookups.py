"""Look up each byte of a vector in a table, by the best instructions that there are."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from cluster.codecs.base import WORD
from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.simd import LANES, WORDS
from cluster.kernels.cpu.base.tile import INT32, INT64
from cluster.kernels.cpu.quantized import byte_products
from cluster.kernels.cpu.quantized.byte_products import BYTES

_PERMUTES_BYTES = "+avx512vbmi" in simd.FEATURES.split(",")
_INDICES = ir.VectorType(INT32, BYTES.count)


def looked_up(builder: IRBuilder, table: list[int], codes: Value) -> Value:
    """`table` has a power of two of entries, up to 16. The codes' higher bits are ignored."""
    if _PERMUTES_BYTES:
        entries = BYTES(table * (BYTES.count // len(table)))
        return builder.bitcast(_permuted(builder, "permvar", entries, codes), WORDS)
    codes = builder.and_(codes, WORDS(0x01010101 * (len(table) - 1)))
    return byte_products.looked_up(builder, table * (16 // len(table)), codes)


def repeated_byte(builder: IRBuilder, words: Value, index: int) -> Value:
    octets, order = builder.bitcast(words, BYTES), np.arange(BYTES.count) // WORD * WORD + index
    return builder.bitcast(builder.shuffle_vector(octets, octets, _INDICES(order.tolist())), WORDS)


def grid_rows(builder: IRBuilder, grid: np.ndarray, indices: Sequence[Value]) -> Iterator[Value]:
    """The rows that each word's four indices name, in turn, as words of four entries.

    `indices` has their low bytes, and then any high ones. Bits above an entry's are arbitrary.
    """
    return (_by_permutes if _PERMUTES_BYTES else _by_loads)(builder, grid, indices)


def _by_permutes(builder: IRBuilder, grid: np.ndarray, indices: Sequence[Value]) -> Iterator[Value]:
    """A row is squeezed into one or two bytes, since each byte is a look-up of its own."""
    bits = 2 if grid.max() < 4 else 4
    squeezed = (grid.reshape(len(grid), -1, 8 // bits) << np.arange(0, 8, bits)).sum(2)
    found = [_tree(builder, table.astype(np.uint8), indices) for table in squeezed.T]
    if bits == 4:  # Bring each row's two bytes together: the even rows', and then the odd ones'.
        first, second, even = *found, WORDS(0x00FF00FF)
        second = simd.emit_call(builder, f"llvm.fshl.v{LANES}i32", WORDS, second, second, WORDS(8))
        found = [
            builder.or_(builder.and_(a, even), builder.and_(b, builder.not_(even)))
            for a, b in ((first, second), (second, first))
        ]
    lane, entry = np.divmod(np.arange(BYTES.count), WORD)
    for row in range(WORD):
        shifts = BYTES((lane % 2 * 32 + (8 * row + bits * entry) % 32).tolist())
        for words in found if bits == 2 else [found[row % 2]]:
            yield builder.bitcast(_permuted(builder, "pmultishift", shifts, words), WORDS)


def _tree(builder: IRBuilder, table: np.ndarray, indices: Sequence[Value]) -> Value:
    """One instruction looks in 128 entries. Each higher bit of the index then picks a result."""
    vectors, found = _constant(builder, table, BYTES), []
    for first in range(0, len(table) // BYTES.count, 2):
        low, high = (builder.load(builder.gep(vectors, [INT64(first + i)])) for i in range(2))
        found.append(_permuted(builder, "vpermi2var", low, indices[0], high))
    for bit in range(7, len(table).bit_length() - 1):
        own = builder.and_(builder.bitcast(indices[bit // 8], BYTES), BYTES(1 << bit % 8))
        is_set = builder.icmp_unsigned("!=", own, BYTES(0))
        found = [builder.select(is_set, b, a) for a, b in zip(found[::2], found[1::2], strict=True)]
    return builder.bitcast(found[0], WORDS)


def _by_loads(builder: IRBuilder, grid: np.ndarray, indices: Sequence[Value]) -> Iterator[Value]:
    """A load for each row, whose second four entries are the high halves of the first four's bytes.

    AMD's gather instructions are slower than this, and so are many of Intel's.
    """
    fours = grid.reshape(len(grid), -1, WORD)
    squeezed = sum(fours[:, i] << 4 * i for i in range(fours.shape[1]))
    table, count = _constant(builder, np.asarray(squeezed), INT32), len(indices)
    order = [at + BYTES.count * byte for at, byte in product(range(BYTES.count), range(count))]
    low, high = (builder.bitcast(indices[i], BYTES) for i in (0, -1))
    numbers = builder.shuffle_vector(low, high, ir.VectorType(INT32, len(order))(order))
    builder.store(numbers, place := cgutils.alloca_once(builder, numbers.type))
    # LLVM would take the indices out of the register, which is slower than reading them back.
    pointer = ir.IntType(8 * count).as_pointer()
    hidden = ir.FunctionType(pointer, [place.type]), "", "=r,0,~{memory}"
    stored = builder.asm(*hidden, [place], side_effect=True)
    for row in range(WORD):
        words = WORDS(ir.Undefined)
        for lane in range(LANES):
            index = builder.load(builder.gep(stored, [INT64(WORD * lane + row)]))
            entries = builder.load(builder.gep(table, [builder.zext(index, INT64)]))
            words = builder.insert_element(words, entries, INT32(lane))
        yield from (builder.lshr(words, WORDS(4 * i)) for i in range(fours.shape[1]))


def _permuted(builder: IRBuilder, name: str, *operands: Value) -> Value:
    name = f"llvm.x86.avx512.{name}.{'qb' if name == 'pmultishift' else 'qi'}.512"
    return simd.emit_call(builder, name, BYTES, *(builder.bitcast(o, BYTES) for o in operands))


def _constant(builder: IRBuilder, table: np.ndarray, element: ir.Type) -> Value:
    """A pointer to the bytes of `table`, of which a module has one copy."""
    data = bytearray(table.tobytes())
    if not (held := builder.module.globals.get(name := f"table_{zlib.crc32(data)}")):
        held = ir.GlobalVariable(builder.module, ir.ArrayType(BYTES.element, len(data)), name)
        held.initializer, held.global_constant = held.value_type(data), True
        held.linkage, held.align = "private", 64
    return builder.bitcast(held, element.as_pointer())
