"""The request's body. Null means absent, and unknown fields are ignored."""

from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from cluster.errors import RequestError
from serving.api.agents import AgentBody, Json, objects
from serving.api.openai.requests import MOST_MESSAGES, Body
from serving.api.openai.structure import structure_of
from serving.api.responses.history import messages_of
from serving.api.responses.tools import Tools, choice_of
from serving.core.generation import Chat
from serving.core.options import MOST_TOOLS, Effort, Options, Small, SmallTools

_NOT_STORED = "this server stores no responses: send the whole conversation in input"
_REFUSED = {
    "previous_response_id": _NOT_STORED,
    "conversation": _NOT_STORED,
    "background": "this server stores no responses, so it answers only while the request is open",
    "prompt": "this server stores no prompts: send instructions",
    "top_logprobs": "logprobs come only from /v1/chat/completions",
}


class Reasoning(Body):
    effort: Effort | None = None


class Text(Body):
    format: Annotated[Json, Small] = {"type": "text"}


class ResponsesBody(AgentBody):
    input: Any = Field("", description="Text, or a list of items.")
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Annotated[list[Json], SmallTools] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: Annotated[Any, Small] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    metadata: Annotated[Json, Small] = {}
    previous_response_id: str | None = None
    conversation: Any = None
    background: bool = False
    prompt: Any = None
    top_logprobs: int = 0

    @cached_property
    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}] if self.input else []
        return objects(self.input, "input")

    @cached_property
    def offered(self) -> Tools:
        added = (item.get("tools") for item in self.items if item.get("type") == "additional_tools")
        return Tools(self.tools + [tool for tools in added for tool in objects(tools, "input")])

    def as_chat(self) -> tuple[Chat, Options]:
        for name, reason in _REFUSED.items():
            if getattr(self, name):
                raise RequestError(f"{name} is not supported, since {reason}", name)
        messages = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        messages += messages_of(self.items)
        if not 0 < len(messages) <= MOST_MESSAGES:
            raise RequestError(f"input should make from 1 to {MOST_MESSAGES} messages", "input")
        return self._chat(
            messages,
            False,
            tools=self.offered.functions,
            tool_choice=choice_of(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            **dict(structure_of(self.text.format, {}, {})),
        )
