"""`/tokenize` and `/detokenize`, as vLLM has them."""

from functools import cache
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from cluster.errors import RequestError
from serving.api.encoding import json_response
from serving.api.openai.answers import check_model
from serving.api.openai.requests import MOST_MESSAGES, Body, Conversation, Message
from serving.api.parsing import JsonRoute
from serving.core.generation import Generator
from serving.core.options import MOST_TOOLS, Options, as_integer
from serving.core.text.tokenizer import MOST_TOKENS
from serving.core.threads import in_thread


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=MOST_MESSAGES, fail_fast=True)
    tools: list[dict[str, Any]] | None = Field(None, max_length=MOST_TOOLS)
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[Any] = Field(max_length=MOST_TOKENS, description="Token ids.")


def router(generator: Generator) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    def tokens_of(body: TokenizeBody) -> dict[str, Any]:
        if (body.prompt is None) == (not body.messages):
            raise RequestError("give either prompt or messages", "prompt")
        if body.prompt is None:
            ids = generator.encode(body.chat(), Options.checked(tools=body.tools)).token_ids
        else:
            ids = generator.tokenizer.encode(body.prompt, body.add_special_tokens)
        name_of = cache(generator.tokenizer.token_text)
        names = list(map(name_of, ids)) if body.return_token_strs else None
        sizes = {"count": len(ids), "max_model_len": generator.engine.status().max_model_len}
        return sizes | {"tokens": ids, "token_strs": names}

    def text_of(body: DetokenizeBody) -> dict[str, Any]:
        generator.check_ids(ids := list(map(as_integer, body.tokens)), "tokens")
        return {"prompt": generator.tokenizer.decode_whole(ids)}

    @routes.post("/tokenize")
    async def tokenize(body: TokenizeBody, request: Request) -> Response:
        check_model(generator.settings, body.model)
        await generator.engine.available()
        size = len(await request.body())
        return await json_response(await in_thread(size, tokens_of, body), size)

    @routes.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        check_model(generator.settings, body.model)
        await generator.engine.available()
        size = len(body.tokens)
        return await json_response(await in_thread(size, text_of, body), size)

    return routes
