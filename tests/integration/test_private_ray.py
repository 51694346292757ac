"""The private Ray starts on a busy machine, and says why when it cannot."""

import os
import subprocess
import sys

import psutil
import pytest

from cluster.runtime.ray_env import compat

# Ray's own limits are 15 s for an agent to report its port, and 30 s for it to answer.
SLOW_AGENTS = """
import os, sys, time
if any(word.endswith(("dashboard/agent.py", "agent/main.py")) for word in sys.orig_argv):
    open(os.path.join(os.path.dirname(__file__), f"delayed-{os.getpid()}"), "w").close()
    time.sleep(35)
"""
USE_RAY = """
import ray
from cluster.errors import PipelineError
from cluster.runtime.ray_env.connect import connected

def read():
    import os
    return os.environ["WORD"]

try:
    with connected("local"):
        task = ray.remote(read).options(runtime_env={"env_vars": {"WORD": "answered"}})
        print(ray.get(task.remote(), timeout=200))
except PipelineError as error:
    print(error)
"""
FIND_THE_KEY = """
import os, ray
from cluster.plan.devices import devices_of
from cluster.runtime.executor.ray_executor import RayExecutor
from cluster.runtime.nodes import survey
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.connect import connected

def key(_=None):
    return os.environ.get("STAGECOACH_API_KEY", "")

def in_a_job_that_has_the_key():
    nodes, executor = survey.all_nodes(use_gpus=False), RayExecutor()
    [device] = devices_of(nodes[0], [1])
    worker = executor.start_worker(executor.reserve(device))
    with survey.probes(nodes) as [probe]:
        return key(), *ray.get([compat.call_in_actor(a, key) for a in (worker.actor, probe)])

with connected("local"):
    job = {"env_vars": {"STAGECOACH_API_KEY": "the job's"}}
    inherited = ray.get(ray.remote(key).remote())
    in_a_job = ray.get(ray.remote(in_a_job_that_has_the_key).options(runtime_env=job).remote())
    print((key(), inherited), in_a_job)
"""
FORKS = """
import psutil, ray, sys
from cluster.runtime.ray_env.connect import connected

@ray.remote(num_cpus=0)
class Actor:
    def has_torch(self):
        import sys
        return "torch" in sys.modules

with connected("local"):
    found = [ray.get(Actor.remote().has_torch.remote())]
    own = Actor.options(runtime_env={"env_vars": {"WORD": "own"}}).remote()
    found.append(ray.get(own.has_torch.remote()))
    [server] = [one for one in psutil.Process().children() if "--serve" in one.cmdline()]
    server.kill()
    later = [Actor.remote() for _ in range(4)]  # More than Ray keeps in reserve.
    print(found, all(ray.get([actor.has_torch.remote() for actor in later])))
"""


def use_ray(program=USE_RAY, **variables):
    """What the program printed. It must leave no process behind."""
    with subprocess.Popen(
        [sys.executable, "-c", program],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        printed, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    assert not [other for other in psutil.process_iter() if _lives_in(process.pid, other)]
    return printed.splitlines()[-1]


def _lives_in(session, process):
    try:
        return os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


@pytest.mark.slow
def test_it_waits_for_agents_that_are_slow_to_start(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_AGENTS)
    assert use_ray(PYTHONPATH=str(tmp_path)) == "answered"
    assert len(list(tmp_path.glob("delayed-*"))) == 2


def test_a_failure_to_start_is_one_line_with_its_cause(tmp_path):
    (tmp_path / "file").touch()
    said = use_ray(RAY_TMPDIR=str(tmp_path / "file"))
    assert said.startswith("cannot start a private Ray: ") and "Not a directory" in said


def test_workers_inherit_the_api_key_neither_from_the_command_nor_from_a_job():
    printed = use_ray(FIND_THE_KEY, STAGECOACH_API_KEY="the command's")
    assert printed == """("the command's", '') ("the job's", '', '')"""


def test_workers_are_forked_with_their_imports_unless_they_cannot_be():
    if sys.platform != "linux" or compat.has_gpus():
        pytest.skip("workers are forked only on Linux, and without GPUs")
    assert use_ray(FORKS) == "[True, False] False"
