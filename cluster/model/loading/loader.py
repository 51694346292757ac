"""Load a stage's modules from a checkpoint. A parameter with no tensor is an error."""

import functools
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from cluster.checkpoint.output import OnProgress
from cluster.checkpoint.weights import Slice, Weights
from cluster.errors import ModelError
from cluster.model.backends.base import Backend, product_of
from cluster.model.hf.quant_schemes import is_transposed
from cluster.model.hf.traced_model import Modules, TracedModel
from cluster.model.hf.vision import VisionModel
from cluster.model.hf.weightless import own_tensors
from cluster.model.layers.experts import PackedExperts
from cluster.model.layers.linear import GroupedWeight, PackedEmbedding, PackedLinear
from cluster.model.layers.parallel import ColumnParallelLinear, RowParallelLinear
from cluster.model.loading.packing import Floats, pack, pack_part
from cluster.model.loading.tensor_plan import TensorPlan
from cluster.model.loading.weight_map import Entry, WeightMap

if TYPE_CHECKING:
    from cluster.model.loading.weight_cache import Load, WeightCache

# A stored tensor, and this rank's part of it.
_Source = tuple[Entry, Slice | None]
# Weights in memory, by stored name, part and form. A rank can pass them on to its next stage.
LoadedWeights = dict[tuple[str, Slice | None, str], Any]
HEAD, VISION = "head", "vision"  # Each stands for all of a head's own modules, or the encoder's.


