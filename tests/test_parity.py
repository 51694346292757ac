"""Stages against Transformers in float32."""

import random
from itertools import combinations

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from cluster.model.families import MODEL_TYPES
from tests import tiny
from tests.in_process import Chain

EVERY_SPLIT = [(0, *cuts, 4) for count in range(4) for cuts in combinations((1, 2, 3), count)]
RANDOM = random.Random(0)
PROMPTS = [[RANDOM.randrange(tiny.VOCAB) for _ in range(length)] for length in (1, 29, 62, 7)]


def expected_from(model, prompts, count):
    answers = [tiny.oracle_greedy(model, prompt, count) for prompt in prompts]
    return [
        (answer, tiny.oracle_logits(model, prompt + answer[:-1])[-count:].numpy())
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def assert_same(results, expected):
    for (tokens, logits), (right_tokens, right_logits) in zip(results, expected, strict=True):
        assert tokens == right_tokens
        assert np.abs(logits - right_logits).max() < 1e-3


@pytest.mark.parametrize("family", MODEL_TYPES)
def test_every_family_at_every_cut(tmp_path, family):
    model = tiny.save_model(tmp_path, family)
    expected = expected_from(model, PROMPTS, 8)
    for cuts in EVERY_SPLIT:
        chain = Chain(model, cuts)
        assert_same(chain.greedy(PROMPTS, 8, blocks=4), expected)
        assert chain.engine.preemptions > 0


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_precision_of_checkpoint(tmp_path, family, dtype):
    model = tiny.save_model(tmp_path, family, dtype)
    assert_same(Chain(model, (0, 1, 4)).greedy(PROMPTS, 8), expected_from(model, PROMPTS, 8))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rotary_positions(tmp_path, rope):
    model = tiny.save_model(tmp_path, rope_parameters=rope | {"rope_theta": 1000.0})
    assert_same(Chain(model, (0, 2, 4)).greedy(PROMPTS, 8), expected_from(model, PROMPTS, 8))


@pytest.mark.parametrize(
    ("model", "splits"),
    [
        (tiny.SMOLLM2, [(0, 30), (0, 17, 30), (0, 11, 22, 30), (0, 1, 13, 29, 30)]),
        (tiny.GPT2, [(0, 12), (0, 7, 12), (0, 4, 8, 12), (0, 1, 6, 11, 12)]),
    ],
)
def test_real_models_on_one_to_four_stages(model, splits):
    texts = ["The capital of France is", "def fibonacci(n):\n" + "    # Say it again.\n" * 9]
    prompts = AutoTokenizer.from_pretrained(model)(texts)["input_ids"]
    expected = expected_from(model, prompts, 16)
    for cuts in splits:
        assert_same(Chain(model, cuts).greedy(prompts, 16, budget=48), expected)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_fused_path_is_taken_and_agrees_with_the_general_one(tmp_path, family):
    model = tiny.save_model(tmp_path, family)
    fused, general = Chain(model, (0, 2, 4)), Chain(model, (0, 2, 4), fuse=False)
    assert all(stage.fused for stage in fused.stages)
    assert not any(stage.fused for stage in general.stages)
    assert_same(fused.greedy(PROMPTS, 8), general.greedy(PROMPTS, 8))


@pytest.mark.parametrize(
    ("family", "options"), [("granite", {}), ("smollm3", {}), ("llama", {"hidden_act": "gelu"})]
)
def test_layers_that_only_look_common_are_not_fused(tmp_path, family, options):
    assert not Chain(tiny.save_model(tmp_path, family, **options), (0, 4)).stages[0].fused


def test_logits_do_not_depend_on_batch_chunks_threads_or_split(tmp_path):
    model = tiny.save_model(tmp_path, dtype=torch.bfloat16)
    alone = [Chain(model, (0, 4)).greedy([prompt], 8, budget=512)[0] for prompt in PROMPTS]
    for cuts, budget, threads in [((0, 1, 4), 5, 1), ((0, 2, 3, 4), 33, 2)]:
        together = Chain(model, cuts, threads=threads).greedy(PROMPTS, 8, budget=budget)
        for (_, logits), (_, right) in zip(together, alone, strict=True):
            assert np.array_equal(logits, right)
