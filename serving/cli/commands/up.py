"""`stagecoach up`"""

from argparse import Namespace

from cluster.runtime.membership.addresses import ALONE
from cluster.runtime.membership.lifecycle import up
from serving.cli.display.progress import Progress
from serving.cli.display.terminal import note
from serving.cli.own_cluster import flags_of, note_listings


def run(arguments: Namespace) -> None:
    with Progress() as progress:
        line = up(flags_of(arguments), progress.step)
    note_listings()
    if f" {ALONE}:" in line:
        note("no other machine can join at this address: run `stagecoach down`, and then `up`")
    print(line)  # One line at any width.
