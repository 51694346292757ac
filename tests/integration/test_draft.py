"""A real draft beside two real stages, and the drafts that are refused."""

import asyncio
import os
import signal

import pytest
import ray
import torch
from safetensors.torch import load_file, save_file

from cluster import ConfigError, ModelError
from cluster.config import load_settings
from cluster.engine.request import Request
from cluster.messages import Sampling
from cluster.plan.choosing.planner import plan_pipeline
from cluster.plan.nodes import GB, Node
from cluster.runtime.model_info import inspect_model
from cluster.runtime.ray_env import compat
from serving import LLM
from serving.monitoring.metrics import _Collector
from serving.monitoring.traffic import Traffic as Counts
from tests.support import tiny
from tests.support.faults import REQUESTS, Traffic, actors_of, altered, repartition
from tests.support.inline import inline_pipeline, post
from tests.support.live import is_running, wait_until

DRAFT_CONTEXT = 96
ONE_STREAM = REQUESTS[1:2]


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """The target with its weights shaken, so that it is often right, and with less context."""
    folder = tmp_path_factory.mktemp("draft")
    sizes = {"max_position_embeddings": DRAFT_CONTEXT, "tie_word_embeddings": True}
    tiny.save_model(folder, dtype=torch.bfloat16, **sizes)
    weights = load_file(path := folder / "model.safetensors")
    save_file({k: v + 0.004 * torch.randn_like(v) for k, v in weights.items()}, path)
    return str(folder)


@pytest.fixture(scope="module")
def llm(tiny_model, draft, shared_ray):
    with LLM(tiny_model, stages=2, draft=draft, spares=0) as running:
        yield running


def unhurried(llm, ranks=(0, 1)):
    """A tiny draft is no faster than its tiny target, and so would rightly be left unused."""

    def forward(real, chunks):
        import time

        time.sleep(0.03)
        return real()

    return altered(llm, ranks, forward)


def counts(llm):
    return llm.describe()["draft"]


def assert_guesses_are_accepted(llm):
    def more():
        llm.generate([5, 6, 7], max_tokens=24, ignore_eos=True)
        return counts(llm)["accepted_tokens"] > before

    before = counts(llm)["accepted_tokens"]
    with unhurried(llm, [1]):
        wait_until(more)


def test_output_is_that_of_a_pipeline_without_a_draft(llm, tiny_model):
    (plain := inline_pipeline(tiny_model)).reset()
    generator, common = plain.generator(), {"max_tokens": 30, "ignore_eos": True, "seed": 3}
    drawn = {"prompt": [9] * 40, "temperature": 1}  # Its first block comes from the prefix cache.
    text = post(generator, **common, **drawn)[1]["choices"][0]["text"]
    requests = [
        {"prompt": [9] * 20, "temperature": 0, "logprobs": 2},
        drawn | {"logprobs": 0},
        drawn | {"stop": [next(c for c in text[10:] if c.isascii())]},
        {"prompt": [8] * 80, "temperature": 0},  # It outgrows the draft's context.
        {"prompt": [7] * 5, "temperature": 0.7, "top_p": 0.9, "n": 2},
        {"prompt": [6] * 5, "temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 1},
    ]

    def all_alike_with_guesses_of_every_fate():
        for request in requests:
            options = common | request
            choices = post(generator, **options, return_token_ids=True)[1]["choices"]
            answers = llm.generate(options.pop("prompt"), **options)
            for answer, choice in zip(answers, choices, strict=True):
                assert (answer.token_ids, answer.text) == (choice["token_ids"], choice["text"])
                assert answer.logprobs == (choice["logprobs"] or {}).get("token_logprobs")
        now = counts(llm)
        return now["drafted_tokens"] > now["accepted_tokens"] > 0 and now["cancelled_batches"]

    with unhurried(llm):
        wait_until(all_alike_with_guesses_of_every_fate)
    state, pipeline = llm.describe(), llm._local.pipeline
    assert state["prefix_cache_hits"] > 0
    metrics = {m.name: m.samples for m in _Collector([state], Counts()).collect()}
    for name, key in (("tokens", "drafted_tokens"), ("tokens_accepted", "accepted_tokens")):
        assert metrics[f"stagecoach:draft_{name}"][0].value == state["draft"][key]
    assert max(trip.requests for trip in pipeline.timeline) <= 2  # A guess is no request.


def test_a_grammar_and_a_scored_prompt_come_out_as_without_a_draft(llm, tiny_model):
    (plain := inline_pipeline(tiny_model)).reset()
    prompt, pattern, options = [4, 5, 6, 7], "[a-f]{12}", {"max_tokens": 20, "temperature": 0}
    bound, scored = (
        post(plain.generator(), prompt=prompt, **options, **more)[1]["choices"][0]
        for more in ({"guided_regex": pattern}, {"echo": True, "logprobs": 0})
    )
    with unhurried(llm):
        assert llm.generate(prompt, regex=pattern, **options)[0].text == bound["text"]
        [answer] = llm.generate(prompt, prompt_logprobs=0, logprobs=0, **options)
    assert answer.prompt_logprobs + answer.logprobs == scored["logprobs"]["token_logprobs"][1:]


def test_a_stage_skips_a_cancelled_batch(llm, tmp_path):
    pipeline, request, ran = llm._local.pipeline, Request([1, 2], 3, Sampling()), tmp_path / "ran"
    [last] = actors_of(llm, [1])

    def held(real, chunks):
        import time

        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return real()

    def cancelled(worker):
        return [
            batch
            for _, session in worker._sessions.items()
            for batch in session.step_loop.cancelled
        ]

    async def send_and_abort():
        pipeline.submit(request, pytest.fail)
        while not request.sent:
            await asyncio.sleep(0)
        pipeline.abort(request)
        return max(pipeline.scheduler._in_flight)

    with altered(llm, [1], lambda real, _: ran.touch() or real()), altered(llm, [0], held):
        batch = llm._local.run(send_and_abort())
        wait_until(lambda: batch in ray.get(compat.call_in_actor(last, cancelled)))
        (tmp_path / "go").touch()
        wait_until(lambda: pipeline.timeline and pipeline.timeline[-1].batch_id == batch)
    assert not ran.exists()


def test_streams_go_on_through_a_frozen_draft_and_then_a_killed_one_is_replaced(llm):
    traffic, pid = Traffic.through(llm, ONE_STREAM), counts(llm)["pid"]
    with traffic.expecting("draft_replaced") as new_events:
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: not counts(llm)["is_ready"])
        steps = llm.describe()["steps"]
        wait_until(lambda: llm.describe()["steps"] > steps + 12)
        os.kill(pid, signal.SIGKILL)
    assert [event["kind"] for event in new_events] == ["draft_lost", "draft_replaced"]
    assert counts(llm)["pid"] != pid and not is_running(pid)
    assert_guesses_are_accepted(llm)


