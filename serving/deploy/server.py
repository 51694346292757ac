"""Serve for as long as this process lives."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

import ray
from ray import serve

from cluster.config import Settings
from cluster.errors import PipelineError
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.ray_env import departures
from cluster.runtime.ray_env.calls import ON_HEAD, failure, ray_errors_as
from cluster.runtime.ray_env.connect import connected, will_be_private
from cluster.runtime.ray_env.liveness import is_watching, ray_loss
from serving.deploy import serve_instance
from serving.deploy.deployment import application
from serving.deploy.owner import Owner, States

_LAST_REPORT_S, _FLUSH_S = 10, 1


class Server:
    def __init__(self, settings: Settings, app: serve_instance.ServeApp) -> None:
        self.on_log: Callable[[str], None] = lambda _: None  # Called with the replicas' log lines.
        self._settings, self._name, self._owner = settings, app.name, app.owner
        server = settings.server
        with ray_errors_as(PipelineError):
            urls: list[str] = ray.get(
                app.owner.urls.remote(server.host, server.port, server.route_prefix)
            )
        self.url, *self.other_urls = urls

    def check_ray(self) -> None:
        if why := ray_loss():
            time.sleep(_FLUSH_S)  # The replica has seen it too, and is telling its clients.
            raise PipelineError(why)

    def is_cluster_ending(self) -> bool:
        # A private Ray is not `down`'s to end, and a call to one that has just died would hang.
        return not is_watching() and departures.EVERYONE in departures.announced()

    def states(self) -> States:
        self.check_ray()
        try:
            states, lines = ray.get(self._owner.poll.remote(), timeout=60)
        except ray.exceptions.RayError as error:
            self.check_ray()
            raise PipelineError(f"lost contact with Ray's head: {failure(error)}") from error
        for line in lines:
            self.on_log(line)
        return states

    def finish(self, wait_s: float | None = None) -> None:
        """Admit no more requests, and give the open ones `wait_s`, or `shutdown_wait`, seconds."""
        wait_s = self._settings.server.shutdown_wait if wait_s is None else wait_s
        self._owner.stop.remote(wait_s)
        deadline = time.monotonic() + wait_s + _LAST_REPORT_S
        while time.monotonic() < deadline:
            if all(state["has_stopped"] for state in self.states().values()):
                return
            time.sleep(0.1)

    def status(self) -> str:
        """Serve's view of the application."""
        self.check_ray()
        overview = serve.status().applications.get(self._name)
        if overview is None:
            raise PipelineError(f"the Serve application '{self._name}' was deleted")
        if overview.status == "DEPLOY_FAILED":
            messages = [part.message for part in overview.deployments.values()]
            lines = "\n".join([overview.message, *messages]).strip().splitlines()
            raise PipelineError(f"Serve could not start the pipeline: {lines[-1]}")
        return overview.status

    def wait_until_ready(self, on_states: Callable[[States], None]) -> States:
        while True:
            states = self.states()
            on_states(states)
            for state in states.values():
                if state["state"] == "failed":
                    raise PipelineError(state["detail"])
            ready = sum(state["state"] == "ready" for state in states.values())
            if self.status() == "RUNNING" and ready == self._settings.cluster.replicas:
                return states
            time.sleep(0.2)


@contextlib.contextmanager
def serving(
    model: ModelInfo, settings: Settings, report: Callable[[str], None], resumes: bool = False
) -> Iterator[Server]:
    """The application is still starting when this yields. A private Ray must be `preparing`.

    If it `resumes` a model that was being served, give the `max_model_len` that that had.
    """
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    private = will_be_private(settings.cluster.address)
    report("starting Ray" if private else "joining Ray")
    with connected(settings.cluster.address):
        report("starting Ray Serve")
        owner = ray.remote(Owner).options(num_cpus=0, resources=ON_HEAD).remote()
        serve_app = serve_instance.claim_route(settings, private, owner)
        try:
            target = serve.RunTarget(
                application(model, settings, serve_app, resumes),
                serve_app.name,
                settings.server.route_prefix,
            )
            serve.run_many([target], wait_for_applications_running=False)
            yield Server(settings, serve_app)
        finally:
            if not private:  # A private Ray is about to end, and everything on it.
                serve_app.leave()
                ray.kill(owner)
