"""Attention in a taped layer: what `AttentionLayer.attend` does, as calls of kernels."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from cluster.kernels.cpu.attention import indexer as index_kernel
from cluster.kernels.cpu.attention.paged import pages_record, shared_floats
from cluster.kernels.cpu.layers import attend, pool, row_work
from cluster.kernels.cpu.layers.graph import Buffers
from cluster.kernels.cpu.layers.part import BATCH, Routine
from cluster.messages import BLOCK_TOKENS
from cluster.model.attention_layer import AttentionLayer
from cluster.model.fusion.cpu.wiring import Wiring
from cluster.model.fusion.trial import Trial, Unfit
from cluster.model.layers.sparse import Pooling


def attend_on(wiring: Wiring, trial: Trial, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Tensors are [1, heads, size]."""
    model, index = trial.recipe.model, trial.recipe.index
    layer = trial.runner.attention.get(index)
    # At an illegal cut, layers hand each other what only their modules make.
    if not layer or model.trace.illegal_cuts & {index, index + 1} - {0}:
        raise Unfit
    spec, shape = layer.spec, layer.shape
    compressor, indexer = spec.compressor, spec.indexer
    if spec.latent or hasattr(spec.module, "temperature") or key.shape != value.shape:
        raise Unfit
    boxed, columns = np.zeros(1, attend.ATTEND), [query, key, value]
    record, heads = boxed[0], 0
    if compressor:
        rows = compressor.pooling.pending(compressor.arguments["hidden_states"])
        _pool(wiring, compressor.pooling, rows, layer, 1)
        record["stride"] = stride = compressor.pooling.stride
        record["budget"] = indexer.budget if indexer else model.max_positions // stride + 1
        record["most"] = shape.window + record["budget"]
    elif indexer and not BLOCK_TOKENS % indexer.stride and not shape.window:
        record["stride"], record["budget"] = indexer.stride, indexer.budget
        record["most"] = (indexer.budget + 1) * indexer.stride
    elif spec.selector:
        raise Unfit
    if indexer:
        if not indexer.pooling or indexer.stride != record["stride"]:
            raise Unfit
        queries, weights, rows = indexer.project(**(compressor or indexer).arguments)
        _pool(wiring, indexer.pooling, rows, layer, -2)
        columns, heads = [*columns, queries, weights], queries.shape[1]
        record["index_shared"] = index_kernel.scratch_floats(heads, indexer.budget)
        record["index"]["width"] = 2 * indexer.budget
    *starts, record["width"] = accumulate(one.numel() for one in columns)
    for name, start in zip(("key", "value", "index_query", "index_weights"), starts, strict=False):
        record[name] = start
    record["shared"] = shared_floats(shape.heads)

    def bind() -> None:
        record["cache"] = layer.caches[0].record
        record["pooled"] = layer.caches[1].first if compressor else 0
        if indexer:
            own = index_kernel.index_record(layer.caches[-2], heads)
            own["budget"], own["width"] = indexer.budget, record["index"]["width"]
            record["index"] = own

    wiring.binds.append(bind)
    rows = torch.cat([one.reshape(-1) for one in columns])
    return wiring.call(attend.routine_of(boxed), rows, len(rows))[: query.numel()].view(query.shape)


def _pool(
    wiring: Wiring, pooling: Pooling, rows: Tensor, layer: AttentionLayer, place: int
) -> None:
    """The pooled rows are the layer's cache in that `place`, and the pending ones its next."""
    with wiring.apart():
        group = wiring.given("rows", 1, pooling.span, pooling.pending_width)
        made = pooling.pool(group, wiring.given("position", 1))
        graph = wiring.graph(made)._replace(inputs=wiring.inputs)
    if any(isinstance(one.work, Routine) for one in graph.operations):
        raise Unfit
    buffers, one, record = Buffers(graph), np.zeros(1, BATCH), np.zeros(1, pool.POOL)
    work, one["rows"] = buffers.row_work(graph.operations), 1
    wiring.held += work, one
    for name, value in {**graph.inputs, "result": graph.output}.items():
        record[name] = buffers.starts[value]
    record["routine"], record["work"] = row_work.routine().address, work.ctypes.data
    record["count"], record["one"] = len(work), one.ctypes.data
    record["span"], record["stride"] = pooling.span, pooling.stride
    record["floats"], record["width"] = buffers.row_floats, pooling.pending_width

    def bind() -> None:
        pooled, pending = layer.caches[place], layer.caches[place + 1]
        record["pooled"], record["first"] = pages_record(pooled), pooled.first
        record["pending"] = pending.rows.data_ptr()

    wiring.binds.append(bind)
    wiring.call(Routine(pool.routine(), record, pool.STEPS, 0, pool.STEPS), rows, 1)
