"""`stagecoach stop`"""

from argparse import Namespace

from cluster.errors import ConfigError
from cluster.runtime.membership import client
from serving.cli.display.terminal import say
from serving.cli.listed import stop


def run(arguments: Namespace) -> None:
    with client.daemon() as line:
        listings = next(client.views(line)).listings
        chosen = [one for one in listings if arguments.name in (None, one.name, one.route)]
        if not listings and not arguments.name:
            say("Nothing is being served.")
            return
        if len(chosen) != 1:
            served = ", ".join(f"{one.name} at {one.route}" for one in listings) or "nothing"
            raise ConfigError(
                f"give the name or the route of one model. The cluster serves {served}"
            )
        stop(line, chosen[0].id, 0 if arguments.force else chosen[0].shutdown_wait)
    say(f"{chosen[0].name} has stopped.")
