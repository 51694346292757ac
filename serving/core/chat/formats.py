"""How a model writes reasoning and tool calls. `layout.py` explains the strings."""

import hashlib
import re
import secrets
from typing import NamedTuple

from serving.core.chat.layout import KEY, NAME, fixed_start, is_marked, tags_of
from serving.core.chat.value_types import ANY


class Thinking(NamedTuple):
    opener: str
    closer: str
    is_open: bool = False  # The prompt already ends with the opener.
    frames: tuple[str, ...] = ()  # Dropped from the text after the reasoning.
    next_channel: str = ""  # In a format of channels, this parts them, and reasoning may recur.
    answer_channel: str = ""  # If the answer has an opener, frames need no reasoning before them.
    answer_end: str = ""
    tokens: tuple[str, ...] = ()  # The vocabulary's added tokens in these layouts.

    @property
    def layouts(self) -> list[str]:
        return [self.opener, self.closer, *self.frames]


class Spelling(NamedTuple):
    """An argument is `before`, its value as plain text, and `after`."""

    before: str
    after: str
    types: frozenset[str] = ANY  # Those of the values that are written so.

    @property
    def lead(self) -> str:
        """The whitespace before a value, which is no part of it."""
        return self.before[len(self.before.rstrip()) :]

    @property
    def trail(self) -> str:
        return self.after[: len(self.after) - len(self.after.lstrip())]

    def closer(self, key: str) -> str:
        return self.after.strip().replace(KEY, key)


class Tagged(NamedTuple):
    """Each argument stands between tags. Unless those tell its type, the schema does."""

    spellings: tuple[Spelling, ...]  # The usual one for text first.
    comma: str = ""  # Between arguments.
    is_json: bool = False  # Even text is written as JSON.
    item: str = ""  # If lists and objects are nested tags, the key of a list's items.

    def spelling(self, types: frozenset[str]) -> Spelling:
        return next((one for one in self.spellings if one.types & types), self.spellings[0])


class Literals(NamedTuple):
    """Arguments are one literal, in a notation that has types."""

    brackets: str
    assign: str
    comma: str
    quote: str
    constants: tuple[str, str, str]  # True, false and null.
    is_raw: bool = False  # An argument in these quotes has no escapes.
    nests_json: bool = False  # Otherwise an inner object is written as the outer one is.


class Envelope(NamedTuple):
    """A JSON object with a call's name and its arguments, which may come in any order."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    # The object as the model usually writes it, around the arguments.
    before: str = '{"name": "{name}", "arguments": '
    after: str = "}"


class CallFormat(NamedTuple):
    """`opener`, each call as a head, its arguments and `tail`, and then `closer`."""

    heads: tuple[str, ...]  # The usual one first. Each has the name, unless an envelope does.
    tail: str = ""
    separator: str | None = ""  # Between calls. None if the model makes one at a time.
    opener: str = ""
    closer: str = ""
    syntax: Tagged | Literals | Envelope | None = None  # None is JSON.
    end: str = ""  # With this token, the model waits for the results.
    bare: bool = False  # At the start of an answer, a call needs no opener.
    ids: str = ""  # What the template needs as an id: "short", or a layout with `{index}`.
    tokens: tuple[str, ...] = ()  # The vocabulary's added tokens in these layouts.

    @property
    def trigger(self) -> str:
        """The fixed text with which calls begin: their first tag, if that is telling enough."""
        start = fixed_start(self.opener + self.heads[0])
        first = "".join(tags_of(start)[:1])
        return (first if is_marked(first) else start.partition("\n")[0]).rstrip()

    @property
    def layouts(self) -> list[str]:
        inner = [self.syntax.quote] if isinstance(self.syntax, Literals) else []
        if isinstance(self.syntax, Tagged):
            inner = [self.syntax.comma, *(t for one in self.syntax.spellings for t in one[:2])]
        around = self.opener, self.tail, self.separator or "", self.closer, self.end
        return [*self.heads, *map(str, inner), *around]

    def new_id(self) -> str:
        return self.usable_id(f"call_{secrets.token_hex(12)}")

    def usable_id(self, given: str, name: str | None = None, index: int = 0) -> str:
        """Return an id that the template accepts. A history may hold another model's ids."""
        if self.ids == "short" and not re.fullmatch("[A-Za-z0-9]{9}", given):
            return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
        return self.ids.format(name=name, index=index) if name and NAME in self.ids else given
