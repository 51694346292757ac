"""Render an assistant's turn whose every part is a label, to see what a template puts around it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from cluster.errors import RequestError
from serving.core.chat.history import REASONING_KEYS, Message, Render
from serving.core.chat.layout import MARKER, WORD
from serving.core.chat.learning.affixes import common_start
from serving.core.chat.variables import thinking_switches
from serving.core.chat.writer import as_json

Call = tuple[str, dict[str, Any]]

# In alphabetical order where there are two, since some templates sort them.
QUESTION, THOUGHT, ANSWER, RESULT = "zqask", "zqthought", "zqanswer", "zqresult"
NAMES, KEYS, TEXTS = ("zqfa", "zqfb"), ("zqka", "zqkb"), ("zqva", "zqvb")
_IDS = "zqidaaaaa", "zqidbbbbb"  # Of the one length that Mistral's templates take.
_ID_OR_NUMBER = re.compile("|".join([*_IDS, r"(?<![A-Za-z0-9])[0-2](?![A-Za-z0-9])"]))
_LABEL = re.compile("zq[a-z]+")
_USER: Message = {"role": "user", "content": QUESTION}
_NO_CONTENT: list[Message] = [
    {"content": ""},
    {"content": None},
    {"content": "", **dict.fromkeys(REASONING_KEYS, "")},
]
_TYPES = {"zqka": "string", "zqkb": "string", "zqn": "integer", "zqo": "object", "zqs": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "?"} for key, kind in _TYPES.items()},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "?", "parameters": PARAMETERS}}
    for name in NAMES
]


class Probe:
    """Each method gives the text from the end of the user's question on, or "" if it is refused."""

    def __init__(self, render: Render, eos: str) -> None:
        self._render, self._eos = render, eos
        after = self.answer().partition(ANSWER)[2]
        self._end = eos if eos and eos in after else "".join(MARKER.findall(after)[-1:])

    def before_end(self, turn: str) -> str:
        """Without the token with which the model ends a turn, and whatever follows that."""
        rest = _LABEL.split(turn)[-1]
        if self._eos and self._eos in rest:
            return turn.removesuffix(rest) + rest.partition(self._eos)[0]
        return turn.rpartition(self._end)[0] if self._end and self._end in rest else turn

    def prompt(self, **variables: Any) -> str:
        return self._shown([], variables | {"add_generation_prompt": True})

    def answer(self, content: str = ANSWER, *later: Message, thought: bool = False) -> str:
        message = {"role": "assistant", "content": content} | _reasoning(thought)
        return self._shown([message, *later], thinking_switches(True))

    def earlier_answer(self, content: str = ANSWER) -> str:
        return self.answer(content, {"role": "user", "content": "?"})

    def calls(
        self,
        calls: Sequence[Call],
        ids: Sequence[str] = _IDS,
        thought: bool = False,
        answered: bool = False,
    ) -> str:
        """Templates differ in how they want a message with calls, so each way is tried."""
        results = [
            {"role": "tool", "tool_call_id": id_, "name": name, "content": RESULT}
            for (name, _), id_ in zip(calls, ids, strict=False)
        ]

        def shown(written: Callable[[Any], Any], rest: Message) -> str:
            made = [
                {"id": id_, "type": "function", "function": {"name": name, "arguments": written(a)}}
                for (name, a), id_ in zip(calls, ids, strict=False)
            ]
            message = {"role": "assistant", "tool_calls": made, **rest}
            message |= _reasoning(thought)
            text = self._shown([message, *results * answered], thinking_switches(True))
            return text if all(name in text for name, _ in calls) else ""

        for written in dict, as_json:
            if texts := list(filter(None, (shown(written, rest) for rest in _NO_CONTENT))):
                return min(texts, key=len)
        return ""

    def _shown(self, messages: list[Message], variables: dict[str, Any]) -> str:
        given = {"add_generation_prompt": False, "tools": _TOOLS} | variables
        for tools in {}, {"tools": None}:
            try:
                return self._render([_USER, *messages], given | tools).rpartition(QUESTION)[2]
            except RequestError:
                continue
        return ""


def after_prompt(shown: str, prompt: str) -> str:
    """What the model itself would write of a turn."""
    return shown.removeprefix(prompt if shown.startswith(prompt) else common_start(shown, prompt))


def with_words(shown: str) -> str:
    """Each call's id or number becomes a slot."""
    return _ID_OR_NUMBER.sub(WORD, shown)


def without_leading_ids(shown: str) -> str:
    """An id before a call's first tag is the template's note, which no model could write."""
    return re.sub("|".join(_IDS), "", shown) if shown.startswith(_IDS[0]) else shown


def _reasoning(is_given: bool) -> Message:
    return dict.fromkeys(REASONING_KEYS, THOUGHT) if is_given else {}
