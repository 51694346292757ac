"""`stagecoach drain`"""

from argparse import Namespace

from serving.cli.remote import remotes, show


def run(arguments: Namespace) -> None:
    body = {"node": arguments.node, "undo": arguments.undo}
    first, *rest = (remote.change("drain", body) for remote in remotes(arguments))
    show(first, arguments.json, [state for states in rest for state in states])
