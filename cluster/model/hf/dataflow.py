"""Track every tensor through one forward pass, to find what each layer reads from outside."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from cluster.errors import ModelError
from cluster.model.hf.weightless import own_tensors

BEFORE = -1  # The step of the code before the first layer. Layer i is step i.

_LARGEST_PLAIN_WEIGHT = 1 << 25
_METADATA = {"__get__", "size", "dim", "numel", "is_floating_point", "stride", "__len__"}
_VIEWS = _METADATA | {"view", "transpose", "unsqueeze", "expand", "numpy", "untyped_storage"}
_SECOND_IS_A_TEMPLATE = {"to", "type_as", "expand_as", "view_as"}


class Origin(NamedTuple):
    step: int = BEFORE
    learned: bool = False  # It depends on weights, so only their stage can compute it.
    row_dependent: bool = False  # It depends on a token's row in the batch, not its position.


def origin_of(tensor: torch.Tensor) -> Origin:
    # Kept on the storage, so that views share it.
    return getattr(tensor.untyped_storage(), "origin", Origin())


class Dataflow(TorchFunctionMode):
    """The caller sets `step` and `boundary`: the tensors that a cut would send to this step."""

    def __init__(self, model: nn.Module, tokens: int) -> None:
        super().__init__()
        self.step = BEFORE
        self.boundary: list[torch.Tensor] = []
        self.illegal_cuts: set[int] = set()
        self.steps_using: dict[nn.Module, set[int]] = defaultdict(set)
        self.read_directly: set[tuple[nn.Module, str]] = set()
        self.tokens = tokens
        self._weights = {
            id(tensor): (module, name)
            for module in model.modules()
            for name, tensor in own_tensors(module).items()
        }

    def made_by(self, module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        """Record the output of a module whose placeholder runs in NumPy, unseen by this mode."""
        self.steps_using[module].add(self.step)
        row_dependent = [self._read(tensor).row_dependent for tensor in _tensors((inputs, output))]
        _mark(output, Origin(self.step, True, any(row_dependent)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _VIEWS and args and id(args[0]) not in self._weights:
            return func(*args, **kwargs)
        inputs = list(_tensors(args[:1] if name in _SECOND_IS_A_TEMPLATE else (args, kwargs)))
        if name.startswith("new_") or name.endswith("_like"):
            inputs = inputs[1:]
        weights = [t for t in inputs if id(t) in self._weights]
        if (
            weights
            and name not in _METADATA
            and any(t.numel() > _LARGEST_PLAIN_WEIGHT for t in weights)
        ):
            module, _ = self._weights[id(max(weights, key=torch.numel))]
            raise ModelError(f"{type(module).__name__} multiplies by a large weight in its own way")
        versions = [tensor._version for tensor in inputs]
        result = func(*args, **kwargs)
        outputs = list(_tensors(result))
        made = [t for t, version in zip(inputs, versions, strict=True) if t._version != version]
        for weight in weights if outputs or made else ():
            self.steps_using[self._weights[id(weight)][0]].add(self.step)
            self.read_directly.add(self._weights[id(weight)])
            # So that views of the weight inherit it.
            _mark(weight, Origin(self.step, learned=True))
        made += [t for t in outputs if not any(_shares_memory(t, other) for other in inputs)]
        if made:
            origins = [self._read(tensor) for tensor in inputs]
            enumerates_rows = name == "arange" and result.numel() == self.tokens
            learned, row_dependent = (any(origin[i] for origin in origins) for i in (1, 2))
            for tensor in made:
                _mark(tensor, Origin(self.step, learned, row_dependent or enumerates_rows))
        return result

    def _read(self, tensor: torch.Tensor) -> Origin:
        origin = origin_of(tensor)
        # Every stage runs the pre-layer code, so it has every result there that needs no weights.
        foreign = origin.step < self.step and (origin.learned or origin.step != BEFORE)
        if foreign and not any(_shares_memory(tensor, other) for other in self.boundary):
            self.illegal_cuts.update(range(origin.step + 1, self.step + 1))
        return origin


def _mark(tensor: torch.Tensor, origin: Origin) -> None:
    vars(tensor.untyped_storage())["origin"] = origin


def _shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
