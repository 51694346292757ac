"""What the planner and the server make of experts, state, legal cuts and multimodal configs."""

import json
from dataclasses import replace

import pytest

from cluster.config import load_settings
from cluster.errors import CapacityError, ConfigError, RequestError
from cluster.messages import AttentionShape
from cluster.model.hf.traced_model import TracedModel
from cluster.plan.description import LayerDescription, ModelDescription
from cluster.plan.nodes import GB, Node
from cluster.plan.planner import check_settings, plan_pipeline
from serving.api.openai.requests import ChatBody
from serving.core.chat.history import normalized
from serving.core.options import Defaults
from tests.support.tiny_configs import tiny_config

DENSE = LayerDescription(10**7, AttentionShape(8, 8, 64, 0.125))
SHARING = replace(DENSE, shares_kv=True, can_begin_range=False)
RECURRENT = LayerDescription(10**7, None, state_bytes=10**6)


def model_of(*layers):
    return ModelDescription(layers, 0, 0, 0, 2, 512, 100, 1024)


def plan(layers, machines=2, **settings):
    nodes = [Node(f"n{i}", f"10.0.0.{i}", cores=1, memory_bytes=8 * GB) for i in range(machines)]
    return plan_pipeline(model_of(*layers), nodes, load_settings("m", **settings))


def load(layers, **settings):
    return plan(layers, 1, stages=1, **settings).stages[0].load


@pytest.mark.parametrize(("machines", "stages"), [(2, 2), (5, None)])
def test_the_planner_cuts_only_where_it_may(machines, stages):
    ranges = plan([DENSE] * 2 + [SHARING] * 6, machines, stages=stages).ranges
    assert [(part.start, part.end) for part in ranges] == [(0, 1), (1, 8)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": (4, 4)}, "cut before layer 4"),
        ({"stages": 2, "chunks": 2}, "cut before layer 4"),
        ({"stages": 4}, "into 4 stages"),
    ],
)
def test_an_illegal_split_is_refused_with_the_legal_cuts(settings, message):
    with pytest.raises(ConfigError, match=f"{message}.*before layers: 1, 2$"):
        check_settings(model_of(*[DENSE] * 3, *[SHARING] * 5), load_settings("m", **settings))


def test_shared_kv_is_counted_once():
    assert load([DENSE, SHARING]).kv_bytes_per_token == load([DENSE]).kv_bytes_per_token


def test_state_is_counted_for_each_request_that_may_run():
    held = load([RECURRENT], max_num_seqs=10)
    assert (held.weight_bytes, held.kv_bytes_per_token) == (2 * 10**7 + 10 * 10**6, 0)
    with pytest.raises(CapacityError, match=r"recurrent state.*--max-num-seqs"):
        load([replace(RECURRENT, state_bytes=GB)], max_num_seqs=10)


def test_all_experts_take_memory_and_the_chosen_ones_take_time():
    sparse = load([replace(DENSE, expert_parameters=9 * 10**6, chosen_share=1 / 64)])
    assert sparse.weight_bytes == load([DENSE]).weight_bytes
    assert sparse.compute_s < load([DENSE]).compute_s / 2


def test_a_wider_boundary_costs_both_ends_of_its_link():
    narrow, wide = (plan([DENSE, replace(DENSE, extra_inputs=n)], stages=2) for n in (0, 9000))
    assert all(
        a.load.link_s < b.load.link_s for a, b in zip(narrow.stages, wide.stages, strict=True)
    )


def test_the_description_follows_the_config(tmp_path):
    def layers_of(family):
        tiny_config(family).save_pretrained(tmp_path)
        return TracedModel(tmp_path).describe("auto").layers

    gemma, (recurrent, attending, *_) = layers_of("gemma4_text"), layers_of("qwen3_next")
    assert [layer.extra_inputs for layer in gemma] == [0, 32, 24, 16, 8]
    assert [layer.shares_kv for layer in gemma] == [False] * 3 + [True] * 2
    assert recurrent.state_bytes and not (recurrent.attention or attending.state_bytes)
    assert (attending.expert_parameters, attending.chosen_share) == (8 * 3 * 48 * 40, 2 / 8)


@pytest.mark.parametrize(("outer", "right"), [(None, {5, 9}), ([1, 106], {1, 106, 9})])
def test_eos_ids_of_a_multimodal_config(tmp_path, outer, right):
    config = {"eos_token_id": outer, "text_config": {"eos_token_id": 5}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Defaults.read(tmp_path, tokenizer_eos=9).eos_ids == right


def test_an_image_in_a_request_is_refused():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(RequestError, match=r"only text .* 'image_url'"):
        normalized(ChatBody(messages=[{"role": "user", "content": [image]}]).chat().messages, None)
