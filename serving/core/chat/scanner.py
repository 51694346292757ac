"""Read text that is still arriving as if all of it were there.

Each method is a generator that yields while it needs more text. A parser written with them
therefore decides the same wherever the text was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

_T = TypeVar("_T")
Waiting = Generator[None, None, _T]

SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text, self._at = "", 0

    def add(self, text: str) -> None:
        self._text += text

    def take(self) -> str:
        """All that has been passed since the last `take`."""
        taken, self._text, self._at = self._text[: self._at], self._text[self._at :], 0
        return taken

    def peek(self) -> Waiting[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def advance(self) -> None:
        """Pass the character that `peek` gave."""
        self._at += 1

    def accept(self, literal: str) -> Waiting[bool]:
        """Pass `literal` if it comes next."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self.ended or not literal.startswith(ahead):
                return False
            yield
        self._at += len(literal)
        return True

    def skip(self, run: re.Pattern[str] = SPACE) -> Waiting[str]:
        """Pass a run of characters of one class, and give it."""
        start = self._at
        while (yield from self.peek()) and (match := run.match(self._text, self._at)) and match[0]:
            self._at = match.end()
        return self._text[start : self._at]

    def json_value(self, stream: Callable[[str], None] | None = None) -> Waiting[str]:
        """Pass a string, an object or an array, going by its brackets, and give it.

        With `stream`, it is taken and handed over as it arrives.
        """
        start, depth, quoted, escaped = self._at, 0, False, False
        while char := (yield from self.peek()):
            if not quoted and (char == "<" or not (depth or char in '"{[')):
                break  # No JSON: perhaps a closing tag, after brackets that were left open.
            self._at += 1
            if escaped or (quoted and char == "\\"):
                escaped = not escaped
            elif char == '"':
                quoted = not quoted
            elif not quoted:
                depth += (char in "{[") - (char in "}]")
            if stream:
                stream(self.take())
            if not (depth or quoted):
                break
        return self._text[start : self._at]
