"""Rewrite Anthropic's content blocks as the messages of a chat."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from serving.api import agents
from serving.api.agents import Json, image_part, text_part

# Claude Code begins its system prompt with this. It varies, so it would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"

_member = partial(agents.member, param="messages")
_blocks = partial(agents.objects, param="messages", text_type="text")


class History:
    def __init__(self, system: Any) -> None:
        self.messages: list[Json] = []
        self.named_tools: set[str] = set()  # Those that a block has called or brought up.
        self.changed_tools: dict[str, Json | None] = {}  # A new definition, or None if removed.
        parts = self._parts(agents.objects(system, "system", "text"))
        self._say("system", [p for p in parts if not p.get("text", "").startswith(_BILLING)])

    def add(self, role: str, content: Any) -> None:
        message: Json = {}
        said = []
        for block in _blocks(content):
            kind = block.get("type")
            if kind == "tool_result":
                self._result(block)
            elif kind == "tool_use" and role == "assistant":
                self.named_tools.add(name := _member(block, "name", str))
                function = {"name": name, "arguments": _member(block, "input", dict, default={})}
                call = {"id": _member(block, "id", str), "function": function}
                message.setdefault("tool_calls", []).append(call)
            elif kind == "thinking":
                message.setdefault("reasoning", []).append(_member(block, "thinking", str))
            elif kind in ("tool_addition", "tool_removal"):
                self._change_tool(_member(block, "tool", dict), kind == "tool_addition")
            elif kind != "redacted_thinking":
                said.append(block)
        if "reasoning" in message:
            message["reasoning"] = "".join(message["reasoning"])
        self._say(role, list(self._parts(said)), message)

    def _say(self, role: str, parts: list[Json], more: Json | None = None) -> None:
        if more or any(part.get("text", True) for part in parts):
            self.messages.append({"role": role, "content": parts, **(more or {})})

    def _result(self, block: Json) -> None:
        parts = list(self._parts(_blocks(block.get("content") or [])))
        if block.get("is_error"):
            parts.insert(0, text_part("Error:"))
        call_id = _member(block, "tool_use_id", str)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def _change_tool(self, tool: Json, is_added: bool) -> None:
        definition = _member(tool, "definition", dict, default={})
        self.named_tools.add(name := _member(definition or tool, "name", str))
        self.changed_tools.pop(name, None)
        if definition or not is_added:
            self.changed_tools[name] = definition if is_added else None

    def _parts(self, blocks: list[Json]) -> Iterator[Json]:
        for block in blocks:
            kind = block.get("type")
            if kind == "text":
                yield text_part(_member(block, "text", str))
            elif kind == "image":
                yield _image(_member(block, "source", dict))
            elif kind == "tool_reference":
                self.named_tools.add(name := _member(block, "tool_name", str))
                yield text_part(f"The tool {name} can now be called.")
            elif kind in ("document", "search_result"):
                labels = (block.get(key) for key in ("title", "source", "context"))
                yield from (text_part(label) for label in labels if isinstance(label, str))
                yield from self._parts(_blocks(_content_of(block)))
            else:
                raise agents.unsupported("a block", kind, "messages")


def _image(source: Json) -> Json:
    if source.get("type") == "url":
        return image_part(_member(source, "url", str))
    if source.get("type") != "base64":
        raise agents.unsupported("an image source", source.get("type"), "messages")
    media_type, data = (_member(source, key, str) for key in ("media_type", "data"))
    return image_part(f"data:{media_type};base64,{data}")


def _content_of(block: Json) -> Any:
    if block["type"] == "search_result":
        return block.get("content")
    source = _member(block, "source", dict)
    if source.get("type") not in ("text", "content"):
        raise agents.unsupported("a document source", source.get("type"), "messages")
    return source.get("data" if source["type"] == "text" else "content")
