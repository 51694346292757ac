"""Find the calls in an answer, also those with a tag missing or a wrong name.

A call's last brace is emitted only once what follows shows that the call is whole. One that is cut
off or garbled is thus never valid JSON, and the agent asks the model again instead of running it.
"""

import re
from bisect import bisect_left
from collections.abc import Callable

from serving.core.chat.calls import Calling, ToolCall
from serving.core.chat.formats import CallFormat, Envelope, Literals, Tagged
from serving.core.chat.layout import NAME, fixed_start, is_marked, marked_tags
from serving.core.chat.reading.balance import Balance
from serving.core.chat.reading.envelope import enveloped
from serving.core.chat.reading.json_text import json_value
from serving.core.chat.reading.literals import literal
from serving.core.chat.reading.scanner import Scanner, Waiting
from serving.core.chat.reading.starts import Start, starts_of
from serving.core.chat.reading.tagged import TaggedReader
from serving.core.chat.value_types import listed_in
from serving.core.chat.writer import as_json

_SPARE_BRACES = re.compile(r"[\s}]*")


class _Call:
    def __init__(self, start: Start) -> None:
        self.start, self.name, self.is_sent = start, "", False
        self.is_mended, self.parts = start.is_damaged, list[str]()


class CallReader:
    def __init__(self, scanner: Scanner, calling: Calling, add: Callable[[ToolCall], None]) -> None:
        self.count = 0
        self._scanner, self._calling, self._form, self._add = scanner, calling, calling.format, add
        self._names, self._balance = sorted(calling.parameters), Balance(scanner)
        self._firsts, self._laters = starts_of(form := calling.format)
        self._tails, closers = (_own_tags(form, one) for one in (form.tail, form.closer))
        self._closing = self._tails or closers
        self._endings = [*filter(is_marked, [form.tail]), *self._tails, *closers]
        self._call = _Call(self._firsts[0])
        self._thought: list[_Call] | None = None  # The calls so far, while in reasoning.
        self._is_quoting = self._is_muted = False
        self.tried = 0  # How far `read` went in what proved to be no call.

    @property
    def openings(self) -> list[str]:
        """Each call begins with the first character of one of these."""
        starts = [fixed_start(start.layout) for start in self._firsts]
        unmarked = ["{"] if isinstance(self._form.syntax, Envelope) else self._names
        return starts if all(starts) else starts + unmarked

    def read(self, is_first: bool, may_mend: bool, is_quoting: bool) -> Waiting[bool]:
        """Read any calls that come next. Otherwise nothing is consumed.

        `is_quoting` means inside a code span, where only an exact call of an offered tool counts.
        """
        scanner, form, self._is_quoting, self.tried = self._scanner, self._form, is_quoting, 0
        may_mend &= self._calling.after_text and not is_quoting
        starts = [start for start in self._firsts if may_mend or not start.is_damaged]
        starts = [start for start in starts if start.layout or start.is_damaged or is_first]
        if not (yield from self._next(starts)):
            return False
        while True:
            end = scanner.at
            yield from scanner.drop(form.separator or "", ",", ";")
            yield from scanner.skip()
            if not (yield from self._next(self._laters)):
                break
        scanner.at = end
        yield from scanner.drop(form.closer, form.end)
        return True

    def read_last(self, may_mend: bool, closer: str) -> Waiting[bool]:
        """In reasoning, calls count only if they are whole and the model ends its turn on them."""
        scanner, start, self._thought = self._scanner, self._scanner.at, []
        while (yield from self.read(False, may_mend, False)):
            yield from scanner.skip()
        calls, self._thought, self.tried = self._thought, None, max(self.tried, scanner.at)
        is_last = bool(calls) and not (yield from scanner.peek()) and not scanner.is_cut
        if not is_last or closer in scanner.since(start):
            scanner.at = start
            return False
        for self._call in calls:
            self._send()
        return True

    def _next(self, starts: list[Start]) -> Waiting[bool]:
        scanner, at = self._scanner, self._scanner.at
        for start in starts:
            self._call = _Call(start)
            if (yield from self._one(start)):
                return True
            scanner.at = at
        return False

    def _one(self, start: Start) -> Waiting[bool]:
        scanner, form, call, at = self._scanner, self._form, self._call, self._scanner.at
        is_name_first = start.layout.startswith(NAME) and not start.is_sure
        if is_name_first and not (yield from self._sees_name()):
            return False
        if (name := (yield from scanner.layout(start.layout))) is None:
            return False
        if isinstance(form.syntax, Envelope):
            is_whole, is_closed = (yield from self._enveloped(form.syntax)), True
        elif self._begin(
            self._unglued(name), f" {name}" in scanner.since(at) and " " not in start.layout
        ):
            is_whole, is_closed = yield from self._arguments(call.name)
        if call.name:
            is_whole, is_ended = yield from self._end(is_whole, is_closed)
            # A grammar took what lacks a tag for free text, and so did not hold it to its schema.
            if is_whole and call.is_mended and (allows := self._calling.allows):
                is_whole = allows(call.name, "".join(call.parts) + "}")
            self._emit("}" * is_whole)
            if self._thought is not None and is_whole and (is_ended or start.is_sure):
                self._thought.append(call)
                return True
            if self._thought is None and (call.is_sent or self._is_meant(is_whole, is_ended)):
                self._send()
                return True
        self.tried = max(self.tried, scanner.at)
        return False

    def _unglued(self, name: str) -> str:
        """Where only a tag parts a name from the first key, its loss makes one word of the two."""
        scanner, tools = self._scanner, self._calling.parameters
        if name in tools or not (
            isinstance(self._form.syntax, Tagged) and scanner.since(0).endswith(name)
        ):
            return name
        for length in range(1, len(name)):
            if (schema := tools.get(name[:length])) and name[length:] in listed_in(schema, schema):
                scanner.at -= len(name) - length
                return name[:length]
        return name

    def _enveloped(self, syntax: Envelope) -> Waiting[bool]:
        """Models also put it in a list or a code block, and add braces after it."""
        scanner, is_sure = self._scanner, self._call.start.is_sure
        yield from scanner.drop(*["```json", "["] * is_sure)
        yield from scanner.skip()
        is_whole = yield from enveloped(scanner, syntax, is_sure, self._begin, self._emit)
        if self._call.name:
            end = scanner.at
            scanner.at = end + len((yield from scanner.skip(_SPARE_BRACES)).rstrip())
            yield from scanner.drop("]" * ("]" not in self._form.closer), "```" * is_sure)
        return is_whole

    def _is_meant(self, is_whole: bool, is_ended: bool) -> bool:
        """Whether a call with a wrong name or an unsure start has enough of the rest."""
        call = self._call
        if call.name in self._calling.parameters and self._form.bare:
            return is_whole
        return (is_ended or call.start.is_sure) if is_whole else is_ended and bool(self._closing)

    def _arguments(self, name: str) -> Waiting[tuple[bool, bool]]:
        """Whether they are whole so far, and whether they had a closing bracket of their own."""
        scanner, syntax, calling = self._scanner, self._form.syntax, self._calling
        if isinstance(syntax, Tagged):
            quoted = calling.quoted.get(name, ()) if calling.allows else None
            schema = calling.parameters.get(name, {})
            endings = [ending.replace(NAME, name) for ending in self._endings]
            endings += [one.layout for one in self._laters if is_marked(fixed_start(one.layout))]
            reader = TaggedReader(scanner, self._balance, syntax, schema, quoted, self._emit)
            is_whole = yield from reader.arguments(endings)
            self._call.is_mended |= reader.lacks_closer
            return is_whole, False
        yield from scanner.skip()
        bracket = syntax.brackets[0] if isinstance(syntax, Literals) else "{"
        if (yield from scanner.peek()) != bracket:
            self._emit("{")
            return self._call.start.is_sure, False
        if isinstance(syntax, Literals):
            return (yield from literal(scanner, syntax, self._emit, True, self._endings)), True
        return (yield from json_value(scanner, self._emit, is_arguments=True)), True

    def _end(self, is_whole: bool, is_closed: bool) -> Waiting[tuple[bool, bool]]:
        """Whether the call is whole, given what follows it, and whether that ends a call."""
        scanner, form = self._scanner, self._form
        has_tail = not (yield from scanner.drop(form.tail)).isdisjoint(self._tails)
        if (is_last := (yield from scanner.sees_end())) or (yield from self._sees_more()):
            if not (is_closed or (has_tail and isinstance(form.syntax, Tagged))):
                is_whole = is_whole and not (yield from scanner.sees_cut())  # More might have come.
            has_closer = bool(self._closing) and (yield from scanner.sees(*self._closing))
            is_ended = not self._tails and not (is_last and scanner.is_cut)
            return is_whole, has_tail or has_closer or is_ended
        if not self._call.is_sent:
            return is_whole and has_tail, has_tail
        # Other text follows. If a closing tag does too, the call ended by mistake at a quoted one.
        start, stops = scanner.at, [*map(fixed_start, self._closing), form.trigger]
        stop = yield from scanner.find(list(filter(None, stops)))
        stray = scanner.since(start)
        is_unmarked_end = not self._closing and stray.rstrip().endswith(("}", "]"))
        if stop not in ("", form.trigger) or is_unmarked_end:
            self._emit(f" {as_json(stray.strip())}")
            yield from scanner.drop(form.tail)
            return False, True
        if not (has_tail or stop) and scanner.is_cut:
            return False, False  # The rest was the start of a tag, or of more arguments.
        scanner.at = start
        return is_whole and (has_tail or is_closed), has_tail

    def _sees_more(self) -> Waiting[bool]:
        """Whether what comes next may follow a call."""
        form, scanner, start = self._form, self._scanner, self._scanner.at
        if (yield from scanner.sees(*filter(str.strip, (form.closer, form.end)), *self._closing)):
            return True
        yield from scanner.drop(form.separator or "", ",", ";")
        yield from scanner.skip()
        brace = " {" * isinstance(form.syntax, Envelope)
        heads = [one.layout + brace for one in (*self._firsts, *self._laters)]
        fixed = [head for head in heads if not head.startswith(NAME)]
        is_next = yield from scanner.sees(*fixed)
        is_next = is_next or (fixed != heads and (yield from self._sees_name()))
        yield from scanner.drop(*[form.closer] * (not is_next))
        is_next, scanner.at = is_next or (yield from scanner.sees_end()), start
        return is_next

    def _sees_name(self) -> Waiting[bool]:
        """Waits only while the text may still become an offered name, so that prose flows."""
        scanner, start, names = self._scanner, self._scanner.at, self._names
        while (yield from scanner.peek()) and scanner.since(start) not in self._calling.parameters:
            scanner.advance()
            nearest = names[bisect_left(names, begun := scanner.since(start)) :][:1]
            if not (nearest and nearest[0].startswith(begun)):
                break
        is_next, scanner.at = scanner.since(start) in self._calling.parameters, start
        return is_next

    def _begin(self, name: str, is_spaced: bool = False) -> bool:
        call, calling = self._call, self._calling
        is_offered = name in calling.parameters
        is_prose = self._is_quoting or is_spaced or call.start.needs_name
        # Under a grammar, a wrong name is that of a tool which `tool_choice` rules out.
        if not is_offered and (is_prose or calling.allows):
            return False
        call.name = name
        is_sure = call.start.is_sure or (self._form.bare and not call.start.is_damaged)
        if is_offered and is_sure and self._thought is None:
            self._send()
        return True

    def _send(self) -> None:
        if (call := self._call).is_sent:
            return
        call.is_sent, self._is_muted = True, bool(self.count) and not self._calling.several
        if not self._is_muted:
            self._add(ToolCall(self.count, "".join(call.parts), self._form.new_id(), call.name))
            self.count += 1

    def _emit(self, text: str) -> None:
        self._call.parts.append(text)
        if text and self._call.is_sent and not self._is_muted:
            self._add(ToolCall(self.count - 1, text))


def _own_tags(form: CallFormat, layout: str) -> list[str]:
    """Those that show a call's end, which one that an argument also has does not."""
    spellings = form.syntax.spellings if isinstance(form.syntax, Tagged) else ()
    shared = marked_tags(*(text for one in spellings for text in (one.before, one.after)))
    return [tag for tag in marked_tags(layout) if tag not in shared]
