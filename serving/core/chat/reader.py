"""Split an answer, as it arrives, into reasoning, text and tool calls."""

import re
from dataclasses import dataclass, field

from serving.core.chat.calls import Calling, CallReader, ToolCall
from serving.core.chat.formats import Thinking
from serving.core.chat.scanner import Scanner, Waiting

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
        self._steps = self._read(thinking, bool(calling and calling.after_text))

    @property
    def calls(self) -> int:
        return self._calls.count if self._calls else 0

    def read(self, text: str, parts: Parts, is_last: bool) -> None:
        """Add to `parts` everything that later text can no longer change."""
        self._scanner.add(text)
        self._scanner.ended, self._parts = is_last, parts
        next(self._steps, None)

    def _read(self, thinking: Thinking | None, calls_after_text: bool) -> Waiting[None]:
        scanner, framing = self._scanner, None
        if thinking:
            yield from scanner.skip()
            if (yield from scanner.accept(thinking.opener)) or thinking.is_open:
                yield from self._reasoning(framing := thinking)
            framing = thinking if thinking.next_channel else framing
            scanner.at = 0
        while (yield from scanner.peek()):
            if self._calls and (calls_after_text or not self._spoken):
                # Whitespace is held back, because it is dropped if it surrounds a call.
                yield from scanner.skip()
                if (yield from self._calls.read(is_first=not self._spoken)):
                    self._say()
                    continue
                if self.calls and not (yield from scanner.peek()):
                    return
                self._say()
            if not (framing and (yield from self._frame(framing))) and (yield from scanner.peek()):
                scanner.advance()
                self._say()

    def _say(self) -> None:
        text = self._scanner.take()
        self._parts.text += text
        self._spoken |= bool(text)

    def _add_call(self, call: ToolCall) -> None:
        self._parts.add_call(call)

    def _frame(self, thinking: Thinking) -> Waiting[bool]:
        if thinking.next_channel and (yield from self._scanner.accept(thinking.opener)):
            yield from self._reasoning(thinking)
            return True
        for frame in thinking.frames:
            if (yield from self._scanner.layout(frame)) is not None:
                self._scanner.take()
                return True
        return False

    def _reasoning(self, thinking: Thinking) -> Waiting[None]:
        scanner, self.is_reasoning = self._scanner, True
        yield from scanner.skip()
        scanner.take()
        while True:
            yield from scanner.skip(_NEWLINES)
            if (yield from scanner.accept(thinking.closer)) or not (yield from scanner.peek()):
                break
            scanner.advance()
            self._parts.reasoning += scanner.take()
        self.is_reasoning = False
        yield from scanner.skip(_NEWLINES)
        scanner.take()
