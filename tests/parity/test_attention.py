"""The CPU's kernels for attention and its index, against plain torch."""

import os
import platform
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from cluster.cache_spec import CacheSpec
from cluster.kernels import reference
from cluster.kernels.cpu.attention import indexer
from cluster.kernels.cpu.attention.online_attention import SPAN
from cluster.kernels.cpu.attention.paged import PagedCache, layout_words
from cluster.kernels.cpu.base import jit, simd, team
from cluster.kernels.pages import Pages, Selection
from cluster.messages import AttentionShape, BatchLayout, Chunk, blocks_for
from tests.support import caches

DTYPES = torch.float32, torch.bfloat16, torch.int8


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_in_any_precision(seed):
    draw, threads = random.Random(seed), jit.use_threads(1 + seed % 2)
    shape, dtype = (
        caches.random_shape(draw),
        draw.choice([torch.float32, torch.bfloat16, torch.int8]),
    )
    sinks = torch.randn(shape.heads) if draw.random() < 0.5 else None
    cache = PagedCache(shape, 16, dtype, sinks, threads)

    def attend(chunks, *tensors):
        return cache.attend(*tensors, BatchLayout.of(chunks))

    caches.assert_attends(attend, shape, dtype, sinks, [(90, 1, 31), (45, 3, 2), (1, 1, 1)])


