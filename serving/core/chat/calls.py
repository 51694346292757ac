"""The calls that a request allows, and a call as clients get it."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from serving.core.chat.formats import CallFormat
from serving.core.chat.value_types import Schema


class Calling(NamedTuple):
    format: CallFormat
    parameters: Mapping[str, Schema]  # By the name of each tool that may be called.
    several: bool = True
    after_text: bool = True  # False for structured output, whose strings may contain an opener.
    # Under a grammar: whether it would have allowed a call of this name with these arguments.
    allows: Callable[[str, str], bool] | None = None
    quoted: Mapping[str, Container[str]] = {}  # Tagged arguments that the grammar makes JSON.


@dataclass
class ToolCall:
    """A tool call, or a streamed delta of one. Only the first delta has an `id` and a `name`.

    The arguments are a JSON object only if the call is whole, so that no client runs another.
    """

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None

    def as_json(self, indexed: bool = False) -> dict[str, Any]:
        """OpenAI's format, for both replies and message histories."""
        index = {"index": self.index} if indexed else {}
        if not self.name:
            return index | {"function": {"arguments": self.arguments}}
        function = {"name": self.name, "arguments": self.arguments}
        return index | {"id": self.id, "type": "function", "function": function}
