"""Render a conversation and its tools with the model's chat template."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from cluster.engine.images import PromptImages
from cluster.errors import RequestError
from serving.core.chat.calls import Calling
from serving.core.chat.conventions import Conventions
from serving.core.chat.folding import LABEL, History, outline_of, ways_to_fold
from serving.core.chat.formats import Thinking
from serving.core.chat.history import normalized
from serving.core.chat.image_parts import render_with_images
from serving.core.chat.writer import written_tools
from serving.core.images import CheckedImage, ImageReader
from serving.core.options import Options
from serving.core.text.deadline import TemplateTimeout, time_limit
from serving.core.text.tokenizer import Tokenizer
from serving.core.threads import HUGE, LARGE

_MOST_RENDER_S = 60
_LOW = "minimal", "low"
_PROBE = [{"role": "user", "content": "?"}]

Tool = dict[str, Any]


class Chat(NamedTuple):
    messages: Sequence[Mapping[str, Any]]
    template_variables: Mapping[str, Any] = {}

    @property
    def size(self) -> int:
        """About how much work it is, in characters. The count of those stops at `LARGE`."""
        values = chain.from_iterable(m.values() for m in self.messages if isinstance(m, Mapping))
        size, unseen = 0, list(islice(values, LARGE))
        while unseen and size < LARGE:
            value = unseen.pop()
            size += 16 + (len(value) if isinstance(value, str | list | dict) else 0)
            if isinstance(value, list | dict) and size < LARGE:
                unseen += value.values() if isinstance(value, dict) else value
        return max(size, len(self.messages) ** 2 // 4)  # Some templates look at every pair.


class Turn(NamedTuple):
    """A prompt, and what its answer may hold besides text."""

    token_ids: list[int]
    thinking: Thinking | None = None
    calling: Calling | None = None
    images: PromptImages | None = None

    @property
    def markers(self) -> list[str]:
        thinking = self.thinking.markers if self.thinking else []
        return thinking + (self.calling.format.markers if self.calling else [])


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str, images: ImageReader) -> None:
        self._tokenizer, self._images = tokenizer, images
        self._conventions = Conventions(tokenizer, tool_call_parser)

    def turn(self, chat: Chat, options: Options, context: int | None = None) -> Turn:
        if not self._tokenizer.template_source:
            problem = "this model has no chat template: send it a plain prompt"
            raise RequestError(problem, "messages")
        form = self._conventions.history_format
        if not (history := normalized(chat.messages, form, urls := list[str]())):
            raise RequestError("there are no messages", "messages")
        images = self._images.read(urls, context) if urls else []
        # Rendering copies a text several times, holding the GIL. So refuse first what cannot fit.
        for text in _shown_texts(history) if context else ():
            if len(text) >= HUGE:
                self._tokenizer.encode(text, add_special_tokens=False, context=context)
        calling = self._conventions.calling(options)
        variables = {**_effort_variables(options.reasoning_effort), **chat.template_variables}
        try:
            with time_limit(_MOST_RENDER_S):
                # With `tool_choice` "none", hiding the tools is the best way to prevent calls.
                if calling and (tools := self._tools_as_shown(options.tools, variables)):
                    variables["tools"] = tools
                elif calling:
                    functions = [tool["function"] for tool in options.tools]
                    history = _with_system(history, written_tools(calling.format, functions))
                history = self._folded(history, variables, calling)
                if images:
                    text, images = self._render_with_images(history, variables, images)
                else:
                    text = self._tokenizer.render_chat(history, variables)
        except TemplateTimeout:
            problem = f"the model's chat template takes over {_MOST_RENDER_S} s on these messages"
            raise RequestError(f"{problem}: send fewer", "messages") from None
        # Templates write their BOS.
        ids = self._tokenizer.encode(text, add_special_tokens=False, context=context)
        placed = self._images.place(images, ids) if images else None
        return Turn(ids, self._conventions.thinking_after(text.rstrip()), calling, placed)

    def _render_with_images(
        self, history: History, variables: dict[str, Any], images: list[CheckedImage]
    ) -> tuple[str, list[CheckedImage]]:
        tokens = self._images.placeholder, self._tokenizer.decode_whole([self._images.token_id])
        text, order = render_with_images(
            self._tokenizer.render_chat, history, variables, tokens, [one.text for one in images]
        )
        return text, [images[index] for index in order]

    def _tools_as_shown(self, tools: list[Tool], variables: dict[str, Any]) -> list[Tool] | None:
        """Some templates fail on a tool that lacks a field. None if it cannot show them at all."""
        for candidate in tools, list(map(_with_every_field, tools)):
            with contextlib.suppress(RequestError):
                given = variables | {"tools": candidate, "continue_final_message": False}
                shown = self._tokenizer.render_chat(_PROBE, given)
                if shown != self._tokenizer.render_chat(_PROBE, given | {"tools": None}):
                    return candidate
        return None

    def _folded(
        self, history: History, variables: dict[str, Any], calling: Calling | None
    ) -> History:
        """With the least folding that lets the template show every message, and the tools."""
        tools = calling.parameters if calling and "tools" in variables else {}
        outline, labels = outline_of(history)
        tried, problem = set(), None
        for fold in ways_to_fold(self._conventions.history_format):
            if (key := hash(repr(folded := fold(outline)))) in tried:
                continue
            tried.add(key)
            if (
                variables.get("continue_final_message")
                and folded[-1]["role"] != history[-1]["role"]
            ):
                continue
            try:
                shown = self._tokenizer.render_chat(folded, variables)
                if not all(name in shown for name in tools):
                    continue
                if labels <= set(LABEL.findall(shown)):
                    return fold(history)
            except RequestError as error:
                problem = problem or error
        raise problem or RequestError("the model's chat template leaves out messages", "messages")


def _effort_variables(effort: str | None) -> dict[str, Any]:
    """Besides the effort itself, the switches of templates that know only on and off."""
    if effort is None:
        return {}
    switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
    budget = {"thinking_budget": 0} if effort == "none" else {}
    return {"reasoning_effort": effort, "low_effort": effort in _LOW, **switches, **budget}


def _with_every_field(tool: Tool) -> Tool:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"description": "", **tool["function"]}
    return tool | {
        "function": function | {"parameters": parameters | function.get("parameters", {})}
    }


def _with_system(history: History, text: str) -> History:
    if history[0]["role"] != "system":
        return [{"role": "system", "content": text}, *history]
    return [history[0] | {"content": f"{history[0]['content']}\n\n{text}"}, *history[1:]]


def _shown_texts(history: History) -> Iterator[str]:
    """Those that every template shows whole. It may cut the reasoning out of an assistant's."""
    for message in history:
        if message["role"] != "assistant":
            yield message["content"]
        for call in message.get("tool_calls", ()):
            yield from (v for v in call["function"]["arguments"].values() if isinstance(v, str))
