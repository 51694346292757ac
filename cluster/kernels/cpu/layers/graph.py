"""Operations on values that have a row for each token, and where those values lie in memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat, starmap
from typing import NamedTuple

import numpy as np

from cluster.kernels.cpu.dense.matmul import padded
from cluster.kernels.cpu.layers import row_work
from cluster.kernels.cpu.layers.norm import NORM
from cluster.kernels.cpu.layers.part import Routine
from cluster.kernels.cpu.layers.row_work import MULTIPLY_ADD, NORMALISE, OPERANDS, ROW_WORK

HIDDEN = "hidden"
_NO_NORM = np.zeros(1, NORM)[0]


@dataclass(eq=False)
class Value:
    width: int  # In floats.


class View(NamedTuple):
    """As a `row_work.OPERAND`. A constant has no value."""

    value: Value | None
    at: int = 0
    steps: tuple[int, ...] = (0, 0, 4)


_UNITS = np.array([1, -1, -0.0], np.float32)
_ONE, _MINUS_ONE, _ZERO = (View(None, _UNITS.ctypes.data + 4 * i, (0, 0, 0)) for i in range(3))
_AS_MULTIPLY_ADD: dict[int, Callable[..., tuple[View, View, View]]] = {
    row_work.COPY: lambda a: (a, _ONE, _ZERO),
    row_work.ADD: lambda a, b: (a, _ONE, b),
    row_work.SUBTRACT: lambda a, b: (b, _MINUS_ONE, a),
    row_work.MULTIPLY: lambda a, b: (a, b, _ZERO),
}


class Operation(NamedTuple):
    work: Routine | np.void | int  # A part, a `NORM`, or a code of `row_work`.
    views: Sequence[View]  # The target, and then the sources. A part's are whole values.
    counts: tuple[int, ...] = (1, 1, 1)
    table: int = 0  # Which RoPE table a part is given.


class Graph(NamedTuple):
    operations: Sequence[Operation]
    inputs: Mapping[str, Value]
    output: Value
    size: int  # The columns of the output that are not padding.
    held: object = None  # What the operations have addresses of.


def joined(graphs: Sequence[Graph], tables: Sequence[int] = ()) -> Graph:
    """Each one's output is the next one's `HIDDEN`. Other inputs of one name are the same."""
    inputs, operations, output = dict[str, Value](), list[Operation](), graphs[0].inputs[HIDDEN]
    for graph, table in zip(graphs, tables or repeat(0), strict=False):
        same: dict[Value | None, Value] = {
            value: inputs.setdefault(name, value) for name, value in graph.inputs.items()
        }
        same[graph.inputs[HIDDEN]] = output
        for work, views, counts, _ in graph.operations:
            views = [View(same.get(value, value), at, steps) for value, at, steps in views]
            operations.append(Operation(work, views, counts, table))
        output = same.get(graph.output, graph.output)
    return Graph(operations, inputs, output, graphs[-1].size, graphs)


class Buffers:
    """Where the values lie that one step leaves for another. Memory is used again once it is dead.

    A value that lives within one step of row work has no buffer. A thread keeps its one row.
    """

    def __init__(self, graph: Graph) -> None:
        self.steps = list[list[Operation]]()  # One part, or all the row work between two.
        for are_parts, run in groupby(graph.operations, lambda one: isinstance(one.work, Routine)):
            operations = list(run)
            self.steps += [[one] for one in operations] if are_parts else [operations]
        uses = ([view.value for one in step for view in one.views] for step in self.steps)
        lives = _lives([graph.inputs.values(), *uses, [graph.output]])
        by_rows = [False, *(not isinstance(step[0].work, Routine) for step in self.steps), False]
        kept = {one: life for one, life in lives.items() if len(life) > 1 or not by_rows[life[0]]}
        self.starts, self.row_floats = _first_fit(kept)

    def row_work(self, step: Sequence[Operation]) -> np.ndarray:
        lives = _lives([view.value for view in one.views] for one in step)
        own, floats = _first_fit({v: life for v, life in lives.items() if v not in self.starts})

        def operand(value: Value | None, at: int, steps: tuple[int, ...]) -> tuple[object, ...]:
            if value and value in self.starts:
                return False, self.starts[value], value.width, at, steps
            return value in own, 0, 0, 4 * own.get(value, 0) + at, steps

        records = []
        for work, views, counts, _ in step:
            code, norm = (NORMALISE, work) if isinstance(work, np.void) else (work, _NO_NORM)
            if isinstance(work, int) and work in _AS_MULTIPLY_ADD:
                code, views = MULTIPLY_ADD, (views[0], *_AS_MULTIPLY_ADD[work](*views[1:]))
            unused = [_ZERO] * (OPERANDS - len(views))
            records.append((code, floats, counts, [*starmap(operand, (*views, *unused))], norm))
        return np.array(records, ROW_WORK)


def _lives(uses: Iterable[Iterable[Value | None]]) -> dict[Value, range]:
    """From each one's first use to its last, in the order of the first."""
    lives = dict[Value, range]()
    for turn, values in enumerate(uses):
        for value in filter(None, values):
            lives[value] = range(lives[value].start if value in lives else turn, turn + 1)
    return lives


def _first_fit(lives: Mapping[Value, range]) -> tuple[dict[Value | None, int], int]:
    """Each one's start, and the floats that all need."""
    starts, taken, total = dict[Value | None, int](), list[tuple[int, int, int]](), 0
    for value, life in lives.items():
        taken = sorted(one for one in taken if life.start < one[2])
        start, size = 0, padded(value.width)
        for first, end, _ in taken:
            start = start if start + size <= first else end
        taken.append((start, start + size, life.stop))
        starts[value], total = start, max(total, start + size)
    return starts, total
