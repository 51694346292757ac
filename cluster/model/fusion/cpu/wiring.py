"""A module's own `forward` as a graph: its parts call their kernels, and the rest is taped."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cluster.kernels.cpu.dense.matmul import padded
from cluster.kernels.cpu.layers import product
from cluster.model.backends.base import Backend
from cluster.model.backends.cpu_experts import CpuGrouped
from cluster.model.fusion.cpu.base import Fused, linear_record, norm_record, packed
from cluster.model.fusion.cpu.functions import FUNCTIONS
from cluster.model.fusion.cpu.tape import Tape
from cluster.model.fusion.recipe import Norm, Part
from cluster.model.fusion.trial import Call, Trial, Unfit
from cluster.model.layers.linear import LayerOutput, PackedLinear

Feed = Callable[[Call], Tensor]  # From a layer's call, a row for each token.
Swap = tuple[nn.Module, str, Callable[..., object]]  # What takes the place of a module's method.
_MOST_COLUMNS = 64  # Of a weight that is no linear layer's. It is packed, and so held twice.


class Wiring(Tape):
    def __init__(self, module: nn.Module, backend: Backend, trial: Trial | None = None) -> None:
        """Without a `trial` the module has no parts."""
        super().__init__([*module.parameters(), *module.buffers()])
        self._module, self.backend, self._trial = module, backend, trial
        self.parts = list[Fused]()  # Those that it called.
        self.feeds = dict[str, Feed]()
        self.binds = list[Callable[[], None]]()  # They write the addresses of pools into records.

    def fed(self, name: str, feed: Feed, *shape: int) -> Tensor:
        """An input of the graph, with this shape for each token."""
        self.feeds[name] = feed
        return self.given(name, 1, 1, *shape)

    def feed_of(self, rows: Tensor) -> Feed:
        for name, feed in self.feeds.items():
            if (value := self.inputs[name]) is self.value_of(rows) and rows.numel() == value.width:
                return feed
        raise Unfit

    def run(self, work: Callable[[], LayerOutput], swaps: Iterable[Swap] = ()) -> Any:
        with contextlib.ExitStack() as stack:
            for swap in *((one, "forward", own) for one, own in self._stand_ins()), *swaps:
                stack.enter_context(_replaced(*swap))
            try:
                with self:
                    return work()
            except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
                raise Unfit from error  # It has uses for a tensor that a value does not have.

    def _stand_ins(self) -> Iterator[tuple[nn.Module, Callable[..., object]]]:
        trial = self._trial
        parts: dict[nn.Module, Part] = trial.recipe.parts if trial else {}
        kernels = {one: kernel for one, kernel in trial.kernels.items() if kernel} if trial else {}
        absorbed = {one for module in kernels for one in parts[module].absorbed}
        for module in self._module.modules():
            if trial and module in absorbed:
                yield module, partial(_unchanged, trial.call_of(module))
            elif module in kernels and isinstance(norm := parts[module], Norm):
                self.held.append(norm)
                yield module, partial(self.normalise, norm_record(norm))
            elif module in kernels:
                yield module, partial(self._part, kernels[module])
            elif hasattr(module, "grouped"):
                yield module, partial(self._grouped, module)
            elif isinstance(module, PackedLinear):
                yield module, partial(self._linear, module)

    def _part(self, kernel: object, *args: Any, **options: Any) -> LayerOutput:
        """It may be given the layer's arguments too, but nothing else that the layer made."""
        rows = Call(args, options).hidden
        others = {*self.values_in(args, options)} - {self.value_of(rows), *self.inputs.values()}
        if others or not isinstance(kernel, Fused) or rows.numel() != kernel.size:
            raise Unfit
        self.parts.append(kernel)
        self.held.append(kernel)
        out = self.call(kernel.routine, rows, padded(kernel.size))[: kernel.size].view(rows.shape)
        return kernel.as_output(out)

    def _linear(self, module: PackedLinear, x: Tensor) -> Tensor:
        out = multiply(self, np.array([linear_record(module)]), x, module.out_features)
        return out.view(*x.shape[:-1], -1)

    def _grouped(self, module: Any, x: Tensor) -> Tensor:
        match module.grouped.products:
            case [CpuGrouped(records=records)]:
                return multiply(self, records, x, module.out_features // len(records))[None, None]
        raise Unfit


def multiply(tape: Tape, matrices: np.ndarray, x: Tensor, columns: int) -> Tensor:
    """Gives [matrices, columns]."""
    if x.numel() != matrices["depth"].sum():
        raise Unfit
    tape.held.append(matrices)
    out = tape.call(product.routine_of(matrices), x, len(matrices) * padded(columns))
    return out.view(len(matrices), -1)[:, :columns]


def _linear(tape: Wiring, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if len(weight) > _MOST_COLUMNS:
        raise Unfit
    terms = tape.constant(weight), bias if bias is None else tape.constant(bias)
    with torch._C.DisableTorchFunction():
        tape.held.append(own := packed(tape.backend, *terms))
    return multiply(tape, np.array([own.record]), x, len(weight)).view(*x.shape[:-1], -1)


FUNCTIONS["linear"] = _linear


def _unchanged(call: Call, rows: Tensor) -> LayerOutput:
    """What an absorbed module makes stands for what it was given."""
    return (rows, *[rows] * len(call.output[1:])) if isinstance(call.output, tuple) else rows


@contextlib.contextmanager
def _replaced(module: nn.Module, name: str, stand_in: object) -> Iterator[None]:
    own = vars(module).pop(name, None)
    vars(module)[name] = stand_in
    try:
        yield
    finally:
        del vars(module)[name]
        vars(module).update({name: own} if own else {})
