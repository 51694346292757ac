"""Real actors that share the LM head."""

import pytest

from serving import LLM
from serving.monitoring.trace import chrome_trace
from tests.integration.test_splits import PROMPTS, check
from tests.support import tiny
from tests.support.faults import Traffic, repartition

pytestmark = pytest.mark.usefixtures("shared_ray")
EDITED = {"temperature": 1.0, "seed": 5, "repetition_penalty": 1.5, "logit_bias": {7: 4.0}}


@pytest.fixture(scope="module")
def tied_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def shared_heads(llm):
    """Since the last call."""
    timeline = llm._local.pipeline.timeline
    names = [event["name"] for event in chrome_trace(list(timeline))["traceEvents"]]
    timeline.clear()
    return names.count("LM head")


@pytest.mark.parametrize("given", [{"stages": 2}, {"stages": 3, "link": "ray"}])
def test_a_crowd_gets_what_a_lone_stream_gets(tied_model, given):
    def answers(prompts):
        found = llm.generate(prompts, max_tokens=20, ignore_eos=True, logprobs=5, **EDITED)
        return [(one.token_ids, one.top_logprobs) for one in found]

    with LLM(tied_model, share_head="on", spares=0, prefix_cache_tokens=0, **given) as llm:
        assert check(llm, tied_model, PROMPTS)[0]["shares_lm_head"] and shared_heads(llm)
        alone = [answers([prompt])[0] for prompt in PROMPTS]
        assert not shared_heads(llm)
        assert answers(PROMPTS) == alone and shared_heads(llm)


def test_streams_outlive_either_end_and_moves(tied_model):
    with LLM(tied_model, stages=2, share_head="on") as llm:
        traffic = Traffic.through(llm)
        for victim in 0, 1:
            traffic.survives(victim)
        for layers in [4], [1, 3]:
            traffic.survives_move(lambda layers=layers: repartition(llm, layers=layers))
        shared_heads(llm)
        check(llm, tied_model, PROMPTS)
        assert shared_heads(llm)
