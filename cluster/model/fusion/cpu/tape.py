"""Record torch's arithmetic on one token as a kernel's operations.

With one token, a tensor is a strided view of one row of a value, so views cost nothing. Nothing is
computed: the tensors only carry shapes. What cannot be recorded raises `Unfit`.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from cluster.kernels.cpu.base.simd import LANES
from cluster.kernels.cpu.layers.graph import HIDDEN, Graph, Operation, Value, View
from cluster.kernels.cpu.layers.part import Routine
from cluster.kernels.cpu.layers.row_work import AXES, COPY, MULTIPLY_ADD
from cluster.model.fusion.trial import Unfit

Number = Tensor | float
_PROPERTIES = "get size dim numel len stride storage_offset is_contiguous untyped_storage hash"
_IS_PROPERTY = frozenset(_PROPERTIES.split()).__contains__
_RESHAPES = {"reshape", "flatten", "contiguous"}  # These copy if they must.
_VIEWS = _RESHAPES | {
    "view", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "expand", "split", "chunk",
    "unbind", "getitem", "get", "to", "float", "type", "type_as", "view_as", "dropout",
}  # fmt: skip
# From `functions.py`. Each is given the tape, and then the arguments of torch's of that name.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {}


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(*trees: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


class Tape(TorchFunctionMode):
    """A tensor is a value's, a constant, or unknown. An unknown one may only be passed along."""

    def __init__(self, constants: Iterable[Tensor]) -> None:
        super().__init__()
        self.operations, self.inputs, self.held = list[Operation](), dict[str, Value](), list[Any]()
        # By storage, which views share. Each tensor is kept, so that no other takes its address.
        self._known: dict[int, tuple[Value | None, Tensor]] = {
            _storage(one): (None, one) for one in constants
        }

    def new(self, *shape: int) -> Tensor:
        rows = torch.empty(shape)
        self._known[_storage(rows)] = Value(rows.numel()), rows
        return rows

    def given(self, name: str, *shape: int) -> Tensor:
        self.inputs[name] = self.value_of(rows := self.new(*shape))
        return rows

    def values_in(self, *trees: object) -> list[Value]:
        found = (self._known.get(_storage(one), (None,))[0] for one in _tensors(trees))
        return list(filter(None, found))

    def value_of(self, rows: Tensor) -> Value:
        if not (values := self.values_in(rows)):
            raise Unfit
        return values[0]

    def dense(self, rows: Tensor) -> Value:
        """A value that has these floats in order, and no others."""
        is_whole = rows.is_contiguous() and rows.numel() == self.value_of(rows).width
        return self.value_of(rows if is_whole else self.apply(COPY, rows))

    def call(self, routine: Routine, rows: Tensor, width: int) -> Tensor:
        source, out = self.dense(rows), self.new(width)
        self.operations.append(Operation(routine, [View(self.value_of(out)), View(source)]))
        return out

    def normalise(self, norm: np.void, rows: Tensor) -> Tensor:
        rows = rows if rows.is_contiguous() else self.apply(COPY, rows)
        out, size = self.new(*rows.shape), int(norm["size"])
        views = [
            View(self.value_of(one), 4 * int(one.storage_offset()), (0, 4 * size, 4))
            for one in (out, rows)
        ]
        self.operations.append(Operation(norm, views, (1, rows.numel() // size, size)))
        return out

    def apply(self, code: int, *sources: Number, target: Tensor | None = None) -> Tensor:
        """The sources are broadcast. A smaller `target` is written again and again."""
        shape = np.broadcast_shapes(*(one.shape for one in _tensors(sources, target)))
        target = self.new(*shape) if target is None else target
        if self.value_of(target) in (one for name, one in self.inputs.items() if name != HIDDEN):
            raise Unfit  # Later layers read it too.
        places = [self._place(one, shape) for one in (target, *sources)]
        if 0 not in shape:
            axes = zip(shape, zip(*(steps for *_, steps in places), strict=True), strict=True)
            counts, steps = zip(*_loops(axes, code, len(places)), strict=True)
            each = zip(places, zip(*steps, strict=True), strict=True)
            views = [View(value, at, own) for (value, at, _), own in each]
            self.operations.append(Operation(code, views, counts))
        return target

    def constant(self, values: Number) -> Tensor:
        """In float32, and kept for as long as the graph is."""
        if isinstance(values, Tensor) and self._known.get(_storage(values), (True,))[0]:
            raise Unfit
        self.held.append(held := torch.as_tensor(values, dtype=torch.float32))
        self._known[_storage(held)] = None, held
        return held

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Meanwhile it records another graph."""
        own, (self.operations, self.inputs) = (self.operations, self.inputs), ([], {})
        yield
        self.operations, self.inputs = own

    def graph(self, output: Tensor) -> Graph:
        value = self.dense(output)
        used = {value, *(view.value for one in self.operations for view in one.views)}
        inputs = {name: one for name, one in self.inputs.items() if one in used or name == HIDDEN}
        return Graph(self.operations, inputs, value, value.width, self.held)

    def _place(self, one: Number, shape: tuple[int, ...]) -> View:
        if isinstance(one, Tensor) and (values := self.values_in(one)):
            value, at = values[0], 4 * int(one.storage_offset())
        else:
            value, at = None, (one := self.constant(one)).data_ptr()
        return View(value, at, tuple(4 * step for step in one.expand(shape).stride()))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        spelt, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = spelt.strip("_")
        if _IS_PROPERTY(name) and not isinstance(result := func(*args, **kwargs), Tensor):
            return result
        if not self.values_in(args, kwargs):
            return self._without_values(func(*args, **kwargs), _tensors(args, kwargs))
        if name in _VIEWS:
            return self._view(name, args[0], func(*args, **kwargs))
        if name not in FUNCTIONS:
            raise Unfit
        is_in_place = kwargs.pop("inplace", False) or spelt == f"{name}_"
        with self:
            result = FUNCTIONS[name](self, *args, **kwargs)
        return self.apply(COPY, result, target=args[0]) if is_in_place else result

    def _without_values(self, result: object, given: list[Tensor]) -> object:
        """What is made of constants is one too."""
        is_constant = all(_storage(one) in self._known for one in given)
        if given and is_constant:
            self._known |= {_storage(one): (None, one) for one in _tensors(result)}
        elif not (is_constant or _tensors(result)):  # The code may branch on it.
            raise Unfit
        return result

    def _view(self, name: str, source: Tensor, result: object) -> object:
        views, value = _tensors(result), self.value_of(source)
        if any(one.dtype != torch.float32 for one in views):
            raise Unfit
        if self.values_in(views) == [value] * len(views):
            return result
        if name not in _RESHAPES:
            raise Unfit
        return self.apply(COPY, source).view(views[0].shape)


_Axis = tuple[int, tuple[int, ...]]  # A count, and each operand's step.


def _loops(axes: Iterable[_Axis], code: int, operands: int) -> list[_Axis]:
    """As few as can be, and last the one that suits vectors best."""
    loops, still = list[_Axis](), (1, (0,) * operands)
    for count, steps in (axis for axis in axes if axis[0] > 1):
        is_next = bool(loops) and loops[-1][1] == tuple(count * step for step in steps)
        loops.append((count * (loops.pop()[0] if is_next else 1), steps))

    def merit(axis: _Axis) -> float:
        count, steps = axis
        can_be_last = steps[0] or (code == MULTIPLY_ADD and steps[1])
        return min(count, 2 * LANES) / (1 + sum(step > 4 for step in steps)) if can_be_last else 0

    loops.sort(key=merit)
    loops += [still] * (not loops or not merit(loops[-1]))
    if len(loops) > AXES:
        raise Unfit
    return [still] * (AXES - len(loops)) + loops
