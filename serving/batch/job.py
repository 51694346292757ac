"""Give each line of the input exactly one row in the output."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from cluster.errors import BatchError, PipelineError
from serving.batch.conditions import Conditions
from serving.batch.lines import BadLine, Request, read_lines
from serving.batch.output import ELSEWHERE, Output, opened

# Takes a URL and a request body, and returns a status and a response body.
Reply = Callable[[str, dict[str, Any]], Awaitable[tuple[int, dict[str, Any]]]]


class Job:
    def __init__(self, source: Path, output: Output) -> None:
        self._source, self.output = source, output
        self.total, self.done = 0, len(output.earlier)
        strangers = dict(output.earlier)
        for line in read_lines(source):
            self.total += 1
            strangers.pop(line.key, None)
        if strangers:
            raise BatchError(
                f"line {min(strangers.values())} of {output.path} answers something that "
                f"{source} does not ask. {ELSEWHERE}, or delete the rows of lines that you changed"
            )
        output.mend()

    async def run(self, reply: Reply, window: int, on_row: Callable[[int], None]) -> None:
        """At most `window` lines are held at once. `on_row` is told how many are done."""
        lines = read_lines(self._source)

        async def work() -> None:
            for line in lines:
                if line.key not in self.output.earlier:
                    await self._answer(line, reply)
                    self.done += 1
                    on_row(self.done)
                await asyncio.sleep(0)  # A long run of skipped lines must not stop heartbeats.

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(window):
                    workers.create_task(work())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _answer(self, line: Request | BadLine, reply: Reply) -> None:
        if isinstance(line, BadLine):
            return self.output.add_error(line)
        status, body = await reply(line.url, line.body)
        if status == 503:  # The pipeline is down. Write no row, so that the next run retries.
            raise PipelineError(body["error"]["message"])
        try:
            return self.output.add_answer(line, status, body)
        except ValueError as error:  # A NaN in one answer would otherwise stop every run here.
            return self.output.add_error(
                BadLine(line.key, line.custom_id, "server_error", str(error))
            )


@contextlib.contextmanager
def resumed(
    source: Path, target: Path, prefix: str, precisions: Iterable[str], conditions: Conditions
) -> Iterator[Job]:
    """`prefix` is from `model_prefix`. Every check on `target` runs before it is modified."""
    next(read_lines(source), None)  # An input that cannot be read should leave no output.
    with contextlib.suppress(OSError):  # Opening it will say what is wrong.
        if target.samefile(source):
            raise BatchError(f"{target} is the input. {ELSEWHERE}")
    with opened(target, prefix, precisions, conditions) as output:
        yield Job(source, output)
