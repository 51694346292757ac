"""A private Ray on this machine, which listens on loopback and contacts nobody."""

import contextlib
import logging
import os
import secrets
import signal
import site
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs
import psutil
import ray

from cluster.config.parts import KEY_VARIABLE
from cluster.errors import PipelineError, one_line
from cluster.runtime.ray_env import compat, fork_server, liveness
from cluster.runtime.ray_env.run_folder import run_folder
from cluster.runtime.ray_env.variables import for_any_ray
from cluster.runtime.transport.net import reserved_port

PRIVATE_LABEL = "stagecoach/private"  # Its value is the id of the process that started this Ray.
_OBJECT_STORE_BYTES = 256 << 20  # It holds only activations and KV in flight.


class Prepared(NamedTuple):
    """What a private Ray needs before it starts."""

    home: Path
    variables: dict[str, str]
    setup_worker: str | None


def quiet_environment(home: Path) -> dict[str, str]:
    """Variables that keep a Ray head from asking cloud metadata addresses who hosts it.

    It asks even with usage statistics off, unless its home has a bootstrap file. So Ray gets
    a home of its own, and the caches are pointed back at the user's.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    caches = {
        "XDG_CACHE_HOME": cache,
        "XDG_DATA_HOME": str(Path.home() / ".local/share"),  # A job's batch output goes there.
        "XDG_STATE_HOME": str(platformdirs.user_state_path()),  # A job's server asks the daemon.
        "HF_HOME": str(Path(cache, "huggingface")),
        "NUMBA_CACHE_DIR": platformdirs.user_cache_dir("stagecoach"),
        "TRITON_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),  # Where `pip install --user` puts packages.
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
def prepared(more_variables: Mapping[str, str], preload: Sequence[str]) -> Iterator[Prepared]:
    """A fork server begins at once to import the modules in `preload`, if there are any."""
    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: use the loopback address.
        KEY_VARIABLE: "",  # Workers would inherit it.
        **for_any_ray(),
        **more_variables,
    }
    # An import may start CUDA, and a fork of that process could not use a GPU.
    forks = bool(preload) and sys.platform == "linux" and not compat.has_gpus()
    with contextlib.ExitStack() as held:
        with _failing_to_start():
            variables |= quiet_environment(home := held.enter_context(run_folder()))
            if forks:
                environment = os.environ | variables
                server, own = fork_server.start(home, preload, environment)
                variables |= own | {fork_server.USUAL: compat.SETUP_WORKER}
                held.enter_context(server)
                held.callback(server.kill)
                parent = psutil.Process(server.pid)  # Its forks end first, so that it reaps them.
                held.callback(lambda: liveness.kill(_with_descendants({parent})[1:]))
        yield Prepared(home, variables, fork_server.__file__ if forks else None)


@contextlib.contextmanager
def private_ray(ready: Prepared) -> Iterator[None]:
    me, (home, variables, setup_worker) = psutil.Process(), ready
    others, ours = set(me.children()), set[psutil.Process]()
    held = contextlib.ExitStack()
    try:
        try:
            held.enter_context(compat.loopback_with_new_token())
            with (
                _failing_to_start(),
                compat.agents_on(held.enter_context(agent_ports()), home, setup_worker),
                compat.without_monitors(),  # They are slow to start, and poll all the time.
                _environment(variables),
                _stops_blocked(),
            ):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    labels={PRIVATE_LABEL: str(me.pid)},
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    **compat.private_init_options(home),
                )
        finally:
            ours = set(me.children()) - others
        liveness.watch(me.pid)
        yield
    finally:
        processes = _with_descendants(ours) + (_orphans(home) if liveness.ray_loss() else [])
        ray.shutdown()
        liveness.kill(processes)  # Workers would linger for seconds, and a frozen one for good.
        held.close()
        liveness.watch(None)


@contextlib.contextmanager
def _failing_to_start() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray raises no narrower kind.
        raise PipelineError(f"cannot start a private Ray: {one_line(error)}") from error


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
def _stops_blocked() -> Iterator[None]:
    """Ray's processes inherit this, so that open streams outlive a signal to the whole group."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGTERM})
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


def _orphans(folder: Path) -> list[psutil.Process]:
    """Workers that outlived their raylet. Each still has its log open, in this Ray's folder."""
    return [
        process
        for process in psutil.process_iter(["name", "open_files"])
        if str(process.info["name"]).startswith("ray::")
        and any(folder.resolve() in Path(f.path).parents for f in process.info["open_files"] or ())
    ]
