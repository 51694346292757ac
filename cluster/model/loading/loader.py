"""Load a stage's modules from a checkpoint. A parameter with no tensor is an error."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.distributed import ProcessGroup

from cluster.checkpoint.joined import halves_of
from cluster.checkpoint.output import OnProgress
from cluster.checkpoint.weights import Slice, Weights
from cluster.model.backends.base import Backend, Experts, Grouped, Weight, product_of
from cluster.model.hf.quant_schemes import is_transposed
from cluster.model.hf.traced_model import Modules, TracedModel
from cluster.model.hf.vision import VisionModel
from cluster.model.hf.weightless import own_tensors
from cluster.model.layers.experts import PackedExperts, SideBySide
from cluster.model.layers.linear import GateAndUp, PackedEmbedding, PackedLinear, first_rows
from cluster.model.layers.parallel import ColumnParallelLinear, RowParallelLinear
from cluster.model.loading.packing import (
    Key,
    Packer,
    Stack,
    experts_stack,
    linear_stack,
    rows_stack,
    split_stack,
)
from cluster.model.loading.tensor_plan import TensorPlan
from cluster.model.loading.weight_map import Entry, WeightMap
from cluster.quantization import Scheme

if TYPE_CHECKING:
    from cluster.model.loading.weight_cache import WeightCache

# A stored tensor, and this rank's part of it.
_Source = tuple[Entry, Slice | None]
# Weights in memory, by stored name, part and form. A rank can pass them on to its next stage.
LoadedWeights = dict[Key, Any]
_Held = TypeVar("_Held", bound=torch.Tensor | Weight | Experts | Grouped)
HEAD, VISION = "head", "vision"  # Each stands for all of a head's own modules, or the encoder's.


class Loader:
    def __init__(
        self,
        weights: Weights,
        backend: Backend,
        plan: TensorPlan,
        group: ProcessGroup | None,
        kept: LoadedWeights,
        on_progress: OnProgress,
        cache: "WeightCache | None" = None,
    ) -> None:
        """Weights in `kept` are reused, and not read again. Only a CPU can have a `cache`."""
        self.nbytes = 0
        self.loaded_weights: dict[str, LoadedWeights] = {}  # By module.
        self._weights, self._backend = weights, backend
        self._plan, self._group, self._on_progress = plan, group, on_progress
        self._kept, self._packer = kept, _packer_for(backend, cache, kept)
        self._held: LoadedWeights = {}  # A tied weight is held once.

    def fill(
        self, model: TracedModel | VisionModel, modules: Modules, what: str, under: str = ""
    ) -> None:
        """`loaded_weights` has them all `under` one key, if given. Models may share a weight."""
        self._model, self._weight_map = model, WeightMap(model, self._weights)
        # Every name and shape is checked before the slow part begins.
        sources = {
            path: {
                name: self._find(f"{path}.{name}".lstrip("."), tensor.shape)
                for name, tensor in own_tensors(module).items()
            }
            for path, module in modules.items()
        }
        self._prefetch(source for own in sources.values() for source in own.values())
        stacks = {
            path: self._stacks(path, module, sources[path]) for path, module in modules.items()
        }
        new = {one.key: one for own in stacks.values() for one in own.values()}
        for key in (*self._kept, *self._held):
            new.pop(key, None)
        done, total = 0, sum(one.matrices * one.values for one in new.values())

        def advance(values: int) -> None:
            nonlocal done
            done += values
            self._on_progress(what, done, total)

        # The MTP layer renames its tensors.
        packed = self._packer.pack(list(new.values()), type(model).__name__, advance)
        self._packed = dict(zip(new, packed, strict=True))
        for path, module in modules.items():
            self._filling = self.loaded_weights.setdefault(under or path, {})
            self._fill_module(path, module, sources[path], stacks[path])
            advance(0)

    def _prefetch(self, sources: Iterable[_Source]) -> None:
        kept = {name for name, *_ in self._kept}
        new = (entry.stored(part) for entry, part in sources if entry.name not in kept)
        self._weights.prefetch(name for stored in new for name in stored)

    def _stacks(
        self, path: str, module: nn.Module, sources: dict[str, _Source]
    ) -> dict[str, Stack]:
        """The module's matrices that are held packed, by name."""
        backend, transposed = self._backend, is_transposed(module)
        if grouped := getattr(module, "grouped", None):
            entry, stacks = sources["weight"][0], {}
            for index, one in enumerate(grouped.stacks(entry.shape)):
                if stored := self._weight_map.stack(f"{path}.weight", index, one.shape):
                    stacks[str(index)] = experts_stack(backend, stored, False, None)
                elif self._weights.gguf and entry.packed(None) and (firsts := first_rows(one)):
                    stacks[str(index)] = rows_stack(entry, index, firsts, one.shape[1])
                else:
                    stacks[str(index)] = split_stack(entry, grouped.split, index, one.shape)
            return stacks
        if isinstance(module, PackedLinear | PackedEmbedding):
            rounding = self._rounding(module, "weight")
            if apart := self._weight_map.halves(f"{path}.weight"):
                halves = (linear_stack(backend, entry, None, False, rounding) for entry in apart)
                return dict(zip(halves_of("weight"), halves, strict=True))
            stack = linear_stack(backend, *sources["weight"], transposed, rounding)
            is_linear = isinstance(module, PackedLinear)
            bands = 1 + self._is_gate_and_up(path, module)
            return {"weight": stack._replace(bands=bands, is_multiplied=is_linear)}
        if not isinstance(experts := module.forward, PackedExperts):
            return {}
        stacks = {}
        for name in experts.names:
            apart, rounding = (
                self._weight_map.halves(f"{path}.{name}"),
                self._rounding(module, name),
            )
            is_joined = name == "gate_up_proj" and getattr(module, "is_concatenated", True)
            for key, entry in zip(halves_of(name), apart, strict=False):
                stack = experts_stack(backend, entry, False, rounding)
                stacks[key] = stack._replace(bands=stack.matrices)
            if not apart:
                stack = experts_stack(backend, sources[name][0], transposed, rounding)
                stacks[name] = stack._replace(bands=(1 + is_joined) * stack.matrices)
        return stacks

    def _is_gate_and_up(self, path: str, module: nn.Module) -> bool:
        """Only the placing of its pages depends on this."""
        parent = self._model.model.get_submodule(path.rpartition(".")[0])
        linears = [one for one in parent.children() if isinstance(one, PackedLinear)]
        return linears[:-1] == [module] and linears[0].out_features == 2 * linears[-1].in_features

    def _fill_module(
        self, path: str, module: nn.Module, sources: dict[str, _Source], stacks: dict[str, Stack]
    ) -> None:
        plain = dict(sources)
        if isinstance(module, PackedLinear | PackedEmbedding):
            # Some code reads a layer's weight, and does not call the layer.
            read = self._model.read_directly
            plain = {name: source for name, source in plain.items() if (module, name) in read}
        if grouped := getattr(module, "grouped", None):
            plain, grouped.products = {}, list(map(self._grouped, stacks.values()))
        elif isinstance(module, PackedLinear):
            bias = self._read(*sources["bias"]) if "bias" in sources else None
            if "weight" in stacks:
                self._fill_linear(path, module, self._matrix(stacks["weight"]), bias)
            else:
                halves = zip(map(self._matrix, stacks.values()), _halves(bias, False), strict=True)
                module.product = GateAndUp(*(product_of(self._backend, *one) for one in halves))
        elif isinstance(module, PackedEmbedding):
            module.lookup = self._matrix(stacks["weight"]).lookup
        elif isinstance(module.forward, PackedExperts):
            for name in module.forward.names:
                biases = self._read(*plain.pop(f"{name}_bias")) if module.has_bias else None
                module.forward.matrices[name] = self._experts_of(module, name, stacks, biases)
                del plain[name]
        self._fill_plain(module, plain)

    def _experts_of(
        self, module: nn.Module, name: str, stacks: dict[str, Stack], biases: torch.Tensor | None
    ) -> Experts:
        if name in stacks:
            return self._experts(stacks[name], biases)
        is_interleaved = not getattr(module, "is_concatenated", True)
        halves = (stacks[key] for key in halves_of(name))
        gates, ups = map(self._experts, halves, _halves(biases, is_interleaved))
        return SideBySide(gates, ups, is_interleaved)

    def _fill_plain(self, module: nn.Module, sources: dict[str, _Source]) -> None:
        for name, (entry, part) in sources.items():
            # Buffers keep their dtype: a router's bias needs the precision.
            if name in module._buffers:
                load = partial(_read_like, entry, part, getattr(module, name))
                setattr(module, name, self._hold((entry.name, part, "buffer"), load))
            else:
                setattr(module, name, nn.Parameter(self._read(entry, part), requires_grad=False))

    def _fill_linear(
        self, path: str, module: PackedLinear, matrix: Weight, bias: torch.Tensor | None
    ) -> None:
        split, group = self._plan.linears.get(path), self._group
        # Its bias is added after the all-reduce.
        by_rows = split is not None and split.kind == "row"
        module.product = product_of(self._backend, matrix, None if by_rows else bias)
        if split:
            self._model.model.set_submodule(
                path,
                RowParallelLinear(module, bias, group=group, input_is_parallel=not split.gather)
                if by_rows
                else ColumnParallelLinear(module, group=group, gather_output=split.gather),
            )

    def _grouped(self, stack: Stack) -> Grouped:
        return self._hold(stack.key, lambda: self._backend.grouped(self._packed.pop(stack.key)))

    def _matrix(self, stack: Stack) -> Weight:
        return self._hold(stack.key, lambda: next(iter(self._packed.pop(stack.key))))

    def _experts(self, stack: Stack, biases: torch.Tensor | None) -> Experts:
        def load() -> Experts:
            return self._backend.experts(self._packed.pop(stack.key), stack.matrices, biases)

        return self._hold(stack.key, load)

    def _find(self, name: str, shape: torch.Size) -> _Source:
        return self._weight_map.find(name, shape), self._plan.slices.get(name)

    def _rounding(self, module: nn.Module, name: str) -> Scheme | None:
        """`quantize` leaves the vision encoder as it is stored."""
        model = self._model
        return model.schemes.rounding(module, name) if isinstance(model, TracedModel) else None

    def _read(self, entry: Entry, part: Slice | None) -> torch.Tensor:
        key = entry.name, part, "plain"
        return self._hold(key, lambda: self._backend.parameter(entry.read(part)))

    def _hold(self, key: Key, load: Callable[[], _Held]) -> _Held:
        if key not in self._held:
            self._held[key] = self._kept[key] if key in self._kept else load()
            self.nbytes += self._held[key].nbytes
        if key not in self._packer.paged:  # The next stage may have room, and will read it in.
            self._filling[key] = self._held[key]
        return self._held[key]


def _packer_for(backend: Backend, cache: "WeightCache | None", kept: LoadedWeights) -> Packer:
    if not hasattr(backend, "arena"):
        return Packer(backend)
    from cluster.model.loading.cpu_packer import CpuPacker  # A GPU needs no Numba.

    return CpuPacker(backend, cache, sum(weight.nbytes for weight in kept.values()))


def _halves(bias: torch.Tensor | None, is_interleaved: bool) -> list[torch.Tensor | None]:
    if bias is None:
        return [None, None]
    halves = (bias[..., ::2], bias[..., 1::2]) if is_interleaved else bias.chunk(2, -1)
    return [half.contiguous() for half in halves]


def _read_like(entry: Entry, part: Slice | None, like: torch.Tensor) -> torch.Tensor:
    return entry.read(part).to(like)
