"""How one model writes its reasoning and its tool calls."""

from collections.abc import Callable
from typing import TypeVar

from cluster.errors import ModelError, RequestError
from serving.core.chat.calls import Calling
from serving.core.chat.formats import CallFormat, Tagged, Thinking
from serving.core.chat.layout import fixed_start, marked_tags
from serving.core.chat.learning.calls import CallLearner
from serving.core.chat.learning.probe import Probe
from serving.core.chat.learning.thinking import shown_thinking, stripped_thinking
from serving.core.chat.named_formats import (
    CHANNELS,
    HERMES,
    HINTED,
    PARSERS,
    THINK,
    UNSHOWN_THINKING,
    WIDER_THAN_SHOWN,
)
from serving.core.options import Options
from serving.core.text.deadline import TemplateTimeout, time_limit
from serving.core.text.tokenizer import Tokenizer

_MOST_LEARNING_S = 60
_Format = TypeVar("_Format", CallFormat, Thinking)


class Conventions:
    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str) -> None:
        self._added, source = tokenizer.added_ids, tokenizer.template_source
        eos = next((text for text, id_ in self._added.items() if id_ == tokenizer.eos_id), "")
        try:
            with time_limit(_MOST_LEARNING_S):
                probe = Probe(tokenizer.render_chat, eos)
                thinking = _thinking(probe, source, lambda hint: hint in self._added)
                form = _format(CallLearner(probe, thinking), source, tool_call_parser)
        except TemplateTimeout:
            problem = f"the model's chat template takes over {_MOST_LEARNING_S} s on short messages"
            raise ModelError(f"{problem}: give another with --chat-template") from None
        self._thinking = thinking and self._with_tokens(thinking)
        self._prompted = [self._with_tokens(one) for one in (THINK, *UNSHOWN_THINKING.values())]
        self._format = form and self._with_tokens(form)
        self.history_format = self._format or HERMES  # A history may hold another model's calls.

    def thinking_after(self, prompt: str) -> Thinking | None:
        for thinking in filter(None, [self._thinking, *self._prompted]):
            if prompt.endswith(thinking.opener):
                return thinking._replace(is_open=True)
        if not (own := self._thinking) or own.answer_channel or own.answer_end:
            return own
        return None if prompt.endswith(own.closer) else own

    def calling(self, options: Options) -> Calling | None:
        if not options.functions:
            return None
        if not self._format:
            raise RequestError(
                "this model's chat template cannot take tools, or writes calls that cannot be read "
                f"back: if the model writes one of {', '.join(PARSERS)}, give --tool-call-parser",
                "tools",
            )
        parameters = {one["name"]: one.get("parameters", {}) for one in options.functions}
        several = options.parallel_tool_calls and not options.tool_rule.is_single
        return Calling(self._format, parameters, several, after_text=not options.structure)

    def _with_tokens(self, form: _Format) -> _Format:
        text = "\0".join(form.layouts)
        return form._replace(
            tokens=tuple(one for one in self._added if one.strip() and one in text)
        )


def _thinking(probe: Probe, source: str, is_token: Callable[[str], bool]) -> Thinking | None:
    if "<|channel|>analysis" in source:  # Its templates show only some of its channels.
        return CHANNELS
    hinted = (one for hint, one in UNSHOWN_THINKING.items() if hint in source or is_token(hint))
    return shown_thinking(probe) or stripped_thinking(probe, source) or next(hinted, None)


def _format(learner: CallLearner, source: str, parser: str) -> CallFormat | None:
    if parser != "auto":
        return next(filter(learner.reads, PARSERS[parser]), PARSERS[parser][0])
    wider = (form for form in WIDER_THAN_SHOWN if form.bare or form.trigger in source)
    return next(filter(learner.reads, wider), None) or learner.learned() or _mentioned(source)


def _mentioned(source: str) -> CallFormat | None:
    """The named format with the most opening tags, of those whose every one the template has."""

    def tags(form: CallFormat) -> list[str]:
        inner = form.syntax.spellings[0].before if isinstance(form.syntax, Tagged) else ""
        starts = map(fixed_start, marked_tags(form.opener + form.heads[0], inner))
        return [start for start in starts if start and not start[0].isalpha()]

    named = [form for forms in PARSERS.values() for form in forms]
    fitting = [form for form in named if all(tag in source for tag in tags(form))]
    hinted = next((form for hint, form in HINTED.items() if hint in source), None)
    return max(fitting, key=lambda form: len(tags(form)), default=hinted)
