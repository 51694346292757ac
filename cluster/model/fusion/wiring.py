"""What a layer does between its parts, as seen in one run of its own `forward`."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cluster.model.fusion.recipe import Recipe
from cluster.model.layers.linear import LayerOutput, first_of

_VIEWS = {"view", "reshape", "flatten", "contiguous", "to", "float", "type_as", "dropout"}
_PROPERTIES = {"get", "size", "dim"}


class Wire(NamedTuple):
    """Value 0 is the layer's input, and each wire makes the next."""

    work: nn.Module | float | None  # A part, a factor, or None for a sum.
    sources: tuple[int, ...]


class Wiring(TorchFunctionMode):
    """The layer runs under it. It `is_known` if it only calls parts, adds and scales."""

    def __init__(self, recipe: Recipe, hidden: Tensor, inputs: list[Tensor]) -> None:
        """A part may absorb a product with one of the layer's own `inputs`."""
        super().__init__()
        self._inputs, self._last_absorbed = inputs, object()
        self.wires, self.is_known = list[Wire](), True
        self._recipe, self._count, self._depth = recipe, hidden.numel(), 0
        # By address, which views share. Each tensor is kept, so that no other takes its address.
        self._values = {hidden.data_ptr(): (0, hidden)}
        self._absorbed = {one for part in recipe.parts.values() for one in part.absorbed}
        self._constants = [*recipe.layer.parameters(False), *recipe.layer.buffers(False)]
        self._hooks = contextlib.ExitStack()

    def __enter__(self) -> Self:
        layer = self._recipe.layer
        for module in (self._absorbed | self._recipe.parts.keys()) - {layer}:
            self._hooks.enter_context(module.register_forward_pre_hook(self._enter))
            self._hooks.enter_context(module.register_forward_hook(self._leave, with_kwargs=True))
        self._hooks.enter_context(layer.register_forward_hook(self._end))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._hooks.close()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "").strip("_")
        if self._depth or (name in _PROPERTIES and not isinstance(result, Tensor)):
            return result
        sources = tuple(value for value in map(self._value_of, args) if value is not None)
        if name in _VIEWS:
            self.is_known &= (self._value_of(result),) == sources[:1]
            self.is_known &= isinstance(result, Tensor) and result.dtype == torch.float32
        elif kwargs or len(args) != 2:
            self.is_known = False
        elif name in ("add", "iadd") and len(sources) == 2:
            self._add(Wire(None, sources), result)
        elif name == "mul" and args[0] is self._last_absorbed:
            self.is_known &= any(args[1] is one for one in self._inputs)
            self._values[result.data_ptr()] = sources[0], result
        elif name in ("mul", "imul", "rmul") and len(sources) == 1:
            [factor] = (one for one in args if self._value_of(one) is None)
            if isinstance(factor, Tensor):
                self.is_known &= factor.numel() == 1 and any(factor is c for c in self._constants)
            self._add(Wire(float(factor) if self.is_known else 0.0, sources), result)
        else:
            self.is_known = False
        return result

    def _value_of(self, rows: object) -> int | None:
        if not (isinstance(rows, Tensor) and rows.is_contiguous()):
            return None
        value, known = self._values.get(rows.data_ptr(), (None, rows))
        return value if rows.numel() == known.numel() else None

    def _add(self, wire: Wire, result: Tensor) -> None:
        self.wires.append(wire)
        self.is_known &= result.numel() == self._count
        self._values[result.data_ptr()] = len(self.wires), result

    def _enter(self, *_: object) -> None:
        self._depth += 1

    def _leave(
        self, module: nn.Module, args: tuple, options: dict[str, object], output: LayerOutput
    ) -> None:
        if self._depth == 1:
            sources = {*map(self._value_of, (*args, *options.values()))}
            known = tuple(value for value in sources if value is not None)
            rows = args[0] if args else options.get("hidden_states")
            if len(known) != 1 or self._value_of(rows) is None:
                self.is_known = False
            elif module in self._absorbed:  # What it makes stands for what it was given.
                outputs = output if isinstance(output, tuple) else [output]
                self._values |= {t.data_ptr(): (known[0], t) for t in outputs if t is not None}
                self._last_absorbed = outputs[0]
            else:
                self._add(Wire(module, known), first_of(output))
        self._depth -= 1

    def _end(self, layer: nn.Module, args: tuple, output: LayerOutput) -> None:
        self._depth += 1
        first, *others = map(self._value_of, output if isinstance(output, tuple) else [output])
        self.is_known &= first == len(self.wires) and all(one is None for one in others)
