"""Torch's arithmetic, taped on one token and run as row work, against torch itself."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from cluster.kernels.cpu.layers.fused import Batch, Program
from cluster.kernels.cpu.layers.graph import HIDDEN
from cluster.messages import BatchLayout, Chunk
from cluster.model.fusion.cpu.base import NO_ROPE
from cluster.model.fusion.cpu.tape import Tape
from cluster.model.fusion.trial import Unfit

WEIGHT = torch.tensor([0.5, -2.0, 3.0])


def doubled_in_part(x):
    x = x.clone()
    x[..., 1:] *= 2
    return x


# Each takes [tokens, rows, columns], and gives the same axes.
STEPS = [
    *(torch.sigmoid, torch.tanh, torch.cos, torch.sin, torch.abs, torch.neg, doubled_in_part),
    *(functional.silu, functional.relu, functional.gelu),
    lambda x: functional.gelu(x, approximate="tanh"),
    lambda x: functional.pad(x, (0, 3), value=0.5),
    lambda x: functional.layer_norm(torch.cat([x, 3 - x], -1), [2 * x.shape[-1]], eps=0.1),
    lambda x: x.transpose(1, 2),
    lambda x: x[..., ::2],
    lambda x: x[:, -1:] - x,
    lambda x: x.softmax(1) + x.softmax(-1),
    lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(),
    lambda x: x.sum(1)[:, None] / 8 + x.std(-1, keepdim=True, unbiased=False),
    lambda x: (x @ x.transpose(1, 2))[..., :5] / x.shape[-1],
    lambda x: torch.stack((-x, x), -1).flatten(-2)[..., :50],
    lambda x: torch.where(x > 0, x, x.clamp(max=0).expm1()),
    lambda x: x.masked_fill(x < -1, -1).clamp(-0.5, 2) + x.sign() * x.abs().clamp_min(0.1) * 0,
    lambda x: (x[:, :1] * (1 + WEIGHT)[:, None]).repeat_interleave(2, dim=1),
    lambda x: x[:, :4, :20].repeat(1, 1, 2),
    lambda x: 1 / (2 + torch.min(x, WEIGHT[0]) ** 2),
]


def run(graph, x, threads):
    chunks = [Chunk([0] * len(x), 0, [0], None, 0)]
    layout = BatchLayout.of(chunks)
    batch = Batch(chunks, layout, layout, layout.positions, [NO_ROPE])
    return Program(graph).run({HIDDEN: x.numpy()}, batch, threads).reshape(len(x), -1)


@pytest.mark.parametrize("seed", range(4))
def test_any_chain_of_steps_gives_what_torch_does_and_the_same_in_any_batch(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    for first in STEPS:
        shape = draw.choice([1, 3, 4, 17]), draw.choice([1, 2, 16, 37])
        x = 2 * torch.randn(7, *shape, generator=generator)
        with Tape([WEIGHT]) as tape:
            taped, expected = tape.given(HIDDEN, 1, *shape), x
            for step in first, *draw.choices(STEPS, k=3):
                taped = step(taped)
                with torch._C.DisableTorchFunction():
                    expected = step(expected)
        graph = tape.graph(taped)
        np.testing.assert_allclose(found := run(graph, x, 2), expected.flatten(1), 1e-4, 1e-4)
        assert np.array_equal(found[3:4], run(graph, x[3:4], 1))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.sort().values,
        lambda x: x.bfloat16(),
        lambda x: x[..., [1, 0]],
        lambda x: x * torch.arange(3),
        lambda x: x * bool(torch.ones(1).any()),
        lambda x: x * x.item(),
        lambda x: WEIGHT.add_(x[0]),
    ],
)
def test_what_cannot_be_taped_is_refused(step):
    with pytest.raises(Unfit), Tape([WEIGHT]) as tape:
        step(tape.given(HIDDEN, 1, 3))
