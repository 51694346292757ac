"""A stage that keeps another's weights, and takes over its KV and state."""

import gc
from functools import partial

import numpy as np
import psutil
import pytest

from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.kernels.cpu.base.memory import Arena
from cluster.kv_messages import CopyOrder, KeptBlocks, KVQuery, Pool, Receipt
from cluster.messages import Chunk, Sampling
from cluster.model import kv_transfer
from cluster.model.hf import traced_model
from cluster.model.hf.traced_model import TracedModel
from cluster.runtime import saved_trace
from cluster.runtime.transport import calls, kv_stream
from cluster.runtime.transport.links import Connector, Service
from cluster.runtime.transport.messages import KVSource
from cluster.runtime.worker.mirror_store import MirrorStore
from cluster.runtime.worker.store_actor import StoreWorker
from tests.support import tiny
from tests.support.in_process import stage_of
from tests.support.peers import HOST, LocalPeer, without_ray

PROMPT = list(range(40, 110))


def logits(stages, chunk):
    boundary = {}
    for layers, stage in stages.items():
        boundary, found, _ = stage.forward(layers, [chunk], boundary)
    return found


def served(pools):
    worker = Service(HOST)
    worker.on_read_kv = lambda call, to: kv_stream.send(to, map(pools.get, call.queries))
    return KVSource(LocalPeer(worker), 1)


def mirrored(pools, manifest, link):
    """A mirror that has copied what `manifest` names."""
    mirror = without_ray(StoreWorker, MirrorStore)
    for pool, kept in zip(Pool, manifest, strict=True):
        order = CopyOrder(pool + 1, Receipt(1, pool), [], KVQuery(pool, kept.hashes, kept.old))
        mirror.ask(calls.CopyBlocks(order, [1], served(pools), link, 30)).result()
    return KVSource(mirror, Receipt(1, len(Pool)))


@pytest.mark.parametrize(
    ("family", "kv_dtype"),
    [
        ("gemma2", "auto"),
        ("gemma2", "int8"),
        ("qwen4_text", "auto"),
        ("deepseek_v4", "int8"),
        ("deepseek_v4", "int16"),
    ],
)
def test_the_next_token_is_the_same_to_the_bit_after_a_handover(
    tmp_path, monkeypatch, family, kv_dtype
):
    source = ModelSource.find(tiny.save_model(tmp_path, family))
    trace = saved_trace.save(TracedModel(source.folder()))._replace(source=source)
    monkeypatch.setattr(kv_transfer, "_PIECE_BYTES", 1)
    old = {layers: stage_of(source, [layers], kv_dtype=kv_dtype) for layers in [(0, 1), (1, 4)]}
    for stage in old.values():
        stage.allocate(9, 3)
    logits(old, Chunk(PROMPT, 0, [7, 2, 5], Sampling(), 2, None, [1, 8, 4]))

    kept = {key: held for s in old.values() for key, held in s.loaded_weights([(0, 4)]).items()}
    monkeypatch.setattr(Weights, "pieces", None)  # No weight may be read again.
    monkeypatch.setattr(Weights, "read", None)
    monkeypatch.setattr(traced_model, "trace_model", None)  # Nor may the model be traced.
    new = {
        layers: stage_of(
            source, [layers], kept=kept, kv_dtype=kv_dtype, traced_model=saved_trace.load(trace)
        )
        for layers in [(0, 3), (3, 4)]
    }
    # The window has passed its first block.
    manifest = tuple(
        KeptBlocks(was, ids, [bytes([block]) for block in was])
        for was, ids in [([7, 2, 5], [0, 2, 1]), ([8, 4], [0, 1]), ([2], [1])]
    )
    step = Chunk([9, 8], len(PROMPT), [7, 2, 5], Sampling(), 2, None, [1, 8, 4])
    moved = step._replace(blocks=[0, 2, 1], window_blocks=[0, 0, 1], slot=1)
    found, pools = [], [stage.kv_pools() for stage in old.values()]
    fetch = partial(kv_stream.fetch, Connector("auto", 30))
    for store in (
        served,
        lambda p: served(p.on_host(manifest)),
        *(partial(mirrored, manifest=manifest, link=link) for link in ("ray", "auto")),
    ):
        first, rest = map(store, pools)
        for stage in new.values():
            empty = stage.allocate(3, 3, 2, kept=pools[1])
            stage.kv_pools().take(manifest, {n: [rest if n else first] for n in empty}, fetch)
        found.append(logits(new, moved))

    # With pools of the same size, layers share their old ones, and nothing is copied.
    assert [stage.allocate(9, 3, kept=pools[1]) for stage in new.values()] == [{0}, set()]
    same_ids = tuple(blocks._replace(new=blocks.old) for blocks in manifest)
    new[0, 3].kv_pools().take(same_ids, {0: pools[:1]}, lambda own, asked: map(own.get, asked))
    found.append(logits(new, step._replace(slot=0, from_slot=2)))
    expected = logits(old, step)
    assert [np.array_equal(one, expected) for one in found] == [True] * 5
    assert not old[0, 1].loaded_weights([(1, 3)])


def test_weights_that_are_dropped_leave_memory_though_their_neighbours_stay():
    arena, size = Arena(), 20_000_001
    arrays = [arena.zeros((size,), np.uint8) for _ in range(3)]
    for array in arrays:
        array[:] = 7
    gc.collect()
    before = psutil.Process().memory_info().rss
    del arrays[1]
    assert before - psutil.Process().memory_info().rss > size / 2
    assert all((array == 7).all() for array in arrays)
