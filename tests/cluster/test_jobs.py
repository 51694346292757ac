"""Two Ray nodes on separate hosts, used through Ray's own commands. The tests go in order."""

import contextlib
import functools
import json
import shutil
import signal
import time
from pathlib import Path

import pytest
import yaml

from cluster.checkpoint.source import ModelSource
from cluster.model.loading.sharding import write_shards
from cluster.plan.split import ranges_from_counts
from tests.integration.test_batch import request
from tests.support import hosts, tiny
from tests.support.faults import Traffic
from tests.support.hosts import DISK, HEAD, RAY_ADDRESS, WORKER
from tests.support.jobs import (
    PROMPT,
    ask,
    assert_all_is_freed,
    assert_serves,
    living,
    log_with,
    open_streams,
    ray_api,
    stagecoach,
    submit,
)
from tests.support.live import wait_until

pytestmark = pytest.mark.skipif(bool(reason := hosts.why_unavailable()), reason=str(reason))

ROOT = Path(__file__).parents[2]
RAY_WORKER_PORTS = range(10002, 20000)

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
NEIGHBOUR = """
from ray import serve
app = serve.deployment(ray_actor_options={"num_cpus": 0})(lambda: "still here").bind()
"""


@pytest.fixture(scope="module")
def machines(tiny_model):
    with hosts.two_hosts() as (head, worker):
        for package in ("cluster", "serving"):
            shutil.copytree(ROOT / package, head.disk / "project" / package)
        shutil.copytree(tiny_model, head.disk / "project" / "model")
        (worker.disk / "site").mkdir()
        worker.environment["PYTHONPATH"] = f"{DISK}/site"
        head.start_ray()
        yield head, worker


@pytest.fixture
def head(machines):
    return machines[0]


@pytest.fixture
def worker(machines):
    return machines[1]


def test_a_job_waits_for_a_late_worker_and_serves_across_hosts(head, worker, tiny_model):
    flags = "--stages=2", "--link=collective", "--node-wait=200", "--spares=0"
    hurry = "--stage-timeout=6", "--recovery-wait=3", "--rebalance-after=1"
    submit(head, "first", "serve", "model", *flags, *hurry)
    log_with(head, "first", "for nodes: not enough CPUs or GPUs: 2 needed")
    assert ask(head, "/health").status_code == 503
    time.sleep(10)
    worker.start_ray("--labels=rack=far")
    log_with(head, "first", "Serving model at http://127.0.0.1:8000/v1")

    assert_serves(head, "", tiny_model)
    stages = ask(head, "/v1/pipeline").json()["stages"]
    assert {stage["address"] for stage in stages} == {HEAD, WORKER}
    assert len({stage["node_id"] for stage in stages}) == 2
    assert [stage["interface"] for stage in stages] == ["wire", "wire"]
    assert all(stage["predicted_step_ms"] > 0 for stage in stages)
    assert len(head.processes("StageWorker")) == len(worker.processes("StageWorker")) == 1
    status = stagecoach(head, "status").stdout
    assert "model: ready" in status and WORKER in status


@pytest.mark.slow
def test_a_running_serve_refuses_another_port_or_a_taken_route(head):
    for flag, words in [
        ("--port=8001", "listens on 127.0.0.1 port 8000"),
        ("--stages=1", "route /"),
    ]:
        failed = stagecoach(head, "serve", "model", f"--address={RAY_ADDRESS}", flag, code=1)
        assert words in failed.stderr.splitlines()[-1] and "Traceback" not in failed.stderr
    assert ask(head, "/health").status_code == 200


@pytest.fixture(scope="module")
def traffic(machines):
    return Traffic.over(functools.partial(ask, machines[0]))


def homes(head):
    state = ask(head, "/v1/pipeline").json()
    return state["state"] == "ready" and sorted(stage["address"] for stage in state["stages"])


def assert_both_nodes_are_used_again(head, traffic):
    wait_until(lambda: homes(head) == [HEAD, WORKER], 200, every_s=0.5)
    assert "asked for fits again" in traffic.describe()["events"][-2]["detail"]


@pytest.mark.parametrize("busy", [True, False])
def test_a_cut_link_is_rebuilt_while_both_nodes_answer(head, worker, traffic, busy):
    both = head.connections("ray::StageWork") & {
        c[::-1] for c in worker.connections("ray::StageWork")
    }
    cuts = [
        f"to {WORKER} ipproto tcp sport {ours} dport {theirs} blackhole"
        for ours, theirs in both
        if ours not in RAY_WORKER_PORTS and theirs not in RAY_WORKER_PORTS
    ]
    assert cuts
    pids, recoveries = traffic.pids(), traffic.describe()["recoveries"]
    with traffic.expecting("recovered") if busy else contextlib.nullcontext():
        head.shell(" && ".join(f"ip rule add {cut}" for cut in cuts))
        wait_until(lambda: traffic.describe()["recoveries"] > recoveries)
    head.shell(" && ".join(f"ip rule del {cut}" for cut in cuts))
    assert " failed: " in traffic.describe()["events"][-2]["detail"] and traffic.pids() == pids


