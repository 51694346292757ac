"""What the Messages and Responses dialects share: each is rewritten as a chat with one choice."""

import json
from collections.abc import AsyncGenerator
from typing import Any, TypeVar

from pydantic import Field

from cluster.errors import RequestError
from serving.api.openai.answers import check_model
from serving.api.openai.requests import MOST_MESSAGES, Body, template_variables
from serving.core.blocks import Answer, Change
from serving.core.generation import Chat, Generator
from serving.core.options import MOST_TOOLS, Options
from serving.core.text.objects import as_object
from serving.core.threads import in_thread

Json = dict[str, Any]
_T = TypeVar("_T")

MOST_ITEMS = 65_536  # In one list of blocks, parts or items.
MOST_KNOWN_TOOLS = 8 * MOST_TOOLS  # Most of them may be deferred.
_WORDS: dict[type, str] = {str: "text", list: "a list", dict: "an object"}
_EXTRAS = "temperature", "top_p", "top_k", "seed", "ignore_eos", "cache_salt", "priority"


class AgentBody(Body):
    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    chat_template_kwargs: Json = Field({})

    def as_chat(self) -> tuple[Chat, Options]:
        """It may be slow, so call it on a thread."""
        raise NotImplementedError

    def _chat(
        self, messages: list[Json], is_continued: bool, **options: Any
    ) -> tuple[Chat, Options]:
        if not 0 < len(messages) <= MOST_MESSAGES:
            problem = f"the conversation should make from 1 to {MOST_MESSAGES} messages"
            raise RequestError(problem, "messages")
        variables = template_variables(self.chat_template_kwargs, is_continued)
        extras = {name: getattr(self, name) for name in _EXTRAS}
        return Chat(messages, variables), Options.checked(**extras, **options)


class _NoAnswer(Answer):
    """To put a prompt in the prefix cache. The one token that this takes is dropped."""

    async def changes(self) -> AsyncGenerator[list[Change], None]:
        await self.generation.whole()
        self.finish_reason, self.generation.completion_tokens = "length", 0
        yield []


async def prepare_answer(
    generator: Generator, body: AgentBody, max_tokens: int | None, size: int
) -> Answer:
    """Agents ask for far more tokens than a context may have left, so that is no error."""
    check_model(generator.settings, body.model)
    chat, options = await in_thread(size, body.as_chat)
    generation = await generator.prepare([chat], options)
    if max_tokens is not None:
        generation.limit(max(1, max_tokens))
    return _NoAnswer(generation) if max_tokens == 0 else Answer(generation)


def member(item: Json, key: str, kind: type[_T], param: str, default: Any = None) -> _T:
    """`item[key]`, which must be there unless it has a default. `param` is the request's field."""
    value = default if item.get(key) is None else item[key]
    if not isinstance(value, kind):
        owner = f"{item['type']!s:.40}" if item.get("type") else "an item"
        raise RequestError(f"{param}: the {key} of {owner} should be {_WORDS[kind]}", param)
    return value


def objects(given: Any, param: str, text_type: str = "") -> list[Json]:
    """A list of objects. With a `text_type`, plain text stands for one part of that type."""
    if text_type and isinstance(given, str):
        return [{"type": text_type, "text": given}]
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise RequestError(
            f"{param}: expected {'text or ' * bool(text_type)}a list of objects", param
        )
    if len(given) > MOST_ITEMS:
        raise RequestError(f"{param}: a list may have {MOST_ITEMS} items at most", param)
    return given


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def file_part(data: object = None, name: object = None) -> Json:
    """Without data, it stands for a file that is stored elsewhere."""
    return {"type": "file", "file": {"file_data": data, "filename": name}}


def found_tools(names: list[str]) -> Json:
    if not names:
        return text_part("No tool was found.")
    return text_part(f"The tool{'s' * (len(names) > 1)} {', '.join(names)} can now be called.")


def arguments_object(arguments: str) -> Json:
    """An object, even if the call was cut short or has a number that JSON has not."""
    try:
        json.dumps(parsed := as_object(arguments or "{}"), allow_nan=False)
    except ValueError:
        parsed = None
    return {"unparsed_arguments": arguments} if parsed is None else parsed


def function_tool(name: Any, given: Json, parameters: Any) -> Json:
    function = {"name": name, "description": given.get("description"), "parameters": parameters}
    return {"type": "function", "function": function | {"strict": given.get("strict") or None}}


def check_hosted_tools(kinds: list[Any], functions: list[Json]) -> None:
    """Agents offer tools such as a web search beside their own, and do well without them."""
    if kinds and not functions:
        problem = f"this server runs no tools itself, and knows none of type {kinds[0]!r:.40}"
        raise RequestError(f"tools: {problem}", "tools")
