"""`stagecoach serve`"""

import itertools
import os
import signal
import stat
import sys
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from cluster.config import Settings
from cluster.errors import ConfigError, PipelineError
from cluster.runtime.membership import client, lifecycle
from serving.cli import listed, stop_on_signals
from serving.cli.arguments import settings_of
from serving.cli.display import drawing
from serving.cli.display.progress import Progress
from serving.cli.display.terminal import note, say
from serving.cli.own_cluster import is_own_cluster, note_cluster
from serving.deploy.certificate import check_certificate

if TYPE_CHECKING:
    from cluster.runtime.model_info import ModelInfo
    from serving.deploy.owner import States

_TICK_S, _TICKS_PER_POLL = 0.25, 6
_TICKS_PER_SERVE_STATUS = 18  # Serve's status is slow to compute, and takes CPU from the stages.


def run(arguments: Namespace) -> None:
    settings = settings_of(arguments)
    address = settings.cluster.address or os.environ.get("RAY_ADDRESS")
    if arguments.detach and not address and not client.is_member():
        with Progress() as progress:
            lifecycle.start_alone(progress.step)
    if is_own_cluster(address):
        _serve_as_member(settings, arguments)
    elif arguments.detach:
        raise ConfigError(
            "--detach is for the cluster of `stagecoach up`, and takes no other address: on a Ray "
            "of your own, use `ray job submit --no-wait` or `serve deploy`"
        )
    else:
        _serve_on_ray(settings, arguments)


def _inspected(
    settings: Settings, arguments: Namespace, progress: Progress
) -> tuple["ModelInfo", Settings]:
    from cluster.runtime.model_info import inspect_model

    model = inspect_model(settings, progress.step)
    if not (settings.split.stage_count or settings.split.nodes or model.shards):
        settings = settings.updated(stages=arguments.default_stages)
    return model, settings


def _serve_as_member(settings: Settings, arguments: Namespace) -> None:
    check_certificate(settings.server)
    with client.daemon() as line:
        note_cluster(view := next(client.views(line)))
        listed.listing_for(settings, view, arguments.detach)
        from cluster.runtime.pinned_model import pack

        with Progress() as progress:
            model, settings = _inspected(settings, arguments, progress)
            listing = replace(
                listed.listing_for(settings, view, arguments.detach), model=pack(model)
            )
            view = listed.start(line, listing, progress)
        assert view.front
        urls = [url + listing.route.rstrip("/") for url in view.front.urls]
        asked_to_stop = _gentle_stops()
        try:
            _announce(settings, view.servers[listing.id].descriptions, urls)
            if arguments.detach:
                say("`stagecoach logs` shows its log, and `stagecoach stop` ends it.")
            else:
                listed.follow(listing, lambda: asked_to_stop)
        except KeyboardInterrupt:
            if not arguments.detach:
                listed.stop(line, listing.id, 0)


def _gentle_stops() -> list[int]:
    """The signals that have come, of those that let open requests finish."""
    numbers: list[int] = []

    def take(number: int, _: object) -> None:
        numbers.append(number)
        for stream in (sys.stdout, sys.stderr) if number == signal.SIGHUP else ():
            if stat.S_ISCHR(os.fstat(stream.fileno()).st_mode):  # Its terminal has gone.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, take)
    return numbers


def _serve_on_ray(settings: Settings, arguments: Namespace) -> None:
    from cluster.runtime.ray_env import compat
    from cluster.runtime.ray_env.connect import WORKERS, preparing, will_be_private

    # A lone replica takes the port itself. The proxy would add a Ray hop to every chunk.
    is_alone, address = settings.cluster.replicas == 1, settings.cluster.address
    variables = compat.private_serve_variables(settings.server.port if is_alone else None)
    with ExitStack() as stack:
        stack.enter_context(preparing(address, variables, [*WORKERS, "serving.deploy.preload"]))
        from serving.deploy.port import claim_port
        from serving.deploy.server import serving

        if will_be_private(address):
            claim_port(settings.server)
        with Progress() as progress:

            def follow(states: "States") -> None:
                for state in states.values():
                    progress.follow(state)

            model, settings = _inspected(settings, arguments, progress)
            server = stack.enter_context(serving(model, settings, progress.step))
            stop_on_signals()  # Ray has put in a handler of its own.
            states = server.wait_until_ready(follow)
        asked_to_stop = _gentle_stops()
        server.on_log = note
        try:
            _announce(
                settings, [states[n] for n in sorted(states)], [server.url, *server.other_urls]
            )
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


def _announce(settings: Settings, states: Sequence[Mapping[str, Any]], urls: list[str]) -> None:
    url, *others = urls
    for replica, state in enumerate(states):
        if len(states) > 1:
            say(f"Replica {replica}")
        drawing.show_split(state["stages"])
        drawing.show_memory(state)
    # In one write, since a script may stop reading at the first of these lines.
    lines = [f"Serving {settings.model.name} at {url}/v1"]
    lines += [f"Also at {other}/v1" for other in others]
    say("\n".join([*lines, f"Status page and chat: {url}/dashboard"]))
