"""`stagecoach logs`"""

import contextlib
from argparse import Namespace
from collections import deque

from cluster.errors import ConfigError, os_errors_as
from cluster.runtime.membership import client, record
from cluster.runtime.membership.view import AskLog
from cluster.runtime.transport.peer import LinkError
from serving.cli.display.terminal import say

_WAIT_S = 5


def run(arguments: Namespace) -> None:
    if not (path := record.machine_file("log")).exists():
        raise ConfigError("this machine has no log, since `stagecoach up` or `join` has not run")
    with contextlib.ExitStack() as stack:
        line = stack.enter_context(client.daemon()) if arguments.follow else None
        count = line.ask(AskLog())[0] if line else 0
        with os_errors_as(ConfigError, f"cannot read {path}"), path.open(errors="replace") as file:
            last = deque(file, arguments.lines)
        for text in last:
            say(text.rstrip("\n"))
        with contextlib.suppress(LinkError):  # The daemon has ended, and so has its log.
            while line:
                count, lines = line.ask(AskLog(count, _WAIT_S))
                for text in lines:
                    say(text)
