"""`stagecoach drain`"""

from argparse import Namespace

from serving.cli.remote import Remote, show


def run(arguments: Namespace) -> None:
    body = {"node": arguments.node, "undo": arguments.undo}
    show(Remote(arguments).change("drain", body), arguments.json)
