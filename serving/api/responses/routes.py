"""The route that the Responses API's clients call."""

from fastapi import APIRouter, Request, Response

from serving.api.encoding import JsonResponse
from serving.api.openai.answers import check_model
from serving.api.parsing import JsonRoute
from serving.api.responses.replies import Reply
from serving.api.responses.requests import ResponsesBody
from serving.api.streaming import Events, event_stream
from serving.core.generation import Generator


def router(generator: Generator) -> APIRouter:
    routes, pipeline = APIRouter(route_class=JsonRoute), generator.pipeline

    @routes.post("/v1/responses")
    async def responses(body: ResponsesBody, request: Request) -> Response:
        check_model(pipeline.settings.model, body.model)
        reply, size = Reply(generator, body), len(await request.body())

        async def events() -> Events:
            return (await reply.prepare(size)).events()

        if body.stream:
            return await event_stream(pipeline, events(), reply.failure, reply.in_progress)
        return JsonResponse(await (await reply.prepare(size)).whole())

    return routes
