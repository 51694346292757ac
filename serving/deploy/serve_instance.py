"""Share a cluster's one Ray Serve with whatever else runs on it."""

import contextlib
from typing import NamedTuple

import ray
from ray import serve
from ray.actor import ActorHandle
from ray.serve.exceptions import RayServeException

from cluster.config import Settings
from cluster.config.parts import ServerSettings
from cluster.errors import ConfigError, PipelineError
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.calls import ray_errors_as

_LOOPBACK = {"localhost": "127.0.0.1"}
_DEFAULT_ADDRESS = "127.0.0.1", 8000


class ServeApp(NamedTuple):
    """Our application's name, whether Serve was started for it, and its command's `Owner`."""

    name: str
    started_serve: bool
    owner: ActorHandle

    def status(self) -> str:
        overview = serve.status().applications.get(self.name)
        if overview is None:
            raise PipelineError(f"the Serve application '{self.name}' was deleted")
        if overview.status == "DEPLOY_FAILED":
            messages = [part.message for part in overview.deployments.values()]
            lines = "\n".join([overview.message, *messages]).strip().splitlines()
            raise PipelineError(f"Serve could not start the pipeline: {lines[-1]}")
        return overview.status

    def leave(self) -> None:
        """Remove our application. Serve goes too if we started it and it has no other."""
        if not compat.serve_address():
            return
        with contextlib.suppress(ray.exceptions.RayError, RayServeException):
            if self.started_serve and serve.status().applications.keys() <= {self.name}:
                serve.shutdown()
            else:
                serve.delete(self.name)


def check_address(settings: ServerSettings, only_if_given: bool = False) -> None:
    """A running Serve would ignore another host, port or certificate, with only a warning."""
    change = "set http_options in the Serve config" if only_if_given else "shut Serve down"
    own = compat.serve_certificate()
    if settings.ssl_certfile != own and (settings.ssl_certfile or not only_if_given):
        has = f"serves HTTPS with {own}" if own else "serves plain HTTP"
        raise ConfigError(f"this cluster's Serve {has}: make --ssl-certfile agree, or {change}")
    given = {"host", "port"} & settings.model_fields_set if only_if_given else {"host", "port"}
    if not given:
        return
    host, port = compat.serve_address() or _DEFAULT_ADDRESS
    wrong_host = _LOOPBACK.get(host, host) != _LOOPBACK.get(settings.host, settings.host)
    if ("port" in given and port != settings.port) or ("host" in given and wrong_host):
        raise ConfigError(
            f"this cluster's Serve listens on {host} port {port}, so it cannot serve on "
            f"{settings.host} port {settings.port}: use its host and port, or {change}"
        )


def claim_route(settings: Settings, private: bool, owner: ActorHandle) -> ServeApp:
    """Start Serve, or check that the running one has our address and a free route."""
    prefix = settings.server.route_prefix
    name = "stagecoach" + prefix.rstrip("/").replace("/", "-")
    if not compat.serve_address():
        if not private:
            with ray_errors_as(PipelineError):
                ray.get(owner.claim_port.remote(settings.server))
        # Serve wants a proxy even where the replica listens itself. It then takes any port.
        direct = private and settings.cluster.replicas == 1
        serve.start(
            proxy_location="HeadOnly",
            http_options={
                "host": settings.server.host,
                "port": 0 if direct else settings.server.port,
                "ssl_certfile": settings.server.ssl_certfile,
                "ssl_keyfile": settings.server.ssl_keyfile or settings.server.ssl_certfile,
            },
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )
        return ServeApp(name, started_serve=True, owner=owner)
    check_address(settings.server)
    for other, route in compat.serve_routes().items():
        if other == name or route == prefix:
            raise ConfigError(
                f"the Serve application '{other}' already has the route {prefix}: "
                "stop it, or choose another with --route-prefix"
            )
    return ServeApp(name, started_serve=False, owner=owner)
