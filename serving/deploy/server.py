"""Serve for as long as this process lives."""

import contextlib
import time
from collections.abc import Callable, Iterator

import ray
from ray.actor import ActorHandle

from cluster.config import Settings
from cluster.errors import PipelineError
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.ray_env import departures
from cluster.runtime.ray_env.calls import ON_HEAD, failure, ray_errors_as
from cluster.runtime.ray_env.connect import connected, will_be_private
from cluster.runtime.ray_env.liveness import is_watching, ray_loss
from serving.deploy.engine_actor import engine_actors
from serving.deploy.owner import Owner, States

_LAST_REPORT_S, _FLUSH_S = 10, 1


class Server:
    def __init__(self, settings: Settings, owner: ActorHandle, status: Callable[[], str]) -> None:
        self.on_log: Callable[[str], None] = lambda _: None  # Called with the replicas' log lines.
        self._settings, self._owner, self._status = settings, owner, status
        self.url, self.other_urls = "", list[str]()  # Unless its fronts are other processes.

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
        """In Serve's words. It raises if the replicas cannot be started."""
        self.check_ray()
        return self._status()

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
    model: ModelInfo,
    settings: Settings,
    report: Callable[[str], None],
    resumes: bool = False,
    behind_fronts: bool = False,
) -> Iterator[Server]:
    """The replicas are still starting when this yields. A private Ray must be `preparing`.

    If it `resumes` a model that was being served, give the `max_model_len` that that had.
    Replicas `behind_fronts` serve no HTTP, and each reports its `engine_port`.
    """
    private = will_be_private(settings.cluster.address)
    report("starting Ray" if private else "joining Ray")
    with connected(settings.cluster.address), contextlib.ExitStack() as stack:
        report("starting the engine" if behind_fronts else "starting Ray Serve")
        owner = ray.remote(Owner).options(num_cpus=0, resources=ON_HEAD).remote()
        if not private:
            stack.callback(ray.kill, owner)
        if behind_fronts:
            status = stack.enter_context(engine_actors(model, settings, owner, resumes))
            yield Server(settings, owner, status)
            return
        from serving.deploy.deployment import deployed  # Serve is slow to import.

        status = stack.enter_context(deployed(model, settings, owner, resumes, private))
        server = Server(settings, owner, status)
        with ray_errors_as(PipelineError):
            server.url, *server.other_urls = ray.get(owner.urls.remote(settings.server))
        yield server
