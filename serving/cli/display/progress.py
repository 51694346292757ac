"""Show progress on stderr: live bars on a terminal, plain lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    ProgressColumn,
    SpinnerColumn,
    Task,
    TaskID,
    TimeRemainingColumn,
)
from rich.progress import Progress as Bars
from rich.table import Column
from rich.text import Text

from serving.cli.display.terminal import note, printable, wrapped

_BESIDE_WORDS = 4  # Columns for the spinner, and for a bar that has shrunk to nothing.
_LOG_STEPS = 4  # Lines that a log gets for each bar.
_LOG_EVERY_S = 10


class _Words(ProgressColumn):
    """A step and its share done. They wrap, where rich would cut them to make room for the bar."""

    def __init__(self, console: Console) -> None:
        super().__init__(Column(no_wrap=True))
        self._console = console

    def render(self, task: Task) -> Text:
        words = printable(task.description) + (f" {task.percentage:.0f}%" if task.total else "")
        lines = wrapped(words, self._console.width - _BESIDE_WORDS)
        return Text("\n".join(lines), overflow="fold", no_wrap=False)


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bars = Bars(
            SpinnerColumn(table_column=Column(no_wrap=True)), _Words(self._console), BarColumn(),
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
                note(text + (f" {done / total:.0%}" if total > 1 else ""))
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
        count = MofNCompleteColumn(table_column=Column(no_wrap=True))
        left = TimeRemainingColumn(table_column=Column(no_wrap=True))
        columns = "{task.description}", count, BarColumn(), left
        with Bars(*columns, console=console, transient=True, refresh_per_second=4) as bars:
            task = bars.add_task(things, completed=done, total=total)
            yield lambda done: bars.update(task, completed=done)
        return
    due = 0.0

    def log(done: int) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _LOG_EVERY_S
            note(f"{done:,} of {total:,} {things}")

    yield log
