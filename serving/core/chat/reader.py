"""Split an answer, as it arrives, into reasoning, text and tool calls."""

import re
from dataclasses import dataclass, field

from serving.core.chat.calls import Calling, ToolCall
from serving.core.chat.formats import Thinking
from serving.core.chat.reading.calls import CallReader
from serving.core.chat.reading.scanner import Scanner, Waiting, all_but

_NEWLINES = re.compile(r"\n*")


@dataclass(kw_only=True)
class Parts:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def add_call(self, call: ToolCall) -> None:
        if self.tool_calls and (last := self.tool_calls[-1]).index == call.index:
            self.tool_calls[-1] = ToolCall(
                last.index, last.arguments + call.arguments, last.id, last.name
            )
        else:
            self.tool_calls.append(call)


class Reader:
    """An incremental parser, whose result does not depend on where the text is cut."""

    def __init__(self, thinking: Thinking | None, calling: Calling | None) -> None:
        self.is_reasoning = False
        self._scanner, self._parts, self._spoken = Scanner(), Parts(), False
        self._calls = calling and CallReader(self._scanner, calling, self._add_call)
        openings = self._calls.openings if self._calls else []
        self._plain = all_but(
            openings + [one.lstrip() for one in (thinking and thinking.layouts) or ()]
        )
        self._previous, self._backticks = "", 0
        self._tried = 0  # So many characters ahead were tried as a damaged call, and are none.
        self._steps = self._read(thinking, bool(calling and calling.after_text))

    @property
    def calls(self) -> int:
        return self._calls.count if self._calls else 0

    def read(self, text: str, parts: Parts, is_last: bool, is_cut: bool = False) -> None:
        """Add to `parts` everything that later text can no longer change.

        `is_cut` means that a limit ended the answer, and not the model.
        """
        self._scanner.add(text)
        self._scanner.ended, self._scanner.is_cut, self._parts = is_last, is_cut, parts
        next(self._steps, None)

    def _read(self, thinking: Thinking | None, calls_after_text: bool) -> Waiting[None]:
        scanner, framing = self._scanner, None
        if thinking:
            yield from scanner.skip()
            if (yield from scanner.accept(thinking.opener)) or thinking.is_open:
                yield from self._reasoning(framing := thinking)
            framing = thinking if thinking.answer_channel or thinking.answer_end else framing
            scanner.at = 0
        while (yield from scanner.peek()):
            if self._calls and (calls_after_text or not self._spoken):
                # Whitespace is held back, because it is dropped if it surrounds a call.
                yield from scanner.skip()
                how = not self._spoken, self._may_mend(), bool(self._backticks % 2)
                if (yield from self._calls.read(*how)):
                    self._take()
                    self._previous = ""
                    continue
                if self.calls and not (yield from scanner.peek()):
                    return
                self._tried = max(self._tried, self._calls.tried)
            # Between two frames, whitespace is a part of them.
            if framing and not self._previous and (yield from scanner.sees(*framing.frames)):
                yield from scanner.skip()
                self._take()
            self._say()
            if not (framing and (yield from self._frame(framing))) and (yield from scanner.peek()):
                scanner.advance()
                scanner.arrived(self._plain)
                self._say()

    def _may_mend(self) -> bool:
        """A call that lacks its opening tag does not begin in the middle of a word."""
        in_word = not self._scanner.at and (self._previous.isalnum() or self._previous == "_")
        is_word = self._scanner.ahead.isalnum()
        return self._scanner.at >= self._tried and not (in_word and is_word)

    def _take(self) -> str:
        text = self._scanner.take()
        self._previous, self._tried = text[-1:] or self._previous, self._tried - len(text)
        return text

    def _say(self) -> None:
        text = self._take()
        self._parts.text += text
        self._spoken |= bool(text)
        self._backticks += text.count("`")

    def _add_call(self, call: ToolCall) -> None:
        self._parts.add_call(call)

    def _frame(self, thinking: Thinking) -> Waiting[bool]:
        if thinking.next_channel and (yield from self._scanner.accept(thinking.opener)):
            yield from self._reasoning(thinking)
            return True
        for frame in thinking.frames:
            if (yield from self._scanner.layout(frame)) is not None:
                self._take()
                self._previous = ""
                return True
        return False

    def _reasoning(self, thinking: Thinking) -> Waiting[None]:
        scanner, self.is_reasoning = self._scanner, True
        yield from scanner.skip()
        self._take()
        while True:
            yield from scanner.skip(_NEWLINES)
            if (yield from scanner.accept(thinking.closer)) or not (yield from scanner.peek()):
                break
            if self._calls and scanner.at >= self._tried:
                start = scanner.at
                yield from scanner.skip()
                if (yield from self._calls.read_last(self._may_mend(), thinking.closer)):
                    break
                self._tried, scanner.at = self._calls.tried, start
            scanner.advance()
            scanner.arrived(self._plain)
            self._parts.reasoning += self._take()
        self.is_reasoning = False
        yield from scanner.skip(_NEWLINES)
        self._take()
        self._previous, self._tried = "", 0
