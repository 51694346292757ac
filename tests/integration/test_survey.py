"""Surveys and `doctor`, on a real Ray whose node is slow or lacks the model."""

import asyncio
import contextlib
import os
import re
import shutil
import time
from pathlib import Path

import psutil
import pytest
import ray

from benchmarks.processes import frozen
from cluster.checkpoint.copies import PeerError
from cluster.checkpoint.pinning import pinned
from cluster.checkpoint.source import ModelSource
from cluster.config import load_settings
from cluster.errors import ModelError, PipelineError
from cluster.runtime.file_peers import FilePeer, Manner
from cluster.runtime.model_info import inspect_model
from cluster.runtime.nodes import doctor, survey
from cluster.runtime.nodes.probe import Probe
from cluster.runtime.nodes.ray_cluster import RayCluster
from cluster.runtime.nodes.startup_plan import find_plan
from cluster.runtime.ray_env import compat
from serving import LLM

pytestmark = pytest.mark.usefixtures("shared_ray")


def probe_with(monkeypatch, **methods):
    monkeypatch.setattr(survey, "Probe", type("Probe", (Probe,), methods))


def test_a_survey_that_times_out_is_tried_again_within_node_wait(tiny_model, monkeypatch):
    settings = load_settings(tiny_model, node_wait=100).pipeline
    model, usual, said, failures = inspect_model(settings), survey.surveyed, [], iter("ab")
    sleeper = ray.remote(num_cpus=0, resources={"none has this": 1})(Probe).remote(0)
    never = sleeper.resources.remote()

    def slow_at_first(nodes, *rest):
        return survey._ask(nodes, [never], 0) if next(failures, None) else usual(nodes, *rest)

    monkeypatch.setattr(survey, "surveyed", slow_at_first)
    assert find_plan(model, settings, 0, said.append).plan.stages
    assert "trying again for up to 100 s: node 127.0.0.1 could not be surveyed" in said[-1]
    failures = iter("ab")
    with pytest.raises(PipelineError, match=r"did not answer in time.*--node-wait"):
        find_plan(model, settings.updated(node_wait=0), 0, said.append)
    ray.kill(sleeper)


def test_a_question_for_a_node_that_is_gone_ends_with_no_need_to_cancel_it(tiny_model):
    gone = ray.NodeID.from_random().hex()
    asyncio.run(asyncio.wait_for(RayCluster().ping(gone), 60))
    with pytest.raises(PeerError, match=r"doesn't exist|infeasible|dead"):
        FilePeer(ModelSource.find(tiny_model), gone, "10.0.0.9", Manner(60)).take_survey()


def test_doctor_tells_a_slow_node_from_a_broken_one(tiny_model, monkeypatch):
    source = inspect_model(load_settings(tiny_model)).source
    probe_with(monkeypatch, check_model=lambda probe, source: time.sleep(600))
    report = doctor.examine(source, 0.01)
    [problem] = report["problems"]
    assert "longer --timeout" in problem and "installed" not in problem
    assert report["nodes"][0]["model"] == doctor.UNCHECKED

    probe_with(monkeypatch, versions=lambda _: __import__("no_such_package"))
    [problem] = doctor.examine(None, 200)["problems"]
    assert "Check that Stagecoach is installed" in problem and "--timeout" not in problem


@pytest.mark.parametrize("niceness", [0, 15])
def test_doctor_warns_of_workers_with_a_low_priority(monkeypatch, niceness):
    def lowered(probe):
        psutil.Process().nice(psutil.Process().nice() + niceness)
        return Probe.niceness(probe)

    probe_with(monkeypatch, niceness=lowered)
    report = doctor.examine(None, 200)
    assert report["problems"] == [] and len(report["warnings"]) == bool(niceness)
    assert all("RAY_worker_niceness=0" in warning for warning in report["warnings"])


def test_weights_that_no_node_has_are_refused_before_any_stage_starts(tiny_model, tmp_path):
    copy = shutil.copytree(
        tiny_model, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    with pytest.raises(ModelError, match=r"no node can load the model: .* no safetensors"):
        LLM(str(copy), stages=2)


@pytest.mark.skipif(not psutil.LINUX, reason="Ray watches memory only on Linux")
def test_a_plan_knows_the_limit_at_which_the_raylet_kills_workers():
    [raylet] = (child for child in psutil.Process().children() if child.name() == "raylet")
    [log] = {Path(file.path) for file in raylet.open_files() if file.path.endswith("raylet.out")}
    [sizes] = re.findall(r"threshold at (\d+) bytes.*system memory bytes: (\d+)", log.read_text())
    share = int(sizes[0]) / int(sizes[1])
    in_a_worker = ray.get(ray.remote(compat.setting).remote(compat.MEMORY_THRESHOLD, 0))
    assert compat.setting(compat.MEMORY_THRESHOLD, 0) == in_a_worker == pytest.approx(share)
    assert share > 0.98


def test_a_slow_file_server_is_awaited_and_a_frozen_one_is_not(tiny_model):
    def slow_down(server):
        read = server.on_read_header
        server.on_read_header = lambda call: time.sleep(3) or read(call)
        return os.getpid()

    source, node_id = pinned(ModelSource.find(tiny_model)), ray.get_runtime_context().get_node_id()
    with contextlib.closing(FilePeer(source, node_id, "here", Manner(3600))) as peer:
        peer.take_survey()
        [name] = peer.holdings.weights
        assert peer.prepare(name, lambda *_: None) is None
        process = psutil.Process(ray.get(compat.call_in_actor(peer._server.actor, slow_down)))
        assert "model.norm.weight" in peer.header(name)
        with frozen([process]), pytest.raises(PeerError, match="it did not answer in time"):
            peer.header(name)
