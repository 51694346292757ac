"""The LM head on the first stage gives the bits that it gives on the last."""

import pytest

from cluster.checkpoint.source import ModelSource
from cluster.messages import Chunk, LogitsEdits, Sampling
from cluster.model.hf.families import proven_types
from cluster.model.hf.traced_model import TracedModel
from cluster.model.stage import Stage
from tests.support import tiny
from tests.support.in_process import PROMPTS
from tests.support.sweep import model_types
from tests.support.tiny_configs import tiny_config

SAMPLINGS = [
    Sampling(logprobs=tiny.VOCAB),
    Sampling(1.0, seed=3, logprobs=tiny.VOCAB),
    Sampling(logprobs=0, logits_edits=LogitsEdits(mask=b"\x10")),
]


def assert_same_on_both_ends(source, model, **options):
    ranges = (0, model.cuts[0]), (model.cuts[0], len(model.layers))
    first = Stage(source, ranges[:1], shares_head=True, **options)
    last = Stage(source, ranges[1:], **options)

    def run(last_step):
        prompts = [Chunk(PROMPTS[3][i:], 0, [i], None, i) for i in range(3)]
        decodes = [Chunk([9], c.end, c.blocks, SAMPLINGS[c.slot], c.slot) for c in prompts]
        for stage in first, last:
            stage.allocate(3, 3)
        assert last.step(ranges[1], prompts, first.step(ranges[0], prompts, {})) == []
        return decodes, last_step(ranges[1], decodes, first.step(ranges[0], decodes, {}))

    (_, expected), (decodes, head_input) = run(last.step), run(last.step_to_head)
    assert first.step_head(decodes, head_input) == expected
    assert len(expected[0].top) == tiny.VOCAB and expected[2].token_id == 4
    return first, head_input


@pytest.mark.parametrize(
    ("family", "options", "is_fused"),
    [
        ("llama", {}, True),
        ("llama", {"fuse": False}, False),
        ("llama", {"quantize": "int8", "activations": "int8"}, True),
        ("granite", {}, True),  # It divides its logits,
        ("gemma2", {}, False),  # and this caps them.
        ("gpt2", {}, False),
        ("lfm2", {}, False),
    ],
)
def test_samples_and_logprobs_are_equal(tmp_path, family, options, is_fused):
    source = ModelSource.find(tiny.save_model(tmp_path, family, tie_word_embeddings=True))
    model = TracedModel(source.folder()).describe("auto")
    assert model.can_share_head
    first, head_input = assert_same_on_both_ends(source, model, **options)
    assert head_input.is_fused == is_fused
    without = Stage(source, [(0, model.cuts[0])], warm=False, **options)
    assert 0 < first.weight_bytes - without.weight_bytes <= 8 * model.hidden_size  # The final norm.


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(proven_types() & set(model_types())))
def test_every_type_that_can_share_it(tmp_path, model_type):
    source = ModelSource.find(tiny.save_config(tmp_path, tiny_config(model_type)))
    model = TracedModel(source.folder()).describe("auto")
    if not (model.can_share_head and model.cuts):
        pytest.skip("its head is not tied, or it has no cut")
    assert_same_on_both_ends(source, model)


def test_a_head_of_its_own_is_not_shared(tmp_path):
    source = ModelSource.find(tiny.save_model(tmp_path, tie_word_embeddings=False))
    assert not TracedModel(source.folder()).describe("auto").can_share_head
