"""Read text that is still arriving as if all of it were there.

Each method is a generator that yields while it needs more text. A parser written with them
therefore returns the same result however the text is chunked.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from serving.core.chat.layout import KEY, NAME, WORD, pieces_of

_T = TypeVar("_T")
Waiting = Generator[None, None, _T]

SPACE, _WORD = re.compile(r"\s*"), re.compile(r"\w*")
_KEY, _NAME_GOES_ON = re.compile(r"[^<>\n]*"), re.compile(r"[\w.-]")


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self.at = 0  # It may be set back, as far as the last `take`.

    @property
    def has_more(self) -> bool:
        return self.at < len(self._text)

    def add(self, text: str) -> None:
        self._text += text

    def take(self) -> str:
        """Remove and return the text consumed since the last `take`."""
        taken, self._text, self.at = self._text[: self.at], self._text[self.at :], 0
        return taken

    def peek(self) -> Waiting[str]:
        """The next character, or "" at the end."""
        while self.at == len(self._text) and not self.ended:
            yield
        return self._text[self.at : self.at + 1]

    def advance(self) -> None:
        """Consume the character that `peek` returned."""
        self.at += 1

    def accept(self, literal: str) -> Waiting[bool]:
        """Consume `literal` if it comes next."""
        while (ahead := self._text[self.at : self.at + len(literal)]) != literal:
            if self.ended or not literal.startswith(ahead):
                return False
            yield
        self.at += len(literal)
        return True

    def layout(self, layout: str, names: Iterable[str] = ()) -> Waiting[str | None]:
        """Consume `layout` if it comes next, with any whitespace between its pieces.

        Returns what filled its name or key, if it has one, or None if it does not come next.
        """
        start, filled = self.at, ""
        for index, piece in enumerate(pieces_of(layout)):
            if piece.isspace():
                continue
            if index:
                yield from self.skip()
            if piece == WORD:
                yield from self.skip(_WORD)
            elif piece in (KEY, NAME):
                filled = yield from (self.skip(_KEY) if piece == KEY else self._name(names))
                if not filled:
                    break
            elif not (yield from self.accept(piece)):
                break
        else:
            return filled
        self.at = start
        return None

    def sees(self, layout: str) -> Waiting[bool]:
        """Whether `layout` or the end comes next, after any whitespace. Nothing is consumed."""
        start = self.at
        yield from self.skip()
        is_next = not (yield from self.peek()) or (yield from self.layout(layout)) is not None
        self.at = start
        return is_next

    def _name(self, names: Iterable[str]) -> Waiting[str]:
        start = self.at
        for name in sorted(names, key=len, reverse=True):
            if (yield from self.accept(name)) and not _NAME_GOES_ON.match((yield from self.peek())):
                return name
            self.at = start
        return ""

    def skip(self, run: re.Pattern[str] = SPACE) -> Waiting[str]:
        """Consume and return a run of characters of one class."""
        start = self.at
        while (yield from self.peek()) and (match := run.match(self._text, self.at)) and match[0]:
            self.at = match.end()
        return self._text[start : self.at]

    def json_value(self, stream: Callable[[str], None] | None = None) -> Waiting[str]:
        """Consume and return a string, object or array, matching only quotes and brackets.

        With `stream`, the text goes to that callback as it arrives instead.
        """
        start, depth, quoted, escaped = self.at, 0, False, False
        while char := (yield from self.peek()):
            if not quoted and (char == "<" or not (depth or char in '"{[')):
                break  # Not JSON: perhaps a closing tag, after brackets that were left open.
            self.at += 1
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
        return self._text[start : self.at]
