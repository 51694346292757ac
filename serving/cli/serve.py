"""`stagecoach serve`"""

import sys
import time
from argparse import Namespace
from contextlib import ExitStack

from cluster.config import Settings
from serving.cli import drawing, stop_on_signals
from serving.cli.arguments import settings_of
from serving.cli.progress import Progress


def run(arguments: Namespace) -> None:
    settings = settings_of(arguments)
    from cluster.runtime.connection import will_be_private
    from cluster.runtime.model import inspect_model
    from serving.serve_instance import check_port_is_free
    from serving.server import States, serving

    if will_be_private(settings.address):
        check_port_is_free(settings)
    with ExitStack() as stack:
        with Progress() as progress:

            def follow(states: States) -> None:
                for state in states.values():
                    progress.follow(state)

            model = inspect_model(settings, progress.step)
            if not (settings.stage_count or settings.nodes or model.shards):
                settings = settings.model_copy(update={"stages": arguments.default_stages})
            server = stack.enter_context(serving(model, settings, progress.step))
            stop_on_signals()  # Ray has put in a handler of its own.
            states = server.wait_until_ready(follow)
        _announce(settings, states, server.url)
        try:
            while True:
                time.sleep(2)
                server.status()
                for replica, state in server.states().items():
                    if state["state"] != states[replica]["state"]:
                        news = f"pipeline {replica} is {state['state']}: {state['detail']}"
                        print(news.rstrip(": "), file=sys.stderr, flush=True)
                    states[replica] = state
        except KeyboardInterrupt:
            print("stopping", file=sys.stderr, flush=True)


def _announce(settings: Settings, states: dict[int, dict], url: str) -> None:
    out = drawing.console()
    for replica, state in sorted(states.items()):
        if len(states) > 1:
            out.print(f"Replica {replica}")
        drawing.show_split(out, state["stages"])
    out.print(f"Serving {settings.model_name} at {url}/v1", soft_wrap=True)
