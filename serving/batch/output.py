"""The output file: rows are only ever added, by one process at a time."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from cluster.errors import BatchError, os_errors_as
from serving.batch.conditions import Conditions, differences
from serving.batch.fingerprint import ID_START
from serving.batch.lines import BadLine, Request

ELSEWHERE = "It was left as it is: choose another output file"


class Output:
    def __init__(
        self,
        path: Path,
        file: BinaryIO,
        prefix: str,
        precisions: Iterable[str],
        conditions: Conditions,
    ) -> None:
        """Reads the rows of earlier runs, and changes nothing. Ids begin with `prefix`.

        New rows get the first of `precisions`, unless earlier rows have another of them.
        """
        self.path, self._file, self._prefix = path, file, prefix
        self._precisions, self._conditions = list(precisions), conditions
        self._earlier_conditions: Conditions | None = None
        self.earlier: dict[str, int] = {}  # Line numbers of earlier runs' rows, by key.
        self.failures, self.first_failure = 0, ""
        self._torn_bytes, self._ends_line = 0, True
        with open(file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for number, line in enumerate(reader, 1):
                self._read(number, line)

    @property
    def precision(self) -> str:
        return self._precisions[0]

    def confirm(self, conditions: Conditions) -> None:
        """With what the pipeline really runs, before the first row is added."""
        if changed := differences(conditions, self._conditions):
            raise BatchError(f"the pipeline started with {changed[0]}: the files have just changed")
        self._conditions = conditions
        self._check(self._earlier_conditions)

    def mend(self) -> None:
        """Drop a truncated last row. Call it only once the file is known to match the input."""
        if self._torn_bytes:
            with _writing(self.path):
                self._file.truncate(self._file.seek(0, os.SEEK_END) - self._torn_bytes)
        elif not self._ends_line:
            self._append(b"\n")

    def add_answer(self, request: Request, status: int, body: dict[str, Any]) -> None:
        response = {"status_code": status, "request_id": f"req_{request.key}", "body": body}
        self._add(request, response, None)

    def add_error(self, line: BadLine) -> None:
        self._add(line, None, {"code": line.code, "message": line.message})

    def _add(self, line: Request | BadLine, response: Any, error: Any) -> None:
        row: dict[str, object] = {"id": self._prefix + line.key, "custom_id": line.custom_id}
        row |= {"response": response, "error": error, "precision": self.precision}
        row |= {"made_with": self._conditions}
        self._append(json.dumps(row, separators=(",", ":"), allow_nan=False).encode() + b"\n")
        self._count(row)

    def _append(self, data: bytes) -> None:
        with _writing(self.path):
            while data:
                data = data[self._file.write(data) :]

    def _read(self, number: int, line: bytes) -> None:
        self._ends_line = line.endswith(b"\n")
        if not line.strip():
            return
        try:
            row = json.loads(line)
            is_row = row["id"].startswith(ID_START)
            then = {k: str(v) for k, v in row["made_with"].items()} if "made_with" in row else None
            self._count(row)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            is_row = False
        if is_row:
            self._check(then)
        if is_row and row["id"].startswith(self._prefix):
            if (precision := row.get("precision", self._precisions[-1])) not in self._precisions:
                raise BatchError(
                    f"{self.path} holds answers made with {precision!s:.80}, "
                    f"but this run has {self.precision}. {ELSEWHERE}"
                )
            self._precisions = [precision]
            self.earlier[row["id"].removeprefix(self._prefix)] = number
        elif is_row:
            raise BatchError(f"{self.path} holds answers from another model. {ELSEWHERE}")
        elif self._is_torn(line):
            self._torn_bytes = len(line)
        else:
            raise BatchError(f"line {number} of {self.path} is not a batch row. {ELSEWHERE}")

    def _check(self, then: Conditions | None) -> None:
        """Older rows do not say what they were made with, and only their ids tell."""
        if then and (changed := differences(then, self._conditions)):
            raise BatchError(
                f"{self.path} holds answers made with {', '.join(changed[:5])}. {ELSEWHERE}"
            )
        self._earlier_conditions = then or self._earlier_conditions

    def _is_torn(self, line: bytes) -> bool:
        start = f'{{"id":"{self._prefix}'.encode()
        if self.earlier:
            line = line.rstrip(b"\0")  # A power cut can leave trailing NUL bytes.
        return not self._ends_line and start.startswith(line[: len(start)])

    def _count(self, row: dict[str, Any]) -> None:
        if error := row["error"] or row["response"]["body"].get("error"):
            self.failures += 1
            self.first_failure = self.first_failure or error["message"]


@contextlib.contextmanager
def opened(
    path: Path, prefix: str, precisions: Iterable[str], conditions: Conditions
) -> Iterator[Output]:
    with contextlib.ExitStack() as stack:
        with _writing(path):
            if path.exists() and not path.is_file():
                raise BatchError(f"{path} should be a plain file, so that a run can resume")
            file = stack.enter_context(path.open("a+b", buffering=0))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BatchError(f"another run is writing {path}") from None
            except OSError:
                pass  # Not every file system has locks.
            output = Output(path, file, prefix, precisions, conditions)
        yield output
        with _writing(path):
            os.fsync(file.fileno())


def _writing(path: Path) -> contextlib.AbstractContextManager[None]:
    return os_errors_as(BatchError, f"cannot write {path}")
