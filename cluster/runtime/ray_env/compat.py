"""Every private name of Ray's that we use. Check each when Ray's minor version changes."""

import contextlib
import ctypes
import functools
import os
import socket
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import ray
from ray._private import accelerators, node, parameter, ray_constants, services, state
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.actor import ActorHandle
from ray.experimental import internal_kv

from cluster.runtime.ray_env import dormant
from cluster.runtime.ray_env.variables import PATIENT_SERVE

# The head's key-value store.
kv_get, kv_put = internal_kv._internal_kv_get, internal_kv._internal_kv_put
kv_list, kv_delete = internal_kv._internal_kv_list, internal_kv._internal_kv_del

HEAD_RESOURCE = "node:__internal_head__"  # Only the head node has it.
# The script by which a raylet starts each worker.
SETUP_WORKER = str(Path(services.__file__).parent / "workers" / ray_constants.SETUP_WORKER_FILENAME)
AGENT_HTTP_PORT, METRICS_PORT = "dashboard_agent_listen_port", "metrics_agent_port"
AGENT_PORTS = AGENT_HTTP_PORT, METRICS_PORT, "metrics_export_port", "runtime_env_agent_port"
_PYTHON_COMMAND = "_build_python_executable_command_memory_profileable"
_DASHBOARD_RUNS, _KV_S = b"DashboardMetricsAddress", 2
# Ray kills workers when this share of the memory is in use, by whatever program. Its default of
# 0.95 would cost a large machine gigabytes that a model needs.
MEMORY_THRESHOLD, _OWN_MEMORY_THRESHOLD = "memory_usage_threshold", 0.99
_PRIVATE_CONFIG = {
    # No dashboard reads these three, and they take cores from the stages.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "raylet_report_resources_period_milliseconds": 500,
    # Actors exit when they find the raylet dead. The replica must first tell its clients.
    "raylet_death_check_interval_milliseconds": 10_000,
}


def private_init_options(folder: Path) -> dict[str, object]:
    """Arguments of `ray.init`, for a Ray that keeps its files in `folder`."""
    config = _PRIVATE_CONFIG | {MEMORY_THRESHOLD: own_memory_threshold()}
    return {"_system_config": config, "_temp_dir": str(folder)}


def own_memory_threshold() -> float:
    """For a Ray that we start."""
    return setting(MEMORY_THRESHOLD, _OWN_MEMORY_THRESHOLD)


