"""`stagecoach consolidate`"""

from argparse import Namespace

from cluster.training.consolidate import consolidate_checkpoint
from serving.cli.display.progress import Progress
from serving.cli.display.terminal import say


def run(arguments: Namespace) -> None:
    with Progress() as progress:
        consolidate_checkpoint(arguments.folder, arguments.out, on_progress=progress.step)
    say(f"Wrote {arguments.out}")
