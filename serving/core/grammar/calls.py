"""The grammar of tool calls in a model's own format."""

import json
from collections.abc import Sequence
from typing import Any

from serving.core.chat.formats import CallFormat
from serving.core.grammar.rules import Rules

_PLAIN = {"type", "title", "description", "properties", "required", "$defs", "$schema"}


def tool_calls(
    form: CallFormat, rules: Rules, functions: Sequence[dict[str, Any]], several: bool
) -> str:
    """Defines the rule `body`, and returns the expression that matches calls and nothing else."""
    rules.define("open", rules.marker(form.opener))
    rules.define("close", rules.marker(form.closer))
    rules.define("call", " | ".join(_call(form, rules, function) for function in functions))
    rules.define("body", form.body.format(more=f"({form.more})*" * bool(several and form.more)))
    return "open? body" if form.bare else "open body"


def _call(form: CallFormat, rules: Rules, function: dict[str, Any]) -> str:
    name, schema = function["name"], _arguments_schema(function.get("parameters", {}))
    arguments = rules.json(schema, strict=bool(function.get("strict")))
    if form.name_end:
        return f"{json.dumps(name)} {rules.marker(form.name_end)} {arguments}"
    # Lexemes are greedy, so one long literal would block a JSON answer with the same prefix.
    head = "{", '"name"', ": ", f'"{name}"', ", ", f'"{form.arguments_key}"', ": "
    return f'{" ".join(map(json.dumps, head))} {arguments} "}}"'


def _arguments_schema(given: dict[str, Any]) -> dict[str, Any]:
    """Forbid unlisted arguments: JSON Schema allows them, but the function would reject them."""
    listed, required = given.get("properties"), given.get("required", [])
    is_plain = isinstance(listed, dict) and isinstance(required, list) and given.keys() <= _PLAIN
    closed = not given or (is_plain and all(str(name) in given["properties"] for name in required))
    return {"type": "object", **given} | ({"additionalProperties": False} if closed else {})
