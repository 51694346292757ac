"""`--activations bfloat16`: inputs are rounded, and then multiplied as in plain arithmetic."""

import random

import numpy as np
import pytest
import torch

from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.dense import matmul
from tests.support import tiny
from tests.support.in_process import PROMPTS, Chain, steps_of


def product(x, weight, passes=None):
    passes = passes and np.array([passes])
    matrix = matmul.PackedMatrix(*weight.shape, weight.dtype, Arena(), passes)
    matrix.write(weight)
    return matmul.linear(x, matrix.record(None), len(weight), 1)


@pytest.mark.parametrize("has_pairs", sorted({False, matmul.HAS_PAIRS}))
def test_a_product_has_the_bits_of_an_exact_one_with_rounded_inputs(monkeypatch, has_pairs):
    monkeypatch.setattr(matmul, "HAS_PAIRS", has_pairs)
    draw = random.Random(0)
    torch.manual_seed(0)
    for rows in [*range(1, 26), *range(1, 13), 150]:
        columns, depth = draw.choice([1, 33, 97, 259]), draw.choice([2, 7, 22, 64, 258, 1302])
        x, weight = torch.randn(rows, depth), torch.randn(columns, depth).bfloat16()
        x[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # Ties.
        assert torch.equal(product(x, weight, 1), product(x.bfloat16().float(), weight))
        torch.testing.assert_close(product(x, weight, 3), product(x, weight), atol=1e-4, rtol=1e-5)


def test_what_is_not_finite_stays_so_and_in_its_row():
    x = torch.ones(4, 40)
    x[:3, 7] = torch.tensor([0x7FFFFFFF, -1, 0x7F800000], dtype=torch.int32).view(torch.float32)
    ours = product(x, torch.ones(1, 40).bfloat16(), 1)[:, 0]
    assert ours[:2].isnan().all() and ours[2:].tolist() == [torch.inf, 40]


def test_other_weights_are_multiplied_exactly():
    x, weight = torch.randn(3, 64), torch.randn(5, 64).half()
    assert torch.equal(product(x, weight, 1), product(x, weight))


def test_a_model_is_fused_near_exact_and_the_same_on_any_split(tmp_path):
    model = tiny.save_model(tmp_path, dtype=torch.bfloat16)
    whole = Chain(model, (0, 4), activations="bfloat16")
    split = Chain(model, (0, 1, 4), activations="bfloat16", threads=2)
    assert steps_of(*whole.stages, *split.stages) == {"FusedStep"}
    results = zip(whole.greedy(PROMPTS, 4), split.greedy(PROMPTS, 4, budget=5), strict=True)
    for prompt, ((tokens, logits), (_, again)) in zip(PROMPTS, results, strict=True):
        exact = tiny.oracle_logits(model, prompt + tokens[:-1])[-4:].numpy()
        assert np.array_equal(logits, again) and 1e-3 < np.abs(logits - exact).max() < 0.2
