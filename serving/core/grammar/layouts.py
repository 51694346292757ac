"""The grammar of the fixed text around reasoning and calls, with its special tokens."""

import json
import re
from collections.abc import Container, Iterable

from serving.core.chat.layout import KEY, NAME, WORD, pieces_of
from serving.core.grammar.rules import ANY_TEXT, Rules

ANYTHING = "/(?s:.*)/"
_IS_WORDLIKE = re.compile(r"[\w{]")


class LayoutRules(Rules):
    def __init__(self, control_ids: dict[str, int], eos_ids: Container[int]) -> None:
        """`control_ids` are those of the formats' special tokens, which text cannot match."""
        super().__init__()
        self.quoted: dict[str, set[str]] = {}  # As in `Calling`.
        self._ids, self._eos_ids = control_ids, eos_ids
        longest_first = map(re.escape, sorted(control_ids, key=len, reverse=True))
        self._token = re.compile(f"({'|'.join(longest_first) or '(?!)'})")

    def layout(self, layout: str, filling: str = "") -> str:
        """`filling` is the expression for its name or key."""
        pieces, parts = self._pieces(layout), []
        slots = {NAME: filling, KEY: filling, WORD: "/[A-Za-z0-9_.-]{1,40}/"}
        for index, piece in enumerate(pieces):
            if piece.isspace():  # It may be left out, unless two words would then run together.
                beside = pieces[index - 1 : index + 2 : 2] if index else ()
                is_needed = len(beside) == 2 and all(map(_IS_WORDLIKE.match, beside))
                parts.append(json.dumps(piece) + "?" * (not is_needed))
            elif self._ids.get(piece) in self._eos_ids:
                break  # The matcher allows an EOS where the grammar ends.
            else:
                is_token = piece in self._ids
                parts.append(
                    f"<[{self._ids[piece]}]>" if is_token else slots.get(piece) or json.dumps(piece)
                )
        return " ".join(parts)

    def text_until(self, conditions: Iterable[str], padding: str, closer: str) -> str:
        """One lexeme with the start of its closer, since a greedy one would swallow that."""
        text = " & ".join([*conditions, f"~({ANYTHING} {json.dumps(closer)} {ANYTHING})"])
        spelt, *rest = self._token.split(closer, maxsplit=1)
        return (
            f"{self.lexeme(f'({text}) {json.dumps(padding + spelt)}')} {self.layout(''.join(rest))}"
        )

    def through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        spelt, *rest = self._token.split(marker, maxsplit=1)
        if not rest:
            self.define(f"{(name := self.fresh())}[lazy]", f"{ANYTHING} {json.dumps(marker)}")
            return name
        text = self.lexeme(f"{ANYTHING} {json.dumps(spelt)}") if spelt else f"{ANY_TEXT}?"
        return f"{text} {self.layout(''.join(rest))}"

    def _pieces(self, layout: str) -> list[str]:
        parts = self._token.split(layout)
        return [one for part in parts for one in ([part] if part in self._ids else pieces_of(part))]
