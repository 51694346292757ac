"""`stagecoach status`"""

from argparse import Namespace

from serving.cli.remote import remotes, show


def run(arguments: Namespace) -> int:
    first, *rest = (remote.states() for remote in remotes(arguments))
    show(first, arguments.json, others := [state for states in rest for state in states])
    return 0 if all(state["state"] == "ready" for state in [*first, *others]) else 1
