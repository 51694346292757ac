"""Show progress on stderr: live bars on a terminal, plain lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    SpinnerColumn,
    TaskID,
    TaskProgressColumn,
    TextColumn,
)
from rich.progress import Progress as Bars

_LOG_STEPS = 4  # Lines that a log gets for each bar.
_LOG_EVERY_S = 10


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        text = TextColumn("{task.description}", markup=False)
        self._bars = Bars(
            SpinnerColumn(), text, BarColumn(), TaskProgressColumn(),
            console=self._console, transient=True, refresh_per_second=4, redirect_stdout=False,
        )  # fmt: skip
        self._tasks: dict[str, tuple[str, TaskID]] = {}
        self._logged: dict[str, tuple[str, int]] = {}

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def step(self, what: str, done: int = 0, total: int = 0, who: str = "") -> None:
        text = f"{who}: {what}" if who else what
        if not self._console.is_terminal:
            mark = what, _LOG_STEPS * done // (total or 1)
            if self._logged.get(who) != mark:
                self._logged[who] = mark
                self._console.print(text + (f" {done / total:.0%}" if total > 1 else ""))
            return
        shown, task = self._tasks.get(who, (None, None))
        if task is None or shown != what:
            if task is not None:
                self._bars.remove_task(task)
            task = self._bars.add_task(text, total=None)
            self._tasks[who] = what, task
        self._bars.update(task, completed=done, total=total or None)

    def follow(self, state: Mapping[str, Any]) -> None:
        """`state` is one replica's answer to `/v1/pipeline`."""
        if state["state"] != "starting":
            return
        replica = f"replica {state['replica']}" if state["replicas"] > 1 else ""
        self.step(state["detail"], who=replica)
        for stage in state["stages"]:
            self.step(**stage["progress"], who=f"{replica} stage {stage['stage']}".strip())


@contextlib.contextmanager
def counting(things: str, done: int, total: int) -> Iterator[Callable[[int], None]]:
    """For work that may take hours. Call what it yields with how many are done."""
    if (console := Console(stderr=True)).is_terminal:
        columns = *Bars.get_default_columns(), MofNCompleteColumn()
        with Bars(*columns, console=console, transient=True, refresh_per_second=4) as bars:
            task = bars.add_task(things, completed=done, total=total)
            yield lambda done: bars.update(task, completed=done)
        return
    due = 0.0

    def log(done: int) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _LOG_EVERY_S
            print(f"{done:,} of {total:,} {things}", file=sys.stderr, flush=True)

    yield log
