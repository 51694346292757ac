"""What a layer does to each row between its parts: norms, and arithmetic on strided values.

One thread takes a row through all of a step's operations, so no bit depends on the batch.
"""

from functools import partial

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import address_of, compile_routine, record_reader
from cluster.kernels.cpu.base.simd import FLOATS, LANES, VectorType, floats_at
from cluster.kernels.cpu.base.tile import INT32, INT64
from cluster.kernels.cpu.layers.norm import NORM, normalise_one
from cluster.kernels.cpu.layers.part import batch_at
from cluster.kernels.cpu.layers.vectors import emit_first, load_at, multiply_add, store_at

# Of the sources a, b and c. `MULTIPLY_ADD` is a * b + c, and `ABOVE` is c where a > b, or else 0.
MULTIPLY_ADD, DIVIDE, MAXIMUM, MINIMUM, ABOVE, WHERE, EXP, ROOT, COS, SIN, NORMALISE = range(11)
COPY, ADD, SUBTRACT, MULTIPLY = range(11, 15)  # Each is run as a `MULTIPLY_ADD` with the same bits.
AXES, OPERANDS = 3, 4
# A row has `width` floats in the buffer that `start` floats of each row precede. `at` and `steps`
# are bytes within it. With no width, `at` is in the thread's own memory, or a constant's address.
OPERAND = np.dtype(
    [(name, np.int64) for name in ("is_own", "start", "width", "at")] + [("steps", np.int64, AXES)]
)
# A loop for each of `counts`. The first operand is the target. If that stands still in the last
# loop, the operation is a `MULTIPLY_ADD` to it. A thread needs `own_floats` for the whole step.
ROW_WORK = np.dtype(
    [(name, np.int64) for name in ("code", "own_floats")]
    + [("counts", np.int64, AXES), ("operands", OPERAND, OPERANDS), ("norm", NORM)]
)
_work_at, _WORK_BYTES = record_reader(ROW_WORK), ROW_WORK.itemsize
_Line = tuple[int, int]  # An address, and the bytes from one value to the next.
_VECTOR, _LINE = VectorType(), types.UniTuple(types.int64, 2)


def _emit_places(builder: IRBuilder, line: Value) -> Value:
    at, step = (simd.emit_splat(builder, one) for one in cgutils.unpack_tuple(builder, line))
    lanes = ir.Constant(ir.VectorType(INT64, LANES), list(range(LANES)))
    places = builder.add(at, builder.mul(step, lanes))
    return builder.inttoptr(places, ir.VectorType(FLOATS.element.as_pointer(), LANES))


def _emit_gather(builder: IRBuilder, line: Value, count: Value) -> Value:
    terms = _emit_places(builder, line), INT32(4), emit_first(builder, count), FLOATS(0.0)
    return simd.emit_call(builder, f"llvm.masked.gather.v{LANES}f32.v{LANES}p0", FLOATS, *terms)


def _emit_scatter(builder: IRBuilder, line: Value, count: Value, vector: Value) -> None:
    terms = vector, _emit_places(builder, line), INT32(4), emit_first(builder, count)
    simd.emit_call(builder, f"llvm.masked.scatter.v{LANES}f32.v{LANES}p0", ir.VoidType(), *terms)


def _emit_curve(name: str, builder: IRBuilder, x: Value) -> Value:
    return simd.emit_call(builder, f"llvm.{name}.v{LANES}f32", FLOATS, x)


_gather = simd.operation(_VECTOR(_LINE, types.int64), _emit_gather)
_scatter = simd.operation(types.void(_LINE, types.int64, _VECTOR), _emit_scatter)
_root, _cos, _sin = (
    simd.operation(_VECTOR(_VECTOR), partial(_emit_curve, name)) for name in ("sqrt", "cos", "sin")
)
_above, _where = (
    simd.operation(_VECTOR(_VECTOR, _VECTOR, _VECTOR), choose)
    for choose in (
        lambda emit, a, b, c: emit.select(emit.fcmp_ordered(">", a, b), c, FLOATS(0.0)),
        lambda emit, a, b, c: emit.select(emit.fcmp_ordered("!=", a, FLOATS(0.0)), b, c),
    )
)


