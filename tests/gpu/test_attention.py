"""The Triton kernel against the reference."""

import random

import pytest
import torch

from cluster.kernels import reference
from cluster.kernels.gpu import attention, attention_kernel
from cluster.kernels.gpu.attention import DeviceCache
from cluster.kernels.gpu.layout import PackedLayout
from cluster.messages import AttentionShape, Chunk, blocks_for
from tests.gpu import TORCH_DEVICE, needs_gpu
from tests.support import caches

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Tokens of three requests in each step: prompts, a mix, and then only decodes.
STEPS = [(70, 1, 31), (1, 3, 2), (1, 1, 1)]


def assert_matches_reference(shape, dtype, sinks=False, steps=STEPS):
    torch.manual_seed(0)
    lengths = [sum(counts) for counts in zip(*steps, strict=True)]
    free = list(range(sum(map(blocks_for, lengths)) + 2))
    scores = (2 * torch.randn(shape.heads)).to(dtype) if sinks else None
    on_device = scores.to(TORCH_DEVICE) if sinks else None
    cache = DeviceCache(shape, len(free), dtype, TORCH_DEVICE, on_device)
    cache.keys.fill_(torch.nan)  # Stale values that an earlier request may have left.
    cache.values.fill_(torch.nan)
    random.Random(0).shuffle(free)
    blocks = [[free.pop() for _ in range(blocks_for(length))] for length in lengths]
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    tensors = [[torch.randn(n, h, shape.head_size).to(dtype) for h in heads] for n in lengths]
    options = shape.scale, shape.window, shape.soft_cap, scores.float() if sinks else None
    expected = [reference.attention(*(t.float() for t in qkv), *options) for qkv in tensors]

    done = [0] * len(lengths)
    for counts in steps:
        spans = [slice(start, start + count) for start, count in zip(done, counts, strict=True)]
        done = [span.stop for span in spans]
        packed = PackedLayout(
            [
                Chunk([0] * count, span.start, own[: blocks_for(span.stop)], None)
                for count, span, own in zip(counts, spans, blocks, strict=True)
            ]
        )
        query, key, value, right = (
            torch.cat([t[span] for t, span in zip(part, spans, strict=True)]).to(TORCH_DEVICE)
            for part in (*zip(*tensors, strict=True), expected)
        )
        layout = packed.over(packed.values.to(TORCH_DEVICE))
        out = cache.attend(query, key, value, layout)
        assert out.dtype == dtype
        assert (out.float() - right).abs().max() < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("shape", "sinks"),
    [
        pytest.param(AttentionShape(2, 2, 16, 0.25), False, id="plain"),
        pytest.param(AttentionShape(6, 2, 13, 0.3), False, id="groups of 3, odd head size"),
        pytest.param(AttentionShape(2, 1, 160, 0.1, window=5), False, id="window, wide head"),
        pytest.param(AttentionShape(1, 1, 8, 1.0, soft_cap=1.5), False, id="soft cap"),
        pytest.param(AttentionShape(2, 1, 8, 0.3), True, id="sinks"),
    ],
)
def test_each_feature(shape, sinks):
    assert_matches_reference(shape, torch.float32, sinks)


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_all_features_together_in_16_bits(dtype):
    assert_matches_reference(AttentionShape(2, 1, 20, 0.3, 37, 3.0), dtype, sinks=True)


def test_a_group_wider_than_one_program():
    shape = AttentionShape(19, 1, 8, 0.3)
    assert_matches_reference(shape, torch.float32, sinks=True, steps=[(5, 1), (1, 1)])


