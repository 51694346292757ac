"""JSON and server-sent events. Both are ASCII, since some clients split lines at U+2028."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from starlette.responses import JSONResponse, Response

from serving.core.threads import LARGE, checkpoint, in_thread

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_AT_ONCE = 256  # Items of a list.


def named_event(content: dict[str, Any]) -> bytes:
    return f"event: {content['type']}\n".encode() + event(content)


def event(content: Any) -> bytes:
    return f"data: {_encode(content)}\n\n".encode()


async def events(contents: list[Any], size: int) -> bytes:
    """`size` is about how many tokens and logprobs they hold. Large ones take a thread."""
    if size < LARGE:
        return b"".join(map(event, contents))
    parts = (part for one in contents for part in chain([b"data: "], _in_parts(one), [b"\n\n"]))
    return await in_thread(size, b"".join, parts)


async def json_response(content: Any, size: int) -> Response:
    if size < LARGE:
        return JsonResponse(content)
    body = await in_thread(size, b"".join, _in_parts(content))
    return Response(body, media_type=JsonResponse.media_type)


def _in_parts(content: Any) -> Iterator[bytes]:
    """The encoder holds the GIL until it returns, so a long list takes many calls."""
    if isinstance(content, dict) and content:
        for index, (key, value) in enumerate(content.items()):
            yield f"{',' if index else '{'}{_encode(key)}:".encode()
            yield from _in_parts(value)
        yield b"}"
    elif isinstance(content, list) and content:
        # Choices, and TGI's array of one, are the lists whose items may be large.
        one_by_one = isinstance(content[0], dict) and ("index" in content[0] or len(content) == 1)
        for start in range(0, len(content), 1 if one_by_one else _AT_ONCE):
            checkpoint()
            yield b"," if start else b"["
            if one_by_one:
                yield from _in_parts(content[start])
            else:
                yield _encode(content[start : start + _AT_ONCE])[1:-1].encode()
        yield b"]"
    else:
        yield _encode(content).encode()


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _encode(content).encode()
