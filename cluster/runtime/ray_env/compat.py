"""Let a Ray node start however slowly its agents do.

The raylet dies if an agent that picks its own port takes over 15 s to say which, and a busy
machine can take that long to import Ray. No setting changes the limit, so we pick the ports.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ray._private import parameter, ray_constants, services

from cluster.runtime.transport.net import reserved_port

ANSWER_WAIT = {"RAY_agent_register_timeout_ms": "300000"}  # For their first answer. Ray's is 30 s.
_HTTP_PORT = "dashboard_agent_listen_port"
_PORTS = _HTTP_PORT, "metrics_agent_port", "metrics_export_port", "runtime_env_agent_port"


@contextlib.contextmanager
def agent_ports() -> Iterator[dict[str, int]]:
    """Keep them for as long as the agents may still be starting."""
    with contextlib.ExitStack() as held:
        yield {name: held.enter_context(reserved_port()) for name in _PORTS}


@contextlib.contextmanager
def agents_on(ports: dict[str, int]) -> Iterator[None]:
    """Start a node inside this. `ray.init` takes no ports, and tells the raylet of only three."""
    usual_parameters, usual_start = parameter.RayParams, services.start_ray_process

    def parameters(**given: Any) -> Any:
        return usual_parameters(**{**given, **ports})

    def start(command: list[str], kind: str, *more: Any, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:
            command = [*command, f"--{_HTTP_PORT}={ports[_HTTP_PORT]}"]
        return usual_start(command, kind, *more, **options)

    parameter.RayParams, services.start_ray_process = parameters, start
    try:
        yield
    finally:
        parameter.RayParams, services.start_ray_process = usual_parameters, usual_start
