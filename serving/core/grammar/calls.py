"""The grammar of tool calls in a model's own format."""

import json
import re
from collections.abc import Sequence
from typing import Any

from serving.core.chat.formats import CallFormat, Literals, Tagged
from serving.core.chat.layout import NAME, WORD
from serving.core.grammar.layouts import LayoutRules
from serving.core.grammar.notation import Notation

_PLAIN = {"type", "title", "description", "properties", "required", "$defs", "$schema"}


def tool_calls(
    form: CallFormat, rules: LayoutRules, functions: Sequence[dict[str, Any]], several: bool
) -> tuple[str, str]:
    """The expressions for calls and nothing else: whole, and after the format's trigger."""
    bodies = {json.dumps(one["name"]): _body(form, rules, one) for one in functions}

    def call(opener: str, skipped: str = "") -> str:
        starts = [(opener + head).removeprefix(skipped) for head in form.heads]
        each = (
            f"{rules.layout(start, name)} {body} {rules.layout(form.tail, name)}"
            for name, body in bodies.items()
            for start in starts
        )
        return rules.rule(" | ".join(each))

    rest = rules.layout(form.closer)
    if several and form.separator is not None:
        between = rules.layout(form.separator or "\n")  # Models add one, whatever the template has.
        rest = f"({between} {call('')})* {rest}"
    first = f"{call(form.opener)} | {call('')}" if form.bare else call(form.opener)
    return f"({first}) {rest}", f"{call(form.opener, form.trigger)} {rest}"


def _body(form: CallFormat, rules: LayoutRules, function: dict[str, Any]) -> str:
    schema, strict = _arguments_schema(function.get("parameters", {})), bool(function.get("strict"))
    if isinstance(form.syntax, Tagged | Literals):
        notation = Notation(rules, form.syntax, schema, strict)
        rules.quoted[function["name"]] = notation.quoted
        return rules.rule(notation.arguments() or '""')
    if not form.syntax:
        return rules.json(schema, strict)
    around = form.syntax.before, form.syntax.after
    before, after = (_in_envelope(rules, one.replace(NAME, function["name"])) for one in around)
    return rules.rule(f"{before} {rules.json(schema, strict)} {after}")


def _in_envelope(rules: LayoutRules, layout: str) -> str:
    """Lexemes are greedy, so one long literal would block a JSON answer with the same prefix."""
    lexemes = re.findall(r'"[^"]*"|\{word\}|[^"\s]\s*', layout)
    return " ".join(rules.layout(one) if WORD in one else json.dumps(one) for one in lexemes)


def _arguments_schema(given: dict[str, Any]) -> dict[str, Any]:
    """Forbid unlisted arguments: JSON Schema allows them, but the function would reject them."""
    listed, required = given.get("properties"), given.get("required", [])
    is_plain = isinstance(listed, dict) and isinstance(required, list) and given.keys() <= _PLAIN
    closed = not given or (is_plain and all(str(name) in given["properties"] for name in required))
    return {"type": "object", **given} | ({"additionalProperties": False} if closed else {})
