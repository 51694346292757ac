"""Layers as a program of parts and row work, run in one call with no Python in between."""

import threading
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.attention.paged import layout_words
from cluster.kernels.cpu.base import team
from cluster.kernels.cpu.base.jit import compiled_once
from cluster.kernels.cpu.base.memory import aligned_floats
from cluster.kernels.cpu.base.routine import call_routine, compile_routine, record_reader
from cluster.kernels.cpu.layers import row_work
from cluster.kernels.cpu.layers.graph import HIDDEN, Buffers, Graph, Value
from cluster.kernels.cpu.layers.part import BATCH, Routine
from cluster.messages import BatchLayout, Chunk

# Step `number` of a part, or that many records of row work. The next two are starts of buffers.
_STEP_FIELDS = "routine record number source target table"
_STEP = np.dtype([(name, np.int64) for name in _STEP_FIELDS.split()])
_JOB = np.dtype([(name, np.int64) for name in ("program", "row_floats")])
_step_at, _STEP_BYTES, _BATCH_BYTES = record_reader(_STEP), _STEP.itemsize, BATCH.itemsize


def _work(
    job: np.record,
    part: int,
    parts: int,
    number: int,
    rows: int,
    buffers: int,
    batches: int,
    _: int,
) -> int:
    """One part of a step. `batches` has a `BATCH` for each table of RoPE."""
    step = _step_at(job.program + number * _STEP_BYTES)
    scratch = buffers + 4 * rows * job.row_floats
    x, out = buffers + 4 * rows * step.source, buffers + 4 * rows * step.target
    terms = part, parts, step.number, batches + step.table * _BATCH_BYTES, x, out, scratch
    return call_routine(step.routine, step.record, terms)


@compiled_once
def routine() -> CFunc:
    return compile_routine(_work, "layers", _JOB)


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
    def __init__(self, graph: Graph) -> None:
        self._graph, self._row_work = graph, list[np.ndarray]()  # Steps have their addresses.
        buffers, steps, self._steps_for_kv = Buffers(graph), list[list[int | None]](), 0
        for step in buffers.steps:
            part, views, _, table = step[0]
            if not isinstance(part, Routine):
                self._row_work.append(work := buffers.row_work(step))
                steps.append([row_work.routine().address, work.ctypes.data, len(work), 0, 0, 0])
                continue
            if part.kv_steps:
                self._steps_for_kv = len(steps) + part.kv_steps
            assert part.function.address
            called = part.function.address, part.record.ctypes.data
            target, source = (buffers.starts[view.value] for view in views)
            steps += [[*called, i, source, target, table] for i in range(part.steps)]
        self._steps, self._starts = np.array(steps, np.int64), buffers.starts
        self._job = np.array([(self._steps.ctypes.data, buffers.row_floats)], _JOB)
        parts = [one.work for one in graph.operations if isinstance(one.work, Routine)]
        self._row_floats = buffers.row_floats + max((one.row_floats for one in parts), default=0)
        self._fixed_floats = max((part.fixed_floats for part in parts), default=0)
        self._has_state = any(part.has_state for part in parts)
        self._reads_tokens = any(part.reads_tokens for part in parts)
        self._befores = [part.before for part in parts if part.before]

    def run(
        self, given: Mapping[str, np.ndarray], batch: Batch, threads: int, only_kv: bool = False
    ) -> np.ndarray:
        """The result has the shape of the `HIDDEN` that is `given`, unless it has another size.

        With `only_kv` nothing will read the result, so it ends once all KV and state is stored.
        """
        rows, graph = len(given[HIDDEN]), self._graph
        if not all(one.dtype == np.float32 and one.flags.c_contiguous for one in batch.tables):
            raise ValueError("expected contiguous float32 tables")
        words = window_words = tokens = layout_words(batch.layout)
        if batch.window_layout is not batch.layout:
            window_words = layout_words(batch.window_layout)
        if self._reads_tokens:
            tokens = np.array([token for chunk in batch.chunks for token in chunk.token_ids])
        slots = _slots(batch) if self._has_state else words
        arrays = words, window_words, batch.positions, tokens, slots
        shared = [rows, len(batch.chunks), *(one.ctypes.data for one in arrays)]
        tables = ((one.ctypes.data, one.nbytes // 2, one.shape[2]) for one in batch.tables)
        batches = np.array([[*shared, cos, cos + half, angles] for cos, half, angles in tables])
        scratch = _scratch.floats(self._fixed_floats + rows * self._row_floats)
        for name, value in graph.inputs.items():
            if name not in given or given[name].size != rows * value.width:
                raise ValueError(f"expected {value.width} values of {name} for each token")
            self._rows(scratch, value, rows)[:] = given[name].reshape(rows, -1)
        steps = self._steps_for_kv if only_kv else len(self._steps)
        addresses = scratch.ctypes.data, batches.ctypes.data, 0
        _held = [before(batch.layout) for before in self._befores]
        team.run(routine(), self._job, threads, 0, rows, *addresses, steps=steps)
        if only_kv:
            return given[HIDDEN]
        result = self._rows(scratch, graph.output, rows)[:, : graph.size].copy()
        return result.reshape(given[HIDDEN].shape) if result.size == given[HIDDEN].size else result

    def _rows(self, scratch: np.ndarray, value: Value, rows: int) -> np.ndarray:
        start = rows * self._starts[value]
        return scratch[start : start + rows * value.width].reshape(rows, -1)


def _slots(batch: Batch) -> np.ndarray:
    if any(chunk.slot is None for chunk in batch.chunks):
        raise ValueError("this model has recurrent state, so each chunk needs a state slot")
    spans = zip(pairwise(batch.layout.starts.tolist()), batch.chunks, strict=True)
    return np.array([(*rows, one.read_slot if one.start else -1, one.slot) for rows, one in spans])
