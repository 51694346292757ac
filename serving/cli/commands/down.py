"""`stagecoach down`"""

from argparse import Namespace

from cluster.runtime.membership.lifecycle import down
from serving.cli.display.progress import Progress
from serving.cli.display.terminal import say


def run(arguments: Namespace) -> None:
    with Progress() as progress:
        member = down(arguments.force, arguments.timeout, progress.step)
    if not member:
        say("Nothing that `stagecoach up` or `join` started runs on this machine.")
    elif member.is_head:
        say(f"The cluster at {member.head} has ended.")
    else:
        say(f"This machine has left the cluster at {member.head}.")
