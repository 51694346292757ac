"""Rewrite the items of an `input` as the messages of a chat."""

from functools import partial

from cluster.errors import RequestError
from serving.api import agents
from serving.api.agents import Json, file_part, found_tools, image_part, text_part
from serving.api.responses.tools import Tools
from serving.core.chat.notes import is_encoded, note_on
from serving.core.chat.writer import as_json

_ROLES = "system", "developer", "user", "assistant"
_TEXTS = "input_text", "output_text", "text", "reasoning_text", "summary_text"
_CALLS = "function_call", "custom_tool_call", "tool_search_call"
_NOT_ARGUMENTS = "type", "id", "call_id", "status", "caller", "fingerprint"

_member = partial(agents.member, param="input")
_objects = partial(agents.objects, param="input")


class History:
    def __init__(self, tools: Tools, effort: object, text_format: Json) -> None:
        """Items may change all three."""
        self.messages: list[Json] = []
        self._tools, self.effort, self.format = tools, effort, text_format
        self._answered: set[str] = set()

    def add_all(self, items: list[Json]) -> None:
        outputs = (item for item in items if _kind_of(item).endswith("_output"))
        self._answered = set(filter(None, map(_id_of, outputs)))
        for item in items:
            self.add(item)

    def add(self, item: Json) -> None:
        if (kind := _kind_of(item)) == "message":
            self._message(item)
        elif kind == "agent_message":
            author = f"{_member(item, 'author', str, default='')!r:.200}"
            around = text_part(f"<agent_message from={author}>"), text_part("</agent_message>")
            self._say("user", [around[0], *_parts(item.get("content")), around[1]])
        elif kind == "reasoning":
            parts = _parts(item.get("content") or item.get("summary") or [])
            if text := "\n".join(str(part.get("text", "")) for part in parts):
                self._answer("reasoning", "content", "tool_calls")["reasoning"] = text
        elif kind.endswith("_output"):
            self._result(item)
        elif kind in _CALLS or _id_of(item) in self._answered:
            self._answer().setdefault("tool_calls", []).append(self._call(item))
        elif kind == "additional_tools":
            self._tools.add(_objects(item.get("tools")))
        elif kind == "configuration_update":
            self._configure(item)
        elif kind == "item_reference":
            raise RequestError("input: nothing is stored here, so send the item itself", "input")
        else:
            self._note(item)

    def _say(self, role: str, parts: list[Json]) -> None:
        self.messages.append({"role": role, "content": parts})

    def _answer(self, *ends_with: str) -> Json:
        """The reasoning, text and calls of one answer are items apart, and become one message."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or any(key in last for key in ends_with):
            self.messages.append({"role": "assistant"})
        return self.messages[-1]

    def _message(self, item: Json) -> None:
        if (role := item.get("role")) not in _ROLES:
            raise RequestError(f"input: a role should be one of {', '.join(_ROLES)}", "input")
        parts = _parts(item.get("content") or [])
        if role == "assistant":
            self._answer("content")["content"] = parts
        else:
            self._say(role, parts)

    def _call(self, item: Json) -> Json:
        """One of a tool that we do not know, such as `shell_call`, has its fields as arguments."""
        kind, arguments = _kind_of(item), item.get("arguments")
        name = self._tools.name_in(item, "input") if kind in _CALLS else kind.removesuffix("_call")
        if kind not in _CALLS:
            arguments = {key: value for key, value in item.items() if key not in _NOT_ARGUMENTS}
        elif kind == "custom_tool_call":
            arguments = {"input": _member(item, "input", str)}
        elif kind == "function_call" and not isinstance(arguments, dict):
            arguments = _member(item, "arguments", str)
        return {"id": _id_of(item), "function": {"name": name, "arguments": arguments}}

    def _result(self, item: Json) -> None:
        kind, output = _kind_of(item), item.get("output", item.get("result"))
        listed = [output] if isinstance(output, dict) else output
        if kind == "tool_search_output":
            parts = [found_tools(self._tools.add(_objects(item.get("tools")), is_found=True))]
        elif output is None:
            parts = [] if kind.removesuffix("_output") in _CALLS else [item]
        elif isinstance(output, str) or _is_parts(listed):
            parts = _parts(listed)
        else:
            parts = [text_part(as_json(output))]
        call_id = _id_of(item) or None
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def _configure(self, item: Json) -> None:
        section = partial(_member, item, kind=dict, default={})
        self.effort = section("reasoning").get("effort") or self.effort
        self.format = _member(section("text"), "format", dict, default=self.format)
        self._tools.update(section("tools"))

    def _note(self, item: Json) -> None:
        """For an item that we do not know, such as a search that another provider ran."""
        last = self.messages[-1] if self.messages else {}
        if _kind_of(item).endswith("_call"):
            self._answer().setdefault("content", []).append(item)
        elif last.get("role") == "user" and item["type"] != "compaction_trigger":
            last["content"].append(text_part(note_on(item)))
        else:
            self._say("user", [item])


def _kind_of(item: Json) -> str:
    return str(item.get("type") or ("message" if "role" in item else "item_reference"))


def _id_of(item: Json) -> str:
    """Of a call, or of the call that an output answers. A local shell's output has it as `id`."""
    return str(item.get("id" if item.get("type") == "local_shell_call_output" else "call_id") or "")


def _is_parts(output: object) -> bool:
    return isinstance(output, list) and all(isinstance(p, dict) and "type" in p for p in output)


def _parts(content: object) -> list[Json]:
    return list(map(_part, _objects(content, text_type="text")))


def _part(part: Json) -> Json:
    """One of any other kind is passed on, for the chat to make a note of."""
    if (kind := part.get("type")) in ("input_image", "computer_screenshot"):
        url = part.get("image_url")
        return image_part(url) if url else file_part()
    if kind == "input_file":
        return file_part(part.get("file_data") or part.get("file_url"), part.get("filename"))
    if kind == "encrypted_content":
        # Codex passes a call's argument on under this name, and only OpenAI's servers encrypt it.
        text = _member(part, kind, str)
        return text_part(note_on(part) if is_encoded(text) else text)
    if kind not in (*_TEXTS, "refusal"):
        return part
    return text_part(_member(part, "refusal" if kind == "refusal" else "text", str))
