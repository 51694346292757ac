"""The routes that TGI's clients call."""

from fastapi import APIRouter, Response

from cluster import __version__
from serving.api.encoding import JsonResponse, event, json_response
from serving.api.parsing import JsonRoute
from serving.api.streaming import event_stream
from serving.api.tgi.errors import status_and_body
from serving.api.tgi.replies import Reply
from serving.api.tgi.requests import GenerateBody, RootBody
from serving.core.generation import Generator, Prompt
from serving.core.options import MOST_STOPS
from serving.core.threads import in_thread


def router(generator: Generator) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    async def prepare(body: GenerateBody, stream: bool) -> Reply:
        options = body.parameters.options(stream)
        prompt: Prompt = body.inputs
        if length := body.parameters.truncate:
            await generator.engine.available()  # The tokenizer loads with it.
            prompt = await in_thread(len(body.inputs), body.truncated, generator.tokenizer, length)
        generation = await generator.prepare([prompt], options)
        return Reply(body, generation, generator.tokenizer, options.seed)

    @routes.post("/")
    async def generate_or_stream(body: RootBody) -> Response:
        if body.stream:
            return await generate_stream(body)
        reply = await prepare(body, stream=False)
        return await json_response([await reply.whole()], reply.size)

    @routes.post("/generate")
    async def generate(body: GenerateBody) -> Response:
        reply = await prepare(body, stream=False)
        return await json_response(await reply.whole(), reply.size)

    @routes.post("/generate_stream")
    async def generate_stream(body: GenerateBody) -> Response:
        preparing = prepare(body, stream=True)
        return await event_stream(generator, preparing, lambda why: event(status_and_body(why)[1]))

    @routes.get("/info")
    async def info() -> Response:
        status = generator.engine.status()
        return JsonResponse(
            {
                "model_id": generator.settings.model,
                "model_sha": None,
                "model_pipeline_tag": "text-generation",
                "max_concurrent_requests": status.max_running,
                "max_best_of": 1,
                "max_stop_sequences": MOST_STOPS,
                "max_input_tokens": status.context - 1,
                "max_total_tokens": status.context,
                "router": "stagecoach",
                "version": __version__,
            }
        )

    return routes
