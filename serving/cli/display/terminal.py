"""Print lines that fit the terminal, without breaking anything that a reader would copy."""

import re
import sys
from collections.abc import Iterator
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console

# A number stays with its unit, and a flag or a port with its value.
_PHRASE = re.compile(r"(?:`[^`]*`|(?:--[\w-]{1,40}|\bport) (?=\w)|\d (?=[A-Za-z])|[^ ])+")
_WORD = re.compile(r"(?:`[^`]*`|[^ ])+")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def width_of(file: TextIO) -> int:
    """A pipe or a log has no edge."""
    return Console(file=file).width if file.isatty() else sys.maxsize


def wrapped(line: str, width: int) -> list[str]:
    """A word or a `command` wider than `width` gets a line of its own, and so is copied whole."""
    if cell_len(line) <= width:
        return [line]
    lines, room = list[list[str]](), 0
    for piece in _pieces(line, width):
        if cell_len(piece) > room or not lines:
            lines.append([])
            room = width
        lines[-1].append(piece)
        room -= cell_len(piece) + 1
    return list(map(" ".join, lines))


def _pieces(line: str, width: int) -> Iterator[str]:
    for phrase in _PHRASE.findall(line):
        yield from [phrase] if cell_len(phrase) <= width else _WORD.findall(phrase)


def printable(text: str) -> str:
    """Names come from files and servers, and must not steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def fitted(text: str, file: TextIO) -> str:
    width, lines = width_of(file), printable(text).split("\n")
    return "\n".join(part for line in lines for part in wrapped(line, width))


def say(text: str = "", file: TextIO | None = None) -> None:
    file = file or sys.stdout
    print(f"{fitted(text, file)}\n", end="", file=file, flush=True)


def note(text: str) -> None:
    """For what is not the command's result."""
    say(text, sys.stderr)
