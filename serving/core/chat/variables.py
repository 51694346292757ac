"""What a chat template is told besides the messages and the tools."""

import contextlib
from collections.abc import Mapping
from typing import get_args

from cluster.errors import RequestError
from serving.core.chat.history import History, Render
from serving.core.options import Effort

PROBE = [{"role": "user", "content": "?"}]
MOST_REPEATED = 1 << 26  # Characters of variables, times messages and calls.
_EFFORTS: tuple[Effort, ...] = get_args(Effort)


def thinking_switches(is_on: bool) -> dict[str, object]:
    """For templates that know only on and off."""
    return dict.fromkeys(("enable_thinking", "thinking"), is_on)


def variables_for(
    render: Render, effort: Effort | None, given: Mapping[str, object]
) -> dict[str, object]:
    """Agents always name an effort, and some templates refuse all but a few: take the nearest."""
    if effort is None:
        return dict(given)
    switches = thinking_switches(effort != "none")
    switches["low_effort"] = effort in ("minimal", "low")
    switches |= {"thinking_budget": 0} if effort == "none" else {}
    rank = _EFFORTS.index
    nearest = sorted(_EFFORTS[:0:-1], key=lambda other: abs(rank(other) - rank(effort)))
    for name in [effort] if effort == "none" else nearest:
        variables = {"reasoning_effort": name, **switches, **given}
        with contextlib.suppress(RequestError):
            render(PROBE, variables | {"continue_final_message": False})
            return variables
    return {**switches, **given}


def check_size(given: Mapping[str, object], history: History) -> None:
    """A template may write a variable, such as `eos_token`, for every message or call."""
    entries = sum(1 + len(message.get("tool_calls", ())) for message in history)
    if len(repr(given)) * entries > MOST_REPEATED:
        problem = f"their characters, times the messages and calls, may be {MOST_REPEATED} at most"
        raise RequestError(f"chat_template_kwargs: {problem}", "chat_template_kwargs")
