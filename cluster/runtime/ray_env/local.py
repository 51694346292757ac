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
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from cluster.errors import PipelineError, one_line
from cluster.runtime.ray_env.compat import ANSWER_WAIT, agent_ports, agents_on

PRIVATE_LABEL = "stagecoach/private"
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
def private_ray(more_variables: Mapping[str, str]) -> Iterator[None]:
    home = Path(tempfile.mkdtemp(prefix="stagecoach-"))
    variables = quiet_environment(home) | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: use the loopback address.
        **ANSWER_WAIT,
        **more_variables,
    }
    me = psutil.Process()
    others, ours = set(me.children()), set[psutil.Process]()
    multi_node, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    AuthenticationTokenLoader.instance().reset_cache()
    held = contextlib.ExitStack()
    try:
        try:
            ports = held.enter_context(agent_ports())
            with _environment(variables), _deaf_to_sigterm(), agents_on(ports):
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
        _dismiss_bystanders()
        yield
    finally:
        family = _with_descendants(ours)
        ray.shutdown()
        _end(family)
        held.close()
        ray_constants.ENABLE_RAY_CLUSTER = multi_node
        AuthenticationTokenLoader.instance().reset_cache()
        shutil.rmtree(home, ignore_errors=True)


def _dismiss_bystanders() -> None:
    """Nothing here is scaled, shown or forwarded, and these poll all the time."""
    node = ray._private.worker._global_node
    for end in (node.kill_log_monitor, node.kill_monitor, node.kill_dashboard):
        end(check_alive=False)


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
def _deaf_to_sigterm() -> Iterator[None]:
    """Children inherit this. A service manager signals them all, while streams need them still."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _with_descendants(parents: set[psutil.Process]) -> list[psutil.Process]:
    family = list(parents)
    for parent in parents:
        with contextlib.suppress(psutil.Error):
            family += parent.children(recursive=True)
    return family


def _end(processes: list[psutil.Process]) -> None:
    """Workers outlive `ray.shutdown` by some seconds, and a frozen one for good."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=2)
