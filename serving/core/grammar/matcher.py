"""Compile a grammar, and track one answer's position in it."""

import re
import threading
from functools import lru_cache, partial
from itertools import takewhile

from llguidance import LLMatcher, LLTokenizer

from cluster.engine_client import Grammar
from cluster.errors import RequestError, one_line
from serving.core.chat.calls import Calling
from serving.core.chat.formats import CallFormat, Thinking
from serving.core.chat.writer import written_calls
from serving.core.grammar.answer import constrains_calls, grammar_of
from serving.core.grammar.bounds import PARSER_LIMITS, on_deep_stack
from serving.core.grammar.layouts import LayoutRules
from serving.core.options import Options
from serving.core.text.objects import as_object
from serving.core.text.tokenizer import Tokenizer, as_unicode
from serving.core.threads import in_thread

_KEPT_GRAMMARS = 16


class Compiler:
    """Slow, so call it on a thread. The first grammar also indexes the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._size = tokenizer, vocab_size
        self.eos_ids = frozenset(token for token in eos_ids if 0 <= token < vocab_size)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self.compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def for_answer(
        self, options: Options, thinking: Thinking | None, calling: Calling | None
    ) -> tuple[str | None, Calling | None]:
        """The grammar, unless the answer is unconstrained, and how to read calls under it."""
        if not (options.structure or constrains_calls(options)):
            return None, calling
        formats = filter(None, [thinking, calling and calling.format])
        ids = {one: self._tokenizer.added_ids[one] for form in formats for one in form.tokens}
        special = {text: id_ for text, id_ in ids.items() if self._tokens().is_special_token(id_)}
        rules = LayoutRules(special, self.eos_ids)
        source = grammar_of(options, thinking, calling, rules)
        if (matcher := self.compiled(source)).is_error():
            fields = options.structure + ["tools"] * bool(calling)
            message = f"{' or '.join(fields)} cannot be enforced: {_reason(matcher)}"
            raise RequestError(message, fields[0])
        if not calling:
            return source, None
        thought = thinking.closer + thinking.next_channel if thinking and thinking.is_open else ""
        allows = partial(self._allows, matcher, thought, calling.format)
        return source, calling._replace(allows=allows, quoted=rules.quoted)

    async def constraint_for(self, grammar: Grammar) -> "Matcher":
        """For an engine. The grammar is in the cache, unless it comes from another's front."""
        return Matcher(await in_thread(0, self.compiled, grammar.source), grammar.end_ids)

    def _allows(
        self, compiled: LLMatcher, thought: str, form: CallFormat, name: str, arguments: str
    ) -> bool:
        if (parsed := as_object(arguments)) is None:
            return False
        text = as_unicode(written_calls(form, [{"name": name, "arguments": parsed}]))
        ids = self._tokenizer.encode(thought + text, add_special_tokens=False)
        ids = list(takewhile(lambda token: token not in self.eos_ids, ids))
        matcher = compiled.deep_copy()
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    def _compile(self, source: str) -> LLMatcher:
        return on_deep_stack(partial(_build, self._tokens(), source))

    def _tokens(self) -> LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                if not self.eos_ids:
                    raise RequestError("structured output needs a model with an EOS token")
                size, eos_id = max(self._size, self._tokenizer.size), min(self.eos_ids)
                try:
                    self._vocabulary = LLTokenizer(self._tokenizer.as_json(), size, eos_id)
                except (AttributeError, ValueError) as error:
                    reason = f"structured output cannot use this tokenizer: {one_line(error)}"
                    raise RequestError(reason) from error
            return self._vocabulary


class Matcher:
    """The scheduler's `Constraint` for one choice."""

    def __init__(self, compiled: LLMatcher, eos_ids: frozenset[int]) -> None:
        self._compiled, self._eos_ids = compiled, eos_ids
        self._own: LLMatcher | None = None  # Copied only once the choice runs.

    @property
    def problem(self) -> str | None:
        if self._own is None or not self._own.is_error():
            return None
        return f"the grammar cannot be followed further: {_reason(self._own)}"

    def advance(self, token_id: int) -> None:
        self._matcher().consume_token(token_id)

    def mask(self, may_end: bool) -> bytes:
        matcher = self._matcher()
        bits = bytearray(matcher.compute_bitmask())
        if matcher.is_error():
            return b""
        # llguidance knows of one EOS id, and a model may have several.
        for token in self._eos_ids:
            bits[token // 8] &= ~(1 << token % 8)
        if matcher.is_accepting() and (may_end or bits.count(0) == len(bits)):
            for token in self._eos_ids:
                bits[token // 8] |= 1 << token % 8
        return bytes(bits)

    def _matcher(self) -> LLMatcher:
        if self._own is None:
            self._own = self._compiled.deep_copy()
        return self._own


def _build(tokens: LLTokenizer, source: str) -> LLMatcher:
    matcher = LLMatcher(tokens, source, log_level=0, limits=PARSER_LIMITS)
    matcher.compute_bitmask()  # Some grammar errors appear only at the first mask.
    return matcher


def _reason(matcher: LLMatcher) -> str:
    """The error without its listing of our grammar, which the caller never saw."""
    text = re.split(r"\n +\d+ \||<non-verbose|<backtrace", matcher.get_error())[0]
    if text.startswith("NoExtension"):
        return "no text satisfies it"
    text = " ".join(re.sub(r"^(at )?\d+\(\d+\): ", "", text).split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
