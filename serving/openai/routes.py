"""The routes under /v1 that OpenAI's clients call."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Response

from serving.generation import Generator
from serving.openai.errors import UnknownModelError, status_and_body
from serving.openai.replies import ChatReply, CompletionReply, Reply
from serving.openai.requests import ChatBody, CompletionBody, GenerationBody
from serving.responses import EventStream, JsonResponse, event


def router(generator: Generator) -> APIRouter:
    routes, settings, created = APIRouter(prefix="/v1"), generator.pipeline.settings, time.time()

    def check_model(name: str | None) -> None:
        if name and name not in (settings.model_name, settings.model):
            message = f"the model '{name:.200}' is not served here; '{settings.model_name}' is"
            raise UnknownModelError(message, "model")

    def card() -> dict[str, Any]:
        return {
            "id": settings.model_name,
            "object": "model",
            "created": int(created),
            "owned_by": "stagecoach",
            "root": settings.model,
            "max_model_len": generator.pipeline.max_model_len,
        }

    async def answer(body: GenerationBody, kind: type[Reply]) -> Response:
        check_model(body.model)
        generation = await generator.prepare(body.prompts(), body.options())
        reply = kind(body, generation, generator.tokenizer, settings.model_name)
        return EventStream(_events(reply)) if body.stream else JsonResponse(await reply.whole())

    @routes.post("/completions")
    async def completions(body: CompletionBody) -> Response:
        return await answer(body, CompletionReply)

    @routes.post("/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        return await answer(body, ChatReply)

    @routes.get("/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [card()]})

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name)
        return JsonResponse(card())

    return routes


async def _events(reply: Reply) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(reply.chunks()) as stream:
            async for chunks in stream:
                yield b"".join(map(event, chunks))
    except Exception as error:  # The status has been sent, so the error goes in the stream.
        yield event(status_and_body(error)[1])
    yield b"data: [DONE]\n\n"
