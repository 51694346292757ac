"""The markers of reasoning, and any that frame the answer after it."""

import re

from serving.core.chat.formats import Thinking
from serving.core.chat.layout import MARKER, markers_in, pieces_of
from serving.core.chat.learning.affixes import common_end, common_start
from serving.core.chat.learning.probe import ANSWER, NAMES, THOUGHT, Probe, after_prompt
from serving.core.chat.variables import thinking_switches

_CLOSING = re.compile(r"\W{1,2}/")


def shown_thinking(probe: Probe) -> Thinking | None:
    """From a template that writes a message's reasoning. Some do so only beside a call."""
    answered, called = probe.answer(thought=True), probe.calls([(NAMES[0], {})], thought=True)
    if not (shown := next((one for one in (answered, called) if THOUGHT in one), "")):
        return None
    before, prompts = shown.partition(THOUGHT)[0], _prompts(probe)
    shared = (common_start(before, one) for one in (probe.earlier_answer(), *prompts))
    header = min(filter(str.strip, shared), key=len, default="")
    to_answer = answered.partition(THOUGHT)[2].partition(ANSWER)[0]
    to_call = called.partition(THOUGHT)[2].partition(NAMES[0])[0]
    if THOUGHT in answered and to_call.lstrip().startswith(to_answer.strip()):
        closer = to_answer.strip()
    elif THOUGHT in answered:
        closer = common_start(to_answer, to_call, pieces_of).strip() or to_answer.strip()
    else:
        call_start = common_end(to_call, probe.calls([(NAMES[0], {})]).partition(NAMES[0])[0])
        closer = to_call.removesuffix(call_start).strip() or "".join(markers_in(to_call)[:1])
        to_answer = closer + after_prompt(answered, prompts[0]).partition(ANSWER)[0]
    # The opener is in the turn, or in the prompt alone, or at the end of every header.
    opener = before.removeprefix(header).strip()
    opener = opener or prompts[0].removeprefix(header).strip().removesuffix(closer)
    opener = opener or "".join(filter(MARKER.fullmatch, pieces_of(header.rstrip())[-1:]))
    if not (opener and closer):
        return None
    channel = to_answer.strip().rpartition(closer)[2]
    first, *rest = pieces_of(closer)
    # In a format of channels, each part of the answer begins as the turn itself does.
    if (next_channel := "".join(rest)).strip() and header.rstrip().endswith(next_channel):
        closer = first
    else:
        next_channel = ""
    end = probe.before_end(probe.answer()).partition(ANSWER)[2].strip()
    end = end if markers_in(end) else ""
    frames = (channel, end, *[next_channel, closer] * bool(next_channel))
    solid = tuple(one.strip() for one in frames if one.strip())
    return Thinking(opener, closer, False, solid, next_channel, channel.rstrip(), end)


def stripped_thinking(probe: Probe, source: str) -> Thinking | None:
    """From a template that cuts a pair of tags out of earlier answers, or writes it to prompt."""
    prompts = [one.rstrip() for one in _prompts(probe)]
    for closer in filter(_CLOSING.match, markers_in(source)):
        opener = closer.replace("/", "", 1)
        earlier = probe.earlier_answer(f"{opener}{THOUGHT}{closer}{ANSWER}")
        is_cut = ANSWER in earlier and THOUGHT not in earlier
        is_switched = len({one.endswith((opener, closer)) for one in prompts}) > 1
        if is_cut or (is_switched and any(opener in one for one in prompts)):
            return Thinking(opener, closer)
    return None


def _prompts(probe: Probe) -> list[str]:
    return [probe.prompt(**thinking_switches(True)), probe.prompt(**thinking_switches(False))]
