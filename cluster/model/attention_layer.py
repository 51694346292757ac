"""One layer's caches on a stage, and attention over them."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import pad

from cluster.cache_spec import CacheSpec
from cluster.kernels.gpu import cuda
from cluster.kernels.pages import Pages, RowCache, Selection, Tables
from cluster.messages import BLOCK_TOKENS, AttentionShape, blocks_for
from cluster.model.backends.base import Backend, Inputs, cache_dtype
from cluster.model.hf.attention_spec import AttentionSpec
from cluster.model.layers.sparse import Indexer, Pooling

_SCORES_AT_ONCE = 1 << 23  # A batch may have thousands of tokens, each with a million keys.


class AttentionLayer:
    """`caches` has one for each of `specs`, and first the keys and values."""

    def __init__(self, spec: AttentionSpec, shape: AttentionShape, backend: Backend) -> None:
        """`shape` is this rank's part of the spec's."""
        self.spec, self.shape, self._backend = spec, shape, backend
        self.specs = CacheSpec.of(shape), *spec.extra_caches
        self.caches: list[Any] = []

    def allocate(self, blocks: int, window_blocks: int) -> None:
        self.caches.clear()
        backend, extra = self._backend, list(self.specs[1:])
        sinks = getattr(self.spec.module, self.spec.sinks) if self.spec.sinks else None
        own = window_blocks if self.shape.window else blocks
        blocks += 1  # See `_pool`.
        if self.spec.compressor:  # Its rows follow the window's, so that one kernel reads both.
            more = blocks_for(blocks * extra[0].rows_per_block)
            cache = backend.cache(self.shape, own + more, sinks)
            assert isinstance(cache, RowCache)
            [pages] = cache.pages
            self.caches += cache, Pages(pages.rows, pages.scales, extra.pop(0), own * BLOCK_TOKENS)
        else:
            self.caches.append(backend.cache(self.shape, own, sinks))
        for spec in extra:
            count = window_blocks if spec.window else blocks
            self.caches.append(Pages.empty(spec, count, cache_dtype(backend, spec), backend.device))

    def attend(
        self, inputs: Inputs, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """Store the new keys and values, then attend. Tensors are [tokens, heads, size]."""
        spec, size = self.spec, self.shape.head_size
        if temperature := getattr(spec.module, "temperature", None):
            steps = (inputs.positions + 1) // temperature[0]
            query = (query * (steps.log1p() * temperature[1] + 1)[:, None, None]).to(query.dtype)
        if spec.latent:
            query, key = spec.latent.absorb(query, key, value)
            return spec.latent.expand(self._attend(inputs, query, key, key))
        if key.shape[2] == value.shape[2]:
            return self._attend(inputs, query, key, value)
        padded = (pad(t, (0, size - t.shape[2])) for t in (query, key, value))  # It changes no sum.
        return self._attend(inputs, *padded)[:, :, : value.shape[2]].contiguous()

    def _attend(self, inputs: Inputs, *query_key_value: torch.Tensor) -> torch.Tensor:
        spec, cache, layout = self.spec, self.caches[0], inputs.layout_in(self.shape.window)
        if not (spec.selector or spec.compressor):
            out = self._backend.attend(cache, layout, *query_key_value)
            if inputs.images:
                inputs.images.attend_again(cache, self.shape, query_key_value[0], out)
            return out
        query, key, value = query_key_value
        inputs = inputs._replace(positions=torch.as_tensor(layout.positions))  # They were RoPE's.
        tables = self._backend.tables(layout)
        cache.store(cache.pages[0].slots_at(tables, inputs.positions[:, None])[:, 0], key, value)
        if not spec.selector:
            return cache.attend_selected(query, self._window_and_pooled(inputs, tables))
        if spec.indexer:
            spec.selector.selection = self._indexed_tokens(inputs, tables, spec.indexer)
        return cache.attend_selected(query, spec.selector.selection)

    def _indexed_tokens(self, inputs: Inputs, tables: Tables, indexer: Indexer) -> Selection:
        """The tokens of each group that is picked, and of the one that is not yet whole."""
        groups, is_used = self._pick(inputs, tables, indexer, indexer.arguments, self.caches[1:])
        stride, ends = indexer.stride, inputs.positions[:, None] + 1
        offsets = torch.arange(stride, device=ends.device)
        tail = ends - ends % stride + offsets[:-1]
        positions = torch.cat([(groups[..., None] * stride + offsets).flatten(1), tail], 1)
        is_used = torch.cat([is_used.repeat_interleave(stride, 1), tail < ends], 1)
        return Selection.of(self.caches[0].pages[0].slots_at(tables, positions * is_used), is_used)

    def _window_and_pooled(self, inputs: Inputs, window_tables: Tables) -> Selection:
        compressor, (cache, pooled, pending, *index) = self.spec.compressor, self.caches
        assert compressor
        pooling, arguments = compressor.pooling, compressor.arguments
        tables = self._backend.tables(inputs.layout)
        self._pool(inputs, pooling, pooling.pending(arguments["hidden_states"]), pooled, pending)
        if compressor.indexer:
            groups, is_used = self._pick(inputs, tables, compressor.indexer, arguments, index)
        else:
            groups, is_used = _every_group(inputs.positions, tables, pooling.stride)
        lasts = ((groups + 1) * pooling.stride - 1) * is_used
        recent = _up_to(inputs.positions, self.shape.window)
        slots = (
            cache.pages[0].slots_at(window_tables, recent.clamp_min(0)),
            pooled.slots_at(tables, lasts),
        )
        return Selection.of(torch.cat(slots, 1), torch.cat([recent >= 0, is_used], 1))

    def _pick(
        self,
        inputs: Inputs,
        tables: Tables,
        indexer: Indexer,
        arguments: dict[str, Any],
        caches: list[Pages],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store the new index keys. Returns each token's groups in order, and which are real."""
        (queries, weights, rows), keys = indexer.project(**arguments), caches[0]
        if indexer.pooling:
            self._pool(inputs, indexer.pooling, rows, *caches)
        else:
            keys.store(keys.slots_at(tables, inputs.positions[:, None])[:, 0], rows[:, None])
        if (longest := tables.longest // indexer.stride) <= indexer.budget:
            return _every_group(inputs.positions, tables, indexer.stride)
        counts, picked = (inputs.positions + 1) // indexer.stride, []
        for part in _slices(len(queries), max(1, _SCORES_AT_ONCE // longest)):
            own = tables._replace(starts=tables.starts[part])
            scores = self._backend.index_scores(
                queries[part], weights[part], keys, own, counts[part]
            )
            picked.append(scores.topk(indexer.budget, sorted=False).indices)
        groups = torch.cat(picked).sort().values
        return groups, groups < counts[:, None]

    def _pool(
        self, inputs: Inputs, pooling: Pooling, rows: torch.Tensor, pooled: Pages, pending: Pages
    ) -> None:
        """Keep `rows` as pending, and pool each group that ends in this batch."""
        positions, stride = inputs.positions, pooling.stride
        tables = [self._backend.tables(inputs.layout_in(window)) for window in (pooling.span, 0)]
        pending.store(pending.slots_at(tables[0], positions[:, None])[:, 0], rows[:, None])
        if inputs.chunks:
            if not (ending := list(_rows_that_end_groups(inputs, stride))):
                return
            chosen = cuda.upload(torch.tensor(ending), positions.device)
            positions = positions[chosen]
            tables = [own._replace(starts=own.starts[chosen]) for own in tables]
        spans = pending.slots_at(tables[0], _up_to(positions, pooling.span).clamp_min(0))
        made = pooling.pool(pending.rows[spans, 0], positions + 1 - stride)
        # A CUDA graph pools at every token. Where no group ends, that goes to a spare row.
        slots = pooled.slots_at(tables[1], positions[:, None])[:, 0]
        pooled.store(
            slots.masked_fill((positions + 1) % stride > 0, len(pooled.rows) - 1), made[:, None]
        )


def _up_to(positions: torch.Tensor, count: int) -> torch.Tensor:
    """The `count` positions that end with each. Early ones are negative."""
    return positions[:, None] + torch.arange(1 - count, 1, device=positions.device)


def _every_group(
    positions: torch.Tensor, tables: Tables, stride: int
) -> tuple[torch.Tensor, torch.Tensor]:
    groups = torch.arange(tables.longest // stride, device=positions.device)
    return groups.expand(len(positions), -1), groups < (positions[:, None] + 1) // stride


def _rows_that_end_groups(inputs: Inputs, stride: int) -> Iterator[int]:
    firsts = accumulate((len(chunk.token_ids) for chunk in inputs.chunks), initial=0)
    for first, chunk in zip(firsts, inputs.chunks, strict=False):
        yield from range(first + (-1 - chunk.start) % stride, first + len(chunk.token_ids), stride)


def _slices(count: int, step: int) -> Iterator[slice]:
    return (slice(first, first + step) for first in range(0, count, step))
