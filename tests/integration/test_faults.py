"""Three real stages, with faults put into their steps, their processes and their moves."""

import os
import pickle
import re
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray

from cluster import ConfigError, GenerationError, PipelineError
from cluster.runtime.control import migration, stuck_steps
from cluster.runtime.executor.chain import Chain
from cluster.runtime.ray_env import compat
from cluster.runtime.transport import tcp
from cluster.runtime.transport.connection import Endpoint
from serving import LLM
from tests.support import tiny
from tests.support.faults import Traffic, actors_of, altered, repartition
from tests.support.live import is_running, wait_until

PROMPTS = [[index + 1] * 20 for index in range(8)]
NEVER_FITS = 299
LAYERS = [2, 1, 1]
KEY = "a-secret-key"
LINK_SETTINGS = {"socket": "auto", "ray": "ray", "gloo": "collective"}
OPTIONS = {"max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(tiny_model, shared_ray, tmp_path_factory):
    model = shutil.copytree(tiny_model, tmp_path_factory.mktemp("faults") / "model")
    given = {"max_num_batched_tokens": 32, "stage_timeout": 5, "spares": 0, "api_key": KEY}
    with LLM(model, layers=LAYERS, **given) as running:
        yield running


@pytest.fixture
def link():
    return "socket"


def links(llm):
    return [stage["link"] for stage in llm.describe()["stages"][1:]]


def living_actors():
    return {actor["Pid"] for actor in compat.actor_table() if actor["State"] != "DEAD"}


@pytest.fixture(autouse=True)
def from_the_same_start(llm, link):
    """Every test begins on `LAYERS` and its `link`, and leaves only the stages and a mirror."""
    wait_until(lambda: llm.describe()["state"] == "ready")
    pipeline = llm._local.pipeline
    supervisor = pipeline._supervisor
    supervisor.settings = supervisor.settings.updated(link=LINK_SETTINGS[link])
    if links(llm) != [link, link]:  # Links change only with a new chain.
        repartition(llm, layers=[1, 2, 1])
    repartition(llm, layers=LAYERS)
    assert links(llm) == [link, link]
    pipeline.scheduler._budget = pipeline.chain.token_budget  # A failed step cuts it for a while.
    yield

    def in_use():
        state = llm.describe()
        mirrors = {mirror["pid"] for mirror in state["kv_mirror"]["processes"]}
        return len(mirrors) == 1 and mirrors.union(*(stage["pids"] for stage in state["stages"]))

    wait_until(lambda: living_actors() == in_use())


@pytest.fixture(scope="module")
def expected(tiny_model):
    return [tiny.oracle_greedy(tiny_model, prompt, 6) for prompt in PROMPTS]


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
    firsts, seconds, _ = zip(*(trip.spans for trip in timeline), strict=True)
    overlapping = [b for b in seconds if any(a[0] < b[1] and b[0] < a[1] for a in firsts)]
    assert len(overlapping) > len(seconds) / 2


def test_nan_logits_fail_only_their_own_request(llm, expected):
    def spoiled(real, chunks):
        outputs = real()
        for row, chunk in enumerate(chunk for chunk in chunks if chunk.sampling):
            outputs.logits[row] *= float("nan") if chunk.token_ids[0] == 255 else 1
        return outputs

    with altered(llm, [2], spoiled), ThreadPoolExecutor() as pool:
        others = pool.submit(llm.generate, PROMPTS, **OPTIONS)
        with pytest.raises(GenerationError, match="infinite or NaN"):
            llm.generate([255] * 3, **OPTIONS)
        assert tokens(others.result()) == expected


def test_a_step_of_15_seconds_is_slow_and_not_dead(llm, expected):
    def slow(real, chunks):
        import time

        time.sleep(15 if chunks[0].start == 22 else 0)
        return real()

    events = llm.describe()["events"]
    with altered(llm, [0], slow):
        assert tokens(llm.generate(PROMPTS[0], **OPTIONS)) == expected[:1]
    assert llm.describe()["events"] == events


@pytest.mark.slow
def test_a_step_that_never_returns_is_noticed(llm, expected, monkeypatch):
    def deadlocked(real, chunks):
        import threading

        threading.Event().wait()

    monkeypatch.setattr(stuck_steps, "_LEAST_S", 0)
    with altered(llm, [1], deadlocked):
        assert tokens(llm.generate(PROMPTS[0], **OPTIONS)) == expected[:1]
    lost, _ = llm.describe()["events"][-2:]
    assert re.search("stage 1 .* has made no progress", lost["detail"])


@pytest.mark.parametrize("stage", [0, 2])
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


@pytest.fixture(scope="module")
def traffic(llm):
    return Traffic.through(llm)


def test_streams_outlive_a_connection_that_breaks_while_every_worker_answers(llm, traffic):
    pids, connection = traffic.pids(), llm._local.pipeline.chain._channel._first
    with traffic.expecting("recovered") as new_events:
        connection._stream._socket.shutdown(socket.SHUT_RDWR)
    assert new_events[0]["detail"].endswith("failed: its link to the engine is cut")
    assert traffic.pids() == pids


@pytest.mark.slow
def test_batches_go_by_ray_where_no_connection_can_be_made(llm, traffic):
    def give_wrong_keys(_):
        tcp.Endpoint = lambda key, *address: Endpoint(b"?", *address)

    def on_each_worker(action):
        ray.get([compat.call_in_actor(actor, action) for actor in actors_of(llm, range(3))])

    on_each_worker(give_wrong_keys)
    traffic.survives_move(lambda: repartition(llm, layers=[1, 1, 2]))
    assert links(llm) == ["ray", "ray"]
    on_each_worker(lambda _: setattr(tcp, "Endpoint", Endpoint))
    assert traffic.survives(2).endswith("is lost: its process died")
    assert links(llm) == ["socket", "socket"]


@pytest.mark.parametrize("link", ["socket", "ray"])
def test_a_grammars_mask_reaches_only_the_stage_that_samples(llm):
    def without_edits(real, chunks):
        assert not any(chunk.sampling and chunk.sampling.logits_edits for chunk in chunks)
        return real()

    options = {"temperature": 1.0, "seed": 2**64 - 1, "n": 3, "repetition_penalty": 1.5}
    with altered(llm, [0, 1], without_edits):
        answers = llm.generate(PROMPTS[:2], regex="[a-f]{9}", **options)
    assert all(re.fullmatch("[a-f]{9}", answer.text) for answer in answers)
    assert len({answer.text for answer in answers}) == 6


def test_no_worker_holds_the_api_key(llm):
    def secrets(_):
        import gc

        return [repr(held) for held in gc.get_objects() if type(held).__name__ == "SecretStr"]

    actors = actors_of(llm, range(3))
    assert ray.get([compat.call_in_actor(actor, secrets) for actor in actors]) == [[]] * 3
    assert KEY.encode() not in pickle.dumps([rank.spec for rank in llm._local.pipeline.chain.ranks])


def test_a_fault_is_taken_out_again_when_its_test_fails(llm, expected):
    with pytest.raises(GenerationError), altered(llm, [1], lambda *_: 1 / 0):
        llm.generate([1], **OPTIONS)
    assert tokens(llm.generate(PROMPTS, **OPTIONS)) == expected


@pytest.mark.parametrize(
    ("stage", "number", "link"),
    [
        (0, signal.SIGKILL, "socket"),
        pytest.param(1, signal.SIGSTOP, "socket", marks=pytest.mark.slow),
        pytest.param(2, signal.SIGKILL, "socket", marks=pytest.mark.slow),
        (0, signal.SIGSTOP, "gloo"),
        (1, signal.SIGKILL, "gloo"),
        pytest.param(2, signal.SIGSTOP, "gloo", marks=pytest.mark.slow),
    ],
)
def test_streams_outlive_a_killed_or_frozen_stage(llm, traffic, stage, number, link):
    victim = traffic.pids()[stage]
    said = traffic.survives(stage, number)
    cause = "its process died" if number == signal.SIGKILL else "it has not answered for 5 s"
    assert said.startswith(f"stage {stage} (layers") and said.endswith(f"is lost: {cause}")
    wait_until(lambda: not is_running(victim))


@pytest.mark.slow
@pytest.mark.parametrize("link", ["gloo"])
def test_a_second_death_during_recovery(llm, traffic):
    first, second, third = traffic.pids()
    with traffic.expecting("recovered") as new_events:
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: "loading" in llm.describe()["detail"])
        os.kill(third, signal.SIGKILL)
    assert [event["kind"] for event in new_events] == ["lost", "waiting", "recovered"]
    assert "stage 2" in new_events[1]["detail"] and traffic.pids()[1] == second