def private_serve_variables(direct_port: int | None) -> dict[str, str]:
    """For a Serve that is ours alone. With `direct_port`, the one replica listens there itself."""
    variables = PATIENT_SERVE | {
        # It otherwise hands every streamed chunk across two more threads.
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    }
    if direct_port is None:
        return variables
    return variables | {
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(direct_port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(direct_port + 1),
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
        "RAY_SERVE_PORT_QUARANTINE_S": "0",
    }


def has_gpus() -> bool:
    """Whether this machine has any, found as Ray does and without starting CUDA."""
    manager = accelerators.get_accelerator_manager_for_resource("GPU")
    return bool(manager.get_current_node_num_accelerators())


def draining_nodes() -> set[str]:
    """The ids of the nodes that Ray is about to take away."""
    return set(state.state.get_draining_nodes())


def free_resources_by_node() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def actor_table() -> list[dict[str, Any]]:
    """Every actor, living or dead. The public API for this needs the dashboard."""
    return list(state.actors().values())


def ended_jobs() -> set[str]:
    return {job["JobID"] for job in state.jobs() if job["IsDead"]}


def setting(name: str, default: float) -> float:
    """A number in Ray's config, as a raylet with this process's environment has it."""
    given = state.state.get_system_config() if ray.is_initialized() else {}
    return float(given.get(name, os.environ.get(f"RAY_{name}", default)))


def call_in_actor(actor: ActorHandle, function: Callable[..., object]) -> ray.ObjectRef:
    """Run `function(instance)` in an actor's process."""
    return actor.__ray_call__.remote(function)


def serve_address() -> tuple[str, int] | None:
    """Where the cluster's Serve listens, or None if it is not running."""
    client = _serve_client()
    return (client.http_config.host, client.http_config.port) if client else None


def serve_certificate() -> str | None:
    """The file with which the cluster's Serve serves HTTPS."""
    client = _serve_client()
    return client.http_config.ssl_certfile if client else None


def serve_routes() -> dict[str, str | None]:
    """The route prefix of each application of a running Serve."""
    applications = _serve_client().get_serve_details()["applications"]
    return {name: details.get("route_prefix") for name, details in applications.items()}


def fix_direct_ingress() -> None:
    """Call it in a replica, before Serve opens the replica's own port. Serve has no such settings.

    Without SO_REUSEADDR, the port cannot be bound again for a minute after its last connection.
    uvicorn's default parser drops the body of a request that offers an upgrade to HTTP/2, as
    Java's client does, and has no limit on headers. h11 has neither fault.
    """
    import uvicorn.config
    from ray.serve._private import http_util, replica

    async def start(*args: Any, **options: Any) -> Any:
        return await http_util.start_asgi_http_server(*args, **options | {"enable_so_reuseport": 1})

    # Not SO_REUSEPORT too, which would let a second server share the port unnoticed.
    http_util.set_socket_reuse_port = lambda s: s.setsockopt(
        socket.SOL_SOCKET, socket.SO_REUSEADDR, 1
    )
    replica.start_asgi_http_server = start
    uvicorn.config.HTTP_PROTOCOLS["auto"] = uvicorn.config.HTTP_PROTOCOLS["h11"]


async def fix_proxies(controller: ActorHandle) -> None:
    """Have Serve's proxies parse new connections with h11, for the same reasons."""

    def use_h11(proxy: Any) -> None:  # Nested, since a proxy may be unable to import us.
        from uvicorn.protocols.http.h11_impl import H11Protocol

        server = proxy._running_http_server_task.get_coro().cr_frame.f_locals["self"]
        server.config.http_protocol_class = H11Protocol

    for proxy in (await controller.get_proxies.remote()).values():
        await call_in_actor(proxy, use_h11)


def serve_controller() -> ActorHandle:
    return _serve_client()._controller


def _serve_client() -> Any:
    if not ray.is_initialized():
        return None
    from ray.serve.context import _get_global_client  # Slow to import, and workers need no Serve.
    from ray.serve.exceptions import RayServeException

    with contextlib.suppress(RayServeException):
        return _get_global_client(raise_if_no_controller_running=False)
    return None


@contextlib.contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    usual = {name: getattr(owner, name) for name in attributes}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in usual.items():
            setattr(owner, name, value)


def without_worker_notices() -> contextlib.AbstractContextManager[None]:
    """Ray prints several paragraphs to stdout for each lost worker. We log one line instead."""
    return _replaced(ray._private.worker, _worker_logs_enabled=False)


def on_loopback() -> contextlib.AbstractContextManager[None]:
    """Ray otherwise takes 127.0.0.1 to mean the machine's outward address."""
    return _replaced(ray_constants, ENABLE_RAY_CLUSTER=False)


@contextlib.contextmanager
def loopback_with_new_token() -> Iterator[None]:
    """Ray caches its token, and reads at import whether to use loopback. Override both."""
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        with on_loopback():
            yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


def read_variables_again() -> None:
    """Ray reads its token and its settings for TLS when it is imported."""
    ray._config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@functools.cache
def skip_grpc_at_exit() -> None:
    """Under TLS, a handler of C's `exit` waits in vain for Ray to end its gRPC, and complains.

    Handlers run last first, and after Python has finished. So these two, which flush C's streams
    and exit with the same status, keep it from running.
    """
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def without_monitors() -> contextlib.AbstractContextManager[None]:
    """A head started inside this has no autoscaler, log monitor or dashboard."""
    names = "start_monitor", "start_log_monitor", "start_api_server"
    return _replaced(node.Node, **dict.fromkeys(names, lambda *_, **__: None))


@contextlib.contextmanager
def agents_on(
    ports: dict[str, int],
    sockets: Path | None = None,
    setup_worker: str | None = None,
    untold: Collection[str] = (),
) -> Iterator[None]:
    """A node started inside this uses these `AGENT_PORTS`, which `ray.init` cannot be given.

    Its sockets go in the folder `sockets`, since Ray's own paths can be too long for one.
    `setup_worker` takes the place of `SETUP_WORKER`. A head opens no port for Ray Client.
    The rest of Ray is told that the node has none of the ports in `untold`.
    """
    names = {"raylet_socket_name": "raylet", "plasma_store_socket_name": "plasma"}
    paths = {key: str(sockets / name) for key, name in names.items()} if sockets else {}
    usual_parameters, usual_start = parameter.RayParams, services.start_ray_process

    def parameters(**given: Any) -> Any:
        own = {"setup_worker_path": setup_worker, "ray_client_server_port": None}
        return usual_parameters(**{**given, **ports, **paths, **own})

    def start(command: list[str], kind: str, *more: Any, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:
            told = {AGENT_HTTP_PORT: ports[AGENT_HTTP_PORT]} | dict.fromkeys(untold, -1)
            command = [*command, *(f"--{name}={port}" for name, port in told.items())]
        return usual_start(command, kind, *more, **options)

    with _replaced(parameter, RayParams=parameters), _replaced(services, start_ray_process=start):
        yield


class DormantNode:
    """A node whose dashboard, agents and log monitor start when they are first needed."""

    def __init__(self, host: str, ports: dict[str, int], dashboard_port: int) -> None:
        self._agent = host, ports[AGENT_HTTP_PORT]
        self._dashboard = "127.0.0.1", dashboard_port
        self._commands = {
            ray_constants.PROCESS_TYPE_DASHBOARD: dormant.command(self._dashboard, self._agent),
            ray_constants.PROCESS_TYPE_DASHBOARD_AGENT: dormant.command(self._agent),
            ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT: dormant.command(
                (host, ports["runtime_env_agent_port"])
            ),
        }
        self._is_awake = False

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        usual_start = node.Node.start_api_server

        def start_api_server(head: Any, **options: Any) -> None:
            address = "{}:{}".format(*self._dashboard).encode()  # Ray waits until this is there.
            key, space = ray_constants.DASHBOARD_ADDRESS, ray_constants.KV_NAMESPACE_DASHBOARD
            head.get_gcs_client().internal_kv_put(key.encode(), address, True, space)
            usual_start(head, **options)

        def keep(started: Any) -> None:
            self._node = started

        commands = {_PYTHON_COMMAND: lambda kind, *_, **__: self._commands[kind]}
        with (
            _replaced(node.Node, start_api_server=start_api_server, start_log_monitor=keep),
            _replaced(services, **commands),
        ):
            yield

    def is_running(self) -> bool:
        kinds = ray_constants.PROCESS_TYPE_GCS_SERVER, ray_constants.PROCESS_TYPE_RAYLET
        return not any(kind in kinds for kind, _ in self._node.dead_processes())

    def wake_if_watched(self) -> None:
        """Once the head's dashboard runs, it shows this node, and jobs get its workers' output."""
        with contextlib.suppress(ray.exceptions.RayError):  # The head is silent.
            store = self._node.get_gcs_client()
            if not self._is_awake and store.internal_kv_get(_DASHBOARD_RUNS, None, _KV_S):
                self._is_awake = True
                dormant.wake(self._agent)
                self._node.start_log_monitor()
