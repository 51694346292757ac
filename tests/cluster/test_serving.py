"""A job that serves across two hosts, while links are cut and nodes come and go."""

import contextlib
import signal
import time

import pytest

from tests.cluster.jobs import (
    PROMPT,
    ask,
    assert_all_is_freed,
    assert_serves,
    homes,
    living,
    log_with,
    open_streams,
    ray_api,
    stagecoach,
    submit_server,
)
from tests.support.hosts import HEAD, RAY_ADDRESS, WORKER
from tests.support.live import wait_until

RAY_WORKER_PORTS = range(10002, 20000)
NEIGHBOUR = """
from ray import serve
app = serve.deployment(ray_actor_options={"num_cpus": 0})(lambda: "still here").bind()
"""


@pytest.mark.usefixtures("head_alone")
def test_a_job_waits_for_a_late_worker_and_serves_across_hosts(head, worker, tiny_model):
    name = submit_server(head)
    log_with(head, name, "for nodes: not enough CPUs or GPUs: 2 needed")
    assert ask(head, "/health").status_code == 503
    time.sleep(10)
    worker.start_ray("--labels=rack=far")
    log_with(head, name, "Serving model at http://127.0.0.1:8000/v1")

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
@pytest.mark.usefixtures("server")
def test_a_running_serve_refuses_another_port_or_a_taken_route(head):
    for flag, words in [
        ("--port=8001", "listens on 127.0.0.1 port 8000"),
        ("--stages=1", "route /"),
    ]:
        failed = stagecoach(head, "serve", "model", f"--address={RAY_ADDRESS}", flag, code=1)
        assert words in failed.stderr.splitlines()[-1] and "Traceback" not in failed.stderr
    assert ask(head, "/health").status_code == 200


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
    streams = traffic.expecting("recovered") if busy else contextlib.nullcontext()
    with streams, head.routing_rules(*cuts):
        wait_until(lambda: traffic.describe()["recoveries"] > recoveries)
    assert " failed: " in traffic.describe()["events"][-2]["detail"] and traffic.pids() == pids


@pytest.mark.slow
def test_streams_outlive_a_node_that_is_cut_off_which_is_used_again_later(head, worker, traffic):
    [survivor] = head.processes("StageWorker")
    with contextlib.ExitStack() as afterwards, traffic.expecting("recovered") as new_events:
        afterwards.enter_context(worker.unplugged())
    assert f"on node {WORKER} is lost" in new_events[0]["detail"]
    assert f"layers 0-3 on {HEAD}" in new_events[-1]["detail"]
    assert_both_nodes_are_used_again(head, traffic)
    assert head.processes("StageWorker") == [survivor]
    wait_until(lambda: len(worker.processes("StageWorker")) == 1)


def test_streams_outlive_a_whole_node_and_one_that_joins_is_used(head, worker, traffic):
    with traffic.expecting("recovered") as new_events:
        worker.lose_power()
    assert f"on node {WORKER} is lost" in new_events[0]["detail"] and homes(head) == [HEAD]
    worker.start_ray("--labels=rack=far")
    assert_both_nodes_are_used_again(head, traffic)


@pytest.mark.slow
def test_with_no_node_left_requests_get_503_until_one_is_back(head, worker, traffic, tiny_model):
    traffic.survives_move(lambda: stagecoach(head, "drain", HEAD))
    assert homes(head) == [WORKER]
    with worker.unplugged():
        refusal = ask(head, "/v1/completions", {"prompt": PROMPT})
        health = ask(head, "/health")
    assert refusal.status_code == health.status_code == 503
    for message in (refusal.json()["error"]["message"], health.json()["detail"]):
        assert f"node {WORKER} does not answer" in message and "0 free" in message
    wait_until(lambda: homes(head) == [WORKER], 200, every_s=0.5)
    assert_serves(head, "", tiny_model)


@pytest.mark.slow
def test_a_silent_node_that_returns_in_time_keeps_its_worker(head, worker, traffic):
    traffic.survives_move(lambda: stagecoach(head, "drain", HEAD))
    pids = traffic.pids()
    with traffic.expecting("recovered") as new_events, worker.unplugged():
        wait_until(lambda: traffic.describe()["state"] == "recovering")
        assert [node["state"] for node in traffic.describe()["nodes"]] == ["drained", "silent"]
    assert "its machine does not answer" in new_events[0]["detail"] and traffic.pids() == pids


@pytest.mark.slow
def test_a_node_that_ray_drains_is_left(head, worker, server, traffic, request):
    stagecoach(head, "drain", HEAD)
    request.addfinalizer(worker.lose_power)  # Ray cannot take a drain back.
    [stage] = traffic.describe()["stages"]
    notice = f"--node-id={stage['node_id']}", "--reason=DRAIN_NODE_REASON_PREEMPTION"
    head.run("ray", "drain-node", f"--address={RAY_ADDRESS}", *notice, "--reason-message=spot")
    log_with(head, server, f"move failed: node {WORKER} is draining, but its layers have nowhere")
    with traffic.expecting("moved") as new_events:
        stagecoach(head, "drain", HEAD, "--undo")
    assert f"node {WORKER} is draining" in new_events[-2]["detail"] and homes(head) == [HEAD]


@pytest.mark.slow
@pytest.mark.usefixtures("server")
def test_a_killed_job_finishes_its_streams_frees_everything_and_spares_other_applications(
    head, worker
):
    (head.disk / "neighbour.py").write_text(NEIGHBOUR)
    script = "import neighbour as n; n.serve.run(n.app, name='other', route_prefix='/other')"
    head.run("env", f"RAY_ADDRESS={RAY_ADDRESS}", "python", "-c", script)
    assert len(living(head, "placement_groups")) == 2
    with open_streams(head, worker):
        for process in head.processes("-m serving serve"):
            process.send_signal(signal.SIGKILL)
        wait_until(lambda: ask(head, "/health").json()["state"] == "stopping")
    assert_all_is_freed(head, worker)
    wait_until(lambda: list(ray_api(head, "serve/applications/")["applications"]) == ["other"])
    assert ask(head, "/other").text == "still here"
