"""Commands, jobs and `serve deploy` on two idle hosts."""

import functools
import json
import shutil
import time

import pytest
import yaml

from cluster.checkpoint.source import ModelSource
from cluster.model.loading.sharding import write_shards
from cluster.plan.splits.split import ranges_from_counts
from tests.cluster.conftest import ROOT
from tests.cluster.jobs import (
    PROMPT,
    ask,
    assert_all_is_freed,
    assert_serves,
    homes,
    log_with,
    open_streams,
    ray_api,
    stagecoach,
    stop_job,
    submit,
)
from tests.support import tiny
from tests.support.faults import Traffic
from tests.support.hosts import DISK, HEAD, RAY_ADDRESS, WORKER
from tests.support.live import wait_until
from tests.support.raw_http import assert_an_offer_of_http2_is_passed_over

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("idle")]

# On the worker's path. While the marker file exists, a stage there fails its first step.
FAULT = f"""
import os, sys

def patch(event, args):
    stage = getattr(sys.modules.get("cluster.model.stage"), "Stage", None)
    if event == "open" and stage and hasattr(stage, "step"):
        stage.step = lambda *_: 1 / 0

if os.path.exists("{DISK}/fail"):
    sys.addaudithook(patch)
"""


@pytest.fixture(scope="module")
def shards(machines, tiny_model, tmp_path_factory):
    """A folder of which the worker has only the first stage, and the head only the second."""
    whole = tmp_path_factory.mktemp("shards") / "shards"
    write_shards(ModelSource.find(tiny_model), whole, ranges_from_counts([3, 1], 4), [1, 1])
    for host, absent in zip(machines, ("rank_0", "rank_1"), strict=True):
        ignore = shutil.ignore_patterns(absent)
        shutil.copytree(whole, host.disk / "shards", ignore=ignore, dirs_exist_ok=True)
    return f"{DISK}/shards"


@pytest.fixture
def model_on_both(machines, tiny_model):
    for host in machines:
        shutil.copytree(tiny_model, host.disk / "model", dirs_exist_ok=True)


def test_too_many_stages_waits_and_then_says_needed_against_free(head):
    flags = "--prompt=a", "--stages=3", "--node-wait=2", f"--address={RAY_ADDRESS}"
    lines = stagecoach(head, "generate", "model", *flags, code=1).stderr.splitlines()
    assert lines[-2].startswith("waiting up to 2 s for nodes")
    assert lines[-1] == (
        "stagecoach: error: not enough CPUs or GPUs: 3 needed (one a stage), "
        f"2 free ({HEAD}: 1 CPU, {WORKER}: 1 CPU)"
    )


def test_a_failed_warm_up_names_the_stage_the_node_and_the_cause(head, worker, request):
    (worker.disk / "site" / "sitecustomize.py").write_text(FAULT)
    (worker.disk / "fail").touch()
    request.addfinalizer((worker.disk / "fail").unlink)
    submit(head, "doomed", "serve", "model", "--nodes=rack=far", "--spares=0")
    log = log_with(head, "doomed", "stagecoach: error")
    cause = "did not start: ZeroDivisionError: division by zero"
    assert f"stagecoach: error: stage 0 (layers 0-3) on node {WORKER} {cause}" in log
    assert "Serving" not in log and "Traceback" not in log
    assert_all_is_freed(head, worker)


def test_a_job_generates_from_shards_of_which_each_node_has_its_own(
    head, worker, shards, tiny_model
):
    flags = "--prompt=hello", "--max-tokens=9", "--ignore-eos", "--json"
    submit(head, "shards", "generate", shards, *flags)
    lines = log_with(head, "shards", '"stages"').splitlines()
    answer = json.loads(next(line for line in lines if line.startswith("{")))
    assert answer["token_ids"] == tiny.oracle_greedy(tiny_model, answer["prompt_token_ids"], 9)
    assert [(s["address"], s["end_layer"]) for s in answer["stages"]] == [(WORKER, 3), (HEAD, 4)]
    assert_all_is_freed(head, worker)


