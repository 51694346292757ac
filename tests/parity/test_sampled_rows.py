"""The last layer skips the rows from which no token is drawn."""

import numpy as np
import pytest
from transformers import AutoConfig

from cluster.messages import Chunk, Sampling
from cluster.model.steps import cpu
from tests.support import tiny
from tests.support.in_process import PROMPTS, stage_of, steps_of

REPEATABLE = "llama", "gemma2", "qwen3_moe", "deepseek_v3"
OTHERS = "glm_moe_dsa", "gemma4_text", "nemotron_h", "qwen3_next"


@pytest.mark.parametrize(
    "family", [*REPEATABLE, *(pytest.param(one, marks=pytest.mark.slow) for one in OTHERS)]
)
def test_no_bit_changes_then_or_in_the_next_step(tmp_path, monkeypatch, family):
    model, found = tiny.save_model(tmp_path, family), []
    layers = 0, AutoConfig.from_pretrained(model).num_hidden_layers
    stage = stage_of(model, [layers])
    assert steps_of(stage) == {"FusedStep"}
    first = [
        Chunk(PROMPTS[2], 0, [0, 1, 2], Sampling(), 0),
        Chunk(PROMPTS[1], 0, [3, 4], None, 1),
        Chunk(PROMPTS[0], 0, [5], Sampling(), 2),
    ]
    second = [
        one._replace(token_ids=PROMPTS[3], start=one.end, sampling=Sampling()) for one in first
    ]
    for fewest in 1, 1000:
        monkeypatch.setattr(cpu, "_FEWEST_SKIPPED", fewest)
        stage.allocate(6, 3)
        outputs = [stage.forward(layers, chunks, {}) for chunks in (first, second)]
        found.append(np.concatenate([logits for _, logits, _ in outputs]))
        assert family in OTHERS or ("hidden" in outputs[0][0]) == (fewest > 1)
    assert np.array_equal(*found) and np.isfinite(found[0]).all()
