"""Grammars in llguidance's dialect of Lark, put together a rule at a time."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from cluster.errors import RequestError
from serving.core.grammar.bounds import count_values
from serving.core.grammar.schema import enforceable
from serving.core.options import Options

ANY_TEXT = "/(?s:.+)/"
# Token forcing would tokenize all the fixed text ahead at every step, on the event loop.
_HEADER = '%llguidance {"no_forcing": true}'
# Given free whitespace, a weak model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Rules:
    """Each method returns an expression to use in later rules."""

    def __init__(self, control_id: Callable[[str], int | None]) -> None:
        """`control_id` returns a marker's id if it is a special token, which text cannot match."""
        self._control_id, self._lines = control_id, list[str]()
        self._values = 0

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def source(self, start: str) -> str:
        return "\n".join([_HEADER, f"start: {start}", *self._lines])

    def marker(self, text: str) -> str:
        token = self._control_id(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    def through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        expression = f"{ANY_TEXT}? {self.marker(marker)}"
        if self._control_id(marker) is not None:
            return expression
        self.define(f"{(name := self._fresh())}[lazy]", expression)
        return name

    def json(self, schema: dict[str, Any], strict: bool = True) -> str:
        """Unless `strict`, a keyword that cannot be enforced is ignored."""
        self._values = count_values(schema := enforceable(schema, strict), self._values)
        how = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
        return self.define(self._fresh(), f"%json {json.dumps(schema | {'x-guidance': how})}")

    def answer(self, options: Options) -> str | None:
        """The expression for the structured output that `options` ask for, if any."""
        if options.json_schema is not None:
            return self.json(options.json_schema)
        if options.regex is not None:
            if (len(options.regex) - len(options.regex.rstrip("\\"))) % 2:
                raise RequestError("the regex ends in the middle of an escape", "regex")
            return f"/{regex_to_lark(options.regex, 'dw')}/"
        if options.choice is not None:  # As one lexeme, which may have any number of branches.
            return self.define("CHOICE", " | ".join(map(json.dumps, options.choice)))
        return None

    def _fresh(self) -> str:
        return f"rule_{len(self._lines)}"
