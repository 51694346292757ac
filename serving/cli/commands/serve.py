"""`stagecoach serve`"""

import itertools
import signal
import time
from argparse import Namespace
from contextlib import ExitStack
from typing import TYPE_CHECKING

from cluster.config import Settings
from cluster.errors import PipelineError
from serving.cli import stop_on_signals
from serving.cli.arguments import settings_of
from serving.cli.display import drawing
from serving.cli.display.progress import Progress
from serving.cli.display.terminal import note, say

if TYPE_CHECKING:
    from serving.deploy.owner import States

_TICK_S, _TICKS_PER_POLL = 0.25, 6
_TICKS_PER_SERVE_STATUS = 18  # Serve's status is slow to compute, and takes CPU from the stages.


def run(arguments: Namespace) -> None:
    settings = settings_of(arguments)
    from cluster.runtime.ray_env import compat
    from cluster.runtime.ray_env.connect import WORKERS, preparing, will_be_private

    # A lone replica takes the port itself. The proxy would add a Ray hop to every chunk.
    is_alone, address = settings.cluster.replicas == 1, settings.cluster.address
    variables = compat.private_serve_variables(settings.server.port if is_alone else None)
    with ExitStack() as stack:
        stack.enter_context(preparing(address, variables, [*WORKERS, "serving.deploy.preload"]))
        from cluster.runtime.model_info import inspect_model
        from serving.deploy.serve_instance import check_port_is_free
        from serving.deploy.server import serving

        if will_be_private(address):
            check_port_is_free(settings.server)
        with Progress() as progress:

            def follow(states: "States") -> None:
                for state in states.values():
                    progress.follow(state)

            model = inspect_model(settings, progress.step)
            if not (settings.split.stage_count or settings.split.nodes or model.shards):
                settings = settings.updated(stages=arguments.default_stages)
            server = stack.enter_context(serving(model, settings, progress.step))
            stop_on_signals()  # Ray has put in a handler of its own.
            states = server.wait_until_ready(follow)
        asked_to_stop: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, _: asked_to_stop.append(number))
        server.on_log = note
        try:
            _announce(settings, states, server.url, server.other_urls)
            for tick in itertools.count(1):
                time.sleep(_TICK_S)
                server.check_ray()
                if asked_to_stop:
                    return server.finish()
                if tick % _TICKS_PER_SERVE_STATUS == 0:
                    server.status()
                if tick % _TICKS_PER_POLL == 0:
                    _check(server.states())
                    if server.is_cluster_ending():
                        server.on_log("stopping, since `stagecoach down` is ending the cluster")
                        return server.finish()
        except KeyboardInterrupt:
            server.finish(wait_s=0)


def _check(states: "States") -> None:
    """A lone replica that has failed is past recovery. Serve replaces one of several."""
    for state in states.values():
        if state["state"] == "failed" and state["replicas"] == 1:
            raise PipelineError(state["detail"])


def _announce(settings: Settings, states: "States", url: str, others: list[str]) -> None:
    for replica, state in sorted(states.items()):
        if len(states) > 1:
            say(f"Replica {replica}")
        drawing.show_split(state["stages"])
        drawing.show_memory(state)
    # In one write, since a script may stop reading at the first of these lines.
    lines = [f"Serving {settings.model.name} at {url}/v1"]
    lines += [f"Also at {other}/v1" for other in others]
    say("\n".join([*lines, f"Status page and chat: {url}/dashboard"]))
