"""`stagecoach service`"""

from argparse import Namespace

from cluster.runtime.membership import unit
from serving.cli.display.terminal import say


def run(arguments: Namespace) -> None:
    if arguments.action == "show":
        print(unit.text(), end="")
    elif arguments.action == "install":
        say(f"Installed {unit.install()}. At each boot, this machine returns to its cluster.")
    else:
        say(f"Removed {path}." if (path := unit.uninstall()) else "No unit was installed.")
