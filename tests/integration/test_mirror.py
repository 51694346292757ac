"""Real stages die, and a long context is not run again."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import ray

from benchmarks import unequal
from benchmarks.workloads import get, post
from cluster.runtime.ray_env import compat
from serving import LLM
from tests.support import hosts, tiny
from tests.support.faults import altered, repartition
from tests.support.live import assert_like_transformers, wait_until
from tests.support.needs import unavailable

PROMPT = random.Random(0).choices(range(256), k=300)
slow = pytest.mark.slow


def prompt_tokens_run(llm):
    """Since the last call, in steps of more than a decode."""
    timeline = llm._local.pipeline.timeline
    count = sum(trip.tokens for trip in timeline if trip.tokens > 1)
    timeline.clear()
    return count


def replayed_after(llm, model, kill):
    """A stream stalls at its fifth token until its context is mirrored, and `kill` is called."""

    def stalling(real, chunks):
        import pathlib
        import time

        while chunks[0].start == 305 and not pathlib.Path(model, "go on").exists():
            time.sleep(0.05)
        return real()

    def is_mirrored():
        mirror = llm.describe()["kv_mirror"]
        return (mirror["covered_tokens"], mirror["running_tokens"]) == (288, 306)

    with altered(llm, [0], stalling), ThreadPoolExecutor() as pool:
        stream = pool.submit(llm.generate, PROMPT, max_tokens=12, ignore_eos=True, logprobs=20)
        try:
            wait_until(is_mirrored)
            prompt_tokens_run(llm)
            kill()
            wait_until(lambda: llm.describe()["state"] == "recovering")
        finally:
            (model / "go on").touch()
        [answer] = stream.result()
    (model / "go on").unlink()
    tops = [list(top.values()) for top in answer.top_logprobs]
    assert_like_transformers(str(model), PROMPT, answer.token_ids, tops)
    return prompt_tokens_run(llm)


def kill_rank(llm, stage, rank=0):
    os.kill(llm.describe()["stages"][stage]["pids"][rank], signal.SIGKILL)


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize(
    ("family", "given"),
    [
        ("qwen3_5_text", {}),
        pytest.param("gemma2", {"link": "ray"}, marks=slow),
        pytest.param("deepseek_v4", {}, marks=slow),
        pytest.param("llama", {"tp": [1, 2]}, marks=slow),
    ],
)
def test_only_the_tail_is_replayed_and_the_prefix_is_still_cached(tmp_path, family, given):
    model = tiny.save_model(tmp_path, family, max_position_embeddings=512)
    with LLM(model, stages=2, spares=0, **given) as llm:
        assert replayed_after(llm, tmp_path, lambda: kill_rank(llm, 1, -1)) == 306 - 288
        repartition(llm, layers=[3, 1], tp=1)
        llm.generate(PROMPT, max_tokens=1)
        assert prompt_tokens_run(llm) == 300 - 288


@slow
@pytest.mark.usefixtures("shared_ray")
def test_a_lost_mirror_means_a_replay_and_is_then_rebuilt(tmp_path):
    def kill_both():
        os.kill(llm.describe()["kv_mirror"]["processes"][0]["pid"], signal.SIGKILL)
        kill_rank(llm, 1)

    model = tiny.save_model(tmp_path, max_position_embeddings=512)
    with LLM(model, stages=2, spares=0, prefix_cache_tokens=0) as llm:
        assert replayed_after(llm, tmp_path, kill_both) == 306
        assert replayed_after(llm, tmp_path, lambda: kill_rank(llm, 1)) == 306 - 288


@slow
@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize("link", ["auto", "ray"])
@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_frozen_mirror_is_given_up_whatever_the_timeout(tmp_path, moment, link):
    def freeze_at_second_read(receipt, mirror):
        import os
        import time

        def get(query):
            if next(is_second, True):
                os.kill(os.getpid(), signal.SIGSTOP)
                time.sleep(60)  # The signal may go to another thread, and stop this one later.
            return real(query)

        store, is_second = mirror._shards.accept(receipt).store, iter([False])
        real, store.get = store.get, get

    def strike():
        mirror, source, _ = llm._local.pipeline._supervisor.copies.find((1, 0))
        if moment == "before":
            os.kill(mirror.pid, signal.SIGSTOP)
        else:
            freeze = partial(freeze_at_second_read, source.key)
            ray.get(compat.call_in_actor(mirror.client.actor, freeze))
        kill_rank(llm, 1)

    model = tiny.save_model(tmp_path, max_position_embeddings=512)
    with LLM(model, stages=2, link=link, stage_timeout=3600) as llm:
        assert replayed_after(llm, tmp_path, strike) == 306
        print(llm.describe()["events"][-1]["detail"])


def greedy(port):
    body = {"prompt": "Once upon a time", "max_tokens": 16, "temperature": 0}
    return json.load(post(port, "/v1/completions", body))["choices"][0]["text"]


@slow
@pytest.mark.timeout(600)
def test_a_node_too_small_for_the_model_pages_it_until_the_other_returns():
    if reason := hosts.why_unavailable():
        unavailable(reason)
    flags = ["--max-model-len=256", "--spares=0", "--stage-timeout=3", "--rebalance=never"]
    memory = "--memory=800000000"  # Room for 220 MB of the model's 269.
    with hosts.two_hosts() as (head, worker):

        def state():
            return head.call(get, unequal.PORT, "/v1/pipeline")

        head.start_ray("--include-dashboard=false", memory)
        worker.start_ray(memory)
        with unequal.served(head, tiny.SMOLLM2, flags):
            expected = head.call(greedy, unequal.PORT)
            with worker.unplugged():
                wait_until(lambda: state()["degraded"] and state()["state"] == "ready", 120)
                assert "of weights from disk" in state()["detail"]
                assert head.call(greedy, unequal.PORT) == expected
                [pid] = state()["stages"][0]["pids"]
                assert "stagecoach/weights" in head.shell(f"cat /proc/{pid}/maps")
            wait_until(lambda: len(state()["stages"]) == 2 and not state()["detail"], 180)
            assert not state()["degraded"] and head.call(greedy, unequal.PORT) == expected
