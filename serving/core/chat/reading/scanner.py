"""Read text that is still arriving as if all of it were there.

Each method is a generator that yields while it needs more text. A parser written with them
therefore returns the same result however the text is chunked.
"""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cache
from typing import TypeVar

from serving.core.chat.layout import KEY, MARKER, NAME, WORD, pieces_of, tags_of

_T = TypeVar("_T")
Waiting = Generator[None, None, _T]
Emit = Callable[[str], None]

SPACE, _WORD = re.compile(r"\s*"), re.compile(r"[\w.-]*")
_NAME, _IN_NAME = re.compile(r"[\w./:-]*"), re.compile(r"[\w.-]")
_LONGEST_NAME = 256


def all_but(starts: Iterable[str]) -> re.Pattern[str]:
    """A run of characters with which none of `starts` begins, and no whitespace."""
    return re.compile(rf"[^\s{re.escape(''.join(sorted({one[:1] for one in starts})))}]*")


class Scanner:
    def __init__(self, whole: str | None = None) -> None:
        self.ended = whole is not None
        self.is_cut = False  # A limit ended the text, and not the model.
        self.text = whole or ""
        self.at = 0  # It may be set back, as far as the last `take`.

    @property
    def has_more(self) -> bool:
        return self.at < len(self.text)

    @property
    def ahead(self) -> str:
        """The next character, if it has come."""
        return self.text[self.at : self.at + 1]

    def add(self, text: str) -> None:
        self.text += text

    def take(self) -> str:
        """Remove and return the text consumed since the last `take`."""
        taken, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return taken

    def since(self, start: int) -> str:
        return self.text[start : self.at]

    def peek(self) -> Waiting[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.ahead

    def advance(self) -> None:
        """Consume the character that `peek` returned."""
        self.at += 1

    def arrived(self, run: re.Pattern[str]) -> str:
        """Consume as much of a run as has come, for a caller that only passes it on."""
        start, match = self.at, run.match(self.text, self.at)
        self.at = match.end() if match else start
        return self.since(start)

    def accept(self, literal: str) -> Waiting[bool]:
        """Consume `literal` if it comes next."""
        while (ahead := self.text[self.at : self.at + len(literal)]) != literal:
            if self.ended or not literal.startswith(ahead):
                return False
            yield
        self.at += len(literal)
        return True

    def skip(self, run: re.Pattern[str] = SPACE) -> Waiting[str]:
        """Consume and return a run of characters of one class."""
        start = self.at
        while (yield from self.peek()) and self.arrived(run):
            pass
        return self.since(start)

    def find(self, literals: Sequence[str]) -> Waiting[str]:
        """Stop before the first of `literals` to come and return it, or "" at the end."""
        plain = all_but(literals)
        while (yield from self.peek()):
            for literal in literals:
                if (yield from self.accept(literal)):
                    self.at -= len(literal)
                    return literal
            self.advance()
            self.arrived(plain)
        return ""

    def layout(self, layout: str) -> Waiting[str | None]:
        """Consume `layout` if it comes next, with any whitespace between its pieces.

        Returns what filled its name or key, if it has one, or None if it does not come next.
        """
        start = self.at
        if (filled := (yield from self._pieces(_solid_pieces(layout), 0))) is None:
            self.at = start
        return filled

    def sees(self, *layouts: str) -> Waiting[bool]:
        """Whether one of `layouts` comes next, after any whitespace. Nothing is consumed."""
        start, is_next = self.at, False
        yield from self.skip()
        for layout in layouts:
            if is_next := (yield from self.layout(layout)) is not None:
                break
        self.at = start
        return is_next

    def sees_end(self) -> Waiting[bool]:
        start = self.at
        yield from self.skip()
        is_end, self.at = not (yield from self.peek()), start
        return is_end

    def sees_cut(self) -> Waiting[bool]:
        """Whether a limit ends the text, which is known only once all of it has come."""
        while not self.ended:
            yield
        return self.is_cut

    def drop(self, *layouts: str) -> Waiting[set[str]]:
        """Consume each tag that comes next, as some may be missing, and return those."""
        found = set()
        for tag in (tag.strip() for one in layouts for tag in tags_of(one) if tag.strip()):
            start = self.at
            yield from self.skip()
            if (yield from self.layout(tag)) is not None:
                found.add(tag)
            elif self.is_cut and tag.startswith(self.text[self.at : self.at + len(tag)]):
                self.at = len(self.text)  # A limit cut it in two.
            else:
                self.at = start
        return found

    def _pieces(self, pieces: tuple[str, ...], first: int) -> Waiting[str | None]:
        for index in range(first, len(pieces)):
            if index:
                yield from self.skip()
            if (piece := pieces[index]) in (NAME, KEY):
                return (yield from self._name(pieces, index))
            if piece == WORD:
                yield from self.skip(_WORD)
            elif not (yield from self.accept(piece)):
                return None
        return ""

    def _name(self, pieces: tuple[str, ...], index: int) -> Waiting[str | None]:
        """The shortest that lets the rest follow. Between two pieces it may be several words."""
        start, is_last = self.at, index + 1 == len(pieces)
        if is_last:
            return (yield from self.skip(_NAME)) or None
        while (char := (yield from self.peek())) and self.at - start < _LONGEST_NAME:
            if self.at > start and (char == pieces[index + 1][0] or not _IN_NAME.match(char)):
                end, name = self.at, self.since(start)
                if (yield from self._pieces(pieces, index + 1)) is not None:
                    is_two = index and MARKER.fullmatch(pieces[0]) and pieces[0] in name
                    return None if is_two else name
                self.at = end
            is_loose = index and (char == " " or (pieces[index] == KEY and char not in "<>\n"))
            if not (is_loose or _NAME.fullmatch(char)) or (char == "/" and self.at == start):
                break
            self.advance()
        return None


@cache
def _solid_pieces(layout: str) -> tuple[str, ...]:
    return tuple(piece for piece in pieces_of(layout) if not piece.isspace())
