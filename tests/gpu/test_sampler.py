"""Sampling on the device against sampling in NumPy."""

import itertools
import random
from array import array

import pytest
import torch

from cluster.messages import LogitsEdits, Sampling
from cluster.model.backends.cuda_sampler import sample_batch, score_batch
from cluster.model.sampler import sample, score
from tests.gpu import TORCH_DEVICE

VOCAB = 97
SETTINGS = [
    Sampling(temperature, top_p, top_k, seed, logprobs, typical_p=(1.0, 0.9, 0.2)[seed % 3])
    for seed, (temperature, top_p, top_k, logprobs) in enumerate(
        itertools.product(
            [0.0, 1e-300, 0.7, 5.0], [1e-9, 0.6, 1.0], [0, 1, 7, 10**30], [None, 0, 3, 200]
        )
    )
]


def both(logits, settings):
    wanted = [(sampling, 5 + row) for row, sampling in enumerate(settings)]
    expected = [
        sample(row, *sampling) for row, sampling in zip(logits.float().numpy(), wanted, strict=True)
    ]
    return sample_batch(logits.to(TORCH_DEVICE), wanted), expected


def random_logits(rows):
    return 3 * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0))


def random_logits_edits(draw):
    def some(*values):
        ids = draw.sample(range(VOCAB), draw.choice([0, 1, 40]))
        return {token: draw.choice(values) for token in ids}

    mask = draw.choice([None, None, b"", draw.randbytes(5), draw.randbytes(16)])
    seen, penalty = array("i", some(0)).tobytes(), draw.choice([0.5, 1.0, 1.7])
    shifts, min_p = some(-2.0, 0.3, -torch.inf), draw.choice([0, 0.2, 1])
    return draw.choice(
        [None, *[LogitsEdits(some(-100, 1.5), seen, penalty, shifts, mask, min_p)] * 3]
    )


@pytest.mark.smoke
@pytest.mark.parametrize("with_edits", [False, True])
def test_every_setting_in_one_batch(with_edits):
    logits, draw = random_logits(len(SETTINGS)), random.Random(0)
    logits[:, 4] = -torch.inf
    settings = [sampling._replace(logits_edits=random_logits_edits(draw)) for sampling in SETTINGS]
    assert_alike(*both(logits, settings if with_edits else SETTINGS))


def test_given_tokens_are_scored_as_on_a_cpu():
    logits, wanted = random_logits(4), [(5, 0), (96, 3), (0, 200), (1, 1)]
    logits[3, 9] = torch.nan
    expected = [score(row, *what) for row, what in zip(logits.numpy(), wanted, strict=True)]
    assert_alike(score_batch(logits.to(TORCH_DEVICE), wanted), expected)


def assert_alike(samples, expected):
    for got, right in zip(samples, expected, strict=True):
        assert (got.token_id, got.error) == (right.token_id, right.error)
        assert got.logprob == pytest.approx(right.logprob, abs=1e-5)
        assert [token for token, _ in got.top] == [token for token, _ in right.top]
        assert dict(got.top) == pytest.approx(dict(right.top), abs=1e-5)


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(1.0), Sampling(1.0, 0.5), Sampling(2, 1, 3)]
)
def test_ties_in_16_bits_fall_as_on_a_cpu(sampling):
    logits = random_logits(100).round().bfloat16()
    got, expected = both(logits, [sampling] * len(logits))
    assert got == expected


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, 0.9, 5, logprobs=2)])
def test_bad_logits_fail_only_their_own_row(sampling):
    logits = random_logits(5)
    logits[1, 50], logits[2, 7], logits[3] = torch.nan, torch.inf, -torch.inf
    got, expected = both(logits, [sampling] * 5)
    assert [bool(one.error) for one in got] == [False, True, True, True, False]
    assert [(one.token_id, one.error) for one in got] == [(s.token_id, s.error) for s in expected]
