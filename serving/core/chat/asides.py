"""What an agent says to its model in the middle of a loop of tools, such as a reminder.

Most templates show reasoning only since the user last spoke. Given a turn of its own, an aside
would count as the user, and hide all that the model has thought in the loop. So for such a
template it goes at the end of the result beside it.
"""

import re
from collections.abc import Callable

from serving.core.chat.history import REASONING_KEYS, History, Message, Part

_TAGGED = re.compile(r"\s*<[A-Za-z][\w-]*[\s>]")
_CLOSED = re.compile(r"</[A-Za-z][\w-]*>$")
_THOUGHT = "zqthought"


def asides_in(history: History) -> set[int]:
    """Their places, in a history whose contents are still parts."""
    found, is_in_loop = set(), False
    for at, message in enumerate(history):
        role = message["role"]
        if is_in_loop and (role == "system" or (role == "user" and _is_an_agents(message))):
            found.add(at)
        else:
            is_in_loop = role == "tool" or "tool_calls" in message
    return found


def keeping_reasoning(
    history: History, asides: set[int], render: Callable[[History], str]
) -> History:
    """Unchanged, unless an aside would hide reasoning. `render` folds as it must.

    A sample decides, and not the history, so that a prompt's start stays the same as it grows.
    """
    if not asides or not any(REASONING_KEYS[0] in message for message in history):
        return history
    shown = render(_sample([])).count(_THOUGHT)
    hiding = {
        role
        for role in {history[at]["role"] for at in asides}
        if render(_sample([{"role": role, "content": "!"}])).count(_THOUGHT) < shown
    }
    return _into_results(history, {at for at in asides if history[at]["role"] in hiding})


def _is_an_agents(message: Message) -> bool:
    """Agents put their own words in tags, and pass on a result's files in a user's turn."""
    parts: list[Part] = message["content"]
    texts = [text for part in parts if isinstance(text := part.get("text"), str)]
    return len(texts) < len(parts) or _is_tagged("".join(texts))


def _is_tagged(text: str) -> bool:
    return bool(_TAGGED.match(text) and _CLOSED.search(text.rstrip()[-80:]))


def _sample(aside: History) -> History:
    history: History = [{"role": "user", "content": "?"}]
    for call_id in "call00001", "call00002":
        call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {}}}
        thought = dict.fromkeys(REASONING_KEYS, _THOUGHT)
        history.append({"role": "assistant", "content": "", "tool_calls": [call], **thought})
        history += {"role": "tool", "tool_call_id": call_id, "content": "!"}, *aside
    return history


def _into_results(history: History, asides: set[int]) -> History:
    """One that comes between a call and its result goes with that result."""
    turns: list[tuple[Message, History]] = []
    early: History = []
    for at, message in enumerate(history):
        if at in asides:
            (turns[-1][1] if turns[-1][0]["role"] == "tool" else early).append(message)
        elif message["role"] == "tool":
            turns.append((message, early))
            early = []
        else:
            turns += ((one, []) for one in (*early, message))
            early = []
    return [
        message | {"content": "\n\n".join([message["content"], *map(_labelled, added)])}
        for message, added in turns
    ] + early


def _labelled(aside: Message) -> str:
    """So that the model does not take it for the tool's words."""
    text, role = aside["content"], aside["role"]
    return text if _is_tagged(text) else f"<{role}>\n{text}\n</{role}>"
