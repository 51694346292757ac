"""Checks of paged attention that the CPU's kernels and the GPU's share."""

import torch

from cluster.cache_spec import CacheSpec
from cluster.kernels import reference
from cluster.kernels.pages import Pages, Selection, Tables
from cluster.messages import AttentionShape, Chunk, blocks_for


def random_shape(draw, window=None):
    kv_heads, size = draw.choice([1, 2]), draw.choice([6, 20, 72])
    window = draw.choice([0, 0, 9, 40]) if window is None else window
    return AttentionShape(
        kv_heads * draw.choice([1, 5, 34]), kv_heads, size, size**-0.5, window,
        draw.choice([0.0, 2.0]), bool(window) and draw.random() < 0.5,
        draw.choice([0, 0, size, size - 4]),
    )  # fmt: skip


def as_stored(rows, dtype):
    if dtype != torch.int8:
        return rows.to(dtype).float()
    scales = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / scales).round() * scales


def expected_of(shape, sinks, query, key, value):
    value = key[..., : shape.latent] if shape.latent else value
    step = shape.window if shape.is_chunked else len(query)
    options = shape.scale, shape.window, shape.soft_cap, sinks
    pieces = zip(*(t.split(step) for t in (query, key, value)), strict=True)
    return torch.cat([reference.attention(*piece, *options) for piece in pieces])


def assert_attends(attend, shape, dtype, sinks, steps):
    """`steps` has each request's tokens in each step. The cache has 16 blocks."""
    torch.manual_seed(0)
    heads, free = (shape.heads, shape.kv_heads, shape.kv_heads), torch.randperm(16).tolist()
    lengths = [sum(counts) for counts in zip(*steps, strict=True)]
    blocks = [[free.pop() for _ in range(blocks_for(length))] for length in lengths]
    tensors = [[torch.randn(n, h, shape.head_size) for h in heads] for n in lengths]
    expected = [
        expected_of(shape, sinks, q, as_stored(k, dtype), as_stored(v, dtype))
        for q, k, v in tensors
    ]
    spans = [slice(0, 0)] * len(lengths)
    for counts in steps:
        spans = [slice(s.stop, s.stop + count) for s, count in zip(spans, counts, strict=True)]
        chunks = [
            Chunk([0] * count, span.start, own[: blocks_for(span.stop)], None)
            for count, span, own in zip(counts, spans, blocks, strict=True)
        ]
        *inputs, right = (
            torch.cat([t[span] for t, span in zip(part, spans, strict=True)])
            for part in (*zip(*tensors, strict=True), expected)
        )
        torch.testing.assert_close(attend(chunks, *inputs).cpu(), right, atol=3e-5, rtol=1e-5)


def assert_attends_selected(cache, tokens):
    torch.manual_seed(0)
    shape, device = cache.shape, cache.keys.device
    key, value = torch.randn(2, 200, shape.kv_heads, shape.head_size)
    cache.store(torch.arange(200, device=device), key.to(device), value.to(device))
    query = torch.randn(tokens, shape.heads, shape.head_size)
    slots, is_used = torch.rand(tokens, 200).argsort()[:, :90], torch.rand(tokens, 90) < 0.8
    out = cache.attend_selected(
        query.to(device), Selection.of(slots.to(device), is_used.to(device))
    )
    for token, picked in enumerate(row[used] for row, used in zip(slots, is_used, strict=True)):
        queries = query[token].expand(len(picked), -1, -1)
        right = expected_of(shape, None, queries, key[picked], value[picked])[-1]
        torch.testing.assert_close(out[token].cpu(), right, atol=3e-5, rtol=1e-5)


def assert_scores_index(index_scores, heads, stride, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    lengths, table = torch.tensor([300, 3, 129]), torch.randperm(10)
    tables = Tables(table.to(device), torch.zeros(3, dtype=torch.int64, device=device), 300)
    pages = Pages.empty(CacheSpec("index", 1, 20, stride=stride), 10, dtype, torch.device(device))
    keys, lasts = (
        torch.randn(300 // stride, 20),
        torch.arange(stride - 1, 300, stride, device=device),
    )
    pages.store(pages.slots_at(tables, lasts.expand(3, -1))[0], keys[:, None].to(device))
    query, weights, counts = torch.randn(3, heads, 20), torch.randn(3, heads), lengths // stride
    right = ((query @ keys.T).relu() * weights[..., None]).sum(1)
    right[torch.arange(len(keys)) >= counts[:, None]] = -torch.inf
    found = index_scores(query.to(device), weights.to(device), pages, tables, counts.to(device))
    bound = 1e-4 if dtype.is_floating_point else 1e-2
    torch.testing.assert_close(found.cpu(), right, atol=bound, rtol=1e-5)