def test_streams_outlive_a_node_that_is_cut_off_which_is_used_again_later(head, worker, traffic):
    [survivor] = head.processes("StageWorker")
    with traffic.expecting("recovered") as news:
        worker.shell("ip link set wire down")
    worker.shell("ip link set wire up")
    assert f"on node {WORKER} is lost" in news[0]["detail"]
    assert f"layers 0-3 on {HEAD}" in news[-1]["detail"]
    assert_both_nodes_are_used_again(head, traffic)
    assert head.processes("StageWorker") == [survivor]
    wait_until(lambda: len(worker.processes("StageWorker")) == 1)


def test_streams_outlive_a_whole_node_and_one_that_joins_is_used(head, worker, traffic):
    with traffic.expecting("recovered") as news:
        worker.lose_power()
    assert f"on node {WORKER} is lost" in news[0]["detail"] and homes(head) == [HEAD]
    worker.start_ray("--labels=rack=far")
    assert_both_nodes_are_used_again(head, traffic)


def test_with_no_node_left_requests_get_503_until_one_is_back(head, worker, traffic, tiny_model):
    traffic.survives_move(lambda: stagecoach(head, "drain", HEAD))
    assert homes(head) == [WORKER]
    worker.shell("ip link set wire down")
    refusal = ask(head, "/v1/completions", {"prompt": PROMPT})
    health = ask(head, "/health")
    worker.shell("ip link set wire up")
    assert refusal.status_code == health.status_code == 503
    for message in (refusal.json()["error"]["message"], health.json()["detail"]):
        assert f"node {WORKER} does not answer" in message and "0 free" in message
    wait_until(lambda: homes(head) == [WORKER], 200, every_s=0.5)
    assert_serves(head, "", tiny_model)


@pytest.mark.slow
def test_a_node_that_ray_drains_is_left(head, worker, traffic):
    [stage] = traffic.describe()["stages"]
    notice = f"--node-id={stage['node_id']}", "--reason=DRAIN_NODE_REASON_PREEMPTION"
    head.run("ray", "drain-node", f"--address={RAY_ADDRESS}", *notice, "--reason-message=spot")
    log_with(head, "first", f"move failed: node {WORKER} is draining, but its layers have nowhere")
    with traffic.expecting("moved") as news:
        stagecoach(head, "drain", HEAD, "--undo")
    assert f"node {WORKER} is draining" in news[-2]["detail"] and homes(head) == [HEAD]
    worker.lose_power()


def test_a_killed_job_finishes_its_streams_frees_everything_and_spares_other_applications(
    head, worker
):
    (head.disk / "neighbour.py").write_text(NEIGHBOUR)
    script = "import neighbour as n; n.serve.run(n.app, name='other', route_prefix='/other')"
    head.run("env", f"RAY_ADDRESS={RAY_ADDRESS}", "python", "-c", script)
    assert len(living(head, "placement_groups")) == 1
    with open_streams(head, worker):
        for process in head.processes("-m serving serve"):
            process.send_signal(signal.SIGKILL)
        wait_until(lambda: ask(head, "/health").json()["state"] == "stopping")
    assert_all_is_freed(head, worker)
    wait_until(lambda: list(ray_api(head, "serve/applications/")["applications"]) == ["other"])
    assert ask(head, "/other").text == "still here"


@pytest.fixture
def both_nodes(worker):
    if not worker.processes("raylet"):
        worker.start_ray("--labels=rack=far")


@pytest.mark.slow
@pytest.mark.usefixtures("both_nodes")
def test_too_many_stages_waits_and_then_says_needed_against_free(head):
    flags = "--prompt=a", "--stages=3", "--node-wait=2", f"--address={RAY_ADDRESS}"
    lines = stagecoach(head, "generate", "model", *flags, code=1).stderr.splitlines()
    assert lines[-2].startswith("waiting up to 2 s for nodes")
    assert lines[-1] == (
        "stagecoach: error: not enough CPUs or GPUs: 3 needed (one a stage), "
        f"2 free ({HEAD}: 1 CPU, {WORKER}: 1 CPU)"
    )


@pytest.mark.slow
@pytest.mark.usefixtures("both_nodes")
def test_a_failed_warm_up_names_the_stage_the_node_and_the_cause(head, worker):
    (worker.disk / "site" / "sitecustomize.py").write_text(FAULT)
    (worker.disk / "fail").touch()
    submit(head, "doomed", "serve", "model", "--nodes=rack=far", "--spares=0")
    log = log_with(head, "doomed", "stagecoach: error")
    (worker.disk / "fail").unlink()
    cause = "did not start: ZeroDivisionError: division by zero"
    assert f"stagecoach: error: stage 0 (layers 0-3) on node {WORKER} {cause}" in log
    assert "Serving" not in log and "Traceback" not in log
    assert_all_is_freed(head, worker)


