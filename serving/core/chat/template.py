"""Render a conversation and its tools with the model's chat template."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from cluster.engine_client import PromptImage
from cluster.errors import ContextLengthError, RequestError
from serving.core.chat.asides import asides_in, keeping_reasoning
from serving.core.chat.calls import Calling
from serving.core.chat.contents import as_text
from serving.core.chat.conventions import Conventions
from serving.core.chat.folding import LABEL, outline_of, uncrowded, ways_to_fold
from serving.core.chat.formats import Thinking
from serving.core.chat.history import History, normalized
from serving.core.chat.image_parts import render_with_images, spelt_out
from serving.core.chat.variables import PROBE, check_size, variables_for
from serving.core.chat.writer import written_tools
from serving.core.documents import DocumentReader, KnownPdfs
from serving.core.images import CheckedImage, ImageReader
from serving.core.options import Options
from serving.core.text.deadline import TemplateTimeout, time_limit
from serving.core.text.tokenizer import Tokenizer, as_unicode
from serving.core.threads import HUGE, size_of

_MOST_RENDER_S = 60
_MOST_ADDED_TURNS = 1024  # By a fold. Some templates look at every pair of turns.

Tool = dict[str, Any]
Rendered = tuple[str, list[CheckedImage]]  # The images are in the order of the text.


class Chat(NamedTuple):
    messages: Sequence[Mapping[str, Any]]
    template_variables: Mapping[str, Any] = {}

    @property
    def size(self) -> int:
        """About how much work it is, in characters. Some templates look at every pair."""
        return max(size_of(self.messages, self.template_variables), len(self.messages) ** 2 // 4)


class Turn(NamedTuple):
    """A prompt, and what its answer may hold besides text."""

    token_ids: list[int]
    thinking: Thinking | None = None
    calling: Calling | None = None
    images: Sequence[PromptImage] = ()

    @property
    def tokens(self) -> list[str]:
        """The added tokens that its reader must see, even if they are special."""
        formats = self.thinking, self.calling and self.calling.format
        return [token for form in formats if form for token in form.tokens]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str, images: ImageReader) -> None:
        self._tokenizer, self._images = tokenizer, images
        self._conventions, self._pdfs = Conventions(tokenizer, tool_call_parser), KnownPdfs()

    def turn(self, chat: Chat, options: Options, context: int | None = None) -> Turn:
        if not self._tokenizer.template_source:
            problem = "this model has no chat template: send it a plain prompt"
            raise RequestError(problem, "messages")
        if not (history := normalized(chat.messages, self._conventions.history_format)):
            raise RequestError("there are no messages", "messages")
        check_size(given := chat.template_variables, history)
        calling, asides = self._conventions.calling(options), asides_in(history)
        is_continued = bool(given.get("continue_final_message"))
        documents = DocumentReader(self._pdfs)
        history, images = as_text(history, is_continued, documents, self._images, context)
        if context:
            self._check_fits(history, context)
        try:
            with time_limit(_MOST_RENDER_S):
                variables = variables_for(
                    self._tokenizer.render_chat, options.reasoning_effort, given
                )
                # With `tool_choice` "none", hiding the tools is the best way to prevent calls.
                if calling and (tools := self._tools_as_shown(options.tools, variables)):
                    variables["tools"] = tools
                history = keeping_reasoning(history, asides, partial(self._sampled, variables))
                if calling and "tools" not in variables:
                    functions = [tool["function"] for tool in options.tools]
                    history = _with_system(history, written_tools(calling.format, functions))
                names = list(calling.parameters) if calling and "tools" in variables else []
                text, images = self._rendered(history, variables, names, images)
        except TemplateTimeout:
            problem = f"the model's chat template takes over {_MOST_RENDER_S} s on these messages"
            raise RequestError(f"{problem}: send fewer", "messages") from None
        # Templates write their BOS.
        ids = self._tokenizer.encode(as_unicode(text), add_special_tokens=False, context=context)
        placed = self._images.place(images, ids) if images else ()
        return Turn(ids, self._conventions.thinking_after(text.rstrip()), calling, placed)

    def _check_fits(self, history: History, context: int) -> None:
        """Rendering is slow, and copies a text several times. So refuse first what cannot fit."""
        # A text takes a token, and a call one for its name and one to set that apart.
        least = sum(bool(m["content"]) + 2 * len(m.get("tool_calls", ())) for m in history)
        if least > context:
            raise ContextLengthError.of(context, least, "at least {} tokens", "messages")
        for text in _shown_texts(history):
            if len(text) >= HUGE:
                self._tokenizer.encode(as_unicode(text), add_special_tokens=False, context=context)

    def _sampled(self, variables: dict[str, Any], sample: History) -> str:
        return self._rendered(sample, variables | {"continue_final_message": False}, [], [])[0]

    def _rendered(
        self,
        history: History,
        variables: dict[str, Any],
        tool_names: list[str],
        images: list[CheckedImage],
    ) -> Rendered:
        """With the least folding that lets the template show every message, and the tools."""
        form = self._conventions.history_format
        history = uncrowded(form, history)
        outline, labels = outline_of(history)
        tried, problem = set(), None
        for fold in ways_to_fold(form):
            if (key := hash(repr(folded := fold(outline)))) in tried:
                continue
            tried.add(key)
            if len(folded) > len(history) + _MOST_ADDED_TURNS or (
                variables.get("continue_final_message")
                and folded[-1]["role"] != history[-1]["role"]
            ):
                continue
            try:
                shown = self._tokenizer.render_chat(folded, variables)
                if all(name in shown for name in tool_names) and labels <= {*LABEL.findall(shown)}:
                    return _or_spelt_out(partial(self._as_it_is, variables, images), fold(history))
            except RequestError as error:
                problem = problem or error
        raise problem or RequestError("the model's chat template leaves out messages", "messages")

    def _as_it_is(
        self, variables: dict[str, Any], images: list[CheckedImage], history: History
    ) -> Rendered:
        if not images:
            return self._tokenizer.render_chat(history, variables), []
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
                shown = self._tokenizer.render_chat(PROBE, given)
                if shown != self._tokenizer.render_chat(PROBE, given | {"tools": None}):
                    return candidate
        return None


def _or_spelt_out(render: Callable[[History], Rendered], history: History) -> Rendered:
    """A template may refuse text that names its own markers, as a model that quotes them writes."""
    with contextlib.suppress(RequestError):
        return render(history)
    return render(spelt_out(history, ["<|"]))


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
