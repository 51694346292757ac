"""The route that the Responses API's clients call."""

from fastapi import APIRouter, Request, Response

from serving.api.encoding import JsonResponse
from serving.api.parsing import JsonRoute
from serving.api.responses.replies import Reply
from serving.api.responses.requests import ResponsesBody
from serving.api.streaming import event_stream
from serving.core.generation import Generator


def router(generator: Generator) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    @routes.post("/v1/responses")
    async def responses(body: ResponsesBody, request: Request) -> Response:
        reply = Reply(generator, body)
        preparing = reply.prepare(len(await request.body()))
        if body.stream:
            return await event_stream(generator, preparing, reply.failure, reply.in_progress)
        return JsonResponse(await (await preparing).whole())

    return routes
