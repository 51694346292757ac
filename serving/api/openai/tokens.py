"""`/tokenize` and `/detokenize`, as vLLM has them."""

import asyncio
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from cluster.errors import RequestError
from serving.api.encoding import JsonResponse
from serving.api.openai.answers import check_model
from serving.api.openai.requests import MOST_MESSAGES, Body, Conversation, Message
from serving.core.generation import Generator
from serving.core.options import MOST_TOOLS, Options

MOST_DETOKENIZED = 2_000_000


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=MOST_MESSAGES, fail_fast=True)
    tools: list[dict[str, Any]] | None = Field(None, max_length=MOST_TOOLS)
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int] = Field(max_length=MOST_DETOKENIZED, fail_fast=True)


def router(generator: Generator) -> APIRouter:
    routes, pipeline = APIRouter(), generator.pipeline

    def tokens_of(body: TokenizeBody) -> dict[str, Any]:
        if (body.prompt is None) == (not body.messages):
            raise RequestError("give either prompt or messages", "prompt")
        if body.prompt is None:
            ids = generator.encode(body.chat(), Options.checked(tools=body.tools)).token_ids
        else:
            ids = generator.tokenizer.encode(body.prompt, body.add_special_tokens)
        names = list(map(generator.tokenizer.token_text, ids)) if body.return_token_strs else None
        sizes = {"count": len(ids), "max_model_len": pipeline.max_model_len}
        return sizes | {"tokens": ids, "token_strs": names}

    def text_of(body: DetokenizeBody) -> dict[str, Any]:
        generator.check_ids(body.tokens, "tokens")
        return {"prompt": generator.tokenizer.decode_whole(body.tokens)}

    @routes.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        check_model(pipeline.settings.model, body.model)
        await pipeline.available()
        return JsonResponse(await asyncio.to_thread(tokens_of, body))

    @routes.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        check_model(pipeline.settings.model, body.model)
        await pipeline.available()
        return JsonResponse(await asyncio.to_thread(text_of, body))

    return routes
