"""Large request bodies: each kind of filler, in each place that a route has for one."""

import json
from collections.abc import Iterator

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HI = '"messages":[{"role":"user","content":"hi"}],"max_tokens":1'
_CALL = '{"role":"assistant","tool_calls":[{"id":"a","function":{"name":"f","arguments":@}}]}'

# Items of a list.
ITEMS = {
    "empty objects": "{}",
    "empty lists": "[]",
    "small objects": '{"a":1.5,"b":[1]}',
    "short strings": '"ab,"',
    "ids": "299",
    "ids as floats": "299.0",
    "messages": '{"role":"user","content":"' + "word " * 100 + '"}',
    "calls": _CALL.replace("@", json.dumps(json.dumps({"a": [[]] * 150}))),
    "parts": '{"type":"text","text":"a few words of text"}',
}
# Pieces of a string.
TEXTS = {
    "words": "lorem ipsum ",
    "one word": "a",
    "spaces": " ",
    "words and an emoji": "lorem ipsum " * 50 + "\U0001f600",
    "CJK": "\u4e16\u754c",
    "escapes": '\\"\\n',
    "JSON": "[],",
}
# `@` is a list.
LIST_PLACES = {
    "messages": (CHAT, '{"messages":@,"max_tokens":1}'),
    "parts": (CHAT, '{"messages":[{"role":"user","content":@}],"max_tokens":1}'),
    "tools": (CHAT, "{" + HI + ',"tools":@}'),
    "schema": (CHAT, "{" + HI + ',"guided_json":{"enum":@}}'),
    "template variable": (CHAT, "{" + HI + ',"chat_template_kwargs":{"a":@}}'),
    "ignored field": (CHAT, "{" + HI + ',"other":@}'),
    "prompt": (COMPLETE, '{"prompt":@,"max_tokens":1}'),
    "stop": (COMPLETE, '{"prompt":"a","stop":@}'),
    "messages to tokenize": ("/tokenize", '{"messages":@}'),
    "ids to detokenize": ("/detokenize", '{"tokens":@}'),
    "Anthropic's messages": (MESSAGES, '{"messages":@,"max_tokens":1}'),
    "blocks": (MESSAGES, '{"messages":[{"role":"user","content":@}],"max_tokens":1}'),
    "Anthropic's tools": (MESSAGES + "/count_tokens", "{" + HI + ',"tools":@}'),
    "items": (RESPONSES, '{"input":@,"max_output_tokens":1}'),
    "tools of a response": (RESPONSES, '{"input":"a","max_output_tokens":1,"tools":@}'),
    "TGI stop": ("/generate", '{"inputs":"a","parameters":{"stop":@}}'),
}
# `@` is a string.
TEXT_PLACES = {
    "prompt": (COMPLETE, '{"prompt":@,"max_tokens":1}'),
    "message": (CHAT, '{"messages":[{"role":"user","content":@}]}'),
    "arguments": (CHAT, '{"messages":[' + _CALL + '],"max_tokens":1}'),
    "arguments to tokenize": ("/tokenize", '{"messages":[' + _CALL + "]}"),
    "schema": (CHAT, "{" + HI + ',"guided_json":@}'),
    "model": (CHAT, "{" + HI + ',"model":@}'),
    "text to tokenize": ("/tokenize", '{"prompt":@,"return_token_strs":true}'),
    "system": (MESSAGES, "{" + HI + ',"system":@}'),
    "instructions": (RESPONSES, '{"input":"a","instructions":@,"stream":true}'),
    "image": (
        CHAT,
        '{"messages":[{"role":"user","content":[{"type":"image_url","image_url":@}]}]}',
    ),
    "TGI truncate": ("/generate", '{"inputs":@,"parameters":{"truncate":9,"max_new_tokens":1}}'),
}
KINDS = [("list", place, item) for place in LIST_PLACES for item in ITEMS]
KINDS += [("text", place, text) for place in TEXT_PLACES for text in TEXTS]


def body_of(kind: tuple[str, str, str], size: int) -> tuple[str, bytes]:
    """A route, and a body of up to `size` bytes for it."""
    form, place, filler = kind
    path, frame = (LIST_PLACES if form == "list" else TEXT_PLACES)[place]
    unit = ITEMS[filler] + "," if form == "list" else TEXTS[filler]
    filling = unit * ((size - len(frame) - 2) // len(unit.encode()))
    filled = f"[{filling[:-1]}]" if form == "list" else f'"{filling}"'
    return path, frame.replace("@", filled).encode()


def sizes(most: int) -> Iterator[int]:
    """Smaller and smaller, to find the largest body that the limits on JSON's counts let in."""
    while most > 100_000:
        yield most
        most = most * 3 // 4
