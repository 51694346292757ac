"""A CPU stage packs on all of its threads, and holds a layer's experts as one matrix."""

import threading

import pytest
import torch

from cluster.checkpoint.layouts import gguf
from cluster.kernels.cpu.quantized.matrix import QuantizedMatrix
from cluster.messages import Chunk, Sampling
from cluster.model.loading import cpu_packer
from tests.parity.gguf.samples import sample
from tests.support import tiny
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers, stage_of


@pytest.mark.parametrize(("family", "section_bytes"), [("qwen3_moe", 1), ("gpt_oss", 60_000)])
def test_ragged_experts_are_right_in_sections_of_any_size(
    tmp_path, monkeypatch, family, section_bytes
):
    monkeypatch.setattr(cpu_packer, "_SECTION_BYTES", section_bytes)
    width = "moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size"
    model = tiny.save_model(tmp_path, family, **{width: 20})
    assert_as_transformers(model, PROMPTS, Chain(model, (0, 4), threads=2).greedy(PROMPTS, 2))


@pytest.mark.parametrize("name", ["qwen2moe", "gpt-oss", "deepseek2-v3"])
def test_experts_that_are_read_together_are_as_those_read_apart(monkeypatch, name):
    def logits():
        stage = stage_of(sample(name), [(0, 2)], fuse=False)
        return stage.forward((0, 2), [Chunk(list(range(20)), 0, [0], Sampling())], {}).logits

    together, joined = [], gguf._Blocks.joined

    def noting(matrix, experts):
        found = joined(matrix, experts[:3])
        together.append(found and found.shape[0] // matrix.shape[-2])
        return found

    monkeypatch.setattr(gguf._Blocks, "joined", noting)
    found = logits()
    monkeypatch.setattr(gguf._Blocks, "joined", lambda *_: None)
    assert 3 in together and torch.equal(found, logits())


def test_no_matrix_is_made_for_each_expert(monkeypatch):
    made, make = [], QuantizedMatrix.__init__
    monkeypatch.setattr(QuantizedMatrix, "__init__", lambda *a: (made.append(a), make(*a))[1])
    held = stage_of(sample("qwen2moe"), [(0, 1)], warm=False).loaded_weights([(0, 1)])
    assert any(form.startswith("experts") for *_, form in held)
    assert 0 < len(made) <= sum(form.startswith(("experts", "packed")) for *_, form in held)


def test_progress_rises_to_its_total_and_can_cancel_the_load(tiny_model):
    seen = []
    stage_of(tiny_model, [(0, 4)], warm=False, threads=2, on_progress=lambda *a: seen.append(a[1:]))
    assert seen == sorted(seen) and 0 < seen[0][0] < seen[-1][0] == seen[-1][1]

    def cancel(*_):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        stage_of(tiny_model, [(0, 4)], warm=False, threads=2, on_progress=cancel)
    assert not any(thread.name.startswith("packing") for thread in threading.enumerate())
