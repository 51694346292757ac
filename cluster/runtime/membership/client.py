"""How a command, a front or a runner reaches the daemon of its own machine."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator

from cluster.errors import ConfigError, PipelineError
from cluster.runtime.membership import record
from cluster.runtime.membership.view import AskView, View
from cluster.runtime.membership.wire import BlockingLine
from cluster.runtime.transport.peer import LinkError

_ANSWER_S = 120


@contextlib.contextmanager
def daemon(timeout_s: float = _ANSWER_S) -> Iterator[BlockingLine]:
    """Its calls are in `view.py`."""
    if not (machine := record.recorded()) or not record.is_running():
        raise ConfigError("this machine is in no cluster: run `stagecoach up` or `join` first")
    try:
        sock = socket.create_connection(("127.0.0.1", machine.port), timeout_s)
    except OSError as error:
        raise LinkError(f"this machine's daemon does not answer ({error.strerror})") from error
    with contextlib.closing(
        BlockingLine(sock, record.machine_file("pem"), machine.id, timeout_s)
    ) as line:
        yield line


def is_member() -> bool:
    return record.is_running() and bool(record.recorded())


def views(line: BlockingLine, wait_s: float = 5) -> Iterator[View]:
    """At each change, and at least every `wait_s`. `LinkError` says that the daemon has ended."""
    revision = -1
    while True:
        yield (view := line.ask(AskView(revision, wait_s)))
        revision = view.revision


def view_when(
    line: BlockingLine, is_done: Callable[[View], object], timeout_s: float, what: str
) -> View:
    """`what` is what has not happened, if the time runs out."""
    deadline = time.monotonic() + timeout_s
    for view in views(line, 1):
        if is_done(view):
            return view
        if time.monotonic() > deadline:
            break
    raise PipelineError(f"{what} within {timeout_s:g} s: see `stagecoach logs`")