@pytest.mark.slow
@pytest.mark.usefixtures("both_nodes")
def test_a_job_generates_from_shards_of_which_each_node_has_its_own(head, worker, tiny_model):
    source = ModelSource.find(tiny_model)
    write_shards(
        source, shards := Path(tiny_model + "-shards"), ranges_from_counts([3, 1], 4), [1, 1]
    )
    for host, absent in ((worker, "rank_1"), (head, "rank_0")):
        shutil.copytree(shards, host.disk / "shards", ignore=shutil.ignore_patterns(absent))
    flags = "--prompt=hello", "--max-tokens=9", "--ignore-eos", "--json"
    submit(head, "shards", "generate", f"{DISK}/shards", *flags)
    lines = log_with(head, "shards", '"stages"').splitlines()
    answer = json.loads(next(line for line in lines if line.startswith("{")))
    assert answer["token_ids"] == tiny.oracle_greedy(tiny_model, answer["prompt_token_ids"], 9)
    assert [(s["address"], s["end_layer"]) for s in answer["stages"]] == [(WORKER, 3), (HEAD, 4)]
    assert_all_is_freed(head, worker)


@pytest.mark.slow
def test_streams_wait_for_the_only_node_with_a_shard_and_outlast_a_stopped_job(head, worker):
    submit(head, "pinned", "serve", f"{DISK}/shards", "--stage-timeout=6", "--recovery-wait=200")
    log_with(head, "pinned", "Serving")
    traffic = Traffic.over(functools.partial(ask, head))
    survivor = traffic.pids()[1]
    with traffic.expecting("recovered"):
        worker.lose_power()
        wait_until(lambda: "no node has rank_0" in ask(head, "/health").text, every_s=0.5)
        worker.start_ray("--labels=rack=far")
    assert homes(head) == [HEAD, WORKER] and traffic.pids()[1] == survivor
    with open_streams(head, worker):
        head.run("ray", "job", "stop", "--address=http://127.0.0.1:8265", "--no-wait", "pinned")
        wait_until(lambda: ray_api(head, "jobs/pinned")["status"] == "STOPPED")
        assert ask(head, "/health").json()["state"] == "stopping"
    assert_all_is_freed(head, worker)


@pytest.mark.slow
@pytest.mark.usefixtures("both_nodes")
def test_a_job_answers_a_batch_file(head, worker, tiny_model):
    line = request("a", prompt=PROMPT, max_tokens=9)
    (head.disk / "project" / "in.jsonl").write_text(json.dumps(line))
    submit(head, "batch", "batch", "model", "-iin.jsonl", f"-o{DISK}/out.jsonl", "--stages=2")
    wait_until(lambda: ray_api(head, "jobs/batch")["end_time"], 300)
    assert ray_api(head, "jobs/batch")["status"] == "SUCCEEDED", ray_api(head, "jobs/batch/logs")
    [choice] = json.loads((head.disk / "out.jsonl").read_text())["response"]["body"]["choices"]
    assert choice["token_ids"] == tiny.oracle_greedy(tiny_model, PROMPT, 9)
    assert_all_is_freed(head, worker)


@pytest.mark.slow
@pytest.mark.usefixtures("both_nodes")
def test_serve_deploy_runs_two_replicas_behind_one_endpoint(head, worker, tiny_model):
    config = yaml.safe_load((ROOT / "configs/ray/serve.yaml").read_text())
    config["applications"][0]["args"] = {"model": f"{DISK}/model", "replicas": 2, "spares": 0}
    (head.disk / "serve.yaml").write_text(yaml.safe_dump(config))
    for host in (head, worker):
        shutil.copytree(tiny_model, host.disk / "model")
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


@pytest.mark.slow
@pytest.mark.usefixtures("both_nodes")
def test_doctor_reports_nodes_and_links_and_names_what_is_wrong(head, worker):
    flags = f"--address={RAY_ADDRESS}", "--json", "--timeout=60"
    report = json.loads(stagecoach(head, "doctor", f"{DISK}/model", *flags).stdout)
    assert [(n["address"], n["interface"], n["model"]) for n in report["nodes"]] == [
        (HEAD, "wire", "ok"),
        (WORKER, "wire", "ok"),
    ]
    [link] = report["links"]
    assert link["latency_s"] > 0 and link["bytes_per_s"] > 0 and report["problems"] == []

    (old := worker.disk / "site" / "torch-2.0.1.dist-info").mkdir()
    (old / "METADATA").write_text("Name: torch\nVersion: 2.0.1\n")
    port = report["nodes"][1]["ports"]["Ray object manager"]
    head.shell(f"ip rule add to {WORKER} ipproto tcp dport {port} prohibit")
    shutil.rmtree(worker.disk / "model")
    said = stagecoach(head, "doctor", f"{DISK}/model", flags[0], flags[2], code=1).stdout
    assert f"2.0.1 on {WORKER}" in said
    assert f"{HEAD} cannot reach port {port} (Ray object manager) of {WORKER}" in said
    assert f"node {WORKER}: there is no model in {DISK}/model" in said
