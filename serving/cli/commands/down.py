"""`stagecoach down`"""

from argparse import Namespace

from cluster.runtime.membership.leaving import down
from serving.cli.display.progress import Progress
from serving.cli.display.terminal import say
from serving.cli.own_cluster import others_in


def run(arguments: Namespace) -> None:
    with Progress() as progress:
        last = down(arguments.force, arguments.timeout, progress.step)
    if not last:
        say("Nothing that `stagecoach up` or `join` started runs on this machine.")
    elif last is True:
        say("What `stagecoach up` or `join` started on this machine has ended.")
    elif others := others_in(last):
        say(f"This machine has left the cluster, which goes on with {others}.")
    else:
        kept = ", ".join(listing.name for listing in last.listings if listing.is_detached)
        say(f"The cluster has ended.{f' `stagecoach up` brings back {kept}.' * bool(kept)}")
