"""A response, whole or as events."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import aclosing

from cluster.errors import RequestError
from serving.api.agents import Json, arguments_object, prepare_answer
from serving.api.encoding import named_event
from serving.api.openai.errors import status_and_body
from serving.api.responses.requests import ResponsesBody
from serving.api.streaming import Events
from serving.core.blocks import Answer, Block, Change
from serving.core.generation import Generator
from serving.core.text.objects import as_object

_ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning",
    "temperature", "text", "tool_choice", "tools", "top_p",
}  # fmt: skip
# By an item's type: the start of its id, the name in its events, and the key of its whole text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),
}


class Reply:
    """It exists before its answer, since a stream may begin while the pipeline recovers."""

    _answer: Answer

    def __init__(self, generator: Generator, body: ResponsesBody) -> None:
        self._generator, self._body, self._id = generator, body, uuid.uuid4().hex
        self._numbers, self._has_begun = itertools.count(), False
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": generator.settings.name,
            "status": "in_progress",
            "store": False,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **body.model_dump(include=_ECHOED - {"tools"}),
            "tools": body.tools,
        }

    async def prepare(self, size: int) -> "Reply":
        body = self._body
        try:
            self._answer = await prepare_answer(self._generator, body, body.max_tokens, size)
        except RequestError as error:
            error.param = "input" if error.param == "messages" else error.param
            raise
        return self

    async def whole(self) -> Json:
        await self._answer.finish()
        return self._finished()

    async def events(self) -> Events:
        yield self.in_progress()
        async with aclosing(self._answer.changes()) as stream:
            async for changes in stream:
                if changes:
                    yield self._encoded(e for change in changes for e in self._events(change))
        response = self._finished()
        yield self._encoded([{"type": response["status"], "response": response}])

    def in_progress(self) -> bytes:
        """Also the keep-alive, since Codex gives up on a stream that has only comments."""
        return self._encoded([{"type": "in_progress", "response": self._head}])

    def failure(self, error: Exception) -> bytes:
        status, body = status_and_body(error)
        is_known = body["error"]["code"] == "context_length_exceeded"
        code = "invalid_prompt" if status < 500 else "server_error"
        problem = {"code": body["error"]["code"] if is_known else code}
        failed = {"status": "failed", "error": problem | {"message": body["error"]["message"]}}
        return self._encoded([{"type": "failed", "response": self._head | failed}])

    def _encoded(self, events: Iterable[Json]) -> bytes:
        first = [] if self._has_begun else [{"type": "created", "response": self._head}]
        self._has_begun = True
        return b"".join(
            named_event(one | {"type": f"response.{one['type']}", "sequence_number": number})
            for one, number in zip([*first, *events], self._numbers, strict=False)
        )

    def _finished(self) -> Json:
        answer, generation = self._answer, self._answer.generation
        usage = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": generation.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        }
        is_cut = answer.finish_reason == "length"
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, is_done=True) for block in answer.blocks],
            "usage": usage,
        }

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        return self._body.offered.origin_of(block.name).call_type

    def _item_id(self, block: Block) -> str:
        return f"{_ITEMS[self._type(block)][0]}_{self._id}{block.index}"

    def _text(self, block: Block) -> str:
        if self._type(block) != "custom_tool_call":
            return block.text
        if (arguments := as_object(block.text)) is None:
            return ""  # A client would run whatever part of a broken call it was given.
        return text if isinstance(text := arguments.get("input"), str) else block.text

    def _is_cut(self, block: Block) -> bool:
        if block.kind == "call":
            return as_object(block.text) is None
        return self._answer.finish_reason == "length" and block is self._answer.blocks[-1]

    def _item(self, block: Block, is_done: bool) -> Json:
        kind, text = self._type(block), self._text(block) if is_done else ""
        status = (
            "in_progress" if not is_done else "incomplete" if self._is_cut(block) else "completed"
        )
        item = {"id": self._item_id(block), "type": kind, "status": status}
        if block.kind != "call":
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            return item | own | {"content": [_part(kind, text)] * is_done}
        if kind == "tool_search_call":
            search = {"execution": "client", "arguments": arguments_object(text)}
            return item | {"call_id": block.call_id} | search
        name, namespace, _ = self._body.offered.origin_of(block.name)
        call = {"call_id": block.call_id, "name": name, _ITEMS[kind][2]: text}
        return item | call | ({"namespace": namespace} if namespace else {})

    def _events(self, change: Change) -> Iterator[Json]:
        (step, block, text), kind = change, self._type(change.block)
        (_, name, key), has_part = _ITEMS[kind], block.kind != "call"
        output: Json = {"output_index": block.index}
        at = output | {"item_id": self._item_id(block)} | ({"content_index": 0} if has_part else {})
        more: Json = {"logprobs": []} if kind == "message" else {}
        if step == "open":
            yield {"type": "output_item.added", **output, "item": self._item(block, False)}
            yield from [{"type": "content_part.added", **at, "part": _part(kind, "")}] * has_part
        elif step == "add" and name and kind != "custom_tool_call":
            yield {"type": f"{name}.delta", **at, "delta": text, **more}
        elif step == "close":
            text = self._text(block)
            if kind == "custom_tool_call":  # Until now it was part of a JSON object.
                yield {"type": f"{name}.delta", **at, "delta": text}
            yield from [{"type": f"{name}.done", **at, key: text, **more}] * bool(name)
            yield from [{"type": "content_part.done", **at, "part": _part(kind, text)}] * has_part
            yield {"type": "output_item.done", **output, "item": self._item(block, True)}


def _part(kind: str, text: str) -> Json:
    return {"type": _ITEMS[kind][1], "text": text} | (
        {"annotations": []} if kind == "message" else {}
    )
