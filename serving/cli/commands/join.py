"""`stagecoach join`"""

from argparse import Namespace

from cluster.runtime.membership.lifecycle import join
from serving.cli.display.progress import Progress
from serving.cli.display.terminal import say


def run(arguments: Namespace) -> None:
    with Progress() as progress:
        join(arguments.head, arguments.token, arguments.host, arguments.cpus, progress.step)
    say(f"This machine has joined the cluster at {arguments.head}.")
