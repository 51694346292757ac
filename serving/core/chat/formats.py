"""The ways in which models write tool calls."""

import hashlib
import json
import re
import secrets
from typing import NamedTuple

from cluster.errors import RequestError


class CallFormat(NamedTuple):
    """`body` is the grammar rule for what follows the opener, and `more` for each further call."""

    opener: str
    body: str
    more: str = ""
    closer: str = ""
    layout: str = "{}"  # Around the JSON of one call, as the model writes it.
    arguments_key: str = "arguments"
    bare: bool = False  # At the start of an answer, a call needs no opener.
    name_end: str = ""  # If set, the tool's name precedes the JSON and ends with this marker.
    id_start: str = ""  # Marks the model's own call id, which may follow that name.
    short_ids: bool = False  # The template requires call ids of nine letters or digits.

    @property
    def markers(self) -> list[str]:
        return [text for text in (self.opener, self.closer, self.name_end, self.id_start) if text]

    def written(self, name: str, arguments: str) -> str:
        if self.name_end:
            return f"{self.opener}{name}{self.name_end}{arguments}"
        call = f'{{"name": {json.dumps(name)}, "{self.arguments_key}": {arguments}}}'
        return self.layout.format(call)

    def new_id(self) -> str:
        return self.usable_id(f"call_{secrets.token_hex(12)}")

    def usable_id(self, given: str) -> str:
        """Return an id that the template accepts. A history may hold another model's ids."""
        if not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


HERMES = CallFormat(
    "<tool_call>",
    r'"\n" call {more} "\n" close',
    r'"\n" close "\n" open "\n" call',
    closer="</tool_call>",
    layout="<tool_call>\n{}\n</tool_call>",
)
# Llama's templates refuse a history with two calls in one message, so the grammar allows one.
LLAMA = CallFormat("<|python_tag|>", "call", arguments_key="parameters", bare=True)
MISTRAL = CallFormat(
    "[TOOL_CALLS]",
    '" "? "[" call {more} "]"',
    '", " call',
    layout="[TOOL_CALLS][{}]",
    short_ids=True,
)
MISTRAL_NAME_FIRST = MISTRAL._replace(
    body="call {more}", more="open call", name_end="[ARGS]", id_start="[CALL_ID]"
)


def format_for(template: str, setting: str) -> CallFormat | None:
    """`setting` is `tool_call_parser`. None if it is "auto" and the template gives no hint."""
    if setting == "auto":
        setting = _guess(template)
    mistral = MISTRAL_NAME_FIRST if MISTRAL_NAME_FIRST.name_end in template else MISTRAL
    return {"hermes": HERMES, "llama": LLAMA, "mistral": mistral}.get(setting)


def unknown_format() -> RequestError:
    return RequestError(
        "this model's chat template shows no known format of tool calls: if it writes those of "
        "hermes, llama or mistral, start the server with --tool-call-parser",
        "tools",
    )


def _guess(template: str) -> str:
    if MISTRAL.opener in template:
        return "mistral"
    if HERMES.opener in template:  # Some templates put XML between the same tags.
        return "" if "<function=" in template or "<arg_key>" in template else "hermes"
    llama = "ipython" in template or LLAMA.opener in template
    return "llama" if llama and '"parameters"' in template else ""
