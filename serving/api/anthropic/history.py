"""Rewrite Anthropic's content blocks as the messages of a chat."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from serving.api import agents
from serving.api.agents import Json, file_part, found_tools, image_part, text_part

# Claude Code begins its system prompt with this line. It varies, and would defeat the prefix cache.
_BILLING = re.compile(r"\A\s*x-anthropic-billing-header:[^\r\n]*(\r\n?|\n)?")

_member = partial(agents.member, param="messages")
_blocks = partial(agents.objects, param="messages", text_type="text")


class History:
    def __init__(self, system: Any) -> None:
        self.messages: list[Json] = []
        self.named_tools: set[str] = set()  # Those that a block has called or brought up.
        self.changed_tools: dict[str, Json | None] = {}  # A new definition, or None if removed.
        self._system: list[Json] = []
        self.add("system", agents.objects(system, "system", "text"))
        self._system += self.messages[:1]

    def add(self, role: str, content: Any, is_shown: bool = True) -> None:
        message: Json = {}
        said: list[Json] = []
        for block in _blocks(content):
            kind = block.get("type")
            if kind == "tool_result":
                self._result(block)
            elif kind == "tool_use" and role == "assistant":
                self.named_tools.add(name := _member(block, "name", str))
                function = {"name": name, "arguments": block.get("input")}
                call = {"id": _member(block, "id", str), "function": function}
                message.setdefault("tool_calls", []).append(call)
            elif kind == "thinking":
                message.setdefault("reasoning", []).append(_member(block, kind, str, default=""))
            elif kind in ("tool_addition", "tool_removal"):
                self._change_tool(block)
            elif kind == "compaction":
                if self._compact(block):
                    message, said = {}, []
            elif kind != "redacted_thinking":
                said.append(block)
        parts = list(self._parts(said)) if is_shown else []
        if role == "system":
            parts = list(_without_billing(parts))
        if message or any(part.get("text", True) for part in parts):
            self.messages.append({"role": role, "content": parts, **message})

    def _result(self, block: Json) -> None:
        content = block.get("content") or []
        parts = list(self._parts(_blocks([content] if isinstance(content, dict) else content)))
        if block.get("is_error"):
            parts.insert(0, text_part("Error:"))
        call_id = _member(block, "tool_use_id", str)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def _change_tool(self, block: Json) -> None:
        tool, is_added = _member(block, "tool", dict), block.get("type") == "tool_addition"
        definition = _member(tool, "definition", dict, default={})
        if "server_name" in tool or "name" not in (definition or tool):
            return  # One that the server would run.
        self.named_tools.add(name := _member(definition or tool, "name", str))
        self.changed_tools.pop(name, None)
        if definition or not is_added:
            self.changed_tools[name] = definition if is_added else None

    def _compact(self, block: Json) -> bool:
        """Its summary takes the place of all that came before. One that failed has none."""
        for change in _blocks(block.get("tool_changes") or []):
            self._change_tool(change)
        if summary := _member(block, "content", str, default=""):
            text = f"A summary of the conversation so far:\n{summary}"
            self.messages = [*self._system, {"role": "user", "content": [text_part(text)]}]
        return bool(summary)

    def _parts(self, blocks: list[Json]) -> Iterator[Json]:
        """A block of any other kind is passed on, for the chat to make a note of."""
        for block in blocks:
            kind, source = block.get("type"), block.get("source")
            if kind == "text":
                yield text_part(_member(block, "text", str))
            elif kind == "image" and isinstance(source, dict):
                yield image_part(url) if (url := _url_of(source)) else file_part()
            elif kind == "tool_reference":
                self.named_tools.add(name := _member(block, "tool_name", str))
                yield found_tools([name])
            elif kind == "tool_search_tool_result":
                found = _member(block, "content", dict).get("tool_references")
                yield from self._parts(_blocks(found)) if found else [found_tools([])]
            elif kind in ("document", "search_result"):
                labels = (block.get(key) for key in ("title", "source", "context"))
                yield from (text_part(label) for label in labels if isinstance(label, str))
                yield from self._parts(_blocks(_content_of(block)))
            else:
                yield block


def _without_billing(parts: list[Json]) -> Iterator[Json]:
    for part in parts:
        if not isinstance(text := part.get("text"), str) or not (line := _BILLING.match(text)):
            yield part
        elif rest := text[line.end() :]:
            yield text_part(rest)


def _url_of(source: Json) -> str:
    """Empty for a file's id."""
    if source.get("type") != "base64":
        return _member(source, "url", str, default="")
    media_type = _member(source, "media_type", str, default="")
    return f"data:{media_type};base64,{_member(source, 'data', str)}"


def _content_of(block: Json) -> Any:
    if block["type"] == "search_result":
        return block.get("content")
    source = _member(block, "source", dict)
    if source.get("type") not in ("text", "content"):
        return [file_part(_url_of(source) or None)]
    return source.get("data" if source["type"] == "text" else "content")
