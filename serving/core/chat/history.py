"""Put a client's messages in the form that chat templates expect."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cluster.errors import RequestError
from serving.core.chat.formats import CallFormat
from serving.core.chat.writer import as_json
from serving.core.text.objects import ObjectReader
from serving.core.text.tokenizer import as_unicode
from serving.core.threads import checkpoint

Message = dict[str, Any]
History = list[Message]
Render = Callable[[History, Mapping[str, Any]], str]  # Takes the template's variables too.
Part = Mapping[str, object]

# Templates differ in which they read.
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
# A template may repeat a call's name and id in each result that names it.
LONGEST_NAME, _LONGEST_ID = 1024, 256
_ROLES = {"developer": "system", "function": "tool"}
_REASONING_LISTS = "reasoning_details", "thinking_blocks"  # OpenRouter's and LiteLLM's.
_REASONING_PARTS = "thinking", "reasoning", "redacted_thinking"


def normalized(messages: Sequence[Mapping[str, Any]], form: CallFormat) -> list[Message]:
    """Content is a list of parts, arguments are objects, and calls and results have usable ids."""
    history, objects, call_id = [], ObjectReader(), "call_0"
    usable: dict[str, str] = {}  # By the id that the client gave.
    for index, given in enumerate(messages):
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise RequestError("each message should be an object with a role", "messages")
        message = {key: value for key, value in given.items() if value is not None}
        message["role"] = _ROLES.get(message["role"], message["role"])
        message["content"] = _parts(message, objects)
        if reasoning := _take_reasoning(message):
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        # Templates treat even an empty `tool_calls` as a call.
        if not isinstance(calls := message.pop("tool_calls", None) or [], list | tuple):
            raise RequestError("tool_calls should be a list", "messages")
        if legacy := message.pop("function_call", None):
            calls = [*calls, {"function": legacy}]
        for number, call in enumerate(calls):
            checkpoint()
            call = _call(call, objects)
            call_id = _short(call.get("id") or f"call_{index}_{number}")
            usable[call_id] = form.usable_id(call_id, call["function"]["name"], number)
            message.setdefault("tool_calls", []).append(call | {"id": usable[call_id]})
        if message["role"] == "tool":
            answered = _short(message.get("tool_call_id", call_id))
            message["tool_call_id"] = usable.get(answered) or form.usable_id(answered)
        history.append(message)
    return history


def _short(call_id: object) -> str:
    """Some providers keep a long signature in the id."""
    if len(text := str(call_id)) <= _LONGEST_ID:
        return text
    return f"call_{hashlib.sha256(ascii(text).encode()).hexdigest()[:24]}"


def _parts(message: Message, objects: ObjectReader) -> list[Part]:
    content, is_result = message.get("content", ""), message["role"] == "tool"
    if is_result and isinstance(content, str) and (unpacked := _unpacked(content, objects)):
        return unpacked
    if isinstance(content, list | tuple) and all(_is_part(part) for part in content):
        parts = list(content)
    elif isinstance(content, str) or is_result:  # Some clients send a result's JSON as it is.
        text = content if isinstance(content, str) else as_json(content)
        parts = [{"type": "text", "text": text}] * bool(text)
    else:
        problem = "a message's content should be text, or a list of parts that each have a type"
        raise RequestError(problem, "messages")
    if refusal := message.pop("refusal", ""):
        parts.append({"type": "refusal", "refusal": refusal})
    return parts + [{"type": "audio"}] * bool(message.pop("audio", None))


def _is_part(value: object) -> bool:
    return isinstance(value, Mapping) and "type" in value


def _unpacked(result: str, objects: ObjectReader) -> list[Part]:
    """The AI SDK sends a result that has files as the JSON of its parts, base64 and all."""
    if not result.startswith('[{"type":"') or '"mediaType":"' not in result:
        return []
    parts: list[Part] = []
    for part in (objects.read(f'{{"parts":{result}}}') or {}).get("parts", ()):
        match part:
            case {"type": "text", "text": str()}:
                parts.append(part)
            case {"type": str(), "mediaType": str(kind), "data": str(data) | {"data": str(data)}}:
                file = {"file_data": f"data:{kind};base64,{data}", "filename": part.get("filename")}
                parts.append({"type": "file", "file": file})
            case _:
                return []
    return parts


def _take_reasoning(message: Message) -> str:
    """Out of every place where a client may have put it."""
    places = [message.pop(key, None) for key in (*REASONING_KEYS, *_REASONING_LISTS)]
    if message["role"] == "assistant":
        parts = message["content"]
        places.append([part for part in parts if part["type"] in _REASONING_PARTS])
        message["content"] = [part for part in parts if part["type"] not in _REASONING_PARTS]
    return next(filter(None, map(_reasoning_in, places)), "")


def _reasoning_in(value: object) -> str:
    if isinstance(value, Mapping):
        return _reasoning_in(
            [value.get(key) for key in ("thinking", "reasoning", "text", "summary")]
        )
    if isinstance(value, list):
        return "".join(map(_reasoning_in, value))
    return value if isinstance(value, str) else ""


def _call(call: Any, objects: ObjectReader) -> dict[str, Any]:
    call = dict(call) if isinstance(call, Mapping) else {}
    if isinstance(custom := call.pop("custom", None), Mapping):  # A tool that takes free text.
        call["function"] = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError("each of tool_calls should have a function with a name", "messages")
    if len(function["name"]) > LONGEST_NAME:
        raise RequestError(f"a call's name may have {LONGEST_NAME} characters at most", "messages")
    arguments = objects.read(written := function.get("arguments") or {})
    may_have_half = isinstance(written, str) and "\\ud" in written.lower()  # Of a surrogate pair.
    # Neither that, nor a call that `max_tokens` cut short, may end the conversation.
    if arguments is None or (may_have_half and as_unicode(text := as_json(arguments)) != text):
        arguments = {"unparsed_arguments": written}
    function = {"name": function["name"], "arguments": arguments}
    return call | {"type": "function", "function": function}
