"""Whole steps past a span, a window and an index's budget, with NaN in all unused memory."""

import random

import numpy as np
import pytest
import torch

from cluster.kernels.cpu.attention.online_attention import SPAN
from cluster.kernels.cpu.base.memory import aligned_floats
from cluster.kernels.cpu.layers import fused
from tests.support import tiny
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers, steps_of

LONG = SPAN + 100
QUICK = [("gemma4_text", {"sliding_window": 70}, 150), ("qwen3_5_moe_text", {}, 150)]
QUICK += [("deepseek_v4", {"sliding_window": 40}, 150)]
TAPED = "deepseek_v4", "qwen4_moe_text"
SLOW = [
    ("deepseek_v4", {"index_topk": 300}, LONG),
    ("qwen4_moe_text", {"indexer_budget": SPAN + 32}, LONG),
    ("gemma4_text", {"sliding_window": 300}, LONG),
    ("llama4_text", {"floor_scale": 64, "attention_chunk_size": 700}, LONG),
    ("glm_moe_dsa", {"index_topk": 300, "index_n_heads": 32}, LONG),
    ("qwen3_5_moe_text", {"num_experts": 256, "num_experts_per_tok": 8}, 600),
    *((family, {}, 300) for family in ("nemotron_h", "gpt_oss", "kimi_linear", "jamba")),
]


class Fenced:
    """Scratch memory of exactly the size that is asked for."""

    def __init__(self):
        self.fence = np.zeros(0)

    def floats(self, count):
        assert not self.fence.any(), "a kernel wrote past its scratch memory"
        memory = aligned_floats(count + 4096)
        memory[:count], memory[count:], self.fence = np.nan, 0, memory[count:]
        return memory[:count]


class Stale(Chain):
    def allocate(self, blocks, pools):
        super().allocate(blocks, pools)
        runner = self.stages[0]._runner
        for cache, *others in (layer.caches for layer in runner.attention.values()):
            for pages in *cache.pages, *others:
                pages.rows.fill_(torch.nan)
        for pool in (pool for mixer in runner.mixers for pool in mixer.slots.values()):
            pool.fill_(torch.nan if pool.is_floating_point() else -1)


@pytest.mark.parametrize(
    ("family", "options", "length"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)],
)
def test_no_bit_depends_on_unused_memory_or_the_threads(
    tmp_path, monkeypatch, family, options, length
):
    monkeypatch.setattr(fused, "_scratch", Fenced())
    model = tiny.save_model(tmp_path, family, max_position_embeddings=2 * SPAN, **options)
    chain = Stale(model, (0, tiny.oracle(model).config.num_hidden_layers))
    assert steps_of(*chain.stages) == {"EagerStep" if family in TAPED else "FusedStep"}
    assert len(chain.stages[0].compiler.fused) == chain.ranges[0][1]
    prompts = [random.Random(0).choices(range(tiny.VOCAB), k=length), *PROMPTS]
    assert_as_transformers(model, prompts, results := chain.greedy(prompts, 3, 2 * SPAN, 128))
    for threads, budget in (3, 101), (8, 777):  # Fewer cores take the parts in turn.
        chain.stages[0]._backend.threads = threads
        others = chain.greedy(prompts, 3, budget, 128)
        assert all(np.array_equal(a, b) for (_, a), (_, b) in zip(results, others, strict=True))
