"""One answer as a sequence of blocks of reasoning, text and calls, each closed before the next."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from serving.core.choice import Piece
from serving.core.generation import Generation

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    deltas: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.deltas)


class Change(NamedTuple):
    step: Literal["open", "add", "close"]
    block: Block
    text: str = ""


class Answer:
    """Of a generation with one choice."""

    def __init__(self, generation: Generation) -> None:
        self.generation, self.blocks = generation, list[Block]()
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self.reasoning_tokens = 0

    async def changes(self) -> AsyncGenerator[list[Change], None]:
        async with aclosing(self.generation.pieces()) as stream:
            async for [piece] in stream:
                yield list(self._take(piece))

    async def finish(self) -> None:
        async with aclosing(self.changes()) as stream:
            async for _ in stream:
                pass

    def _take(self, piece: Piece) -> Iterator[Change]:
        self.finish_reason, self.stop_string = piece.finish_reason, piece.stop_string
        self.reasoning_tokens += piece.reasoning_tokens
        for call in piece.tool_calls:
            if not call.name:  # The rest of the open call comes before anything that is new.
                yield from self._add(call.arguments)
        texts: dict[Kind, str] = {"reasoning": piece.reasoning, "text": piece.text}
        for kind, text in texts.items():
            if text and not (self.blocks and self.blocks[-1].kind == kind):
                yield from self._open(kind)
            yield from self._add(text)
        for call in piece.tool_calls:
            if call.name:
                yield from self._open("call", str(call.id), call.name)
                yield from self._add(call.arguments)
        if piece.finish_reason:
            yield from () if self.blocks else self._open("text")
            yield Change("close", self.blocks[-1])

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Change]:
        yield from (Change("close", block) for block in self.blocks[-1:])
        self.blocks.append(block := Block(len(self.blocks), kind, call_id, name))
        yield Change("open", block)

    def _add(self, text: str) -> Iterator[Change]:
        if text:
            self.blocks[-1].deltas.append(text)
            yield Change("add", self.blocks[-1], text)
