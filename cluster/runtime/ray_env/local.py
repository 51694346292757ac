"""A private Ray on this machine, which listens on loopback and contacts nobody."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import platformdirs
import psutil
import ray

from cluster.config.parts import KEY_VARIABLE
from cluster.errors import PipelineError, one_line
from cluster.runtime.ray_env import compat
from cluster.runtime.transport.net import reserved_port

PRIVATE_LABEL = "stagecoach/private"
# How long a raylet waits for its agents to register. Ray's default is 30 s.
AGENT_WAIT = {"RAY_agent_register_timeout_ms": "300000"}
_OBJECT_STORE_BYTES = 256 << 20  # Activations in flight are all that it holds.
# No dashboard reads these, and they take cores from the stages.
_LESS_BOOKKEEPING = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "raylet_report_resources_period_milliseconds": 500,
}


def quiet_environment(home: Path) -> dict[str, str]:
    """Variables that keep a Ray head from asking cloud metadata addresses who hosts it.

    It asks even with usage statistics off, unless its home has a bootstrap file. So Ray gets
    a home of its own, and the caches are pointed back at the user's.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    caches = {
        "XDG_CACHE_HOME": cache,
        "HF_HOME": str(Path(cache, "huggingface")),
        "NUMBA_CACHE_DIR": platformdirs.user_cache_dir("stagecoach"),
        "TRITON_HOME": str(Path.home()),
    }
    return {
        **{name: os.path.expanduser(os.environ.get(name, path)) for name, path in caches.items()},
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    }


@contextlib.contextmanager
def agent_ports() -> Iterator[dict[str, int]]:
    """Ports for a node's agents, reserved for as long as the agents may still be starting.

    The raylet dies if an agent that picks its own port takes over 15 s to report it, and a busy
    machine can take that long to import Ray. No setting changes the limit, so we pick the ports.
    """
    with contextlib.ExitStack() as held:
        yield {name: held.enter_context(reserved_port()) for name in compat.AGENT_PORTS}


@contextlib.contextmanager
def private_ray(more_variables: Mapping[str, str]) -> Iterator[None]:
    home = Path(tempfile.mkdtemp(prefix="stagecoach-"))
    variables = quiet_environment(home) | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: use the loopback address.
        KEY_VARIABLE: "",  # Workers would inherit it.
        **AGENT_WAIT,
        **more_variables,
    }
    me = psutil.Process()
    others, ours = set(me.children()), set[psutil.Process]()
    held = contextlib.ExitStack()
    try:
        try:
            held.enter_context(compat.loopback_with_new_token())
            ports = held.enter_context(agent_ports())
            with _environment(variables), _sigterm_blocked(), compat.agents_on(ports):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    labels={PRIVATE_LABEL: "true"},
                    log_to_driver=False,
                    _system_config=_LESS_BOOKKEEPING,
                    logging_level=logging.ERROR,
                )
        except Exception as error:  # Ray raises no narrower kind.
            raise PipelineError(f"cannot start a private Ray: {one_line(error)}") from error
        finally:
            ours = set(me.children()) - others
        compat.stop_monitors()  # Nothing here needs them, and they poll all the time.
        yield
    finally:
        processes = _with_descendants(ours)
        ray.shutdown()
        _end(processes)
        held.close()
        shutil.rmtree(home, ignore_errors=True)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Ray's processes inherit this, so that open streams outlive a SIGTERM to the whole group."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _with_descendants(parents: set[psutil.Process]) -> list[psutil.Process]:
    processes = list(parents)
    for parent in parents:
        with contextlib.suppress(psutil.Error):
            processes += parent.children(recursive=True)
    return processes


def _end(processes: list[psutil.Process]) -> None:
    """Workers outlive `ray.shutdown` by some seconds, and a frozen one for good."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=2)
