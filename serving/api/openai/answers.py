"""From a request body to its reply, with or without HTTP."""

from typing import Any

import pydantic
from starlette.exceptions import HTTPException

from cluster.config.parts import ModelSettings
from cluster.errors import RequestError
from serving.api.openai.errors import UnknownModelError, status_and_body
from serving.api.openai.replies import ChatReply, CompletionReply, Reply
from serving.api.openai.requests import ChatBody, CompletionBody, GenerationBody
from serving.core.generation import Generator
from serving.core.options import explain

BODIES: dict[str, type[GenerationBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
}
_NO_NAME = "tgi", "dummy"  # What clients of Text Generation Inference send when given no model.


def check_model(settings: ModelSettings, name: str | None) -> None:
    if name and name not in (settings.name, settings.model, *_NO_NAME):
        message = f"the model '{name:.200}' is not served here; '{settings.name}' is"
        raise UnknownModelError(message, "model")


async def prepare_reply(generator: Generator, body: GenerationBody) -> Reply:
    """Every refusal comes from here. Nothing runs until the reply is read."""
    settings = generator.pipeline.settings.model
    check_model(settings, body.model)
    generation = await generator.prepare(body.prompts(), body.options())
    kind = ChatReply if isinstance(body, ChatBody) else CompletionReply
    return kind(body, generation, generator.tokenizer, settings.name)


async def whole_reply(
    generator: Generator, url: str, body: dict[str, Any]
) -> tuple[int, dict[str, Any]]:
    """The status and the JSON that posting `body` to `url` would give, errors included."""
    try:
        if url not in BODIES:
            raise HTTPException(404, f"the url should be {' or '.join(BODIES)}")
        try:
            parsed = BODIES[url].model_validate(body)
        except pydantic.ValidationError as error:
            raise explain(error.errors()) from None
        if parsed.stream:
            raise RequestError("this request is answered whole, so cannot be streamed", "stream")
        return 200, await (await prepare_reply(generator, parsed)).whole()
    except Exception as error:
        return status_and_body(error)
