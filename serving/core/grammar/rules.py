"""Grammars in llguidance's dialect of Lark, put together a rule at a time."""

import itertools
import json
from typing import Any

from llguidance import regex_to_lark

from cluster.errors import RequestError
from serving.core.grammar.bounds import count_values
from serving.core.grammar.json_rules import JsonRules
from serving.core.grammar.schema import Rewriter
from serving.core.options import Options

ANY_TEXT = "/(?s:.+)/"
# Token forcing would tokenize all the fixed text ahead at every step, on the event loop.
_HEADER = '%llguidance {"no_forcing": true}'
# Given free whitespace, a weak model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Rules:
    """Each method returns an expression to use in later rules."""

    def __init__(self) -> None:
        self._lines = list[str]()
        self._values, self._numbers, self._named = 0, itertools.count(), dict[str, str]()
        self._rewriter = Rewriter()

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def source(self, start: str) -> str:
        return "\n".join([_HEADER, f"start: {start}", *self._lines])

    def rule(self, body: str) -> str:
        return self.define(self.fresh(), body)

    def lexeme(self, body: str) -> str:
        return self.define(self.fresh().upper(), body)

    def enforceable(self, schema: dict[str, Any], strict: bool) -> dict[str, Any]:
        """Unless `strict`, a keyword that cannot be enforced is ignored."""
        return self.count(self._rewriter.enforceable(schema, strict))

    def count(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Against the limit on all of a request's schemas."""
        self._values = count_values(schema, self._values)
        return schema

    def json(self, schema: dict[str, Any], strict: bool = True) -> str:
        how = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
        root = self.enforceable(schema, strict)

        def compiled(part: dict[str, Any]) -> str:
            body = f"%json {json.dumps(part | {'x-guidance': how})}"
            if body not in self._named:
                self._named[body] = self.rule(body)
                if part is not root and "$defs" in part:  # These are copies.
                    self.count(part["$defs"])
            return self._named[body]

        return JsonRules(self, root, compiled).whole()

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

    def fresh(self) -> str:
        return f"rule_{next(self._numbers)}"
