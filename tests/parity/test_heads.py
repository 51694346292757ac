"""A head, or a device's way of running a range, is added from outside."""

import pytest

from cluster.model import stage
from cluster.model.steps.base import Compiler
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers
from tests.support.reranker import assert_reranks


@pytest.mark.parametrize(("fuse", "step"), [(True, "FusedStep"), (False, "EagerStep")])
def test_a_new_head_reads_the_last_hidden_state(tiny_model, monkeypatch, fuse, step):
    assert_reranks(tiny_model, (0, 2, 4), step, monkeypatch, fuse=fuse)


def test_a_new_compiler_chooses_the_steps(tiny_model, monkeypatch):
    rows = []

    class Counted:
        def __init__(self, eager):
            self._eager = eager

        def run(self, chunks, boundary, wanted):
            [chunk] = chunks
            rows.append(len(chunk.token_ids))
            return self._eager.run(chunks, boundary, wanted)

    class OwnCompiler(Compiler):
        def fuse(self, layers, inputs, boundary):
            self.steps[layers] = Counted(self.eager[layers])

    open_device = stage.open_device
    monkeypatch.setattr(stage, "open_device", lambda *args: (open_device(*args)[0], OwnCompiler))
    chain = Chain(tiny_model, (0, 2, 4))
    rows.clear()
    assert_as_transformers(tiny_model, PROMPTS[:1], chain.greedy(PROMPTS[:1], 3))
    assert rows == [1] * 6
