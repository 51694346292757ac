"""Rewrite the items of an `input` as the messages of a chat."""

from functools import partial
from typing import Any

from cluster.errors import RequestError
from serving.api import agents
from serving.api.agents import Json, image_part, text_part
from serving.api.responses.tools import flat_name

_ROLES = "system", "developer", "user", "assistant"
_TEXTS = "input_text", "output_text", "text", "reasoning_text", "summary_text"

_member = partial(agents.member, param="input")


def messages_of(items: list[Json]) -> list[Json]:
    """The reasoning, text and calls of one answer are items apart, and become one message."""
    messages: list[Json] = []

    def answer(*ends_with: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in ends_with):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "message" and item.get("role") == "assistant":
            answer("content")["content"] = _parts(item.get("content"))
        elif kind == "message":
            if item.get("role") not in _ROLES:
                raise RequestError(f"input: a role should be one of {', '.join(_ROLES)}", "input")
            messages.append({"role": item["role"], "content": _parts(item.get("content"))})
        elif kind == "reasoning":
            parts = _parts(item.get("content") or item.get("summary") or [])
            if text := "\n".join(part.get("text", "") for part in parts):
                answer("reasoning", "content", "tool_calls")["reasoning"] = text
        elif kind in ("function_call", "custom_tool_call"):
            answer().setdefault("tool_calls", []).append(_call(item))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = {"tool_call_id": _member(item, "call_id", str)}
            messages.append({"role": "tool", "content": _parts(item.get("output")), **result})
        elif kind == "item_reference":
            raise RequestError("input: nothing is stored here, so send the item itself", "input")
        elif kind != "additional_tools":
            raise agents.unsupported("an item", kind, "input")
    return messages


def _call(item: Json) -> Json:
    name = flat_name(_member(item, "namespace", str, default=""), _member(item, "name", str))
    if item["type"] == "custom_tool_call":
        arguments: Any = {"input": _member(item, "input", str)}
    else:
        arguments = _member(item, "arguments", str)
    return {"id": _member(item, "call_id", str), "function": {"name": name, "arguments": arguments}}


def _parts(content: Any) -> list[Json]:
    return list(map(_part, agents.objects(content, "input", "text")))


def _part(part: Json) -> Json:
    if (kind := part.get("type")) == "input_image":
        return image_part(_member(part, "image_url", str))
    if kind not in (*_TEXTS, "refusal"):
        raise agents.unsupported("a part", kind, "input")
    return text_part(_member(part, "refusal" if kind == "refusal" else "text", str))