@pytest.mark.slow
def test_guessing_goes_on_after_a_killed_stage_and_a_move(llm):
    traffic, pid = Traffic.through(llm, ONE_STREAM), counts(llm)["pid"]
    with traffic.expecting("recovered"):
        os.kill(traffic.pids()[0], signal.SIGKILL)
    with traffic.expecting("moved"):
        repartition(llm, layers=[1, 3])
    assert counts(llm)["pid"] == pid
    assert_guesses_are_accepted(llm)


@pytest.mark.slow
def test_ngram_guesses_over_ranks_and_a_collective_link(tiny_model, shared_ray):
    prompt, options = [3, 4, 5] * 8, {"max_tokens": 120, "ignore_eos": True}
    with LLM(tiny_model, tp=[2, 1], link="collective", draft="ngram", spares=0) as llm:
        assert llm.generate(prompt, **options)[0].token_ids == tiny.oracle_greedy(
            tiny_model, prompt, 120
        )
        [answer] = llm.generate(prompt, logit_bias={7: 100}, **options)
        assert answer.token_ids == [7] * 120
        assert counts(llm)["drafted_tokens"] > counts(llm)["accepted_tokens"] > 0


@pytest.mark.slow
def test_guesses_change_nothing_in_a_pool_so_small_that_requests_are_preempted(
    tiny_model, shared_ray
):
    prompts = [[3, 4, 5] * 8, [6, 7] * 10]
    with LLM(tiny_model, stages=2, draft="ngram", kv_cache_tokens=128, spares=0) as llm:
        answers = llm.generate(prompts, max_tokens=90, ignore_eos=True)
        assert llm.describe()["preemptions"] > 0 and counts(llm)["accepted_tokens"] > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.token_ids == tiny.oracle_greedy(tiny_model, prompt, 90)


def test_the_planner_counts_the_draft(tiny_model, draft):
    def held(**given):
        settings = load_settings(tiny_model, layers=[2, 2], **given)
        model = inspect_model(settings)
        plan = plan_pipeline(model.description, [Node("a", "a", 2, 8 * GB)], settings)
        return model, [stage.load.weight_bytes for stage in plan.stages]

    (_, [first, second]), (model, drafted) = held(), held(draft=draft)
    assert drafted == [first + model.draft.memory_bytes, second]
    assert model.draft.context == DRAFT_CONTEXT


def test_a_draft_that_cannot_work_is_refused(tiny_model, tmp_path):
    def refused(error, why, model, draft):
        with pytest.raises(error, match=why):
            inspect_model(load_settings(model, draft=str(draft)))

    refused(
        ModelError, "not 'ngram', 'mtp' or a usable model: there is no", tiny_model, tmp_path / "no"
    )
    recurrent = tiny.save_model(tmp_path / "recurrent", "lfm2")
    refused(ConfigError, "cannot read the MTP layers of 'llama'", tiny_model, "mtp")
    refused(ConfigError, "recurrent state", tiny_model, recurrent)
    tiny.save_model(other := tmp_path / "other")
    (tokenizer := tiny.byte_tokenizer()).add_tokens(["<odd>"])
    tokenizer.save_pretrained(other)
    refused(ConfigError, "only one of them has '<odd>' as token 258", tiny_model, other)
    (other / "model.safetensors").unlink()
    refused(ModelError, "no safetensors weights", tiny_model, other)


def test_a_yaml_file_finds_a_draft_beside_it(tmp_path):
    (tmp_path / "small").mkdir()
    (path := tmp_path / "config.yaml").write_text("model: large\ndraft: small\n")
    assert load_settings(path).model.draft == str(tmp_path / "small")
