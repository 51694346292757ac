"""`stagecoach repartition`"""

from argparse import Namespace

from cluster.config.split import SPLIT_FLAGS
from serving.cli.remote import Remote, show


def run(arguments: Namespace) -> None:
    split = {key: getattr(arguments, key) for key in SPLIT_FLAGS}
    show(Remote(arguments).change("repartition", split, arguments.replica), arguments.json)
