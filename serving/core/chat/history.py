"""Put a client's messages in the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from cluster.errors import RequestError
from serving.core.chat.formats import CallFormat
from serving.core.chat.image_parts import PART_BREAK, mark_of
from serving.core.text.objects import ObjectReader

Message = dict[str, Any]

REASONING_KEYS = (
    "reasoning_content",
    "reasoning",
    "thinking",
)  # Templates differ in which they read.
_ROLES = {"developer": "system", "function": "tool"}
_TEXT_PARTS = "text", "refusal"


def normalized(
    messages: Sequence[Mapping[str, Any]], form: CallFormat, urls: list[str]
) -> list[Message]:
    """Content is text, arguments are objects, and every call and result has a usable id.

    Each image becomes a mark, and its URL is added to `urls`.
    """
    history, objects, call_id = [], ObjectReader(), "call_0"
    usable: dict[str, str] = {}  # By the id that the client gave.
    for index, given in enumerate(messages):
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise RequestError("each message should be an object with a role", "messages")
        message = {key: value for key, value in given.items() if value is not None}
        message["role"] = _ROLES.get(message["role"], message["role"])
        texts = _text(message.get("content", ""), urls), _text(message.pop("refusal", ""), urls)
        message["content"] = "\n".join(filter(None, texts))
        given_reasoning = [message.pop(key) for key in REASONING_KEYS if key in message]
        if reasoning := next((one for one in given_reasoning if one and type(one) is str), None):
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        # Templates treat even an empty `tool_calls` as a call.
        if not isinstance(calls := message.pop("tool_calls", None) or [], list | tuple):
            raise RequestError("tool_calls should be a list", "messages")
        if legacy := message.pop("function_call", None):
            calls = [*calls, {"function": legacy}]
        for number, call in enumerate(calls):
            call = _call(call, objects)
            call_id = str(call.get("id") or f"call_{index}_{number}")
            usable[call_id] = form.usable_id(call_id, call["function"]["name"], number)
            message.setdefault("tool_calls", []).append(call | {"id": usable[call_id]})
        if message["role"] == "tool":
            answered = str(message.get("tool_call_id", call_id))
            message["tool_call_id"] = usable.get(answered) or form.usable_id(answered)
        history.append(message)
    return history


def _text(content: Any, urls: list[str]) -> str:
    if isinstance(content, list | tuple):
        known = len(urls)
        texts = [_text_of_part(part, urls) for part in content]
        return (PART_BREAK if len(urls) > known else "\n").join(texts)
    if not isinstance(content, str):
        raise RequestError("a message's content should be text or a list of parts", "messages")
    return content


def _text_of_part(part: Any, urls: list[str]) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "image_url":
        url = image.get("url") if isinstance(image := part.get(kind), Mapping) else image
        if not isinstance(url, str):
            raise RequestError("an image_url should have a url", "messages")
        urls.append(url)
        return mark_of(len(urls) - 1)
    if kind not in _TEXT_PARTS or not isinstance(part.get(kind), str):
        problem = f"only text and image_url can be sent, not a part of type {kind!r:.40}"
        raise RequestError(problem, "messages")
    return part[kind]


def _call(call: Any, objects: ObjectReader) -> dict[str, Any]:
    call = dict(call) if isinstance(call, Mapping) else {}
    if isinstance(custom := call.pop("custom", None), Mapping):  # A tool that takes free text.
        call["function"] = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError("each of tool_calls should have a function with a name", "messages")
    if (arguments := objects.read(written := function.get("arguments") or {})) is None:
        # A call that `max_tokens` cut short is not JSON, but must not end the conversation.
        arguments = {"unparsed_arguments": written}
    elif isinstance(written, str) and "\\ud" in written.lower() and not _is_unicode(arguments):
        arguments = {"unparsed_arguments": written}
    function = {"name": function["name"], "arguments": arguments}
    return call | {"type": "function", "function": function}


def _is_unicode(value: Any) -> bool:
    """A model may write the escape of half a surrogate pair, which no tokenizer takes."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError:
        return False
    return True
