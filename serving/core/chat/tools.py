"""Put tool calls and tool results in the form that chat templates expect."""

from collections.abc import Mapping
from typing import Any

from cluster.errors import RequestError
from serving.core.chat.formats import CallFormat
from serving.core.text.objects import as_object


def for_template(message: Mapping[str, Any], form: CallFormat | None) -> dict[str, Any]:
    """Templates expect arguments as objects, and treat even an empty `tool_calls` as a call."""
    own = {"content": ""} | {key: value for key, value in message.items() if value is not None}
    if "reasoning" in own:
        own.setdefault("reasoning_content", own["reasoning"])
    if calls := own.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError("tool_calls should be a list", "messages")
        return _with_usable_id(own, form) | {"tool_calls": [_call(call, form) for call in calls]}
    return _with_usable_id(own, form)


def _call(call: Any, form: CallFormat | None) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError("each of tool_calls should have a function with a name", "messages")
    if (arguments := as_object(written := function.get("arguments") or {})) is None:
        # A call that `max_tokens` cut short is not JSON, but must not end the conversation.
        arguments = {"unparsed_arguments": written}
    function = {"name": function["name"], "arguments": arguments}
    return _with_usable_id({**call, "type": "function", "function": function}, form, "id")


def _with_usable_id(
    item: dict[str, Any], form: CallFormat | None, key: str = "tool_call_id"
) -> dict[str, Any]:
    return item | {key: form.usable_id(str(item[key]))} if form and key in item else item
