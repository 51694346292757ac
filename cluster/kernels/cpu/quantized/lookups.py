"""Look up each byte of a vector in a table, by the best instructions that there are."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from cluster.codecs.base import WORD
from cluster.codecs.grids import Grid
from cluster.codecs.planes import bytes_of, merged, shifted
from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.simd import LANES, WORDS
from cluster.kernels.cpu.base.tile import INT32, INT64
from cluster.kernels.cpu.quantized import byte_products
from cluster.kernels.cpu.quantized.byte_products import BYTES

_PERMUTES_BYTES = "+avx512vbmi" in simd.FEATURES.split(",")
_HELD_ENTRIES = 128  # The longest table that stays in registers.
Indices = Sequence[Value]  # Words of the low bytes of four rows' indices, then of any high ones.


def looked_up(builder: IRBuilder, table: list[int], codes: Value) -> Value:
    """`table` has a power of two of entries, up to 16. The codes' higher bits are ignored."""
    if _PERMUTES_BYTES:
        entries = BYTES(table * (BYTES.count // len(table)))
        return builder.bitcast(_permuted(builder, "permvar.qi", entries, codes), WORDS)
    codes = builder.and_(codes, WORDS(bytes_of(len(table) - 1)))
    return byte_products.looked_up(builder, table * (16 // len(table)), codes)


def grid_words(
    builder: IRBuilder, grid: Grid, indices: Iterable[Indices], flags: Value | None
) -> Iterator[Value]:
    """The words of one step's integers.

    Word `i` has its weights' own flags in bit `i` of their bytes. Shared flags are bit 0 of a byte
    for each row.
    """
    emit = _by_permutes if _PERMUTES_BYTES else _by_loads
    for count, own in enumerate(indices):
        yield from emit(builder, grid, own, flags, WORD * count)


def _flags(builder: IRBuilder, grid: Grid, flags: Value, word: int, bit: int) -> Value:
    """Those of that word of the step, at `bit` of each byte."""
    if grid.flagged == 1:
        return shifted(builder, flags, bit - word)
    octets = builder.bitcast(shifted(builder, flags, bit), BYTES)
    order = np.arange(BYTES.count) // WORD * WORD + word * WORD // grid.flagged
    return builder.bitcast(_shuffled(builder, octets, octets, order.tolist()), WORDS)


def _by_permutes(
    builder: IRBuilder, grid: Grid, indices: Indices, flags: Value | None, first: int
) -> Iterator[Value]:
    """A row is squeezed into one or two bytes, since each byte is a look-up of its own."""
    bits = 2 if grid.entry_bits == 2 else 4
    squeezed = (grid.rows.reshape(len(grid.rows), -1, 8 // bits) << np.arange(0, 8, bits)).sum(2)
    found = [_tree(builder, table.astype(np.uint8), indices) for table in squeezed.T]
    if bits == 4:  # Bring each row's two bytes together: the even rows', and then the odd ones'.
        low, high = found
        high = simd.emit_call(builder, f"llvm.fshl.v{LANES}i32", WORDS, high, high, WORDS(8))
        found = [merged(builder, 0x00FF00FF, *pair) for pair in ((low, high), (high, low))]
    lane, entry = np.divmod(np.arange(BYTES.count), WORD)
    for word in range(grid.width):
        row = word * WORD // grid.width
        shifts = BYTES((lane % 2 * 32 + (8 * row + bits * entry) % 32).tolist())
        codes = _permuted(builder, "pmultishift.qb", shifts, found[word % len(found)])
        codes = builder.bitcast(codes, WORDS)
        if flags is not None:
            own = _flags(builder, grid, flags, first + word, grid.entry_bits)
            codes = merged(builder, bytes_of((1 << grid.entry_bits) - 1), codes, own)
        yield looked_up(builder, grid.level_bytes, codes)


def _tree(builder: IRBuilder, table: np.ndarray, indices: Indices) -> Value:
    """One instruction looks in 128 entries. Each higher bit of the index then picks a result."""
    vectors, found = _constant(builder, table, BYTES), []
    if len(table) > _HELD_ENTRIES:  # LLVM would copy it to the stack, and not align it there.
        vectors = _hidden(builder, vectors)
    for first in range(0, len(table) // BYTES.count, 2):
        low, high = (builder.load(builder.gep(vectors, [INT64(first + i)])) for i in range(2))
        found.append(_permuted(builder, "vpermi2var.qi", low, indices[0], high))
    for bit in range(7, len(table).bit_length() - 1):
        own = builder.and_(builder.bitcast(indices[bit // 8], BYTES), BYTES(1 << bit % 8))
        is_set = builder.icmp_unsigned("!=", own, BYTES(0))
        found = [builder.select(is_set, b, a) for a, b in zip(found[::2], found[1::2], strict=True)]
    return builder.bitcast(found[0], WORDS)


def _by_loads(
    builder: IRBuilder, grid: Grid, indices: Indices, flags: Value | None, first: int
) -> Iterator[Value]:
    """A row is one word. From bit 0, a byte has an entry, a flag at bit 3 and, in a row of eight,
    a second flag and a second entry. Bits 2 and 7 are then clear, so `pshufb` needs no mask.
    """
    fours, places = grid.rows.reshape(len(grid.rows), -1, WORD), np.arange(16)
    count, levels = fours.shape[1], np.resize(grid.level_bytes, (2, 1 << grid.entry_bits))
    tables = [levels[places >> 3, places % levels.shape[1]]]
    tables.append(levels[places >> (grid.flagged == 1) & 1, places >> 2])
    squeezed = np.bitwise_or.reduce(fours << np.array([[0], [5]], np.uint8)[:count], 1)
    for row, codes in enumerate(_gathered(builder, _constant(builder, squeezed, INT32), indices)):
        if flags is not None:
            own = _flags(builder, grid, flags, first + count * row, 3)
            codes = builder.or_(codes, builder.and_(own, WORDS(bytes_of((1 << count) - 1 << 3))))
        for half in range(count):
            own = shifted(builder, codes, -3 * half)
            if byte_products.FORM == "widened bytes":
                own = builder.and_(own, WORDS(bytes_of(15)))
            yield byte_products.looked_up(builder, tables[half].tolist(), own)


def _gathered(builder: IRBuilder, table: Value, indices: Indices) -> Iterator[Value]:
    """A load for each lane. AMD's gather instructions are no faster, nor are many of Intel's."""
    size, (low, high) = len(indices), (builder.bitcast(indices[i], BYTES) for i in (0, -1))
    places = product(range(WORD), range(0, BYTES.count, WORD), range(size))
    numbers = _shuffled(builder, low, high, [row + at + BYTES.count * i for row, at, i in places])
    builder.store(numbers, place := cgutils.alloca_once(builder, numbers.type))
    # Reading indices back, a word at a time, is quicker than taking them out of a register.
    stored = _hidden(builder, builder.bitcast(place, INT32.as_pointer()))
    for row in range(WORD):
        words = WORDS(ir.Undefined)
        for lane in range(LANES):
            word, byte = divmod((row * LANES + lane) * size, WORD)
            if not byte:
                several = builder.load(builder.gep(stored, [INT64(word)]))
            index = builder.and_(builder.lshr(several, INT32(8 * byte)), INT32(256**size - 1))
            entries = builder.load(builder.gep(table, [builder.zext(index, INT64)]))
            words = builder.insert_element(words, entries, INT32(lane))
        yield words


def _hidden(builder: IRBuilder, pointer: Value) -> Value:
    """The same pointer, though LLVM no longer knows what it points at."""
    signature = ir.FunctionType(pointer.type, [pointer.type])
    return builder.asm(signature, "", "=r,0,~{memory}", [pointer], side_effect=True)


def _shuffled(builder: IRBuilder, first: Value, second: Value, order: list[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(order))(order))


def _permuted(builder: IRBuilder, name: str, *operands: Value) -> Value:
    octets = (builder.bitcast(operand, BYTES) for operand in operands)
    return simd.emit_call(builder, f"llvm.x86.avx512.{name}.512", BYTES, *octets)


def _constant(builder: IRBuilder, table: np.ndarray, element: ir.Type) -> Value:
    """A pointer to the bytes of `table`, of which a module has one copy."""
    data = bytearray(table.tobytes())
    if not (held := builder.module.globals.get(name := f"table_{zlib.crc32(data)}")):
        held = ir.GlobalVariable(builder.module, ir.ArrayType(BYTES.element, len(data)), name)
        held.initializer, held.global_constant = held.value_type(data), True
        held.linkage, held.align = "private", 64
    return builder.bitcast(held, element.as_pointer())
