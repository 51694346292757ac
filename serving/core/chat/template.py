"""Detect a chat template's support for tools and reasoning, and render conversations with it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cluster.errors import RequestError
from serving.core.chat.formats import format_for, unknown_format
from serving.core.chat.reader import Calling, Thinking
from serving.core.chat.tools import for_template
from serving.core.options import Options
from serving.core.text.tokenizer import Tokenizer

_THINKING = Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]")


class Chat(NamedTuple):
    messages: Sequence[Mapping[str, Any]]
    template_variables: Mapping[str, Any] = {}


class Turn(NamedTuple):
    """A prompt, and what its answer may hold besides text."""

    token_ids: list[int]
    thinking: Thinking | None = None
    calling: Calling | None = None

    @property
    def markers(self) -> list[str]:
        thinking = [self.thinking.opener, self.thinking.closer] if self.thinking else []
        return thinking + (self.calling.format.markers if self.calling else [])


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str) -> None:
        self._tokenizer, source = tokenizer, tokenizer.template_source
        self._format = format_for(source, tool_call_parser)
        self._takes_tools = bool(re.search(r"\btools\b", source))
        self._takes_calls = "tool_calls" in source
        known = (t for t in _THINKING if t.closer in source or t.closer in tokenizer.added_ids)
        self._thinking = next(known, None)

    def turn(self, chat: Chat, options: Options, context: int | None = None) -> Turn:
        messages = [for_template(message, self._format) for message in chat.messages]
        # With `tool_choice` "none", hiding the tools is the best way to prevent calls.
        offered: dict[str, Any] = {"tools": options.tools} if options.functions else {}
        text = self._tokenizer.render_chat(messages, {**chat.template_variables, **offered})
        if not self._takes_calls and any("tool_calls" in message for message in messages):
            raise RequestError("this model's chat template cannot show tool calls", "messages")
        # Templates write their BOS.
        ids = self._tokenizer.encode(text, add_special_tokens=False, context=context)
        return Turn(ids, self._thinking_after(text.rstrip()), self._calling(text, options))

    def _thinking_after(self, prompt: str) -> Thinking | None:
        for thinking in _THINKING:
            if prompt.endswith(thinking.opener):
                return thinking._replace(is_open=True)
        return None if self._thinking and prompt.endswith(self._thinking.closer) else self._thinking

    def _calling(self, prompt: str, options: Options) -> Calling | None:
        if not (names := frozenset(function["name"] for function in options.functions)):
            return None
        if not self._takes_tools or not all(name in prompt for name in names):
            raise RequestError("this model's chat template cannot take tools", "tools")
        if not self._format:
            raise unknown_format()
        several = options.parallel_tool_calls and not isinstance(options.tool_choice, dict)
        return Calling(self._format, names, several, after_text=not options.structure)
