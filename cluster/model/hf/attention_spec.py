"""How each layer attends, as read from a trace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cluster.cache_spec import CacheSpec
from cluster.errors import ModelError
from cluster.messages import AttentionShape
from cluster.model.hf.trace import LayerTrace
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

    @property
    def compressor(self) -> Compressor | None:
        sparse = getattr(self.module, "sparse", None)
        return sparse if isinstance(sparse, Compressor) else None

    @property
    def indexer(self) -> Indexer | None:
        """Its own."""
        return self.compressor.indexer if self.compressor else getattr(self.module, "sparse", None)

    @property
    def extra_caches(self) -> tuple[CacheSpec, ...]:
        """Those beside its keys and values."""
        return tuple(
            spec for part in (self.compressor, self.indexer) if part for spec in part.specs
        )

    @property
    def is_plain(self) -> bool:
        return not (self.shape.latent or self.shape.selected or hasattr(self.module, "temperature"))


def read_attention(traces: Sequence[LayerTrace], max_positions: int) -> list[AttentionSpec | None]:
    """None for a layer that does not attend. Raises for anything that we would not honour."""
    specs, owners, checked = list[AttentionSpec | None](), dict[Any, int](), set()
    for index, trace in enumerate(traces):
        if len(trace.calls) > 1:
            raise ModelError("it calls attention more than once in a layer")
        if not trace.calls:
            specs.append(None)
            continue
        module, query, key, value, *_ = call = trace.calls.pop()
        shape, sinks = attention.shape_of(call, max_positions), attention.sinks_name(call)
        if (type(module), shape) not in checked:
            checked.add((type(module), shape))
            attention.check_arithmetic(call, shape)
        owner = index if sinks else owners.setdefault((key, value, shape), index)
        latent = (
            Latent(module, shape, query.shape[3], value.shape[3]) if is_latent(module) else None
        )
        shape = latent.shape if latent else shape
        if selector := attention.indexer_of(call):
            shape = replace(shape, selected=selector.budget * selector.stride)
        specs.append(AttentionSpec(module, shape, owner, sinks, latent, selector))
    return specs
