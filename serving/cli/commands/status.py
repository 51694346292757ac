"""`stagecoach status`"""

from argparse import Namespace

from serving.cli.remote import Remote, show


def run(arguments: Namespace) -> int:
    show(states := Remote(arguments).states(), arguments.json)
    return 0 if all(state["state"] == "ready" for state in states) else 1
