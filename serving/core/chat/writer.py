"""Write tools and calls as text, for a template that has no place for them."""

import json
from collections.abc import Sequence
from typing import Any

from serving.core.chat.formats import CallFormat, Literals, Tagged
from serving.core.chat.layout import KEY, NAME, WORD

Function = dict[str, Any]


def written_calls(form: CallFormat, calls: Sequence[Function]) -> str:
    """Each has a `name` and `arguments`. They come out as the model itself would write them."""
    each = [_call(form, index, **call) for index, call in enumerate(calls)]
    if form.separator is None:
        return "\n".join(form.opener + one + form.closer for one in each)
    return form.opener + form.separator.join(each) + form.closer


def written_tools(form: CallFormat, functions: Sequence[Function]) -> str:
    """A section of the system prompt, laid out as DeepSeek's models know it."""
    sections = ["## Tools\nYou have access to the following tools:"]
    for function in functions:
        sections.append(f"### {function['name']}\nDescription: {function.get('description', '')}")
        sections.append(f"Parameters: {as_json(function.get('parameters', {}))}")
    example = written_calls(form, [{"name": "tool_name", "arguments": {"parameter": "value"}}])
    return "\n\n".join([*sections, f"To call a tool, write exactly this form:\n{example}"])


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def written_literal(syntax: Literals, value: Any, brackets: str = "") -> str:
    if isinstance(value, str):
        return syntax.quote + value + syntax.quote if syntax.is_raw else as_json(value)
    if isinstance(value, bool) or value is None:
        return syntax.constants[(True, False, None).index(value)]
    if not brackets and (syntax.nests_json or not isinstance(value, dict | list)):
        return as_json(value)
    if isinstance(value, list):
        return f"[{syntax.comma.join(written_literal(syntax, item) for item in value)}]"
    pairs = (f"{key}{syntax.assign}{written_literal(syntax, item)}" for key, item in value.items())
    return syntax.comma.join(pairs).join(brackets or "{}")


def _call(form: CallFormat, index: int, name: str, arguments: dict[str, Any]) -> str:
    if form.is_object:
        body = as_json({"name": name, form.arguments_key: arguments})
    elif isinstance(syntax := form.syntax, Tagged):
        body = "".join(
            syntax.before.replace(KEY, key)
            + (value if isinstance(value, str) else as_json(value)).join([syntax.padding] * 2)
            + syntax.after
            for key, value in arguments.items()
        )
    else:
        body = written_literal(syntax, arguments, syntax.brackets) if syntax else as_json(arguments)
    return form.heads[0].replace(WORD, str(index)).replace(NAME, name) + body + form.tail
