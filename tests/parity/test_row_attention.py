"""The CPU's kernels for caches with a row for each token, against plain torch."""

import random

import pytest
import torch

from cluster.kernels.cpu.attention import row_attention
from cluster.kernels.cpu.attention.paged import PagedCache
from cluster.kernels.cpu.attention.row_attention import CpuRowCache
from cluster.kernels.cpu.base import jit
from cluster.messages import BatchLayout, Chunk
from tests.support import caches


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_in_any_precision(seed):
    draw, threads = random.Random(seed), jit.use_threads(1 + seed % 2)
    shape, dtype = (
        caches.random_shape(draw),
        draw.choice([torch.float32, torch.bfloat16, torch.int8]),
    )
    sinks = torch.randn(shape.heads) if draw.random() < 0.5 else None
    made = [CpuRowCache(shape, 16, dtype, sinks, threads)]
    if dtype == torch.float32 and not shape.latent:
        made.append(PagedCache(shape, 16, sinks))
    for cache in made:

        def attend(chunks, *tensors, cache=cache):
            return cache.attend(*tensors, BatchLayout.of(chunks), threads)

        caches.assert_attends(attend, shape, dtype, sinks, [(90, 1, 31), (45, 3, 2), (1, 1, 1)])


@pytest.mark.parametrize("seed", range(8))
def test_no_bit_depends_on_the_chunks_or_the_threads(seed):
    shape, outputs = caches.random_shape(random.Random(seed)), []
    tensors = [torch.randn(150, n, shape.head_size) for n in (shape.heads, *[shape.kv_heads] * 2)]
    for step, threads in (150, 1), (7, 2):
        cache, pieces = CpuRowCache(shape, 5, torch.int8, None, jit.use_threads(threads)), []
        for start in range(0, 150, step):
            own = [tensor[start : start + step] for tensor in tensors]
            layout = BatchLayout.of([Chunk([0] * len(own[0]), start, [3, 1, 4, 0, 2], None)])
            pieces.append(cache.attend(*own, layout, threads))
        outputs.append(torch.cat(pieces))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("seed", range(8))
def test_selected_rows(seed):
    shape = caches.random_shape(random.Random(seed), window=0)
    caches.assert_attends_selected(
        CpuRowCache(shape, 8, torch.float32, threads=jit.use_threads(2)), 5
    )


@pytest.mark.parametrize(("heads", "stride"), [(3, 1), (40, 4), (2, 64)])
def test_index_scores(heads, stride):
    caches.assert_scores_index(
        lambda *args: row_attention.index_scores(*args, jit.use_threads(2)), heads, stride
    )
