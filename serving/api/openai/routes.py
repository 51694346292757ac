"""The routes that OpenAI's clients call."""

import time
from typing import Any

from fastapi import APIRouter, Response

from serving.api.encoding import JsonResponse, event, json_response
from serving.api.openai import tokens
from serving.api.openai.answers import check_model, prepare_reply
from serving.api.openai.errors import status_and_body
from serving.api.openai.requests import ChatBody, CompletionBody, GenerationBody
from serving.api.parsing import JsonRoute
from serving.api.streaming import event_stream
from serving.core.generation import Generator

_DONE = b"data: [DONE]\n\n"


def router(generator: Generator) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)
    settings, created = generator.settings, time.time()

    def card() -> dict[str, Any]:
        return {
            "id": settings.name,
            "object": "model",
            "created": int(created),
            "owned_by": "stagecoach",
            "root": settings.model,
            "max_model_len": generator.engine.status().max_model_len,
        }

    async def answer(body: GenerationBody) -> Response:
        preparing = prepare_reply(generator, body)
        if body.stream:
            return await event_stream(generator, preparing, _failure, end=_DONE)
        reply = await preparing
        return await json_response(await reply.whole(), reply.size)

    @routes.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        return await answer(body)

    @routes.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        return await answer(body)

    @routes.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [card()]})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(settings, name)
        return JsonResponse(card())

    routes.include_router(tokens.router(generator))
    return routes


def _failure(error: Exception) -> bytes:
    return event(status_and_body(error)[1])
