"""`stagecoach repartition`"""

from argparse import Namespace

from cluster.config.split import SPLIT_FLAGS
from cluster.errors import ConfigError
from serving.cli.remote import remotes, show


def run(arguments: Namespace) -> None:
    split = {key: getattr(arguments, key) for key in SPLIT_FLAGS}
    remote, *others = remotes(arguments)
    if others:
        raise ConfigError("the cluster serves several models: give --url the address of one")
    show(remote.change("repartition", split, arguments.replica), arguments.json)
