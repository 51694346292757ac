"""Sampling on the device against sampling in NumPy."""

import itertools

import pytest
import torch

from cluster.messages import Sampling
from cluster.model.gpu_sampler import sample_batch
from cluster.model.sampler import sample
from tests.gpu import TORCH_DEVICE

VOCAB = 97
SETTINGS = [
    Sampling(temperature, top_p, top_k, seed, logprobs)
    for seed, (temperature, top_p, top_k, logprobs) in enumerate(
        itertools.product(
            [0.0, 1e-300, 0.7, 5.0], [1e-9, 0.6, 1.0], [0, 1, 7, 10**30], [None, 0, 3, 200]
        )
    )
]


def both(logits, settings):
    wanted = [(how, 5 + row) for row, how in enumerate(settings)]
    expected = [sample(row, *how) for row, how in zip(logits.float().numpy(), wanted, strict=True)]
    return sample_batch(logits.to(TORCH_DEVICE), wanted), expected


def random_logits(rows):
    return 3 * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0))


def test_every_setting_in_one_batch():
    logits = random_logits(len(SETTINGS))
    logits[:, 4] = -torch.inf
    for got, right in zip(*both(logits, SETTINGS), strict=True):
        assert got.token_id == right.token_id
        assert got.logprob == pytest.approx(right.logprob, abs=1e-5)
        assert [token for token, _ in got.top] == [token for token, _ in right.top]
        assert dict(got.top) == pytest.approx(dict(right.top), abs=1e-5)


@pytest.mark.parametrize("how", [Sampling(), Sampling(1.0), Sampling(1.0, 0.5), Sampling(2, 1, 3)])
def test_ties_in_16_bits_fall_as_on_a_cpu(how):
    logits = random_logits(100).round().bfloat16()
    got, expected = both(logits, [how] * len(logits))
    assert got == expected


@pytest.mark.parametrize("how", [Sampling(), Sampling(1.0, 0.9, 5, logprobs=2)])
def test_bad_logits_fail_only_their_own_row(how):
    logits = random_logits(5)
    logits[1, 50], logits[2, 7], logits[3] = torch.nan, torch.inf, -torch.inf
    got, expected = both(logits, [how] * 5)
    assert [bool(one.error) for one in got] == [False, True, True, True, False]
    assert [(one.token_id, one.error) for one in got] == [(s.token_id, s.error) for s in expected]
