"""`stagecoach repartition`"""

from argparse import Namespace

from cluster.plan.replan import SPLIT_KEYS
from serving.cli.remote import Remote, show


def run(arguments: Namespace) -> None:
    split = {key: getattr(arguments, key) for key in SPLIT_KEYS}
    show(Remote(arguments).change("repartition", split, arguments.replica), arguments.json)
