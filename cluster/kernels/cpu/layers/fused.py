"""Layers as a program of parts, norms and sums, run in one call with no Python in between."""

import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.attention.paged import layout_words
from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.memory import aligned_floats
from cluster.kernels.cpu.base.routine import call_routine, compile_routine, record_reader
from cluster.kernels.cpu.base.simd import LANES, floats_at
from cluster.kernels.cpu.dense.matmul import padded
from cluster.kernels.cpu.layers.norm import NORM, normalise_one, scale
from cluster.kernels.cpu.layers.part import BATCH, Routine
from cluster.messages import BatchLayout, Chunk

# Buffer 0 is the program's input. The others begin the scratch memory.
_BUFFER = np.dtype([("index", np.int64), ("width", np.int64)])
# target = norm(source), or source + other, or else source * factor.
_ROW_WORK = np.dtype(
    [(name, _BUFFER) for name in ("source", "other", "target")]
    + [("norm", NORM), ("factor", np.float64)]
)
# Step `number` of a part. With no `routine`, it is that many `_ROW_WORK` records from `record` on.
_STEP_FIELDS = "routine record number source target table"
_STEP = np.dtype([(name, np.int64) for name in _STEP_FIELDS.split()])
_JOB = np.dtype([(name, np.int64) for name in ("program", "size", "width", "buffers")])
_step_at, _row_work_at = record_reader(_STEP), record_reader(_ROW_WORK)
_STEP_BYTES, _ROW_WORK_BYTES, _BATCH_BYTES = _STEP.itemsize, _ROW_WORK.itemsize, BATCH.itemsize


@helper()
def _address(index: int, row_floats: int, memory: tuple[int, int, int]) -> int:
    hidden, buffers, buffer_bytes = memory
    return (buffers + (index - 1) * buffer_bytes if index else hidden) + 4 * row_floats


@helper()
def _work_on_row(work: np.record, row: int, size: int, memory: tuple[int, int, int]) -> None:
    source = floats_at(_address(work.source.index, row * work.source.width, memory))
    target = floats_at(_address(work.target.index, row * work.target.width, memory))
    if work.norm.weight:
        normalise_one(source, work.norm, target)
    elif work.other.width:
        other = floats_at(_address(work.other.index, row * work.other.width, memory))
        whole = size - size % LANES
        for i in range(0, whole, LANES):
            simd.store(target, i, simd.load(source, i) + simd.load(other, i))
        for i in range(whole, size):
            target[i] = source[i] + other[i]
    else:
        scale(source, size, np.float32(work.factor), target)


def _work(
    job: np.record, part: int, parts: int, number: int, rows: int, hidden: int, batches: int,
    scratch: int,
) -> int:  # fmt: skip
    """One part of a step. `batches` has a `BATCH` for each table of RoPE."""
    memory, step = (
        (hidden, scratch, 4 * rows * job.width),
        _step_at(job.program + number * _STEP_BYTES),
    )
    if step.routine:
        for_parts, none = scratch + job.buffers * memory[2], np.int64(0)
        x, out = _address(step.source, none, memory), _address(step.target, none, memory)
        terms = part, parts, step.number, batches + step.table * _BATCH_BYTES, x, out, for_parts
        return call_routine(step.routine, step.record, terms)
    top, end = team.share(rows, part, parts)
    for row in range(top, end):
        for index in range(step.number):
            _work_on_row(_row_work_at(step.record + index * _ROW_WORK_BYTES), row, job.size, memory)
    return 1


@compiled_once
def routine() -> CFunc:
    return compile_routine(_work, "layers", _JOB)


class Operation(NamedTuple):
    """Makes rows from earlier ones, so that the operations of two layers can simply be joined."""

    work: Routine | np.void | float | None  # A part, a `NORM`, a factor, or None for a sum of two.
    sources: tuple[int, ...] = (1,)  # How many operations ago each was made. The input is earliest.
    table: int = 0  # Which RoPE table a part is given.


class Batch(NamedTuple):
    chunks: Sequence[Chunk]
    layout: BatchLayout
    window_layout: BatchLayout
    positions: np.ndarray  # RoPE's.
    tables: Sequence[np.ndarray]  # At least one. Each is [cos and sin, rows, angles].


