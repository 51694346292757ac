"""Read the input, one line at a time."""

import codecs
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cluster.errors import BatchError, os_errors_as
from serving.batch.fingerprint import line_key
from serving.core.text.json_shape import DEEPEST, JsonShape

# Valid input never decodes to a lone surrogate, so one can mark a line that has bad bytes.
_UNDECODABLE = "\ud800"
_FIELDS = {"custom_id": (str, "text"), "url": (str, "text"), "body": (dict, "an object")}


class Request(NamedTuple):
    key: str
    custom_id: str
    url: str
    body: dict[str, Any]


class BadLine(NamedTuple):
    key: str
    custom_id: str | None
    code: str
    message: str


class _Fault(Exception):
    """Its arguments are a code and a message."""


def _mark(error: Any) -> tuple[str, int]:
    return _UNDECODABLE, error.end


codecs.register_error("stagecoach.mark", _mark)


def read_lines(path: Path) -> Iterator[Request | BadLine]:
    """A line's key depends on neither its position nor the file's encoding or line endings."""
    seen: set[str] = set()
    repeats = Counter[str]()
    for number, text in _texts(path):
        custom_id = None
        try:
            line = _object(text)
            custom_id = _claim(line.get("custom_id"), seen)
            _check(line)
        except _Fault as fault:
            code, problem = fault.args
            repeats[key := line_key(text)] += 1
            key = line_key(f"{repeats[key]} {key}")
            yield BadLine(key, custom_id, code, f"line {number}: {problem}")
        else:
            asked = [line[name] for name in _FIELDS]
            yield Request(line_key(json.dumps(asked, sort_keys=True)), *asked)


def _texts(path: Path) -> Iterator[tuple[int, str]]:
    with os_errors_as(BatchError, f"cannot read {path}"):
        if path.exists() and not path.is_file():
            raise BatchError(f"{path} should be a plain file, since it is read twice")
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with path.open(encoding=encoding, errors="stagecoach.mark") as file:
            for number, line in enumerate(file, 1):
                if text := line.lstrip("\ufeff").strip():  # Concatenated files each have a BOM.
                    yield number, text


def _object(text: str) -> dict[str, Any]:
    if _UNDECODABLE in text:
        raise _Fault("invalid_json", "it is not UTF-8 or UTF-16 text")
    if JsonShape(text.encode(errors="replace")).nests_deeper(DEEPEST + 1):
        raise _Fault("invalid_json", f"its body nests more than {DEEPEST} levels deep")
    try:
        line = json.loads(text)
    except json.JSONDecodeError as error:
        raise _Fault("invalid_json", f"not JSON at column {error.colno}: {error.msg}") from None
    except ValueError:
        raise _Fault("invalid_json", "a number has too many digits") from None
    if not isinstance(line, dict):
        raise _Fault("invalid_request", "it should be an object with custom_id, url and body")
    return line


def _claim(custom_id: Any, seen: set[str]) -> str | None:
    """A duplicate's row gets no custom_id, so that a join on that id finds the real answer."""
    if not isinstance(custom_id, str):
        return None
    if custom_id in seen:
        raise _Fault("duplicate_custom_id", f"an earlier line has the custom_id {custom_id!r:.200}")
    seen.add(custom_id)
    return custom_id


def _check(line: dict[str, Any]) -> None:
    for name, (kind, words) in _FIELDS.items():
        if not isinstance(line.get(name), kind):
            raise _Fault("invalid_request", f"{name} should be {words}")
    if line.get("method") not in ("POST", None):
        raise _Fault("invalid_request", "method should be POST")
