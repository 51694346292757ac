"""Rewrite a history until a template shows all of it, changing as little as possible.

Templates refuse some orders of roles, and leave out what they have no place for. Each fold moves
text into a simpler kind of turn, and drops none. Folds are tried on an outline of the history, in
which a short label stands for each piece of text.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

from serving.core.chat.formats import CallFormat
from serving.core.chat.history import REASONING_KEYS, History, Message
from serving.core.chat.writer import as_json, written_calls

Fold = Callable[[History], History]

LABEL = re.compile(r"zq\d+zq")
MOST_CALLS_A_TURN = 256


def uncrowded(form: CallFormat, history: History) -> History:
    """Templates take time in the square of a turn's calls, so one with very many becomes text."""
    folded: History = []
    is_crowded = False
    for is_result, group in itertools.groupby(history, lambda message: message["role"] == "tool"):
        turns = list(group)
        if is_result:
            folded += [_merged(_results_as_text(turns))] if is_crowded else turns
            continue
        for turn in turns:
            is_crowded = len(turn.get("tool_calls", ())) > MOST_CALLS_A_TURN
            folded += _calls_as_text(form, [turn]) if is_crowded else [turn]
    return folded


def outline_of(history: History) -> tuple[History, set[str]]:
    """The outline, and its labels. Reasoning has none, since templates drop it on purpose."""
    labels: set[str] = set()

    def label() -> str:
        labels.add(new := f"zq{len(labels)}zq")
        return new

    def outlined(message: Message) -> Message:
        own = message | {key: "?" for key in REASONING_KEYS if key in message}
        own["content"] = label() if message["content"] else ""
        if calls := message.get("tool_calls"):
            own["tool_calls"] = [
                call | {"function": {"name": label(), "arguments": {"key": label()}}}
                for call in calls
            ]
        return own

    return list(map(outlined, history)), labels


def ways_to_fold(form: CallFormat) -> Iterator[Fold]:
    """From no change at all to the greatest. `form` is how to write a call as text."""
    calls_as_text = partial(_calls_as_text, form)
    # One step is taken from each list. Its number is how far it strays from what the model knows.
    systems: list[tuple[int, list[Fold]]] = [(0, []), (1, [_one_system]), (9, [_no_system])]
    calls: list[tuple[int, list[Fold]]] = [
        (0, []),
        (2, [_arguments_as_text]),
        (3, [_text_as_reasoning, _one_call_a_turn]),
        (3, [_one_call_a_turn]),
        (6, [calls_as_text]),
        (8, [calls_as_text, _results_as_text]),
    ]
    turns: list[tuple[int, list[Fold]]] = [(0, []), (1, [_alternating])]
    for way in sorted(itertools.product(systems, calls, turns), key=_distance):
        yield partial(_apply, [fold for _, folds in way for fold in folds])
    yield partial(_apply, [calls_as_text, _one_turn])


def _distance(way: tuple[tuple[int, list[Fold]], ...]) -> int:
    return sum(distance for distance, _ in way)


def _apply(folds: list[Fold], history: History) -> History:
    return reduce(lambda so_far, fold: fold(so_far), folds, history)


def _one_system(history: History) -> History:
    """Later instructions stay in place, so that the prompt's start stays in the prefix cache."""
    first = list(itertools.takewhile(lambda message: message["role"] == "system", history))
    return ([_merged(first)] if first else []) + _no_system(history[len(first) :])


def _no_system(history: History) -> History:
    return [m | {"role": "user"} if m["role"] == "system" else m for m in history]


def _arguments_as_text(history: History) -> History:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return call | {"function": function | {"arguments": as_json(function["arguments"])}}

    return [
        m | {"tool_calls": list(map(written, m["tool_calls"]))} if "tool_calls" in m else m
        for m in history
    ]


def _text_as_reasoning(history: History) -> History:
    """In a turn of its own, text would end the last loop of tools, and hide its reasoning."""
    answers = (
        at for at, m in enumerate(history, 1) if m["role"] == "assistant" and "tool_calls" not in m
    )
    start = max(answers, default=0)
    if not any(REASONING_KEYS[0] in message for message in history[start:]):
        return history

    def moved(message: Message) -> Message:
        text = "\n\n".join(filter(None, [message.get(REASONING_KEYS[0]), message["content"]]))
        return message | {"content": ""} | dict.fromkeys(REASONING_KEYS, text)

    return history[:start] + [
        moved(m) if "tool_calls" in m and m["content"] else m for m in history[start:]
    ]


def _one_call_a_turn(history: History) -> History:
    """Text comes first, and then each call with its result. The first call has the reasoning."""
    folded: History = []
    waiting: dict[str, list[Message]] = {}  # Turns that are held back until their results come.

    def release(call_ids: list[str]) -> None:
        folded.extend(turn for call_id in call_ids for turn in waiting.pop(call_id, []))

    for message in history:
        release([message["tool_call_id"]] if message["role"] == "tool" else list(waiting))
        calls = message.get("tool_calls", ())
        reasoning = {key: message[key] for key in REASONING_KEYS if calls and key in message}
        if message["content"] or not calls:
            folded.append(_without(message, "tool_calls", *reasoning))
        for call in calls:
            turn = {"role": "assistant", "content": "", "tool_calls": [call], **reasoning}
            waiting.setdefault(call["id"], []).append(turn)
            reasoning = {}
    release(list(waiting))
    return folded


def _calls_as_text(form: CallFormat, history: History) -> History:
    def written(message: Message) -> Message:
        calls = written_calls(form, [call["function"] for call in message["tool_calls"]])
        content = "\n".join(filter(None, [message["content"], calls]))
        return _without(message, "tool_calls") | {"content": content}

    return [written(m) if "tool_calls" in m else m for m in history]


def _results_as_text(history: History) -> History:
    return [
        {"role": "user", "content": f"<tool_response>\n{m['content']}\n</tool_response>"}
        if m["role"] == "tool"
        else m
        for m in history
    ]


def _alternating(history: History) -> History:
    """Neighbours with one role are merged, and a user speaks first."""
    folded: History = []
    for role, group in itertools.groupby(history, lambda message: message["role"]):
        neighbours = list(group)
        folded += neighbours if role == "tool" else [_merged(neighbours)]
    at = int(folded[0]["role"] == "system")
    if at == len(folded) or folded[at]["role"] != "user":
        folded.insert(at, {"role": "user", "content": ""})
    return folded


def _one_turn(history: History) -> History:
    return [_merged([{"role": "user", "content": f"{m['role']}: {m['content']}"} for m in history])]


def _merged(messages: History) -> Message:
    merged = messages[-1] | {"content": "\n\n".join(m["content"] for m in messages if m["content"])}
    if thoughts := [m[REASONING_KEYS[0]] for m in messages if REASONING_KEYS[0] in m]:
        merged |= dict.fromkeys(REASONING_KEYS, "\n\n".join(thoughts))
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    return merged | {"tool_calls": calls} if calls else merged


def _without(message: Message, *keys: str) -> Message:
    return {name: value for name, value in message.items() if name not in keys}