@pytest.mark.parametrize("seed", range(24))
def test_paged_attention(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads, size = draw.choice([1, 2, 3]), draw.choice([1, 6, 20, 64, 80])
    window, cap = draw.choice([0, 0, 1, 9, 40]), draw.choice([0.0, 0.0, 2.0])
    shape = AttentionShape(
        kv_heads * draw.choice([1, 3, 5]), kv_heads, size, size**-0.5, window, cap
    )
    dtype, free = DTYPES[seed // 2 % 3], draw.sample(range(16), 16)
    cache = PagedCache(shape, 16, dtype, threads=jit.use_threads(1 + seed % 2))

    def attend(chunks, *tensors):
        return cache.attend(*tensors, BatchLayout.of(chunks))

    def tensors_of(tokens):
        return [torch.randn(tokens, heads, size) for heads in (shape.heads, kv_heads, kv_heads)]

    # Fill every slot with NaN, as a failed request might leave it.
    attend([Chunk([0] * 512, 0, free, None)], *(t * torch.nan for t in tensors_of(512)))
    lengths = [draw.randint(1, 128) for _ in range(4)]
    blocks = [[free.pop() for _ in range(blocks_for(length))] for length in lengths]
    inputs, outputs, done = list(map(tensors_of, lengths)), [[] for _ in lengths], [0] * 4
    while live := [i for i in range(4) if done[i] < lengths[i]]:
        counts = [min(lengths[i] - done[i], draw.choice([1, 1, 7, 45])) for i in live]
        work = list(zip(live, counts, strict=True))
        chunks = [Chunk([0] * count, done[i], blocks[i], None) for i, count in work]
        packed = [torch.cat([inputs[i][k][done[i] :][:n] for i, n in work]) for k in range(3)]
        for (i, count), output in zip(work, attend(chunks, *packed).split(counts), strict=True):
            outputs[i].append(output)
            done[i] += count
    for (query, *rows), pieces in zip(inputs, outputs, strict=True):
        stored = (caches.as_stored(one, dtype) for one in rows)
        expected = reference.attention(query, *stored, shape.scale, window, cap)
        torch.testing.assert_close(torch.cat(pieces), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_long_attention_is_the_same_to_the_bit_however_it_is_chunked(seed):
    draw, length = random.Random(seed), 900
    torch.manual_seed(seed)
    size, window = draw.choice([20, 64, 128]), draw.choice([0, 0, 100, 300])
    shape = AttentionShape(draw.choice([2, 6, 14]), 2, size, size**-0.5, window)
    blocks, outputs = draw.sample(range(blocks_for(length)), blocks_for(length)), []
    inputs = [3 * torch.randn(length, heads, size) for heads in (shape.heads, 2, 2)]
    for threads, counts in (1, [length]), (2, [1, 1, 5, 48, 270]):
        cache, pieces, done = (
            PagedCache(shape, len(blocks), threads=jit.use_threads(threads)),
            [],
            0,
        )
        while count := min(length - done, draw.choice(counts)):
            layout = BatchLayout.of([Chunk([0] * count, done, blocks, None)])
            tensors = [tensor[done : done + count] for tensor in inputs]
            pieces.append(cache.attend(*tensors, layout))
            done += count
        outputs.append(torch.cat(pieces))
    assert torch.equal(*outputs)
    expected = reference.attention(*inputs, shape.scale, window, 0.0)
    torch.testing.assert_close(outputs[0], expected, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_no_bit_depends_on_the_chunks_or_the_threads(seed):
    shape, outputs = caches.random_shape(random.Random(seed)), []
    tensors = [torch.randn(150, n, shape.head_size) for n in (shape.heads, *[shape.kv_heads] * 2)]
    for step, threads in (150, 1), (7, 2):
        cache, pieces = PagedCache(shape, 5, torch.int8, None, jit.use_threads(threads)), []
        for start in range(0, 150, step):
            own = [tensor[start : start + step] for tensor in tensors]
            layout = BatchLayout.of([Chunk([0] * len(own[0]), start, [3, 1, 4, 0, 2], None)])
            pieces.append(cache.attend(*own, layout))
        outputs.append(torch.cat(pieces))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("seed", range(8))
def test_selected_rows(seed):
    shape = caches.random_shape(random.Random(seed), window=0)
    caches.assert_attends_selected(
        PagedCache(shape, 8, torch.float32, threads=jit.use_threads(2)), 5
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
@pytest.mark.parametrize(("heads", "stride"), [(3, 1), (40, 4), (2, 64)])
def test_index_scores(heads, stride, dtype):
    caches.assert_scores_index(
        lambda *args: indexer.index_scores(*args, jit.use_threads(2)), heads, stride, dtype=dtype
    )


@pytest.mark.parametrize("seed", range(9))
def test_spans_are_merged_to_the_same_bits_by_any_threads(seed):
    """The last tokens lie on both sides of a span's end, and windows begin on both sides of one."""
    torch.manual_seed(seed)
    draw, length, count, dtype = random.Random(seed), 3 * SPAN + 9, 30, DTYPES[seed % 3]
    window, kv_heads = (0, SPAN, 20)[seed // 3], draw.choice([1, 2])
    shape = AttentionShape(7 * kv_heads, kv_heads, 24, 0.5, window, latent=draw.choice([0, 20]))
    sinks = torch.randn(shape.heads) + 6 if seed % 2 else None
    query, (key, value) = torch.randn(count, shape.heads, 24), torch.randn(2, length, kv_heads, 24)
    blocks, outputs, first = list(range(blocks_for(length))), [], length - count
    for threads, step in (1, count), (2, 1), (2, 7):
        cache, pieces = PagedCache(shape, len(blocks), dtype, sinks, jit.use_threads(threads)), []
        cache.store(torch.arange(first), key[:first], value[:first])
        for start in range(0, count, step):
            own = [tensor[-count:][start : start + step] for tensor in (query, key, value)]
            layout = BatchLayout.of([Chunk([0] * len(own[0]), first + start, blocks, None)])
            pieces.append(cache.attend(*own, layout))
        outputs.append(torch.cat(pieces))
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])
    key, value = (caches.as_stored(t, dtype).repeat_interleave(7, 1) for t in (key, value))
    behind = torch.arange(first, length)[:, None] - torch.arange(length)
    scores = torch.einsum("qhd,khd->hqk", query, key) * shape.scale
    scores.masked_fill_((behind < 0) | (behind >= (window or length)), -torch.inf)
    sink = torch.full((shape.heads,), -torch.inf) if sinks is None else sinks
    weights = torch.cat([scores, sink[:, None, None].expand(-1, count, 1)], 2).softmax(2)[..., :-1]
    expected = torch.einsum("hqk,khd->qhd", weights, key[..., :20] if shape.latent else value)
    torch.testing.assert_close(outputs[0], expected, atol=2e-5, rtol=1e-5)
    selected = Selection(torch.arange(length)[None], torch.tensor([length]))
    assert window or torch.equal(cache.attend_selected(query[-1:], selected), outputs[0][-1:])


@pytest.mark.parametrize("seed", range(16))
def test_products_in_integers_are_near_and_the_same_in_any_chunks(seed):
    torch.manual_seed(seed)
    shape, dtype = caches.random_shape(random.Random(seed)), (torch.int16, torch.int8)[seed % 2]
    shape, outputs = replace(shape, head_size=shape.head_size + (seed % 3 == 0)), []
    tensors = [torch.randn(299, n, shape.head_size) for n in (shape.heads, *[shape.kv_heads] * 2)]
    tensors[2] *= torch.randn(299, 1, 1).exp()
    for step, threads in (299, 1), (7, 2), (1, 1):
        cache, pieces = PagedCache(shape, 10, dtype, None, jit.use_threads(threads), True), []
        for pages in cache.pages:  # As a failed request might leave them.
            pages.rows.fill_(-127), pages.scales.fill_(torch.nan)
        for start in range(0, 299, step):
            own = [tensor[start : start + step] for tensor in tensors]
            layout = BatchLayout.of([Chunk([0] * len(own[0]), start, [*range(9, -1, -1)], None)])
            pieces.append(cache.attend(*own, layout))
        outputs.append(torch.cat(pieces))
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])
    stored = (caches.as_stored(t, dtype) if seed % 2 else t for t in tensors[1:])
    right = caches.expected_of(shape, None, tensors[0], *stored)
    assert (outputs[0] - right).norm() / right.norm() < 1e-3
    keys = torch.arange(299)
    selected = Selection(((9 - keys // 32) * 32 + keys % 32)[None], torch.tensor([299]))
    assert shape.window or torch.equal(cache.attend_selected(own[0], selected), outputs[0][-1:])


@pytest.mark.parametrize("size", [0, 1e-12, -1, 1e12, torch.nan, torch.inf])
@pytest.mark.parametrize("columns", [1, 576])
def test_no_sum_of_integers_overflows(size, columns):
    """Every query and key is parallel, and every weight equal, so the sums are the greatest."""
    rows, blocks = torch.zeros(SPAN + 300, 1, 576), list(range(blocks_for(SPAN + 300)))
    rows[..., :columns] = size
    cache = PagedCache(AttentionShape(1, 1, 576, 1.0), len(blocks), torch.int16)
    cache.store(torch.arange(SPAN), rows[:SPAN], rows[:SPAN])
    layout, new = BatchLayout.of([Chunk([0] * 300, SPAN, blocks, None)]), rows[SPAN:]
    out = cache.attend(new / (1 + 1e3 * size * size), new, new, layout)
    torch.testing.assert_close(out.isfinite().all(2), new.isfinite().all(2))
    assert not np.isfinite(size) or torch.allclose(out, new, rtol=5e-3, atol=0)


@pytest.mark.parametrize(
    "dtypes", [(torch.int16, torch.bfloat16), (torch.float32, torch.int16), (torch.int16,) * 2]
)
def test_blocks_move_between_precisions(dtypes):
    torch.manual_seed(0)
    spec, rows = CacheSpec("kv", 2, 7), torch.randn(64, 2, 7)
    giver, taker = (Pages.empty(spec, 2, dtype, torch.device("cpu")) for dtype in dtypes)
    giver.store(torch.arange(64), rows)
    taker.write([1, 0], slice(None), giver.read([0, 1], slice(None)))
    torch.testing.assert_close(taker.gather([1, 0]).float(), rows, atol=2e-4, rtol=2**-8)
    assert dtypes[0] != dtypes[1] or torch.equal(taker.gather([1, 0]), giver.gather([0, 1]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_stores_the_bits_that_torch_does(dtype):
    torch.manual_seed(0)
    rows = torch.randn(40, 2, 20) * torch.logspace(-36, 36, 40)[:, None, None]
    rows[3], rows[4, 0, :2] = 0, torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # Ties in bfloat16.
    ours, theirs = (PagedCache(AttentionShape(2, 2, 20, 1.0), 2, dtype) for _ in range(2))
    ours.attend(rows, rows, -rows, BatchLayout.of([Chunk([0] * 40, 0, [0, 1], None)]))
    theirs.store(torch.arange(40), rows, -rows)
    for found, right in zip(ours.gather([0, 1]), theirs.gather([0, 1]), strict=True):
        assert torch.equal(found[:40], right[:40])


@pytest.mark.parametrize("seed", range(8))
def test_the_index_picks_the_best_keys_and_of_equals_the_earliest(seed):
    """Small whole numbers make every score exact, and many of them equal."""
    torch.manual_seed(seed)
    budget, heads, blocks = (1, 9, 300, SPAN + 5)[seed // 2], 1 + 4 * seed, torch.randperm(150)
    pages = Pages.empty(CacheSpec("index", 1, 6), 150, DTYPES[seed % 2], torch.device("cpu"))
    slots = (blocks[:, None] * 32 + torch.arange(32)).flatten()
    pages.store(slots, (keys := torch.randint(-3, 4, (len(slots), 6)).float())[:, None])
    chunks = [(3, 0), (4, 2 * SPAN - 2), (3, budget - 1), (1, len(slots) - 1)]
    layout = BatchLayout.of([Chunk([0] * n, start, blocks.tolist(), None) for n, start in chunks])
    rows = torch.randint(-3, 4, (len(layout.positions), 7 * heads)).float()
    record, picked = indexer.index_record(pages, heads), np.empty((len(rows), 2 * budget), np.int64)
    record["budget"], record["out"], record["width"] = budget, picked.ctypes.data, 2 * budget
    shared = np.zeros(len(rows) * indexer.scratch_floats(heads, budget), np.float32)
    words, threads = layout_words(layout), jit.use_threads(1 + seed % 2)
    terms = rows.data_ptr(), rows[0, 6 * heads :].data_ptr(), rows[0].nbytes, shared.ctypes.data
    team.run(indexer.routine(), record, threads, words.ctypes.data, *terms)
    for row, position, found in zip(rows, layout.positions, picked, strict=True):
        query, weights = row[: 6 * heads].view(heads, 6), row[6 * heads :]
        scores = weights @ (query @ keys[: position + 1].T).relu()
        best = scores.argsort(descending=True, stable=True)[:budget].sort().values
        assert found[: len(best)].tolist() == slots[best].tolist()


@pytest.mark.skipif(
    platform.machine() != "x86_64" or simd.LANES == 8, reason="the tests above use 8 lanes here"
)
@pytest.mark.slow
def test_the_same_on_a_processor_without_avx512():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    subprocess.run(command, env=os.environ | avx2, check=True)
