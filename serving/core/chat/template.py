"""Detect a chat template's support for tools and reasoning, and render conversations with it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from cluster.errors import RequestError
from serving.core.chat.folding import LABEL, History, outline_of, ways_to_fold
from serving.core.chat.formats import HERMES, format_for, unknown_format
from serving.core.chat.history import normalized
from serving.core.chat.reader import Calling, Thinking
from serving.core.options import Options
from serving.core.text.deadline import TemplateTimeout, time_limit
from serving.core.text.tokenizer import Tokenizer
from serving.core.threads import HUGE, LARGE

_MOST_RENDER_S = 60
_THINKING = Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]")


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

    @property
    def markers(self) -> list[str]:
        thinking = [self.thinking.opener, self.thinking.closer] if self.thinking else []
        return thinking + (self.calling.format.markers if self.calling else [])


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str) -> None:
        self._tokenizer, source = tokenizer, tokenizer.template_source
        self._format = format_for(source, tool_call_parser)
        self._takes_tools = bool(re.search(r"\btools\b", source))
        known = (t for t in _THINKING if t.closer in source or t.closer in tokenizer.added_ids)
        self._thinking = next(known, None)

    def turn(self, chat: Chat, options: Options, context: int | None = None) -> Turn:
        if not self._tokenizer.template_source:
            problem = "this model has no chat template: send it a plain prompt"
            raise RequestError(problem, "messages")
        if not (history := normalized(chat.messages, self._format)):
            raise RequestError("there are no messages", "messages")
        # Rendering copies a text several times, holding the GIL. So refuse first what cannot fit.
        for text in _shown_texts(history) if context else ():
            if len(text) >= HUGE:
                self._tokenizer.encode(text, add_special_tokens=False, context=context)
        calling = self._calling(options)
        # With `tool_choice` "none", hiding the tools is the best way to prevent calls.
        variables = {**chat.template_variables, **({"tools": options.tools} if calling else {})}
        try:
            with time_limit(_MOST_RENDER_S):
                text = self._render(history, variables, calling.names if calling else frozenset())
        except TemplateTimeout:
            problem = f"the model's chat template takes over {_MOST_RENDER_S} s on these messages"
            raise RequestError(f"{problem}: send fewer", "messages") from None
        # Templates write their BOS.
        ids = self._tokenizer.encode(text, add_special_tokens=False, context=context)
        return Turn(ids, self._thinking_after(text.rstrip()), calling)

    def _render(self, history: History, variables: dict[str, Any], tools: frozenset[str]) -> str:
        """With the least folding that lets the template show every message, and these tools."""
        outline, labels = outline_of(history)
        tried, problem = set(), None
        for fold in ways_to_fold(self._format or HERMES):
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
                    raise _takes_no_tools()
                if labels <= set(LABEL.findall(shown)):
                    return self._tokenizer.render_chat(fold(history), variables)
            except RequestError as error:
                problem = problem or error
        raise problem or RequestError("the model's chat template leaves out messages", "messages")

    def _thinking_after(self, prompt: str) -> Thinking | None:
        for thinking in _THINKING:
            if prompt.endswith(thinking.opener):
                return thinking._replace(is_open=True)
        return None if self._thinking and prompt.endswith(self._thinking.closer) else self._thinking

    def _calling(self, options: Options) -> Calling | None:
        if not (names := frozenset(function["name"] for function in options.functions)):
            return None
        if not self._takes_tools:
            raise _takes_no_tools()
        if not self._format:
            raise unknown_format()
        several = options.parallel_tool_calls and not isinstance(options.tool_choice, dict)
        return Calling(self._format, names, several, after_text=not options.structure)


def _shown_texts(history: History) -> Iterator[str]:
    """Those that every template shows whole. It may cut the reasoning out of an assistant's."""
    for message in history:
        if message["role"] != "assistant":
            yield message["content"]
        for call in message.get("tool_calls", ()):
            yield from (v for v in call["function"]["arguments"].values() if isinstance(v, str))


def _takes_no_tools() -> RequestError:
    return RequestError("this model's chat template cannot take tools", "tools")
