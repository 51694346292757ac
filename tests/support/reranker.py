"""A head that the product lacks, to show that one can be added from outside."""

import pytest
import torch

from cluster.messages import Chunk, Sample, Sampling
from cluster.model.backends.base import Wanted, sampled_rows
from cluster.model.heads.base import Head
from cluster.model.heads.registry import HEADS
from tests.support import tiny
from tests.support.in_process import PROMPTS, Chain, steps_of


class RerankingHead(Head):
    """Its score is the first value of the last token's state. It runs no LM head."""

    def wanted(self, chunks):
        return Wanted(hidden=True)

    def answer(self, chunks, outputs):
        assert outputs.logits is None
        pooled = self.model.base.norm(torch.as_tensor(outputs.hidden)[sampled_rows(chunks)])
        return [Sample(0, score) for score in pooled[:, 0].tolist()]


def assert_reranks(model, cuts, step, monkeypatch, **options):
    monkeypatch.setitem(HEADS, "rerank", RerankingHead)
    chain, (long, short) = Chain(model, cuts, head="rerank", **options), (PROMPTS[1], PROMPTS[3])
    chain.allocate(2, chain.pools())
    assert steps_of(*chain.stages) == {step}
    found = chain.step([Chunk(long[:-1], 0, [0], None), Chunk(short, 0, [1], Sampling())])
    found += chain.step([Chunk(long[-1:], len(long) - 1, [0], Sampling())])
    with torch.inference_mode():
        states = [tiny.oracle(model).model(torch.tensor([ids]))[0] for ids in (short, long)]
    right = [state[0, -1, 0].item() for state in states]
    assert [sample.logprob for sample in found] == pytest.approx(right, abs=1e-3)
