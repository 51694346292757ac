"""`stagecoach up`"""

from argparse import Namespace

from cluster.runtime.membership.lifecycle import up
from serving.cli.display.progress import Progress


def run(arguments: Namespace) -> None:
    with Progress() as progress:
        ports = arguments.port, arguments.dashboard_port
        member = up(arguments.host, *ports, arguments.cpus, progress.step)
    print(f"stagecoach join {member.head} --token {member.token}")  # One line at any width.
