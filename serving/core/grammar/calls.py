"""The grammar of tool calls in a model's own format."""

import json
from collections.abc import Sequence
from typing import Any

from serving.core.chat.formats import CallFormat
from serving.core.grammar.notation import Notation
from serving.core.grammar.rules import Rules

_PLAIN = {"type", "title", "description", "properties", "required", "$defs", "$schema"}


def tool_calls(
    form: CallFormat, rules: Rules, functions: Sequence[dict[str, Any]], several: bool
) -> tuple[str, str]:
    """The expressions for calls and nothing else: whole, and after the format's trigger."""
    arguments = {function["name"]: _arguments(form, rules, function) for function in functions}

    def call(skipped: int) -> str:
        each = (
            f"{rules.layout(head, json.dumps(name), skipped)} {own}"
            for name, own in arguments.items()
            for head in form.heads
        )
        return rules.rule(f"({' | '.join(each)}) {rules.layout(form.tail)}")

    whole, rest = call(0), rules.layout(form.closer)
    if several and form.separator is not None:
        rest = f"({rules.layout(form.separator)} {whole})* {rest}"
    if form.opener:
        after_trigger = f"{rules.layout(form.opener, skipped=1)} {whole} {rest}"
        return f"{rules.marker(form.trigger)}{'?' * form.bare} {after_trigger}", after_trigger
    return f"{whole} {rest}", f"{call(1)} {rest}"


def _arguments(form: CallFormat, rules: Rules, function: dict[str, Any]) -> str:
    schema, strict = _arguments_schema(function.get("parameters", {})), bool(function.get("strict"))
    if form.syntax:
        notation = Notation(rules, form.syntax, schema, strict)
        rules.quoted[function["name"]] = notation.quoted
        return notation.arguments()
    arguments = rules.json(schema, strict)
    if not form.is_object:
        return arguments
    # Lexemes are greedy, so one long literal would block a JSON answer with the same prefix.
    head = "{", '"name"', ": ", f'"{function["name"]}"', ", ", f'"{form.arguments_key}"', ": "
    return f'{" ".join(map(json.dumps, head))} {arguments} "}}"'


def _arguments_schema(given: dict[str, Any]) -> dict[str, Any]:
    """Forbid unlisted arguments: JSON Schema allows them, but the function would reject them."""
    listed, required = given.get("properties"), given.get("required", [])
    is_plain = isinstance(listed, dict) and isinstance(required, list) and given.keys() <= _PLAIN
    closed = not given or (is_plain and all(str(name) in given["properties"] for name in required))
    return {"type": "object", **given} | ({"additionalProperties": False} if closed else {})
