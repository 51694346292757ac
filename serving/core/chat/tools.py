"""Tools, and the messages about them, checked and put as chat templates expect them."""

import re
from collections.abc import Mapping
from typing import Any

from cluster.errors import RequestError
from serving.core.chat.formats import CallFormat
from serving.core.text.objects import as_object

MODES = "auto", "none", "required"
_FIELDS = {"description": str, "parameters": dict, "strict": bool}


def checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Keys keep their order, since the model will read them."""
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise ValueError('a tool should be {"type": "function", "function": {"name": ...}}')
    function = {key: value for key, value in function.items() if value is not None}
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.:-]{1,128}", name):
        raise ValueError("a function's name should be up to 128 letters, digits and _ . : -")
    for key, kind in _FIELDS.items():
        if not isinstance(function.get(key, kind()), kind):
            raise ValueError(f"function.{key} has the wrong type")
    if function.get("parameters", {}).get("type", "object") != "object":
        raise ValueError("function.parameters should be the schema of an object")
    return {"type": "function", "function": function}


def checked_choice(choice: Any) -> Any:
    function = choice.get("function") if isinstance(choice, dict) else None
    if choice in MODES or (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return choice
    raise ValueError('should be auto, none, required or {"function": {"name": ...}}')


def for_template(message: Mapping[str, Any], form: CallFormat | None) -> dict[str, Any]:
    """Templates want arguments as objects, and take the mere key `tool_calls` for a call."""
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
    if (arguments := as_object(function.get("arguments") or {})) is None:
        raise RequestError("the arguments of a tool call should be a JSON object", "messages")
    function = {"name": function["name"], "arguments": arguments}
    return _with_usable_id({**call, "type": "function", "function": function}, form, "id")


def _with_usable_id(
    item: dict[str, Any], form: CallFormat | None, key: str = "tool_call_id"
) -> dict[str, Any]:
    return item | {key: form.usable_id(str(item[key]))} if form and key in item else item
