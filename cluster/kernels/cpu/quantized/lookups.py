"""Look up each byte of a vector in a table, by the best instructions that there are."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from cluster.codecs.base import WORD
from cluster.codecs.grids import Grid
from cluster.codecs.planes import STEP, bytes_of, merged, shifted
from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.simd import LANES, WORDS
from cluster.kernels.cpu.base.tile import INT32, INT64
from cluster.kernels.cpu.quantized import byte_products
from cluster.kernels.cpu.quantized.byte_products import BYTES

_PERMUTES_BYTES = "+avx512vbmi" in simd.FEATURES.split(",")
_HELD_ENTRIES = 128  # The longest table that stays in registers.
Indices = Sequence[Value]  # Words of the low bytes of four rows' indices, then of any high ones.
IndicesAt = Callable[[Value], Iterable[Indices]]  # Those of the step that begins at a line.


def looked_up(builder: IRBuilder, table: list[int], codes: Value) -> Value:
    """`table` has a power of two of entries, up to 16. The codes' higher bits are ignored."""
    if _PERMUTES_BYTES:
        entries = BYTES(table * (BYTES.count // len(table)))
        return builder.bitcast(_permuted(builder, "permvar.qi", entries, codes), WORDS)
    codes = builder.and_(codes, WORDS(bytes_of(len(table) - 1)))
    return byte_products.looked_up(builder, table * (16 // len(table)), codes)


def grid_words(
    builder: IRBuilder, grid: Grid, indices: IndicesAt, k: Value, signs: Value | None
) -> Iterator[Value]:
    """The words of one step's integers. Word `i` has its signs in bit `i` of their bytes."""
    if _PERMUTES_BYTES:
        for count, own in enumerate(indices(k)):
            yield from _by_permutes(builder, grid, own, signs, WORD * count)
    else:
        for count, place in enumerate(_in_memory(builder, grid, indices, k)):
            yield from _by_loads(builder, grid, place, signs, WORD * count)


def _by_permutes(
    builder: IRBuilder, grid: Grid, indices: Indices, signs: Value | None, first: int
) -> Iterator[Value]:
    """A row is squeezed into one or two bytes, since each byte is a look-up of its own."""
    bits = 2 if grid.entry_bits == 2 else 4
    squeezed = (grid.rows.reshape(len(grid.rows), -1, 8 // bits) << np.arange(0, 8, bits)).sum(2)
    found = [_entries(builder, table.astype(np.uint8), indices) for table in squeezed.T]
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
        if grid.flagged:
            if signs is not None:
                own = shifted(builder, signs, grid.entry_bits - first - word)
            else:  # The top of the row's index.
                own = shifted(builder, indices[-1], grid.entry_bits - grid.row_bits % 8)
                own = builder.bitcast(_shuffled(builder, own, own, WORD * lane + row), WORDS)
            codes = merged(builder, bytes_of((1 << grid.entry_bits) - 1), codes, own)
        yield looked_up(builder, grid.level_bytes, codes)


def _entries(builder: IRBuilder, table: np.ndarray, indices: Indices) -> Value:
    """Grids are sorted, so a long table may be a few runs. Then an index finds its run first."""
    is_first = np.append(False, table[1:] != table[:-1])
    if len(table) < 8 * _HELD_ENTRIES or is_first.sum() >= _HELD_ENTRIES:
        return _tree(builder, table, indices)
    low, high = indices
    eighth = [merged(builder, bytes_of(31), shifted(builder, low, -3), shifted(builder, high, 5))]
    # For each eight entries: the runs that begin before them, and a bit for each that they begin.
    earlier = (is_first.cumsum() - is_first)[::8].astype(np.uint8)
    begun = _tree(builder, np.packbits(is_first, bitorder="little"), eighth)
    begun = builder.and_(begun, looked_up(builder, [(2 << bit) - 1 for bit in range(8)], low))
    name = f"llvm.ctpop.v{BYTES.count}i8"
    count = simd.emit_call(builder, name, BYTES, builder.bitcast(begun, BYTES))
    run = builder.add(_tree(builder, earlier, eighth), builder.bitcast(count, WORDS))
    return _tree(builder, np.resize(np.append(table[0], table[is_first]), _HELD_ENTRIES), [run])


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


def _in_memory(builder: IRBuilder, grid: Grid, indices: IndicesAt, k: Value) -> list[Value]:
    """Pointers to a step's indices, which are quicker to load than to take out of a register."""
    if grid.index_bits == grid.row_bits == 8:  # They are plain loads, so read them where they lie.
        byte_pointer = BYTES.element.as_pointer()
        return [builder.bitcast(load.operands[0], byte_pointer) for (load,) in indices(k)]
    # A pack's first step stores them all, since a load right after its store would wait long.
    size, count = -(-grid.index_bits // 8), STEP // grid.width // WORD
    vector = ir.VectorType(ir.IntType(8 * size), BYTES.count)
    buffer = cgutils.alloca_once(builder, vector, count * grid.span // STEP)
    order = np.arange(size * BYTES.count).reshape(size, -1).T.ravel()

    def places(line: Value) -> list[Value]:
        first = builder.mul(builder.udiv(line, INT64(STEP)), INT64(count))
        return [builder.gep(buffer, [builder.add(first, INT64(i))]) for i in range(count)]

    inside = builder.urem(k, INT64(grid.span))
    with (
        builder.if_then(builder.icmp_signed("==", inside, INT64(0))),
        cgutils.for_range_slice(builder, INT64(0), INT64(grid.span), INT64(STEP)) as (line, _),
    ):
        for own, place in zip(indices(builder.add(k, line)), places(line), strict=True):
            numbers = _shuffled(builder, own[0], own[-1], order)
            builder.store(builder.bitcast(numbers, vector), place)
    return [builder.bitcast(place, vector.element.as_pointer()) for place in places(inside)]


def _by_loads(
    builder: IRBuilder, grid: Grid, indices: Value, signs: Value | None, first: int
) -> Iterator[Value]:
    """A row is one word. From bit 0, a byte has an entry, a flag at bit 3 and, in a row of eight,
    a second sign and a second entry. Bits 2 and 7 are then clear, so `pshufb` needs no mask.
    """
    fours, places = grid.rows.reshape(len(grid.rows), -1, WORD), np.arange(16)
    count, levels = fours.shape[1], np.resize(grid.level_bytes, (2, 1 << grid.entry_bits))
    tables = [levels[places >> 3, places % levels.shape[1]]]
    tables.append(levels[places >> (grid.flagged == 1) & 1, places >> 2])
    squeezed = np.bitwise_or.reduce(fours << np.array([[0], [5]], np.uint8)[:count], 1)
    rows = _constant(builder, np.vstack([squeezed, squeezed | 8])[: 1 << grid.index_bits], INT32)
    for row in range(WORD):
        codes = _gathered(builder, rows, builder.gep(indices, [INT64(row)]))
        if signs is not None:
            own = shifted(builder, signs, 3 - first - count * row)
            codes = builder.or_(codes, builder.and_(own, WORDS(bytes_of((1 << count) - 1 << 3))))
        for half in range(count):
            own = shifted(builder, codes, -3 * half)
            if byte_products.FORM == "widened bytes":
                own = builder.and_(own, WORDS(bytes_of(15)))
            yield byte_products.looked_up(builder, tables[half].tolist(), own)


def _gathered(builder: IRBuilder, table: Value, indices: Value) -> Value:
    """A load for each lane. AMD's gather instructions are no faster, nor are many of Intel's."""
    words = WORDS(ir.Undefined)
    for lane in range(LANES):
        index = builder.zext(builder.load(builder.gep(indices, [INT64(WORD * lane)])), INT64)
        entries = builder.load(builder.gep(table, [index]))
        words = builder.insert_element(words, entries, INT32(lane))
    return byte_products.in_order(builder, words)


def _hidden(builder: IRBuilder, pointer: Value) -> Value:
    """The same pointer, though LLVM no longer knows what it points at."""
    signature = ir.FunctionType(pointer.type, [pointer.type])
    return builder.asm(signature, "", "=r,0,~{memory}", [pointer], side_effect=True)


def _shuffled(builder: IRBuilder, first: Value, second: Value, order: np.ndarray) -> Value:
    octets = (builder.bitcast(words, BYTES) for words in (first, second))
    return builder.shuffle_vector(*octets, ir.VectorType(INT32, len(order))(order.tolist()))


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
