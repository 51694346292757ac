"""Parse a pattern as JSON Schema has it, which is JavaScript's syntax, with some of Python's.

Validators differ on what `\\w`, `.` and `$` match. Each gets its narrowest meaning, or its widest
where it must not match, so that whatever fits the result fits the pattern for all of them.
"""

import re
from dataclasses import dataclass

from serving.core.grammar.patterns import characters
from serving.core.grammar.patterns.characters import ALL, NEWLINE, span

_DEEPEST, _MOST_SETS = 40, 256  # A set of characters takes up to 139 kB.
_FLAGS = re.compile(r"\(\?([isu]+)\)")
_GROUP = re.compile(r"\((\?:|\?<?[=!]|\?P?<\w+>|(?!\?))")
_COUNTS = re.compile(r"(?:([*+?])|\{([0-9]{1,9})(,?)([0-9]{0,9})\})\??")
_NAMED = re.compile(r"\\[dDwWsS]|\\[pP]\{[\w=]+\}")
_CODE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[xu]\{([0-9a-fA-F]{1,5})\})")
_LONG_CODE = re.compile(r"\\U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})")
_LITERAL = re.compile(r"[^\\]|\\(?:[^0-9A-Za-z]|[tnvfr]|0(?![0-9]))")
_CONTROLS = dict(zip("tnvfr0", "\t\n\v\f\r\0", strict=True))


class Unenforceable(Exception):
    def __init__(self, reason: str = "it is too large to write without look-aheads") -> None:
        super().__init__(reason)


@dataclass(frozen=True)
class Characters:
    members: int


@dataclass(frozen=True)
class Series:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Either:
    branches: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class LookAhead:
    body: "Node"
    is_negative: bool


@dataclass(frozen=True)
class LookBehind:
    """At one character."""

    members: int
    is_negative: bool


Node = Characters | Series | Either | Repeat | LookAhead | LookBehind
START, END = LookBehind(ALL, is_negative=True), LookAhead(Characters(ALL), is_negative=True)
_END_OR_LAST_NEWLINE = LookAhead(Series((Repeat(Characters(NEWLINE), 0, 1), END)), False)


def parts_of(node: Node) -> tuple[Node, ...]:
    return node.parts if isinstance(node, Series) else (node,)


def parse(pattern: str) -> Node:
    parser = _Parser(pattern)
    node = parser.branches(is_wide=False, depth=0)
    if parser.at < len(pattern):
        raise parser.malformed()
    return node


def _look_behind(body: Node, is_negative: bool) -> LookBehind:
    match parts_of(body):
        case (Characters(members),):
            return LookBehind(members, is_negative)
    raise Unenforceable("it has a look-behind of more than one character")


def _boundary(is_edge: bool, is_wide: bool) -> Either:
    """Between a word's character and another, or else between two of a kind."""

    def word(is_negative: bool) -> int:
        return characters.named(r"\w", is_wide != is_negative)

    pairs = (False, is_edge), (True, not is_edge)
    return Either(
        tuple(
            Series((LookBehind(word(before), before), LookAhead(Characters(word(after)), after)))
            for before, after in pairs
        )
    )


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self.at, self._sets = pattern, 0, dict[int, Characters]()
        self._flags = found[1] if (found := self._take(_FLAGS)) else ""

    def branches(self, is_wide: bool, depth: int) -> Node:
        if depth > _DEEPEST:
            raise Unenforceable
        branches: list[list[Node]] = [[]]
        while self._pattern[self.at : self.at + 1] not in ("", ")"):
            if self._take(r"\|"):
                branches.append([])
            else:
                branches[-1] += parts_of(self._repeated(self._atom(is_wide, depth)))
        each = tuple(Series(tuple(parts)) for parts in branches)
        return Either(each) if each[1:] else each[0]

    def malformed(self) -> Unenforceable:
        return Unenforceable(f"its syntax is wrong or not supported near character {self.at + 1}")

    def _atom(self, is_wide: bool, depth: int) -> Node:
        if group := self._take(_GROUP):
            is_negative = group[1].endswith("!")
            body = self.branches(is_wide != is_negative, depth + 1)
            self._expect(r"\)")
            if group[1] in ("?<=", "?<!"):
                return _look_behind(body, is_negative)
            return LookAhead(body, is_negative) if group[1] in ("?=", "?!") else body
        if boundary := self._take(r"\\[bB]"):
            return _boundary(boundary[0] == r"\b", is_wide)
        if self._take(r"\\[1-9k]|\(\?P="):
            raise Unenforceable("it has a backreference")
        if self._take(r"\^|\\A"):
            return START
        if end := self._take(r"\$|\\[zZ]"):
            return _END_OR_LAST_NEWLINE if is_wide and end[0] == "$" else END
        if self._take(r"\."):
            return self._one_of(ALL if "s" in self._flags else characters.dot(is_wide))
        if self._take(r"\[\\s\\S\]|\[\\S\\s\]"):
            return self._one_of(ALL)
        if opener := self._take(r"\[\^?"):
            is_negated = opener[0] == "[^"
            members = self._cased(self._listed(is_wide != is_negated))
            return self._one_of(ALL & (~members if is_negated else members))
        if self._take(_COUNTS) or self._take(r"\(|\{,"):
            raise self.malformed()
        return self._one_of(self._cased(self._character(is_wide)))

    def _repeated(self, body: Node) -> Node:
        if not (counts := self._take(_COUNTS)):
            return body
        mark, least, comma, most = counts.groups()
        if mark:
            return Repeat(body, int(mark == "+"), 1 if mark == "?" else None)
        if most and int(most) < int(least):
            raise self.malformed()
        return Repeat(body, int(least), int(most) if most else None if comma else int(least))

    def _listed(self, is_wide: bool) -> int:
        members = 0
        while not self._take(r"\]"):
            if self._take(r"\[:"):  # A POSIX class, which only some validators read as one.
                raise self.malformed()
            members |= (first := self._character(is_wide))
            if self._take(r"-(?!\])"):
                if (last := self._character(is_wide)).bit_count() * first.bit_count() != 1:
                    members |= 1 << ord("-") | last
                elif first > last:
                    raise self.malformed()
                else:
                    members |= span(first.bit_length() - 1, last.bit_length() - 1)
        return members

    def _character(self, is_wide: bool) -> int:
        if name := self._take(_NAMED):
            try:
                return characters.named(name[0], is_wide)
            except LookupError:
                raise self.malformed() from None
        if digits := self._take(_CODE) or self._take(_LONG_CODE):
            code = int("".join(digits.groups("")), 16)
        else:
            text = self._expect(_LITERAL)
            code = ord(_CONTROLS.get(text[1:], text[-1]))
        if 0xD800 <= code <= 0xDFFF:
            raise self.malformed()
        return 1 << code

    def _cased(self, members: int) -> int:
        return characters.in_either_case(members) if "i" in self._flags else members

    def _one_of(self, members: int) -> Characters:
        if len(self._sets) > _MOST_SETS:
            raise Unenforceable
        return self._sets.setdefault(members, Characters(members))

    def _take(self, expected: str | re.Pattern[str]) -> re.Match[str] | None:
        if found := re.compile(expected).match(self._pattern, self.at):
            self.at = found.end()
        return found

    def _expect(self, expected: str | re.Pattern[str]) -> str:
        if not (found := self._take(expected)):
            raise self.malformed()
        return found[0]
