"""`stagecoach serve` as an operator meets it: in a container, restarted, and with Ray killed."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
from huggingface_hub import constants

from benchmarks.launch import free_port
from benchmarks.processes import frozen, titles
from cluster.checkpoint.source import ModelSource
from cluster.kernels.cpu.base import jit
from tests.support import tiny
from tests.support.in_process import stage_of
from tests.support.live import events, is_running, wait_until
from tests.support.needs import unavailable
from tests.support.raw_http import assert_an_offer_of_http2_is_passed_over

USER = 54321  # As in many containers, it has no entry in /etc/passwd.
# It may read anything, since Python may be installed under root's home, and write nothing more.
AS_USER = [
    "setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups",
    "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search",
    "--securebits=+no_setuid_fixup",
]  # fmt: skip
BODY = {"prompt": [3, 4], "temperature": 0, "ignore_eos": True, "return_token_ids": True}


class Server:
    def __init__(self, process, port, log):
        self.process, self.log = process, log
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=200, trust_env=False)

    def said(self):
        return self.log.read_text()

    def named(self, words):
        family = titles(self.process.children(recursive=True))
        return [psutil.Process(pid) for pid, title in family.items() if words in title[:200]]

    def state(self):
        with contextlib.suppress(httpx.TransportError, json.JSONDecodeError):
            return self.http.get("/v1/pipeline").json()
        return {"state": "down"}

    @contextlib.contextmanager
    def held_stream(self):
        """Frozen stages keep it open."""
        with (
            frozen(self.named("StageWorker")),
            self.http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as reply,
        ):
            wait_until(lambda: self.state()["requests_running"])
            yield reply


@contextlib.contextmanager
def serving(folder, model, port, prefix=(), environment=None):
    """The test must end it."""
    command = [sys.executable, "-m", "serving", "serve", model, f"--port={port}", "--spares=0"]
    with (log := folder / "log").open("w") as output:
        process = psutil.Popen(
            [*prefix, *command],
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
    try:
        server = Server(process, port, log)
        wait_until(lambda: "Serving" in server.said() or process.poll() is not None, 400)
        assert "Serving" in server.said(), server.said()
        family = process.children(recursive=True)
        yield server
        process.wait(60)
        assert not list(filter(is_running, family)) and "Traceback" not in server.said()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def container(tiny_model):
    """The environment of a user whose home holds the kernels, and cannot be written."""
    if os.geteuid() or not shutil.which("setpriv"):
        unavailable("running as another user needs root and setpriv")
    stage_of(tiny_model, [(0, 4)])
    with tempfile.TemporaryDirectory() as root:
        home, scratch = Path(root, "home"), Path(root, "tmp")
        kernels = jit.cache_folder()
        shutil.copytree(kernels, home / ".cache/stagecoach/kernels" / kernels.name)
        scratch.mkdir()
        scratch.chmod(0o1777)
        Path(root).chmod(0o755)
        kept = {k: v for k, v in os.environ.items() if k == "PATH" or k.startswith(("HF_", "SSL_"))}
        yield kept | {"HOME": str(home), "TMPDIR": str(scratch)}


@pytest.mark.slow
def test_it_serves_in_a_container_and_ctrl_c_says_what_it_does(tmp_path, tiny_model, container):
    with serving(tmp_path, tiny_model, free_port(), AS_USER, container) as server:
        [choice] = server.http.post("/v1/completions", json=BODY).json()["choices"]
        assert choice["token_ids"] == tiny.oracle_greedy(tiny_model, [3, 4], 16)
        assert_an_offer_of_http2_is_passed_over(server.http.base_url)
        [stage] = server.named("StageWorker")
        assert (stage.uids().real, stage.nice()) == (USER, server.process.nice())
        assert "Workers hold " in server.said() and server.state()["resident_bytes"] > 1e8
        with server.held_stream() as reply:
            os.killpg(server.process.pid, signal.SIGINT)
            assert events(reply)[-1]["error"]["message"] == "the server stopped"
    assert server.process.returncode == 0
    assert "stopping: open requests are ended now" in server.said() and "25 s" not in server.said()
    scratch = Path(container["TMPDIR"], f"stagecoach-{USER}")
    assert list(scratch.glob("run-*/session_latest/logs/raylet.out"))
    assert [*scratch.parent.glob("ray*"), *scratch.parent.glob("stagecoach*")] == [scratch]
    compiled = [
        len(list(f.glob("*.nbc"))) for f in (jit.cache_folder(), *scratch.glob("kernels-*/"))
    ]
    assert len(compiled) == 2 and 0 < compiled[1] <= compiled[0]


@pytest.mark.slow
def test_a_hub_model_needs_a_cache_that_has_it_or_can_be_written(container):
    ModelSource.find(tiny.SMOLLM2).fetch("model.safetensors")
    command = [*AS_USER, sys.executable, "-m", "serving", "generate", tiny.SMOLLM2]
    command += ["--prompt=The capital of France is", "--max-tokens=2"]
    refused = subprocess.run(command, env=container, capture_output=True, text=True)
    assert "cannot be written: set HF_HOME" in refused.stderr.splitlines()[-1]
    cached = container | {"HF_HUB_CACHE": constants.HF_HUB_CACHE}
    assert "Paris" in subprocess.check_output(command, env=cached, text=True)


@pytest.mark.slow
def test_its_replica_is_replaced_and_the_death_of_ray_is_told(tmp_path, tiny_model):
    port = free_port()
    with serving(tmp_path, tiny_model, port) as server:
        assert server.http.post("/v1/completions", json=BODY).status_code == 200
        [replica] = server.named("ServeReplica")
        replica.kill()
        wait_until(lambda: f"lost: replica 0 (pid {replica.pid}) ended" in server.said(), 30)
        wait_until(lambda: server.state()["state"] == "ready", 200)
        assert [event["kind"] for event in server.state()["events"]] == ["lost", "recovered"]
        assert_it_tells(server, "gcs/gcs_server", "Ray's control store (GCS) died")
    with serving(tmp_path, tiny_model, port) as again:  # Its last connections are in TIME_WAIT.
        assert_it_tells(again, "raylet/raylet", "Ray's node manager (raylet) died")


def assert_it_tells(server, program, words):
    with server.held_stream() as reply:
        server.named(program)[0].kill()
        assert words in events(reply)[-1]["error"]["message"]
    assert server.state()["state"] in ("failed", "down")
    assert server.process.wait(30) == 1
    assert server.said().splitlines()[-1].startswith(f"stagecoach: error: {words}")


GENERATE_WITHOUT_RAY = """
import psutil, sys
from cluster import PipelineError
from serving import LLM

with LLM(sys.argv[1], spares=0) as llm:
    [victim] = (child for child in psutil.Process().children() if child.name() == sys.argv[2])
    victim.kill()
    try:
        llm.generate([[1]] * 500, max_tokens=500, ignore_eos=True)
    except PipelineError as error:
        print(error)
print("closed")
"""


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["gcs_server", "raylet"])
def test_from_python_the_death_of_ray_is_an_error(tiny_model, victim):
    command = [sys.executable, "-c", GENERATE_WITHOUT_RAY, tiny_model, victim]
    said = subprocess.check_output(command, text=True, timeout=300).splitlines()
    assert "nothing can be served without it" in said[-2] and said[-1] == "closed"
