"""A message, whole or as events."""

import uuid
from collections.abc import Iterator
from contextlib import aclosing

from serving.api.agents import Json, arguments_object
from serving.api.encoding import named_event
from serving.api.streaming import Events
from serving.core.blocks import Answer, Block, Change
from serving.core.chat.writer import as_json

_SIGNATURE = "unsigned"  # Some clients do not send back thinking that has none.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Reply:
    def __init__(self, answer: Answer, model: str, max_tokens: int) -> None:
        self._answer, self._max_tokens = answer, max_tokens
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head["model"] = model

    async def whole(self) -> Json:
        await self._answer.finish()
        content = [_content(block, block.text) for block in self._answer.blocks]
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    async def events(self) -> Events:
        """The message starts with the first token, when the cached tokens are known."""
        start: Json | None = {"content": [], "stop_reason": None, "stop_sequence": None}
        async with aclosing(self._answer.changes()) as stream:
            async for changes in stream:
                events = [event for change in changes for event in _events(change)]
                if start:
                    message, start = self._head | start | {"usage": self._usage()}, None
                    events.insert(0, {"type": "message_start", "message": message})
                if self._answer.finish_reason:
                    delta = {"delta": self._ending(), "usage": self._usage()}
                    events += {"type": "message_delta", **delta}, {"type": "message_stop"}
                if events:
                    yield b"".join(map(named_event, events))

    def _ending(self) -> Json:
        answer = self._answer
        if answer.finish_reason == "length":
            is_full = answer.generation.completion_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif answer.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if answer.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": answer.stop_string}

    def _usage(self) -> Json:
        """In this dialect, the input tokens leave out the cached ones."""
        generation = self._answer.generation
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._answer.reasoning_tokens},
        }


def _events(change: Change) -> Iterator[Json]:
    (step, block, text), at = change, {"index": change.block.index}
    if step == "open":
        yield {"type": "content_block_start", **at, "content_block": _content(block, "")}
    elif step == "add":
        # Clients parse part of an input as if it were all, so it is sent once it has ended.
        yield _delta(block, "" if block.kind == "call" else text)
    else:
        if block.kind == "call":
            yield _delta(block, as_json(arguments_object(block.text)))
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", **at, "delta": delta}
        yield {"type": "content_block_stop", **at}


def _delta(block: Block, text: str) -> Json:
    kind, key = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _content(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE * bool(text)}
    if block.kind == "text":
        return {"type": "text", "text": text}
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": arguments_object(text),
    }