@pytest.mark.parametrize("link", ["gloo", "socket"])
def test_layers_move_with_their_kv_and_no_process_changes(llm, traffic):
    pids = traffic.pids()
    split = traffic.survives_move(lambda: repartition(llm, layers=[1, 1, 2]))
    assert split == [(0, 0, 1), (1, 1, 2), (2, 2, 4)] and traffic.pids() == pids
    with pytest.raises(ConfigError, match="add up to 3, but the model has 4"):
        repartition(llm, layers=[1, 1, 1])


def test_a_move_with_no_room_pauses_and_reloads(llm, traffic, monkeypatch):
    monkeypatch.setattr(migration, "fits_beside", lambda *_: False)
    with traffic.expecting("moved") as new_events:
        repartition(llm, layers=[1, 1, 2])
    assert re.search("pausing to reload, with [1-9][0-9]* blocks of KV$", new_events[-1]["detail"])
    assert [stage["end_layer"] for stage in llm.describe()["stages"]] == [1, 2, 4]


@pytest.mark.parametrize("room", [True, False])
def test_a_failed_move_leaves_the_old_split_serving(llm, traffic, monkeypatch, room):
    monkeypatch.setattr(migration, "fits_beside", lambda *_: room)
    weights, before = Path(llm.describe()["model"], "model.safetensors"), llm.describe()["stages"]
    with traffic.expecting("move_failed" if room else "recovered") as new_events:
        hidden = weights.rename(weights.with_suffix(".hidden"))
        try:
            with pytest.raises(PipelineError, match="did not start: no node has model"):
                repartition(llm, layers=[1, 2, 1])
        finally:
            hidden.rename(weights)
    assert [event["kind"] for event in new_events][:3] == ["moving", "move_failed", "lost"][
        : 3 - room
    ]
    for old, new in zip(before, llm.describe()["stages"], strict=True):
        assert (old["pids"], old["end_layer"]) == (new["pids"], new["end_layer"])


