"""The request's body. Null means absent, and unknown fields are ignored."""

from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from cluster.errors import RequestError
from serving.api.agents import MOST_KNOWN_TOOLS, AgentBody, Json, objects
from serving.api.openai.requests import Body
from serving.api.openai.structure import structure_of
from serving.api.responses.history import History
from serving.api.responses.tools import Tools
from serving.core.generation import Chat
from serving.core.options import Effort, Options, Small, SmallTools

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


class CacheOptions(Body):
    prewarm: bool = False


class ResponsesBody(AgentBody):
    input: Any = Field("", description="Text, or a list of items.")
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Annotated[list[Json], SmallTools] = Field(
        [], max_length=MOST_KNOWN_TOOLS, fail_fast=True
    )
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
    prompt_cache_options: CacheOptions = CacheOptions()

    @property
    def max_tokens(self) -> int | None:
        return 0 if self.prompt_cache_options.prewarm else self.max_output_tokens

    @cached_property
    def offered(self) -> Tools:
        """`as_chat` adds those that the input brings."""
        return Tools(self.tools)

    def as_chat(self) -> tuple[Chat, Options]:
        for name, reason in _REFUSED.items():
            if getattr(self, name):
                raise RequestError(f"{name} is not supported, since {reason}", name)
        history = History(self.offered, self.reasoning.effort, self.text.format)
        if self.instructions:
            history.add({"role": "system", "content": self.instructions})
        if not isinstance(self.input, str):
            history.add_all(objects(self.input, "input"))
        elif self.input:
            history.add({"role": "user", "content": self.input})
        choice = self.offered.choose(self.tool_choice)
        return self._chat(
            history.messages,
            False,
            tools=self.offered.functions(),
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=history.effort,
            **dict(structure_of(history.format, {}, {})),
        )
