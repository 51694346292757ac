"""Read text that is still arriving as if all of it were there.

Each method is a generator that yields while it needs more text. A parser written with them
therefore returns the same result however the text is chunked.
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
        """Remove and return the text consumed since the last `take`."""
        taken, self._text, self._at = self._text[: self._at], self._text[self._at :], 0
        return taken

    def peek(self) -> Waiting[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def advance(self) -> None:
        """Consume the character that `peek` returned."""
        self._at += 1

    def accept(self, literal: str) -> Waiting[bool]:
        """Consume `literal` if it comes next."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self.ended or not literal.startswith(ahead):
                return False
            yield
        self._at += len(literal)
        return True

    def skip(self, run: re.Pattern[str] = SPACE) -> Waiting[str]:
        """Consume and return a run of characters of one class."""
        start = self._at
        while (yield from self.peek()) and (match := run.match(self._text, self._at)) and match[0]:
            self._at = match.end()
        return self._text[start : self._at]

    def json_value(self, stream: Callable[[str], None] | None = None) -> Waiting[str]:
        """Consume and return a string, object or array, matching only quotes and brackets.

        With `stream`, the text goes to that callback as it arrives instead.
        """
        start, depth, quoted, escaped = self._at, 0, False, False
        while char := (yield from self.peek()):
            if not quoted and (char == "<" or not (depth or char in '"{[')):
                break  # Not JSON: perhaps a closing tag, after brackets that were left open.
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
