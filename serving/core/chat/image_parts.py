"""Images in a history. Until it is rendered they are marks in its text, so any fold keeps them."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from cluster.errors import RequestError
from serving.core.chat.history import History, Render

_EDGE = f"\0{secrets.token_hex(8)}\0"
_MARK = re.compile(f"{_EDGE}([0-9]*){_EDGE}")
PART_BREAK = _EDGE + _EDGE
_PROBE = [{"type": "text", "text": "zqa"}, {"type": "image"}, {"type": "text", "text": "zqb"}]


def mark_of(index: int) -> str:
    return f"{_EDGE}{index}{_EDGE}"


def render_with_images(
    render: Render,
    history: History,
    variables: Mapping[str, Any],
    tokens: Sequence[str],
    texts: Sequence[str],
) -> tuple[str, list[int]]:
    """The prompt with each image's text in its place, and the order in which they came.

    `tokens` are the template's placeholder and the token that features replace.
    """
    order = [int(index) for m in history for index in _MARK.findall(m["content"]) if index]
    history, variables = spelt_out(history, tokens), spelt_out(dict(variables), tokens)
    for content_of in _as_parts, partial(_inline, render, tokens[0]):
        try:
            shown = [
                m | {"content": content_of(m["content"])} if _EDGE in m["content"] else m
                for m in history
            ]
            first, *rest = render(shown, variables).split(tokens[0])
        except RequestError:
            continue
        if len(rest) == len(order):
            return first + "".join(
                texts[i] + text for i, text in zip(order, rest, strict=True)
            ), order
    raise RequestError("the model's chat template leaves out images", "messages")


def _as_parts(content: str) -> list[dict[str, str]]:
    return [
        {"type": "image"} if is_mark % 2 else {"type": "text", "text": piece}
        for is_mark, piece in enumerate(_MARK.split(content))
        if piece
    ]


def _inline(render: Render, placeholder: str, content: str) -> str:
    """For a template that takes images only from a user, and not from a tool."""
    found = re.search("zqa(.*)zqb", render([{"role": "user", "content": _PROBE}], {}), re.DOTALL)
    written = found[1] if found and placeholder in found[1] else placeholder
    return _MARK.sub(lambda mark: written if mark[1] else "\n", content)


def spelt_out(value: Any, tokens: Sequence[str]) -> Any:
    """Text may name a special token. A zero-width space keeps it from becoming one."""
    if isinstance(value, str):
        for token in tokens:
            value = value.replace(token, f"{token[0]}\u200b{token[1:]}")
        return value
    if isinstance(value, dict):
        return {spelt_out(key, tokens): spelt_out(item, tokens) for key, item in value.items()}
    return [spelt_out(item, tokens) for item in value] if isinstance(value, list) else value
