"""Write tools and calls as text, for a template that has no place for them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from serving.core.chat.formats import CallFormat, Envelope, Literals, Tagged
from serving.core.chat.layout import KEY, NAME, WORD
from serving.core.chat.value_types import type_of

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
    head, tail, syntax = form.heads[0], form.tail, form.syntax
    if isinstance(syntax, Tagged):
        body = _tagged(syntax, arguments.items())
    elif isinstance(syntax, Literals):
        body = written_literal(syntax, arguments, syntax.brackets)
    else:
        body = as_json(arguments)
    if isinstance(syntax, Envelope):
        head, tail = head + syntax.before, syntax.after + tail
    return body.join(one.replace(WORD, str(index)).replace(NAME, name) for one in (head, tail))


def _tagged(syntax: Tagged, pairs: Iterable[tuple[str, Any]]) -> str:
    def written(key: str, value: Any) -> str:
        if syntax.item and isinstance(value, dict):
            text = _tagged(syntax, value.items())
        elif syntax.item and isinstance(value, list):
            text = _tagged(syntax, ((syntax.item, item) for item in value))
        else:
            text = value if isinstance(value, str) and not syntax.is_json else as_json(value)
        before, after, _ = syntax.spelling(frozenset([type_of(value)]))
        return before.replace(KEY, key) + text + after.replace(KEY, key)

    return syntax.comma.join(written(*pair) for pair in pairs)
