"""Every private name of Ray's that we use. Check each when Ray's minor version changes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import ray
from ray._common.utils import get_system_memory
from ray._private import parameter, ray_constants, services, state
from ray._private.utils import get_used_memory
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

HEAD_RESOURCE = "node:__internal_head__"  # Only the head node has it.
_AGENT_HTTP_PORT = "dashboard_agent_listen_port"
AGENT_PORTS = (
    _AGENT_HTTP_PORT, "metrics_agent_port", "metrics_export_port", "runtime_env_agent_port",
)  # fmt: skip


def draining_nodes() -> set[str]:
    """The ids of the nodes that Ray is about to take away."""
    return set(state.state.get_draining_nodes())


def free_resources_by_node() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def actor_table() -> list[dict[str, Any]]:
    """Every actor, living or dead. The public API for this needs the dashboard."""
    return list(state.actors().values())


def call_in_actor(actor: Any, function: Any) -> Any:
    """Run `function(instance)` in an actor's process. Returns an object reference."""
    return actor.__ray_call__.remote(function)


def free_container_memory() -> int:
    """Bytes, within any cgroup limit."""
    return get_system_memory() - get_used_memory()


def serve_client() -> Any:
    """The client of the cluster's Ray Serve, or None if Serve is not running."""
    from ray.serve.context import _get_global_client  # Slow to import, and workers need no Serve.
    from ray.serve.exceptions import RayServeException

    with contextlib.suppress(RayServeException):
        return _get_global_client(raise_if_no_controller_running=False)
    return None


@contextlib.contextmanager
def without_worker_notices() -> Iterator[None]:
    """Ray prints several paragraphs to stdout for each lost worker. We log one line instead."""
    ray._private.worker._worker_logs_enabled = False
    try:
        yield
    finally:
        ray._private.worker._worker_logs_enabled = True


@contextlib.contextmanager
def loopback_with_new_token() -> Iterator[None]:
    """Ray caches its token, and reads at import whether to use loopback. Override both."""
    multi_node, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = multi_node
        AuthenticationTokenLoader.instance().reset_cache()


def stop_monitors() -> None:
    """End the autoscaler, log monitor and dashboard of the Ray that this process started."""
    node = ray._private.worker._global_node
    for end in (node.kill_log_monitor, node.kill_monitor, node.kill_dashboard):
        end(check_alive=False)


@contextlib.contextmanager
def agents_on(ports: dict[str, int]) -> Iterator[None]:
    """A node started inside this uses these `AGENT_PORTS`, which `ray.init` cannot be given."""
    usual_parameters, usual_start = parameter.RayParams, services.start_ray_process

    def parameters(**given: Any) -> Any:
        return usual_parameters(**{**given, **ports})

    def start(command: list[str], kind: str, *more: Any, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:
            command = [*command, f"--{_AGENT_HTTP_PORT}={ports[_AGENT_HTTP_PORT]}"]
        return usual_start(command, kind, *more, **options)

    parameter.RayParams, services.start_ray_process = parameters, start
    try:
        yield
    finally:
        parameter.RayParams, services.start_ray_process = usual_parameters, usual_start
