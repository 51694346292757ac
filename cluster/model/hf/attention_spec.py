"""How each layer attends, as read from a trace."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn

from cluster.cache_spec import CacheSpec
from cluster.errors import ModelError
from cluster.messages import AttentionShape
from cluster.model.hf.trace import AttentionTrace
from cluster.model.layers import attention
from cluster.model.layers.latent import Latent, is_latent
from cluster.model.layers.sparse import Compressor, Indexer


@dataclass(frozen=True)
class AttentionSpec:
    module: Any
    shape: AttentionShape
    kv_owner: int  # The layer whose cache it reads.
    sinks: str | None = None  # The name of a parameter of the module.
    latent: Latent | None = None
    selector: Indexer | None = None  # What picks its keys. It may be an earlier layer's.

    @classmethod
    def of(cls, trace: AttentionTrace, model: nn.Module) -> Self:
        module, shape, latent, selector = model.get_submodule(trace.module), trace.shape, None, None
        if is_latent(module):
            latent = Latent(module, shape, trace.key_size, trace.value_size)
            shape = latent.shape
        if trace.selector:
            selector = _indexer_in(model.get_submodule(trace.selector))
            assert selector
            shape = replace(shape, selected=selector.budget * selector.stride)
        return cls(module, shape, trace.kv_owner, trace.sinks, latent, selector)

    @property
    def compressor(self) -> Compressor | None:
        sparse = getattr(self.module, "sparse", None)
        return sparse if isinstance(sparse, Compressor) else None

    @property
    def indexer(self) -> Indexer | None:
        """Its own."""
        return _indexer_in(self.module)

    @property
    def extra_caches(self) -> tuple[CacheSpec, ...]:
        """Those beside its keys and values."""
        return tuple(
            spec for part in (self.compressor, self.indexer) if part for spec in part.specs
        )

    @property
    def is_plain(self) -> bool:
        return not (self.shape.latent or self.shape.selected or hasattr(self.module, "temperature"))


def _indexer_in(module: nn.Module) -> Indexer | None:
    sparse = getattr(module, "sparse", None)
    return sparse.indexer if isinstance(sparse, Compressor) else sparse


def read_attention(
    calls: Sequence[list[attention.Call]], names: Mapping[nn.Module, str], max_positions: int
) -> list[AttentionTrace | None]:
    """By layer, with None for one that does not attend. Raises for what we would not honour."""
    traces, owners, checked = list[AttentionTrace | None](), dict[Hashable, int](), set()
    holders = {_indexer_in(call.module): names[call.module] for own in calls for call in own}
    for index, own in enumerate(calls):
        if len(own) > 1:
            raise ModelError("it calls attention more than once in a layer")
        if not own:
            traces.append(None)
            continue
        module, query, key, value, *_ = call = own[0]
        shape, sinks = attention.shape_of(call, max_positions), attention.sinks_name(call)
        if (type(module), shape) not in checked:
            checked.add((type(module), shape))
            attention.check_arithmetic(call, shape)
        owner = index if sinks else owners.setdefault((key, value, shape), index)
        indexer, sizes = attention.indexer_of(call), (query.shape[3], value.shape[3])
        selector = holders[indexer] if indexer else None
        traces.append(AttentionTrace(names[module], shape, *sizes, owner, sinks, selector))
    return traces
