"""The prompt that a request makes in each dialect, with no server."""

from pathlib import Path

from serving.api.anthropic.requests import CountBody
from serving.api.openai.requests import ChatBody
from serving.api.responses.requests import ResponsesBody
from serving.core.chat.template import ChatTemplate
from serving.core.images import ImageReader
from serving.core.text.tokenizer import Tokenizer


class Prompts:
    """Of a model that takes no images."""

    def __init__(self, folder, template, context=None):
        self.tokenizer, self.context = Tokenizer(Path(folder), template), context
        images = ImageReader(Path(folder), 100, "it is blind")
        self._template = ChatTemplate(self.tokenizer, "auto", images)

    def chat(self, messages, **fields):
        body = ChatBody.model_validate({"messages": messages} | fields)
        return self._text(body.chat(), body.options())

    def messages(self, messages, **fields):
        return self._text(*CountBody.model_validate({"messages": messages} | fields).as_chat())

    def responses(self, items, **fields):
        return self._text(*ResponsesBody.model_validate({"input": items} | fields).as_chat())

    def _text(self, chat, options):
        turn = self._template.turn(chat, options, self.context)
        return self.tokenizer.decode_whole(turn.token_ids)


def say(role, content, **more):
    return {"role": role, "content": content} | more


def text(words, kind="text"):
    return {"type": kind, "text": words}


def step(dialect, result, call_id="a", thought=None, name="read"):
    """A call and its result."""
    if dialect == "chat":
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}
        answer = say("assistant", None, tool_calls=[call], reasoning_content=thought)
        return [answer, say("tool", result, tool_call_id=call_id)]
    if dialect == "messages":
        thinking = [{"type": "thinking", "thinking": thought, "signature": "s"}] * bool(thought)
        call = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        block = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        return [say("assistant", [*thinking, call]), say("user", [block])]
    return [
        *[{"type": "reasoning", "content": [text(thought, "reasoning_text")]}] * bool(thought),
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": "{}"},
        {"type": "function_call_output", "call_id": call_id, "output": result},
    ]