def test_streams_wait_for_the_only_node_with_a_shard_and_outlast_a_stopped_job(
    head, worker, shards, request
):
    # The hosts' disks end with them, so a failure would leave no log.
    request.addfinalizer(lambda: print(ray_api(head, "jobs/pinned/logs")["logs"]))
    submit(head, "pinned", "serve", shards, "--stage-timeout=6", "--recovery-wait=200")
    log_with(head, "pinned", "Serving")
    traffic = Traffic.over(functools.partial(ask, head))
    survivor = traffic.pids()[1]
    with traffic.expecting("recovered"):
        worker.lose_power()
        wait_until(lambda: "no node has rank_0" in ask(head, "/health").text, every_s=0.5)
        worker.start_ray("--labels=rack=far")
    assert homes(head) == [HEAD, WORKER] and traffic.pids()[1] == survivor
    with open_streams(head, worker):
        stop_job(head, "pinned")
        assert ray_api(head, "jobs/pinned")["status"] == "STOPPED"
        assert ask(head, "/health").json()["state"] == "stopping"
    assert_all_is_freed(head, worker)


def test_a_job_answers_a_batch_file(head, worker, tiny_model):
    body = {"prompt": PROMPT, "max_tokens": 9, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    line = {"custom_id": "a", "url": "/v1/completions", "body": body}
    (head.disk / "project" / "in.jsonl").write_text(json.dumps(line))
    submit(head, "batch", "batch", "model", "-iin.jsonl", f"-o{DISK}/out.jsonl", "--stages=2")
    wait_until(lambda: ray_api(head, "jobs/batch")["end_time"], 300)
    assert ray_api(head, "jobs/batch")["status"] == "SUCCEEDED", ray_api(head, "jobs/batch/logs")
    [choice] = json.loads((head.disk / "out.jsonl").read_text())["response"]["body"]["choices"]
    assert choice["token_ids"] == tiny.oracle_greedy(tiny_model, PROMPT, 9)
    assert_all_is_freed(head, worker)


@pytest.mark.usefixtures("model_on_both")
def test_serve_deploy_runs_two_replicas_behind_one_endpoint(head, worker, tiny_model):
    config = yaml.safe_load((ROOT / "configs/ray/serve.yaml").read_text())
    config["applications"][0]["args"] = {"model": f"{DISK}/model", "replicas": 2, "spares": 0}
    (head.disk / "serve.yaml").write_text(yaml.safe_dump(config))
    head.run("serve", "deploy", "--address=http://127.0.0.1:8265", "serve.yaml")

    def running():
        application = ray_api(head, "serve/applications/")["applications"]["stagecoach"]
        assert application["status"] != "DEPLOY_FAILED", application
        time.sleep(1)
        return application["status"] == "RUNNING"

    wait_until(running, 300)
    seen = set()

    def both_answer():
        assert_serves(head, "", tiny_model)
        state = ask(head, "/v1/pipeline").json()
        seen.add((state["replica"], *(stage["address"] for stage in state["stages"])))
        return len(seen) == 2

    wait_until(both_answer)
    assert {address for _, address in seen} == {HEAD, WORKER}
    drained = json.loads(stagecoach(head, "drain", WORKER, "--undo", "--json").stdout)
    assert [state["replica"] for state in (drained, *drained["other_replicas"])] == [0, 1]

    [victim], [survivor] = worker.processes("StageWorker"), head.processes("StageWorker")
    victim.kill()
    for _ in range(8):
        assert_serves(head, "", tiny_model)
    wait_until(lambda: ask(head, "/v1/pipeline").json()["recoveries"], 200)
    assert head.processes("StageWorker") == [survivor]

    (head.disk / "serve.yaml").write_text(yaml.safe_dump(config | {"applications": []}))
    with open_streams(head, worker):
        head.run("serve", "deploy", "--address=http://127.0.0.1:8265", "serve.yaml")
        wait_until(lambda: not running())
        time.sleep(3)
    assert_all_is_freed(head, worker)
    head.run("serve", "shutdown", "--address=http://127.0.0.1:8265", "--yes")


@pytest.mark.usefixtures("model_on_both")
def test_doctor_reports_nodes_and_links_and_names_what_is_wrong(head, worker, request):
    flags = f"--address={RAY_ADDRESS}", "--json", "--timeout=60"
    report = json.loads(stagecoach(head, "doctor", f"{DISK}/model", *flags).stdout)
    assert [(n["address"], n["interface"], n["model"]) for n in report["nodes"]] == [
        (HEAD, "wire", "ok"),
        (WORKER, "wire", "ok"),
    ]
    [link] = report["links"]
    assert link["latency_s"] > 0 and link["bytes_per_s"] > 0 and report["problems"] == []

    (old := worker.disk / "site" / "torch-2.0.1.dist-info").mkdir()
    request.addfinalizer(lambda: shutil.rmtree(old))
    (old / "METADATA").write_text("Name: torch\nVersion: 2.0.1\n")
    port = report["nodes"][1]["ports"]["Ray object manager"]
    shutil.rmtree(worker.disk / "model")
    with head.routing_rules(f"to {WORKER} ipproto tcp dport {port} prohibit"):
        said = stagecoach(head, "doctor", f"{DISK}/model", flags[0], flags[2], code=1).stdout
    assert f"2.0.1 on {WORKER}" in said
    assert f"{HEAD} cannot reach port {port} (Ray object manager) of {WORKER}" in said
    assert "from a peer" in " ".join(said.split()) and "there is no model" not in said


@pytest.mark.usefixtures("model_on_both")
@pytest.mark.parametrize("kind", ["folder", "shards", "hub"])
def test_a_worker_without_the_model_copies_it_from_the_head(head, worker, tiny_model, kind):
    """Neither host can reach the Hub, but the head has the model in its cache."""
    shutil.rmtree(worker.disk / "model")
    model = f"{DISK}/model"
    if kind == "shards":
        model = f"{DISK}/all-shards"
        stagecoach(head, "shard", f"{DISK}/model", model, "--layers=3,1")
    elif kind == "hub":
        model, cached = "someone/tiny", head.disk / "hub" / "models--someone--tiny"
        shutil.copytree(tiny_model, cached / "snapshots" / ("a" * 40))
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text("a" * 40)
    flags = "--prompt=a", "--stages=2", "--max-tokens=9", "--json", f"--address={RAY_ADDRESS}"
    answer = json.loads(stagecoach(head, "generate", model, *flags).stdout)
    assert answer["token_ids"] == tiny.oracle_greedy(tiny_model, answer["prompt_token_ids"], 9)
    assert {stage["address"] for stage in answer["stages"]} == {HEAD, WORKER}


@pytest.mark.usefixtures("model_on_both")
def test_serve_replaces_its_only_replica_once_that_has_given_up(head, worker, tiny_model):
    config = yaml.safe_load((ROOT / "configs/ray/serve.yaml").read_text())
    patience = {"stage_timeout": 6, "recovery_wait": 1, "node_wait": 200, "spares": 0}
    config["applications"][0]["args"] = {"model": f"{DISK}/model", "nodes": "rack=far"} | patience
    (head.disk / "serve.yaml").write_text(yaml.safe_dump(config))
    head.run("serve", "deploy", "--address=http://127.0.0.1:8265", "serve.yaml")

    def replicas(state):
        application = ray_api(head, "serve/applications/")["applications"]["stagecoach"]
        listed = application["deployments"].get("Pipeline", {}).get("replicas", [])
        return {replica["replica_id"] for replica in listed if replica["state"] == state}

    try:
        first = wait_until(lambda: replicas("RUNNING"), 300, every_s=1)
        head.call(assert_an_offer_of_http2_is_passed_over, "http://127.0.0.1:8000")
        wait_until(lambda: ask(head, "/v1/pipeline").json()["idle_nodes"])
        assert f"Idle nodes: {HEAD} (1 CPU)" in stagecoach(head, "status").stdout
        worker.lose_power()
        wait_until(lambda: replicas("STARTING"), 200, every_s=1)
        worker.start_ray("--labels=rack=far")
        assert wait_until(lambda: replicas("RUNNING"), 300, every_s=1) != first
        assert_serves(head, "", tiny_model)
    finally:
        head.run("serve", "shutdown", "--address=http://127.0.0.1:8265", "--yes")
