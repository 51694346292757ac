"""A stage that keeps another's weights, and takes over its KV and state."""

import gc

import numpy as np
import psutil
import pytest

from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.kernels.cpu.memory import Arena
from cluster.messages import Chunk, Sampling
from cluster.model import kv_transfer
from cluster.model.stage import Stage
from tests.support import tiny

PROMPT = list(range(40, 110))


def logits(stages, chunk):
    boundary = {}
    for layers, stage in stages.items():
        boundary = stage.forward(layers, [chunk], boundary)
    return boundary["logits"]


@pytest.mark.parametrize(
    ("family", "kv_dtype"),
    [("gemma2", "auto"), ("gemma2", "int8"), ("qwen4_text", "auto"), ("deepseek_v4", "int8")],
)
def test_the_next_token_is_the_same_to_the_bit_after_a_move(
    tmp_path, monkeypatch, family, kv_dtype
):
    source = ModelSource.find(tiny.save_model(tmp_path, family))
    monkeypatch.setattr(kv_transfer, "_PIECE_BYTES", 1)
    old = {layers: Stage(source, [layers], kv_dtype=kv_dtype) for layers in [(0, 1), (1, 4)]}
    for stage in old.values():
        stage.allocate(9, 3)
    logits(old, Chunk(PROMPT, 0, [7, 2, 5], Sampling(), 2, None, [1, 8, 4]))

    kept = {key: held for s in old.values() for key, held in s.loaded_weights([(0, 4)]).items()}
    monkeypatch.setattr(Weights, "pieces", None)  # No weight may be read again.
    monkeypatch.setattr(Weights, "read", None)
    new = {
        layers: Stage(source, [layers], kept=kept, kv_dtype=kv_dtype) for layers in [(0, 3), (3, 4)]
    }
    kv_manifest = [7, 2, 5], [2], [8, 4]  # The window has passed its first block.
    givers = [old[0, 1].kv_transfer.offload(*kv_manifest), *[old[1, 4].kv_transfer.read_kv] * 3]
    for stage in new.values():
        stage.allocate(3, 3, 2)
        stage.kv_transfer.take(*kv_manifest, lambda query: [givers[query.layer](query)])

    step = Chunk([9, 8], len(PROMPT), [7, 2, 5], Sampling(), 2, None, [1, 8, 4])
    moved = step._replace(blocks=[0, 1, 2], window_blocks=[0, 0, 1])
    assert np.array_equal(logits(new, moved), logits(old, step))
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