@pytest.mark.smoke
@pytest.mark.parametrize("window", [0, 700])
def test_decodes_split_along_the_context(window, monkeypatch):
    """The longest has more tokens than its splits' least length covers. The shortest needs one."""
    torch.manual_seed(0)
    tile = attention_kernel.DECODE._replace(programs=1, least_split=256)
    monkeypatch.setattr(attention_kernel, "DECODE", tile)
    monkeypatch.setattr(attention, "_LEAST_DECODE_SPLITS", 3)
    shape, lengths = AttentionShape(2, 1, 8, 0.5, window), (900, 257, 1, 256)
    sinks = torch.randn(2)
    cache = DeviceCache(shape, 29, torch.float32, TORCH_DEVICE, sinks.to(TORCH_DEVICE))
    keys, values, query = torch.randn(928, 1, 8), torch.randn(928, 1, 8), torch.randn(928, 2, 8)
    cache.keys[:], cache.values[:] = keys, values
    packed = PackedLayout([Chunk([0], n - 1, list(range(blocks_for(n))), None) for n in lengths])
    last = query[[n - 1 for n in lengths]].to(TORCH_DEVICE)
    out = cache.attend_stored(packed.over(packed.values.to(TORCH_DEVICE)), last)
    right = reference.attention(query, keys, values, shape.scale, window, 0.0, sinks)
    assert (out.cpu() - right[[n - 1 for n in lengths]]).abs().max() < TOLERANCES[torch.float32]


@pytest.mark.parametrize("window", [0, 70])
def test_short_chunks_split_along_the_context(window, monkeypatch):
    """A split may begin inside a tile, after the positions of its first rows."""
    tile = attention_kernel.PROMPT._replace(least_split=32)
    monkeypatch.setattr(attention_kernel, "PROMPT", tile)
    shape = AttentionShape(2, 1, 8, 0.5, window)
    assert_matches_reference(shape, torch.float32, sinks=True, steps=[(90, 2), (12, 3)])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param(AttentionShape(3, 1, 24, 0.2, latent=16), torch.float32, id="latent"),
        pytest.param(
            AttentionShape(2, 1, 8, 0.3, 20, is_chunked=True), torch.bfloat16, id="chunks"
        ),
        pytest.param(AttentionShape(2, 2, 8, 0.3), torch.int8, id="int8"),
        pytest.param(AttentionShape(2, 1, 12, 0.3, latent=12), torch.int8, id="int8 latent"),
    ],
)
def test_each_kind_of_cache(shape, dtype):
    cache = DeviceCache(shape, 16, dtype, TORCH_DEVICE)

    def attend(chunks, *tensors):
        layout = (packed := PackedLayout(chunks)).over(packed.values.to(TORCH_DEVICE))
        return cache.attend(*(tensor.to(TORCH_DEVICE) for tensor in tensors), layout)

    caches.assert_attends(attend, shape, dtype, None, [(45, 1), (1, 2)])


@pytest.mark.parametrize("most_split", [0, 256])
def test_selected_rows(most_split, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SPLIT_TOKENS", most_split)
    shape = AttentionShape(3, 1, 24, 0.2, latent=16)
    caches.assert_attends_selected(DeviceCache(shape, 8, torch.float32, TORCH_DEVICE), 2)


@pytest.mark.parametrize(("heads", "stride"), [(3, 1), (20, 4), (2, 64)])
def test_index_scores(heads, stride):
    caches.assert_scores_index(attention.index_scores, heads, stride, TORCH_DEVICE)


def test_a_sink_takes_its_share_in_the_reference():
    query, value = torch.zeros(3, 1, 2), torch.ones(3, 1, 2)
    out = reference.attention(query, query, value, 1.0, sinks=torch.tensor([2.0]).log())
    assert out[:, 0, 0].tolist() == pytest.approx([1 / 3, 2 / 4, 3 / 5])


@needs_gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("size", [64, 80, 128, 256])
@pytest.mark.parametrize("window", [0, 300])
def test_published_head_sizes_over_long_contexts(dtype, size, window):
    shape = AttentionShape(8, 2, size, size**-0.5, window)
    assert_matches_reference(shape, dtype, steps=[(1500, 1, 700), (1, 513, 64), (1, 1, 1)])


@needs_gpu
@pytest.mark.smoke
def test_the_most_common_shape():
    shape = AttentionShape(32, 8, 128, 128**-0.5)
    assert_matches_reference(shape, torch.bfloat16, steps=[(1500, 1, 70), (1, 1, 1)])
