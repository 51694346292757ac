"""Real actors on every kind of split, against Transformers."""

import functools
import random

import pytest
import ray
import torch
from transformers import AutoModelForCausalLM

import serving
from cluster import ConfigError, GenerationError, PipelineError, PipelineSchedule, RequestError
from cluster.checkpoint.source import ModelSource
from cluster.engine.speculation import ngram
from cluster.engine.speculation.drafter import DraftToken
from cluster.engine.speculation.policy import AcceptanceRates
from cluster.messages import Sampling
from cluster.model.loading.sharding import write_shards
from cluster.model.sampler import sample
from cluster.plan.splits.split import LayerRange
from cluster.runtime.executor import ray_executor
from cluster.runtime.ray_env import compat
from cluster.runtime.worker.actor import StageWorker
from serving.cli import main
from tests.parity.quantized.models import rounded_twin
from tests.support import tiny
from tests.support.faults import REQUESTS, Traffic, altered, repartition
from tests.support.live import assert_like_transformers, is_running, wait_until
from tests.support.mtp import save_with_mtp

pytestmark = pytest.mark.usefixtures("shared_ray")

LLM = functools.partial(serving.LLM, spares=0)
DRAW = random.Random(0)
PROMPTS = [[DRAW.randrange(256) for _ in range(length)] for length in (1, 70, 29, 5, 41, 12)]
SHORT = [request | {"max_tokens": request["max_tokens"] // 4} for request in REQUESTS]
TEXTS = ["The capital of France is", "def fibonacci(n):\n" + "    # Say it again.\n" * 12]


def check(llm, model, prompts):
    answers = llm.generate(prompts, max_tokens=10, ignore_eos=True, logprobs=20)
    assert len(answers) == len(prompts)
    for answer in answers:
        tops = [list(top.values()) for top in answer.top_logprobs]
        assert_like_transformers(model, answer.prompt_token_ids, answer.token_ids, tops)
    return llm.describe()["stages"]


def check_sampling(llm):
    """A seed must draw what it draws from Transformers' logits, and so the same on every split."""
    [answer] = llm.generate(TEXTS[0], temperature=1.0, seed=3, max_tokens=12, ignore_eos=True)
    prompt, tokens = answer.prompt_token_ids, answer.token_ids
    logits = tiny.oracle_logits(tiny.SMOLLM2, prompt + tokens[:-1])[-12:].numpy()
    draws = [sample(row, Sampling(1.0, seed=3), at) for at, row in enumerate(logits, len(prompt))]
    assert tokens == [draw.token_id for draw in draws] != logits.argmax(axis=1).tolist()


def ranges(stages):
    return [(stage["stage"], stage["start_layer"], stage["end_layer"]) for stage in stages]


def command(*arguments):
    with pytest.raises(SystemExit) as exited:
        main(list(map(str, arguments)))
    assert exited.value.code == 0


@pytest.mark.slow
def test_smollm2_on_three_stages_then_on_four_then_on_two_of_three_ranks():
    """Two stages are tested over HTTP, on the installed package."""
    with LLM(tiny.SMOLLM2, layers=[9, 1, 20]) as llm:
        for count, following in ((3, {"stages": 4}), (4, {"stages": 2, "tp": 3})):
            stages = check(llm, tiny.SMOLLM2, TEXTS)
            check_sampling(llm)
            assert len({pid for stage in stages for pid in stage["pids"]}) == len(stages) == count
            repartition(llm, **following)
        stages = check(llm, tiny.SMOLLM2, TEXTS[:1])
    assert [len(set(stage["pids"])) for stage in stages] == [3, 3]
    wait_until(lambda: not any(is_running(pid) for stage in stages for pid in stage["pids"]))


def test_smollm2_on_one_stage_by_schedule_and_the_python_interface():
    with LLM(tiny.SMOLLM2, schedule=PipelineSchedule({"127.0.0.1": (0, 30)}, 30)) as llm:
        [stage] = check(llm, tiny.SMOLLM2, TEXTS)
        assert stage["threads"] == ray.cluster_resources()["CPU"]
        check_sampling(llm)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        [alone], both = llm.chat(question), llm.chat([question, question])
        assert "Paris" in alone.text and alone.finish_reason == "stop" and both == [alone] * 2
        assert llm.generate([]) == []
        for bad in ({"prompts": ""}, {"prompts": None}, {"prompts": "a", "max_token": 1}):
            with pytest.raises(RequestError):
                llm.generate(**bad)
    with pytest.raises(PipelineError, match="closed"):
        llm.generate("a")


def test_shards_of_two_stages_by_two_ranks_in_a_v_over_gloo(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("serving.cli.stop_on_signals", lambda: None)
    shards, whole = tmp_path / "shards", tmp_path / "whole"
    command("shard", tiny_model, shards, "--stages", 2, "--tp", 2, "--placement", "v")
    with LLM(shards, link="collective", max_num_batched_tokens=8) as llm:
        stages = check(llm, tiny_model, PROMPTS)
        assert "rank 1 of stage 0" in Traffic.through(llm, SHORT).survives(1)
    assert ranges(stages) == [(0, 0, 1), (1, 1, 2), (1, 2, 3), (0, 3, 4)]
    assert [stage["link"] for stage in stages] == [None, "gloo", "direct", "gloo"]
    assert [len(stage["pids"]) for stage in stages] == [2] * 4

    command("consolidate", shards, whole)
    before, after = (
        AutoModelForCausalLM.from_pretrained(m).state_dict() for m in (tiny_model, whole)
    )
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)


def assert_a_crashing_request_fails_alone(llm, traffic):
    """An error in one rank leaves the others in the middle of a sum, so the stage is lost."""

    def fragile(real, chunks):
        return (
            1 / 0
            if any(chunk.token_ids[0] == 299 and not chunk.start for chunk in chunks)
            else real()
        )

    failure = pytest.raises(GenerationError, match=r"crashed on this request 4 times: .* stage 1")
    with altered(llm, [2], fragile), traffic.expecting("recovered"), failure:
        llm.generate([299, 1, 2])
    wait_until(lambda: llm.describe()["state"] == "ready")
    assert llm.describe()["recoveries"] == 4


@pytest.mark.slow
def test_stages_of_different_degrees_interleaved_with_offsets(tmp_path):
    model = tiny.save_model(tmp_path, num_hidden_layers=7)
    with LLM(model, tp=[1, 2], offsets=[[1, 0], [0, 2]], max_num_batched_tokens=8) as llm:
        stages = check(llm, model, PROMPTS)
        traffic = Traffic.through(llm, SHORT)
        # KV goes from one rank to two, and from two to one.
        split = traffic.survives_move(lambda: repartition(llm, layers=[3, 4]))
        assert split == [(0, 0, 3), (1, 3, 7)]
        assert_a_crashing_request_fails_alone(llm, traffic)
    assert ranges(stages) == [(0, 0, 2), (1, 2, 3), (0, 3, 4), (1, 4, 7)]
    assert [len(stage["pids"]) for stage in stages] == [1, 2, 1, 2]


@pytest.mark.slow
def test_int4_on_two_stages(tmp_path):
    model = tiny.save_model(tmp_path / "model", tie_word_embeddings=True)
    with LLM(model, stages=2, quantize="int4") as llm:
        check(llm, rounded_twin(model, "int4"), PROMPTS[2:4])


@pytest.mark.slow
def test_int4_from_shards_of_one_rank_and_two_through_a_move_and_a_loss(tmp_path):
    """The two ranks divide their inputs in the middle of a group."""
    model, shards = tiny.save_model(tmp_path / "model"), tmp_path / "shards"
    layers = [LayerRange(0, 0, 1), LayerRange(1, 1, 4)]
    write_shards(ModelSource.find(model), shards, layers, [1, 2])
    with LLM(shards, quantize="int4") as llm:
        stages = check(llm, rounded_twin(model, "int4"), PROMPTS[2:4])
        traffic = Traffic.through(llm, SHORT[:2])
        traffic.survives_move(lambda: repartition(llm, layers=[3, 1]))
        traffic.survives(0)
    assert [len(stage["pids"]) for stage in stages] == [1, 2]


@pytest.mark.slow
def test_a_multimodal_checkpoint_with_recurrent_state_under_preemption(tmp_path):
    model = tiny.save_model(tmp_path, "qwen3_5")
    with LLM(model, stages=2, max_num_batched_tokens=8, kv_cache_tokens=96) as llm:
        check(llm, model, [PROMPTS[2], PROMPTS[1][:30], PROMPTS[4][:28], *PROMPTS])
        assert llm.describe()["preemptions"] > 0
        traffic = Traffic.through(llm, SHORT[:2])
        traffic.survives_move(lambda: repartition(llm, layers=[1, 3]))
        traffic.survives(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "draft"),
    [("deepseek_v4", "ngram"), ("deepseek_v32", "mtp"), ("qwen3_5_text", "mtp")],
)
def test_each_kind_of_cache_with_a_draft_through_a_move_and_a_kill(
    tmp_path, monkeypatch, family, draft
):
    def check_with_wrong_draft_tokens():
        """Each leaves rows in the caches that must be overwritten."""
        before = llm.describe()["draft"]
        check(llm, model, PROMPTS)
        for prompt in PROMPTS[1:3]:  # Alone, so that the stages have time for draft tokens.
            check(llm, model, [prompt])
        after = llm.describe()["draft"]
        drafted, accepted = (after[n] - before[n] for n in ("drafted_tokens", "accepted_tokens"))
        assert drafted > accepted

    # A random model repeats little, and its draft tokens would soon be judged not worth sending.
    match = ngram._after_longest_match
    monkeypatch.setattr(ngram, "_after_longest_match", lambda text: match(text) or DraftToken(7, 1))
    monkeypatch.setattr(AcceptanceRates, "of", lambda *_: 0.9)
    model = (save_with_mtp if draft == "mtp" else tiny.save_model)(tmp_path, family)
    with LLM(model, stages=2, draft=draft, max_num_batched_tokens=16) as llm:
        check_with_wrong_draft_tokens()
        traffic = Traffic.through(llm, SHORT[:2])
        traffic.survives_move(lambda: repartition(llm, layers=[1, 3]))
        check_with_wrong_draft_tokens()
        traffic.survives(1)
        check_with_wrong_draft_tokens()
        assert llm.describe()["prefix_cache_hits"] > 0


@pytest.mark.slow
def test_a_context_too_long_for_the_machine_is_lowered(tmp_path):
    model = tiny.save_model(
        tmp_path, max_position_embeddings=1 << 24, head_dim=1024, num_hidden_layers=8
    )
    with LLM(model, stages=1, spares=0, kv_dtype="bfloat16") as llm:
        state = llm.describe()
        assert llm.generate([1, 2], max_tokens=2, ignore_eos=True)[0].token_ids
    [event] = state["events"]
    assert f"lowered to {state['max_model_len']:,}" in event["detail"]
    assert state["max_model_len"] <= state["kv_cache_tokens"] < 1 << 24


@pytest.mark.slow
def test_a_cpu_stage_beside_a_gpu_stage_in_the_interpreter(tiny_model, monkeypatch):
    pytest.importorskip("triton")

    class Interpreted(StageWorker):
        def on_open_session(self, call):
            own = call.spec.stage_spec._replace(device="interpreter" if call.spec.stage else "cpu")
            call.spec = call.spec._replace(stage_spec=own)
            super().on_open_session(call)

    interpreting = {"runtime_env": {"env_vars": {"TRITON_INTERPRET": "1"}}}
    monkeypatch.setattr(ray_executor, "StageWorker", Interpreted)
    monkeypatch.setattr(ray_executor, "without_api_key", lambda: interpreting)
    given = {"dtype": "float32", "kv_cache_tokens": 128, "max_num_seqs": 2}
    with LLM(tiny_model, stages=2, chunks=2, link="collective", **given) as llm:
        stages = check(llm, tiny_model, PROMPTS[2:4])
        # The GPU's KV waits on the host, and some of it goes to the CPU.
        traffic = Traffic.through(llm, SHORT[:2])
        traffic.survives_move(lambda: repartition(llm, layers=[2, 2]))
    assert [stage["link"] for stage in stages] == [None, "gloo", "gloo", "gloo"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"stages": 5}, "cannot split 4 layers over 5 stages"),
        ({"layers": [2, 3]}, "add up to 5, but the model has 4"),
        ({"tp": 3}, "These degrees would: 1, 2, 4"),
        ({"max_model_len": 513}, "the model's is 512"),
    ],
)
def test_what_is_impossible_is_refused_before_any_actor_starts(tiny_model, given, words):
    actors = len(compat.actor_table())
    with pytest.raises(ConfigError, match=words):
        LLM(tiny_model, **given)
    assert len(compat.actor_table()) == actors
