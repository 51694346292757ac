"""`stagecoach join`"""

import getpass
import sys
from argparse import Namespace

from cluster.config.parts import TOKEN_VARIABLE
from cluster.errors import ConfigError
from cluster.runtime.membership.lifecycle import join
from serving.cli.display.progress import Progress
from serving.cli.display.terminal import say
from serving.cli.own_cluster import flags_of, note_listings


def run(arguments: Namespace) -> None:
    flags, token = flags_of(arguments), arguments.token or (arguments.head and _typed_token())
    with Progress() as progress:
        view = join(arguments.head, token, flags, progress.step)
    note_listings()
    head = f", whose head is {view.head.name}" if view.head else ""
    where = f" at {arguments.head}" if arguments.head else ""
    say(f"This machine has joined the cluster{where}{head}.")


def _typed_token() -> str:
    """It then stays out of the shell's history and of process lists."""
    try:
        token = getpass.getpass("Token: ") if sys.stdin.isatty() else sys.stdin.readline(1000)
    except (EOFError, UnicodeError):
        token = ""
    if not token.strip():
        raise ConfigError(f"no token was given: type it, or use --token or ${TOKEN_VARIABLE}")
    return token.strip()
