"""The routes that TGI's clients call."""

from contextlib import aclosing

from fastapi import APIRouter, Response

from cluster import __version__
from serving.api.encoding import JsonResponse, event, json_response
from serving.api.streaming import Events, event_stream
from serving.api.tgi.errors import Route, status_and_body
from serving.api.tgi.replies import Reply
from serving.api.tgi.requests import GenerateBody, RootBody
from serving.core.generation import Generator, Prompt
from serving.core.options import MOST_STOPS
from serving.core.threads import in_thread


def router(generator: Generator) -> APIRouter:
    routes, pipeline = APIRouter(route_class=Route), generator.pipeline

    async def prepare(body: GenerateBody, stream: bool) -> Reply:
        options = body.parameters.options(stream)
        prompt: Prompt = body.inputs
        if length := body.parameters.truncate:
            await pipeline.available()  # The tokenizer loads with it.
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
        async def events() -> Events:
            return _events(await prepare(body, stream=True))

        return await event_stream(
            pipeline, events(), lambda error: event(status_and_body(error)[1])
        )

    @routes.get("/info")
    async def info() -> Response:
        pool = pipeline.scheduler.capacity_tokens  # 0 until there is a plan.
        total = min(pipeline.max_model_len, pool or pipeline.max_model_len)
        return JsonResponse(
            {
                "model_id": pipeline.settings.model.model,
                "model_sha": None,
                "model_pipeline_tag": "text-generation",
                "max_concurrent_requests": pipeline.scheduler.max_running,
                "max_best_of": 1,
                "max_stop_sequences": MOST_STOPS,
                "max_input_tokens": total - 1,
                "max_total_tokens": total,
                "router": "stagecoach",
                "version": __version__,
            }
        )

    return routes


async def _events(reply: Reply) -> Events:
    async with aclosing(reply.events()) as stream:
        async for events in stream:
            yield b"".join(map(event, events))
