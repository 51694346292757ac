"""Choosing a token, against Transformers' own filters."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from cluster.messages import LogitsEdits, Sampling
from cluster.model.sampler import sample

LOGITS = np.random.default_rng(0).standard_normal(12).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "min_p"),
    [(1.0, 1.0, 0, 0), (0.5, 0.8, 0, 0), (2.0, 1.0, 3, 0), (1.5, 0.6, 6, 0), (0.8, 0.95, 9, 0.3)],
)
@pytest.mark.parametrize("typical_p", [1.0, 0.9, 0.4])
def test_draws_follow_the_distribution(temperature, top_p, top_k, min_p, typical_p):
    scores = torch.tensor(LOGITS)[None]
    filters = (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 99),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
        *([TypicalLogitsWarper(typical_p)] if typical_p < 1 else []),
    )
    for step in filters:
        scores = step(None, scores)
    expected, how = scores.softmax(-1)[0].numpy(), Sampling(temperature, top_p, top_k, seed=5)
    how = how._replace(
        logits_edits=LogitsEdits(min_p=min_p) if min_p else None, typical_p=typical_p
    )
    counts = Counter(sample(LOGITS, how, position).token_id for position in range(4000))
    assert set(counts) == set(np.flatnonzero(expected))
    assert max(abs(counts[token] / 4000 - expected[token]) for token in counts) < 0.025


def test_a_mask_decides_the_token_but_not_its_logprob():
    only = LogitsEdits(mask=bytes([0b100]))  # Shorter than the vocabulary.
    chosen, free = (
        sample(LOGITS, Sampling(1.0, logprobs=12, logits_edits=s), 0) for s in (only, None)
    )
    assert (chosen.token_id, chosen.logprob, chosen.top) == (2, dict(free.top)[2], free.top)
    assert "no token" in sample(LOGITS, Sampling(logits_edits=LogitsEdits(mask=b"")), 0).error


def test_extreme_settings_are_greedy():
    for how in (Sampling(1e-300), Sampling(1.0, top_p=1e-12), Sampling(9.0, top_k=1)):
        assert {sample(LOGITS, how, i).token_id for i in range(50)} == {LOGITS.argmax()}


def test_logprobs_are_the_models_own_and_finite():
    logits = np.append(LOGITS, np.float32("-inf"))
    chosen = sample(logits, Sampling(0.3, logprobs=20), 0)
    expected = torch.tensor(logits).log_softmax(-1).clamp(min=-9999)
    assert [token for token, _ in chosen.top] == expected.argsort(descending=True).tolist()
    assert dict(chosen.top) == pytest.approx(dict(enumerate(expected.tolist())), abs=1e-6)
    assert chosen.logprob == dict(chosen.top)[chosen.token_id]


@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_broken_logits_are_an_error(bad):
    assert "infinite or NaN" in sample(np.append(LOGITS, np.float32(bad)), Sampling(), 0).error
