"""The routes that Anthropic's clients call."""

from fastapi import APIRouter, Request, Response

from serving.api.agents import prepare_answer
from serving.api.anthropic.errors import status_and_body
from serving.api.anthropic.replies import Reply
from serving.api.anthropic.requests import CountBody, MessagesBody
from serving.api.encoding import JsonResponse, named_event
from serving.api.openai.answers import check_model
from serving.api.parsing import JsonRoute
from serving.api.streaming import event_stream
from serving.core.generation import Generator
from serving.core.threads import in_thread


def router(generator: Generator) -> APIRouter:
    routes, settings = APIRouter(route_class=JsonRoute), generator.settings

    @routes.post("/v1/messages")
    async def messages(body: MessagesBody, request: Request) -> Response:
        async def prepare() -> Reply:
            size = len(await request.body())
            answer = await prepare_answer(generator, body, body.max_tokens, size)
            return Reply(answer, settings.name, body.max_tokens)

        if body.stream:
            return await event_stream(generator, prepare(), _failure, _ping)
        return JsonResponse(await (await prepare()).whole())

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountBody, request: Request) -> Response:
        check_model(settings, body.model)
        await generator.engine.available()
        turn = await in_thread(len(await request.body()), lambda: generator.encode(*body.as_chat()))
        return JsonResponse({"input_tokens": len(turn.token_ids)})

    return routes


def _failure(error: Exception) -> bytes:
    return named_event(status_and_body(error)[1])


def _ping() -> bytes:
    return named_event({"type": "ping"})