def test_a_stage_dies_just_as_its_kv_is_to_be_handed_over(llm, traffic, monkeypatch):
    victim, import_kv = traffic.pids()[1], Chain.import_kv

    async def too_late(*args):
        monkeypatch.undo()
        os.kill(victim, signal.SIGKILL)
        await import_kv(*args)

    monkeypatch.setattr(Chain, "import_kv", too_late)
    failure = pytest.raises(PipelineError, match=r"stage 1 .* its process died")
    with traffic.expecting("recovered") as new_events, failure:
        repartition(llm, layers=[3, 1])
    assert [event["kind"] for event in new_events] == ["moving", "move_failed", "lost", "recovered"]
    assert traffic.survives_move(lambda: repartition(llm, layers=[3, 1])) == [(0, 0, 3), (1, 3, 4)]


@pytest.mark.parametrize("link", ["gloo"])
def test_nothing_spins_after_a_recovery_and_a_move(llm, traffic):
    with traffic.expecting("recovered"):
        llm._local.pipeline.chain._channel._last._stream._socket.shutdown(socket.SHUT_RDWR)
    traffic.survives_move(lambda: repartition(llm, layers=[1, 1, 2]))
    processes = [psutil.Process(), *map(psutil.Process, traffic.pids())]
    time.sleep(2)  # The old chain's memory is being freed.
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(3)
    assert all(sum(p.cpu_times()[:2]) - b < 0.5 for p, b in zip(processes, before, strict=True))
