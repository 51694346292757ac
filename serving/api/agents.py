"""What the Messages and Responses dialects share: each is rewritten as a chat with one choice."""

from typing import Any, TypeVar

from pydantic import Field

from cluster.errors import RequestError
from serving.api.openai.requests import Body, template_variables
from serving.core.blocks import Answer
from serving.core.generation import Chat, Generator
from serving.core.options import Options
from serving.core.threads import in_thread

Json = dict[str, Any]
_T = TypeVar("_T")

MOST_ITEMS = 65_536  # In one list of blocks, parts or items.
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
        variables = template_variables(self.chat_template_kwargs, is_continued)
        extras = {name: getattr(self, name) for name in _EXTRAS}
        return Chat(messages, variables), Options.checked(**extras, **options)


async def prepare_answer(
    generator: Generator, body: AgentBody, max_tokens: int | None, size: int
) -> Answer:
    """Agents ask for far more tokens than a context may have left, so that is no error."""
    chat, options = await in_thread(size, body.as_chat)
    generation = await generator.prepare([chat], options)
    if max_tokens:
        generation.limit(max_tokens)
    return Answer(generation)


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


def function_tool(name: Any, given: Json, parameters: Any) -> Json:
    function = {"name": name, "description": given.get("description"), "parameters": parameters}
    return {"type": "function", "function": function | {"strict": given.get("strict") or None}}


def unsupported(what: str, kind: Any, param: str) -> RequestError:
    return RequestError(f"{param}: {what} of type {kind!r:.40} is not supported", param)


def check_hosted_tools(kinds: list[Any], functions: list[Json]) -> None:
    """Agents offer tools such as a web search beside their own, and do well without them."""
    if kinds and not functions:
        problem = f"this server runs no tools itself, and knows none of type {kinds[0]!r:.40}"
        raise RequestError(f"tools: {problem}", "tools")
