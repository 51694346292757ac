"""What an agent says in the middle of a loop of tools hides none of the model's thinking."""

import re

import pytest

from tests.support.dialects import Prompts, say, step, text
from tests.support.templates import CALLING, published


def since_the_last(roles, refusal=""):
    """A template that shows thinking only after the last turn with one of these roles."""
    return (
        "{# <tool_call> #}{% set ns = namespace(last=0) %}{% for m in messages %}" + refusal
        + "{% if m.role in " + repr(roles) + " %}{% set ns.last = loop.index %}{% endif %}"
        "{% endfor %}{% for m in messages %}[{{ m.role }}]"
        "{{ m.reasoning if loop.index > ns.last }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{% endfor %}"
    )  # fmt: skip


_NO_LATER = "{{ raise_exception('no') if m.role == 'system' and not loop.first }}"
OWN = {
    "refuses a later system": since_the_last(["user"], _NO_LATER),
    "counts a system as a user": since_the_last(["user", "system"]),
    "takes a later system": since_the_last(["user"]),
    "harmony": CALLING["harmony"],
}
IMAGE = {"type": "image_url", "image_url": "data:image/png;base64,AAAA"}
ASIDES = [
    ("chat", lambda words: say("system", words)),
    ("chat", lambda words: say("user", [text(words), IMAGE])),
    ("messages", lambda words: say("system", words)),
    ("messages", lambda words: say("user", f"<system-reminder>\n{words}\n</system-reminder>\n")),
    ("responses", lambda words: say("developer", words)),
    ("responses", lambda words: {"type": "agent_message", "author": "/a", "content": words}),
    ("responses", lambda words: {"type": "current_time_reminder", "current_time": words}),
]


def loop(dialect, aside=None, steps=3):
    history = [say("system", "S"), say("user", "U")]
    for n in range(steps):
        history += step(dialect, f"result{n}", f"call0000{n}", f"thought{n}")
        history += [aside(f"aside{n}")] if aside else []
    return history


@pytest.mark.parametrize("name", ALL := OWN | published())
def test_thinking_is_shown_as_without_the_asides(tiny_model, name):
    prompts = Prompts(tiny_model, ALL[name])
    for dialect, aside in ASIDES:
        prompt = getattr(prompts, dialect)
        for fields in {}, {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}:
            plain, shown = prompt(loop(dialect), **fields), prompt(loop(dialect, aside), **fields)
            assert re.findall(r"thought\d", shown) == re.findall(r"thought\d", plain), shown
            assert name not in OWN or "thought0" in shown
            assert sorted(re.findall(r"aside\d", shown)) == ["aside0", "aside1", "aside2"]


def test_an_aside_moves_only_where_it_would_hide_thinking(tiny_model):
    history = loop("chat", ASIDES[0][1], steps=1)
    shown = Prompts(tiny_model, OWN["takes a later system"]).chat(history)
    assert shown.endswith("[tool]result0[system]aside0")
    prompts = Prompts(tiny_model, OWN["refuses a later system"])
    assert (shown := prompts.chat(history)).endswith("[tool]result0\n\n<system>\naside0\n</system>")
    assert prompts.chat([*history[:-2], history[-1], history[-2]]) == shown
    assert prompts.chat(loop("chat", ASIDES[0][1])).startswith(shown)


def test_text_beside_a_call_does_not_end_the_loop(tiny_model):
    history = [m | {"content": "Look"} if "tool_calls" in m else m for m in loop("chat")]
    shown = Prompts(tiny_model, OWN["harmony"]).chat(history)
    assert shown.count("\n\nLook<|end|>") == 3 and "final" not in shown


def test_a_user_who_interrupts_has_a_turn(tiny_model):
    prompts = Prompts(tiny_model, OWN["refuses a later system"])
    shown = prompts.chat([*loop("chat"), say("user", "Stop")])
    assert shown.endswith("[tool]result2[user]Stop") and "thought" not in shown
