"""Answer a request to one of OpenAI's routes without HTTP, as a batch file needs."""

from typing import Any

import pydantic
from starlette.exceptions import HTTPException

from cluster.errors import RequestError
from serving.api.openai.answers import prepare_reply
from serving.api.openai.errors import status_and_body
from serving.api.openai.requests import ChatBody, CompletionBody, GenerationBody
from serving.api.responses.replies import Reply
from serving.api.responses.requests import ResponsesBody
from serving.core.generation import Generator
from serving.core.options import explain

_BODIES: dict[str, type[GenerationBody | ResponsesBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
}


async def whole_reply(
    generator: Generator, url: str, body: dict[str, Any]
) -> tuple[int, dict[str, Any]]:
    """The status and the JSON that posting `body` to `url` would give, errors included."""
    try:
        if url not in _BODIES:
            raise HTTPException(404, f"the url should be {' or '.join(_BODIES)}")
        try:
            parsed = _BODIES[url].model_validate(body)
        except pydantic.ValidationError as error:
            raise explain(error.errors()) from None
        if parsed.stream:
            raise RequestError("this request is answered whole, so cannot be streamed", "stream")
        if isinstance(parsed, GenerationBody):
            return 200, await (await prepare_reply(generator, parsed)).whole()
        return 200, await (await Reply(generator, parsed).prepare(size=0)).whole()
    except Exception as error:
        return status_and_body(error)