@helper()
def _load(line: _Line, first: int, count: int) -> VectorType:
    at, step = line[0] + first * line[1], line[1]
    if not step:
        return simd.splat(floats_at(at)[0])
    return load_at(at, count - first) if step == 4 else _gather((at, step), count - first)


@helper()
def _result(code: int, a: VectorType, b: VectorType, c: VectorType) -> VectorType:
    if code == DIVIDE:
        return a / b
    if code == MULTIPLY_ADD:
        return multiply_add(a, b, c)
    if code == MAXIMUM:
        return simd.maximum(b, a)
    if code == MINIMUM:
        return simd.minimum(b, a)
    if code == ABOVE:
        return _above(a, b, c)
    if code == WHERE:
        return _where(a, b, c)
    if code == EXP:
        return simd.exp(a)
    if code == ROOT:
        return _root(a)
    if code == COS:
        return _cos(a)
    return _sin(a)


@helper()
def _line(
    operand: np.record, outer: int, inner: int, row: int, rows: int, buffers: int, own: int
) -> _Line:
    at = own * operand.is_own + buffers * (operand.width != 0)
    at += 4 * (rows * operand.start + row * operand.width)
    return at + operand.at + outer * operand.steps[0] + inner * operand.steps[1], operand.steps[2]


@helper()
def _vector(line: _Line, first: int) -> VectorType:
    """As `_load`, for a whole one of a line that skips nothing."""
    floats = floats_at(line[0])
    return simd.load(floats, first) if line[1] else simd.splat(floats[0])


@helper()
def _along(code: int, count: int, target: _Line, a: _Line, b: _Line, c: _Line) -> None:
    is_simple = code == MULTIPLY_ADD and max(target[1], a[1], b[1], c[1]) <= 4
    whole = (count - count % LANES) * is_simple
    if count > 1 and not target[1]:
        total = simd.splat(0)
        for i in range(0, whole, LANES):
            total = multiply_add(_vector(a, i), _vector(b, i), total)
        for i in range(whole, count, LANES):  # `a` is no constant, so its last lanes are zeros.
            total = multiply_add(_load(a, i, count), _load(b, i, count), total)
        floats_at(target[0])[0] += simd.lane_sum(total)
        return
    for i in range(0, whole, LANES):
        result = multiply_add(_vector(a, i), _vector(b, i), _vector(c, i))
        simd.store(floats_at(target[0]), i, result)
    for i in range(whole, count, LANES):
        result = _result(code, _load(a, i, count), _load(b, i, count), _load(c, i, count))
        if target[1] > 4:
            _scatter((target[0] + i * target[1], target[1]), count - i, result)
        else:
            store_at(target[0] + 4 * i, count - i, result)


def _work(
    first: np.record, part: int, parts: int, count: int, batch: int, buffers: int, _: int, __: int
) -> int:
    """`count` records follow each other."""
    rows = batch_at(batch).rows
    top, end = team.share(rows, part, parts)
    memory, own = simd.aligned_bytes(4 * first.own_floats * (top < end))
    for row in range(top, end):
        for index in range(count):
            work = _work_at(address_of(first) + index * _WORK_BYTES)
            for outer in range(work.counts[0]):
                for inner in range(work.counts[1]):
                    place = outer, inner, row, rows, buffers, own
                    target, a = _line(work.operands[0], *place), _line(work.operands[1], *place)
                    if work.code == NORMALISE:
                        normalise_one(floats_at(a[0]), work.norm, floats_at(target[0]))
                    else:
                        b, c = _line(work.operands[2], *place), _line(work.operands[3], *place)
                        _along(work.code, work.counts[2], target, a, b, c)
    simd.keep(memory)
    return 1


@compiled_once
def routine() -> CFunc:
    return compile_routine(_work, "row_work", ROW_WORK)
