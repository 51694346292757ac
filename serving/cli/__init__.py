"""The `stagecoach` command. Each subcommand imports what it needs, so mistakes show at once."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from cluster.errors import StagecoachError, one_line
from serving.cli.arguments import parse
from serving.cli.display.terminal import fitted, note

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    warnings.formatwarning = _warning
    gc.set_threshold(100_000)  # Importing torch otherwise spends a fifth of its time collecting.
    stop_on_signals()
    try:
        code = import_module(f"serving.cli.commands.{arguments.command}").run(arguments)
    except StagecoachError as error:
        note(f"stagecoach: error: {one_line(error)}")
        code = 1
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141
    sys.exit(code or 0)


def _warning(message: Warning | str, *_: object, **__: object) -> str:
    return fitted(f"stagecoach: warning: {message}\n", sys.stderr)


def stop_on_signals() -> None:
    """The first signal unwinds like Ctrl-C. Later ones must not interrupt the clean-up."""

    def stop(*_: Any) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, stop)