class Loader:
    def __init__(
        self,
        traced_model: TracedModel,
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
        self._traced_model, self._backend = traced_model, backend
        self._weights, self._weight_map = weights, WeightMap(traced_model, weights)
        self._plan, self._group, self._on_progress = plan, group, on_progress
        self._kept, self._cache = kept, cache
        self._resident_bytes = sum(weight.nbytes for weight in kept.values())
        self._paged = set[object]()
        self._held: LoadedWeights = {}  # A tied weight is held once.

    def fill(self, modules: Modules, what: str) -> None:
        # Every name and shape is checked before the slow part begins.
        sources = {
            path: {
                name: self._find(f"{path}.{name}".lstrip("."), tensor.shape)
                for name, tensor in own_tensors(module).items()
            }
            for path, module in modules.items()
        }
        self._prefetch(source for own in sources.values() for source in own.values())
        sizes = [sum(map(torch.numel, own_tensors(m).values())) for m in modules.values()]
        done, total = 0, sum(sizes)
        for (path, module), size in zip(modules.items(), sizes, strict=True):
            self.loaded_weights[path] = self._filling = LoadedWeights()
            self._fill_module(path, module, sources[path])
            done += size
            self._on_progress(what, done, total)

    def fill_encoder(self, encoder: VisionModel) -> None:
        """Every rank holds all of it, and `quantize` leaves it as it is stored."""
        weight_map, modules = WeightMap(encoder, self._weights), dict(encoder.model.named_modules())
        self.loaded_weights[VISION] = self._filling = LoadedWeights()
        for done, (path, module) in enumerate(modules.items(), 1):
            try:
                sources: dict[str, _Source] = {
                    name: (weight_map.find(f"{path}.{name}", tensor.shape), None)
                    for name, tensor in own_tensors(module).items()
                }
            except ModelError as error:
                raise ModelError(f"{error}. To serve only text, give --max-images 0") from error
            if isinstance(module, PackedLinear):
                load = partial(pack_part, self._backend, *sources["weight"], False, None)
                bias = self._read(*sources["bias"]) if "bias" in sources else None
                matrix = self._hold_packed(sources["weight"], "packed", load)
                module.product = product_of(self._backend, matrix, bias)
            else:
                self._fill_plain(module, sources)
            self._on_progress("loading the vision encoder", done, len(modules))

    def fill_head(self, model: TracedModel, what: str) -> None:
        """The last call. The embedding and the LM head are held once for both models."""
        self._traced_model, self._weight_map = model, WeightMap(model, self._weights)
        main, self.loaded_weights = self.loaded_weights, {}
        self.fill(model.modules_of(0, len(model.layers)), what)
        own = {key: held for each in self.loaded_weights.values() for key, held in each.items()}
        self.loaded_weights = main | {HEAD: own}

    def _prefetch(self, sources: Iterable[_Source]) -> None:
        kept = {name for name, *_ in self._kept}
        new = (entry.stored(part) for entry, part in sources if entry.name not in kept)
        self._weights.prefetch(name for stored in new for name in stored)

    def _fill_module(self, path: str, module: Any, sources: dict[str, _Source]) -> None:
        plain = dict(sources)
        if isinstance(module, PackedLinear | PackedEmbedding):
            # Some code reads a layer's weight, and does not call the layer.
            read = self._traced_model.read_directly
            plain = {name: source for name, source in plain.items() if (module, name) in read}
        if hasattr(module, "grouped"):
            plain = {}
            self._fill_grouped(module.grouped, sources["weight"][0])
        elif isinstance(module, PackedLinear):
            bias = self._read(*sources["bias"]) if "bias" in sources else None
            self._fill_linear(path, module, self._pack(module, *sources["weight"]), bias)
        elif isinstance(module, PackedEmbedding):
            module.lookup = self._pack(module, *sources["weight"]).lookup
        elif isinstance(module.forward, PackedExperts):
            for name in module.forward.names:
                biases = self._read(*plain.pop(f"{name}_bias")) if module.has_bias else None
                self._fill_experts(module, name, plain.pop(name)[0], biases)
        self._fill_plain(module, plain)

    def _fill_plain(self, module: Any, sources: dict[str, _Source]) -> None:
        for name, (entry, part) in sources.items():
            # Buffers keep their dtype: a router's bias needs the precision.
            if name in module._buffers:
                load = partial(_read_like, entry, part, getattr(module, name))
                setattr(module, name, self._hold((entry, part), "buffer", load))
            else:
                setattr(module, name, nn.Parameter(self._read(entry, part), requires_grad=False))

    def _fill_linear(
        self, path: str, module: PackedLinear, matrix: Any, bias: torch.Tensor | None
    ) -> None:
        split, group = self._plan.linears.get(path), self._group
        # Its bias is added after the all-reduce.
        by_rows = split is not None and split.kind == "row"
        module.product = product_of(self._backend, matrix, None if by_rows else bias)
        if split:
            self._traced_model.model.set_submodule(
                path,
                RowParallelLinear(module, bias, group=group, input_is_parallel=not split.gather)
                if by_rows
                else ColumnParallelLinear(module, group=group, gather_output=split.gather),
            )

    def _fill_grouped(self, grouped: GroupedWeight, entry: Entry) -> None:
        @functools.cache
        def stacks() -> list[torch.Tensor]:
            weight = entry.read(None)  # Dequantized, since a stack may cut across its groups.
            narrow = weight.to(entry.dtype)
            return grouped.split(narrow if torch.equal(narrow.to(weight), weight) else weight)

        def load(index: int) -> Any:
            return self._backend.grouped(stacks()[index])

        count = len(grouped.split(torch.empty(entry.shape, device="meta")))
        grouped.products = [
            self._hold((entry, None), f"grouped {i}", partial(load, i)) for i in range(count)
        ]

    def _fill_experts(self, module: Any, name: str, entry: Entry, biases: Any) -> None:
        rounding, count = self._traced_model.schemes.rounding(module, name), entry.shape[0]

        def stack(writes: bool) -> Any:
            read = enumerate(entry.unstacked())

            def load(index: int) -> Any:
                if packed := entry.packed(None, index):
                    return pack(self._backend, packed, None, writes)
                runs = islice(((0, weight) for at, weight in read if at == index), 1)
                shape, is_transposed = entry.shape[1:], module.is_transposed
                weight = Floats(entry.name, shape, entry.dtype, is_transposed, runs)
                return pack(self._backend, weight, rounding, writes)

            return self._backend.experts(map(load, range(count)), count, biases)

        form = f"experts {rounding}"
        module.forward.matrices[name] = self._hold_packed((entry, None), form, stack)

    def _find(self, name: str, shape: torch.Size) -> _Source:
        return self._weight_map.find(name, shape), self._plan.slices.get(name)

    def _read(self, entry: Entry, part: Slice | None) -> torch.Tensor:
        return self._hold((entry, part), "plain", lambda: self._backend.parameter(entry.read(part)))

    def _pack(self, module: Any, entry: Entry, part: Slice | None) -> Any:
        rounding = self._traced_model.schemes.rounding(module, "weight")
        load = partial(pack_part, self._backend, entry, part, is_transposed(module), rounding)
        return self._hold_packed((entry, part), f"packed {rounding}", load)

    def _hold_packed(self, source: _Source, form: str, load: "Load") -> Any:
        key, cache = (source[0].name, source[1], form), self._cache
        if not cache:
            return self._hold(source, form, partial(load, True))

        def through_cache() -> Any:
            most = cache.resident_bytes
            is_paged = most is not None and self._resident_bytes >= most
            named = type(self._traced_model).__name__, key  # The MTP layer renames its tensors.
            weight = cache.load(named, self._backend.arena, load, is_paged)  # type: ignore[attr-defined]
            self._resident_bytes += 0 if is_paged else weight.nbytes
            self._paged |= {key} if is_paged else set()
            return weight

        weight = self._hold(source, form, through_cache)
        if key in self._paged:  # The next stage may have room for it, and will read it in.
            del self._filling[key]
        return weight

    def _hold(self, source: _Source, form: str, load: Callable[[], Any]) -> Any:
        key = source[0].name, source[1], form
        if key not in self._held:
            self._held[key] = self._kept[key] if key in self._kept else load()
            self.nbytes += self._held[key].nbytes
        self._filling[key] = self._held[key]
        return self._held[key]


def _read_like(entry: Entry, part: Slice | None, like: torch.Tensor) -> torch.Tensor:
    return entry.read(part).to(like)