class _Scratch(threading.local):
    """Kept from one step to the next, since new pages are slow and a prompt's experts need many."""

    _memory = aligned_floats(0)

    def floats(self, count: int) -> np.ndarray:
        if count > len(self._memory):
            self._memory = aligned_floats(count + count // 2)
        return self._memory


_scratch = _Scratch()


class Program:
    """A part cannot read another's output directly, since that is padded to whole panels."""

    def __init__(self, operations: Sequence[Operation], size: int) -> None:
        self._operations, self._size = operations, size  # They hold the parts' records.
        buffers = _assign_buffers(operations, size)
        self._row_work = np.zeros(len(operations), _ROW_WORK)
        steps, self._steps_for_kv = list[list[int]](), 0
        for index, (work, sources, table) in enumerate(operations):
            source, *other = (buffers[index + 1 - back] for back in sources)
            target = buffers[index + 1]
            if isinstance(work, Routine):
                if work.kv_steps:
                    self._steps_for_kv = len(steps) + work.kv_steps
                assert work.function.address
                called = work.function.address, work.record.ctypes.data
                steps += [[*called, i, source[0], target[0], table] for i in range(work.steps)]
                continue
            record = self._row_work[index]
            record["source"], record["target"] = source, target
            if work is None:
                [record["other"]] = other
            else:
                record["norm" if isinstance(work, np.void) else "factor"] = work
            if not steps or steps[-1][0]:
                steps.append([0, self._row_work[index:].ctypes.data, 0, 0, 0, 0])
            steps[-1][2] += 1
        self._steps, self._result, count = np.array(steps, np.int64), buffers[-1], max(buffers)[0]
        self._job = np.array([(self._steps.ctypes.data, size, padded(size), count)], _JOB)
        parts = [work for work, *_ in operations if isinstance(work, Routine)]
        self._row_floats = count * padded(size) + max(part.row_floats for part in parts)
        self._fixed_floats = max(part.fixed_floats for part in parts)
        self._has_state = any(part.has_state for part in parts)
        self._befores = [part.before for part in parts if part.before]

    def run(self, hidden: np.ndarray, batch: Batch, threads: int, only_kv: bool) -> np.ndarray:
        """`hidden` may be overwritten.

        With `only_kv` nothing will read the result, so it ends once all KV and state is stored.
        """
        floats, rows = (hidden, *batch.tables), len(hidden)
        if not all(one.dtype == np.float32 and one.flags.c_contiguous for one in floats):
            raise ValueError("expected contiguous float32 rows")
        words = window_words = layout_words(batch.layout)
        if batch.window_layout is not batch.layout:
            window_words = layout_words(batch.window_layout)
        arrays = words, window_words, batch.positions, _slots(batch) if self._has_state else words
        shared = [rows, len(batch.chunks), *(one.ctypes.data for one in arrays)]
        tables = ((one.ctypes.data, one.nbytes // 2, one.shape[2]) for one in batch.tables)
        batches = np.array([[*shared, cos, cos + half, angles] for cos, half, angles in tables])
        scratch = _scratch.floats(self._fixed_floats + rows * self._row_floats)
        steps = self._steps_for_kv if only_kv else len(self._steps)
        addresses = hidden.ctypes.data, batches.ctypes.data, scratch.ctypes.data
        _held = [before(batch.layout) for before in self._befores]
        team.run(routine(), self._job, threads, 0, rows, *addresses, steps=steps)
        index, width = self._result
        if not index or only_kv:
            return hidden
        result = scratch[(index - 1) * rows * padded(self._size) :]
        return result[: rows * width].reshape(rows, width)[:, : self._size].copy()


def _slots(batch: Batch) -> np.ndarray:
    if any(chunk.slot is None for chunk in batch.chunks):
        raise ValueError("this model has recurrent state, so each chunk needs a state slot")
    spans = zip(pairwise(batch.layout.starts.tolist()), batch.chunks, strict=True)
    return np.array([(*rows, one.read_slot if one.start else -1, one.slot) for rows, one in spans])


def _assign_buffers(operations: Sequence[Operation], size: int) -> list[tuple[int, int]]:
    """The index and width of the input's buffer, and then of each result's.

    A buffer keeps its width, since threads that work on different rows do not wait for each other.
    """
    last_reads = {i + 1 - back: i for i, one in enumerate(operations) for back in one.sources}
    buffers, free, count = [(0, size)], set[tuple[int, int]](), 0
    for index, (work, sources, _) in enumerate(operations):
        read = (index + 1 - back for back in sources)
        ended = {buffers[value] for value in read if last_reads[value] == index}
        is_part = isinstance(work, Routine)
        width = padded(size) if is_part else size
        # Only work on rows can be done in place. The input may not be aligned as a product needs.
        usable = (one for one in free if one[0]) if is_part else free | ended
        buffers.append(min((one for one in usable if one[1] == width), default=(count + 1, width)))
        count, free = max(count, buffers[-1][0]), (free | ended) - {buffers[-1]}
    return buffers
