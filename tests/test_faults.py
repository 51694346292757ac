"""Two real stages, with faults put into their steps. The last test ends the pipeline."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

from cluster import GenerationError, PipelineError
from serving import LLM
from tests import tiny
from tests.live import is_running, wait_until

PROMPTS = [[index + 1] * 20 for index in range(8)]
NEVER_FITS = 299
OPTIONS = {"max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(tiny_model, shared_ray):
    with LLM(tiny_model, stages=2, max_num_batched_tokens=32, stage_timeout=10) as running:
        yield running


@pytest.fixture(scope="module")
def expected(tiny_model):
    return [tiny.oracle_greedy(tiny_model, prompt, 6) for prompt in PROMPTS]


@contextlib.contextmanager
def altered(llm, stages, forward):
    """In the actors, `forward(real, chunks)` stands in for each stage's own."""

    def install(worker):
        stage = worker._relay.stage
        real = stage.forward
        stage.forward = lambda *args: forward(lambda: real(*args), args[1])

    actors = [llm._local.pipeline.chain.members[stage].actor for stage in stages]
    ray.get([actor.__ray_call__.remote(install) for actor in actors])
    yield
    ray.get([a.__ray_call__.remote(lambda w: delattr(w._relay.stage, "forward")) for a in actors])
    wait_until(lambda: llm.describe()["kv_used_tokens"] == 0)


def tokens(answers):
    return [answer.token_ids for answer in answers]


@pytest.mark.parametrize("prompts", [PROMPTS, [[5] * 300]], ids=["eight", "one long"])
def test_the_stages_work_at_the_same_time(llm, prompts):
    def unhurried(real, chunks):
        import time

        time.sleep(0.1)
        return real()

    timeline = llm._local.pipeline.timeline
    timeline.clear()
    with altered(llm, [0, 1], unhurried):
        llm.generate(prompts, max_tokens=6 if len(prompts) > 1 else 1, ignore_eos=True)
    firsts, seconds = zip(*timeline, strict=True)
    overlapping = [b for b in seconds if any(a[0] < b[1] and b[0] < a[1] for a in firsts)]
    assert len(overlapping) > len(seconds) / 2


def test_nan_logits_fail_only_their_own_request(llm, expected):
    def spoiled(real, chunks):
        logits = real()["logits"]
        for row, chunk in enumerate(chunk for chunk in chunks if chunk.sampling):
            logits[row] *= float("nan") if chunk.token_ids[0] == 255 else 1
        return {"logits": logits}

    with altered(llm, [1], spoiled), ThreadPoolExecutor() as pool:
        others = pool.submit(llm.generate, PROMPTS, **OPTIONS)
        with pytest.raises(GenerationError, match="infinite or NaN"):
            llm.generate([255] * 3, **OPTIONS)
        assert tokens(others.result()) == expected


def test_a_step_of_15_seconds_is_slow_and_not_dead(llm, expected):
    def slow(real, chunks):
        import time

        time.sleep(15 if chunks[0].start == 22 else 0)
        return real()

    with altered(llm, [0], slow):
        assert tokens(llm.generate(PROMPTS[0], **OPTIONS)) == expected[:1]


@pytest.mark.parametrize("stage", [0, 1])
def test_a_step_that_runs_out_of_memory_is_retried_in_smaller_batches(llm, expected, stage):
    def cramped(real, chunks):
        ids = [token for chunk in chunks for token in chunk.token_ids]
        if len(ids) > 5 or ids[0] == NEVER_FITS:
            raise MemoryError("no room")
        return real()

    with altered(llm, [stage], cramped):
        assert tokens(llm.generate(PROMPTS, **OPTIONS)) == expected
        with pytest.raises(GenerationError, match=f"stage {stage} .* MemoryError: no room"):
            llm.generate([NEVER_FITS], **OPTIONS)


def test_a_frozen_stage_ends_open_requests_and_leaves_no_actor(llm):
    pids = [stage["pids"][0] for stage in llm.describe()["stages"]]
    os.kill(pids[1], signal.SIGSTOP)
    with pytest.raises(
        PipelineError, match=r"stage 1 \(layers .*\) on node .* not answered for 10 s"
    ):
        llm.generate(PROMPTS, **OPTIONS)
    assert llm.describe()["state"] == "failed"
    wait_until(lambda: not any(map(is_running, pids)))
