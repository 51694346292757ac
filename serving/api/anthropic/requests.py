"""Request bodies. Null means absent, and unknown fields are ignored."""

from typing import Any, Literal

from pydantic import Field

from cluster.errors import RequestError
from serving.api.agents import (
    MOST_KNOWN_TOOLS,
    AgentBody,
    Json,
    check_hosted_tools,
    function_tool,
    member,
)
from serving.api.anthropic.history import History
from serving.api.openai.requests import MOST_MESSAGES, Body
from serving.api.openai.structure import structure_of
from serving.core.chat.writer import as_json
from serving.core.generation import Chat
from serving.core.options import MOST_STOPS, Effort, Options

_EFFORTS: list[tuple[int, Effort]] = [(16_384, "high"), (4096, "medium"), (0, "low")]  # By budget.


class OutputConfig(Body):
    effort: Effort | None = None
    format: Json = {}


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Any = Field("", description="Text, or a list of blocks.")
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_option(self) -> Any:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"] | None = None
    budget_tokens: int = Field(default=4096, ge=0)


class CountBody(AgentBody):
    messages: list[Turn] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    system: Any = Field("", description="Text, or a list of text blocks.")
    stop_sequences: list[str] = Field([], max_length=MOST_STOPS)
    tools: list[Json] = Field([], max_length=MOST_KNOWN_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Json = {}
    mcp_servers: Any = None
    thread: Json = {}

    def as_chat(self) -> tuple[Chat, Options]:
        if self.mcp_servers:
            raise RequestError("mcp_servers: this server connects to no other", "mcp_servers")
        if self.thread.get("type") == "continue":
            raise RequestError("thread: nothing is stored here, so send every message", "thread")
        history, roles = History(self.system), [turn.role for turn in self.messages]
        last_user = max((at for at, role in enumerate(roles) if role == "user"), default=0)
        for at, turn in enumerate(self.messages):
            history.add(turn.role, turn.content, turn.clear_at == "never" or at >= last_user)
        last = history.messages[-1] if history.messages else {}
        is_prefill = roles[-1] == last.get("role") == "assistant" and "tool_calls" not in last
        return self._chat(
            history.messages,
            is_prefill and bool(last["content"]),
            stop=self.stop_sequences,
            tools=self._functions(history),
            tool_choice=self.tool_choice.as_option(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self._effort(),
            **dict(structure_of(self.output_config.format or self.output_format, {}, {})),
        )

    def _functions(self, history: History) -> list[Json]:
        """A deferred tool is shown once it has been named, if the client can search for it."""
        changed, functions, hosted = history.changed_tools, [], []
        kept = [
            tool for tool in self.tools if member(tool, "name", str, "tools", "") not in changed
        ]
        shows_all = any(str(tool.get("type")).startswith("tool_search") for tool in kept)
        named = history.named_tools | {self.tool_choice.name}
        for tool in *kept, *filter(None, changed.values()):
            if tool.get("type") not in (None, "custom"):
                hosted.append(tool["type"])
            elif shows_all or not tool.get("defer_loading") or tool.get("name") in named:
                functions.append(_function(tool))
        check_hosted_tools(hosted, functions)
        return functions

    def _effort(self) -> Effort | None:
        if self.thinking.type in ("disabled", "between_tools"):  # Both answer without thinking.
            return "none"
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        named = next((one.effort for one in reversed(configs) if one and one.effort), None)
        if named or not self.thinking.type:
            return named
        return next(one for least, one in _EFFORTS if self.thinking.budget_tokens >= least)


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0, description="With 0, the prompt is only put in the cache.")
    compaction: Any = None

    def as_chat(self) -> tuple[Chat, Options]:
        if self.compaction:
            raise RequestError("compaction: ask for a summary in a message instead", "compaction")
        return super().as_chat()


def _function(tool: Json) -> Json:
    if examples := member(tool, "input_examples", list, "tools", []):
        lines = member(tool, "description", str, "tools", ""), "Examples of its input:"
        tool = tool | {"description": "\n".join([*lines, *map(as_json, examples)]).lstrip()}
    return function_tool(tool.get("name"), tool, tool.get("input_schema"))
