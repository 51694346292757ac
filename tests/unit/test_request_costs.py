"""The work and the memory that a history and its tools take grow with their size alone."""

import cProfile
import tracemalloc

import pytest

from cluster.errors import ContextLengthError, RequestError
from tests.support.dialects import Prompts, say, step
from tests.support.templates import CALLING, TEMPLATES, published

U = say("user", "U")
# As published ones do, it seeks each result's call, and looks ahead from each turn.
PAIRS = (
    "{% for m in messages %}{% for n in messages if n.role == 'assistant' %}"
    "{% for c in n.tool_calls if c.id == m.tool_call_id %}{{ c.function.name }}{% endfor %}"
    "{% endfor %}{% endfor %}"
)
ALL = {"pairs": PAIRS + CALLING["hermes"], "one call a turn": PAIRS + CALLING["harmony"]}


def one_turn(dialect, calls):
    firsts, lasts = zip(*(step(dialect, f"r{n}", f"c{n}") for n in range(calls)), strict=True)
    if dialect == "responses":
        return [U, *firsts, *lasts]
    key = "tool_calls" if dialect == "chat" else "content"
    return [U, firsts[0] | {key: [first[key][0] for first in firsts]}, *lasts]


@pytest.mark.parametrize("name", ALL | published())
@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
def test_work_does_not_grow_with_the_square_of_a_turn_s_calls(tiny_model, dialect, name):
    prompts, counts = Prompts(tiny_model, (ALL | published())[name]), []
    # Decoding is the test's own work, and takes more where a part ends inside a character.
    decode, prompts.tokenizer.decode_whole = prompts.tokenizer.decode_whole, lambda ids: ids
    (prompt := getattr(prompts, dialect))([U])
    for calls in 300, 900:
        with cProfile.Profile() as profile:
            ids = prompt(one_turn(dialect, calls))
        shown = decode(ids)
        counts.append(sum(entry.callcount for entry in profile.getstats()))
        assert shown.count("read") >= calls and f"r{calls - 1}" in shown
    assert counts[1] < 3.2 * counts[0]


def test_more_calls_than_fit_the_context_are_not_rendered(tiny_model):
    prompts = Prompts(tiny_model, TEMPLATES["shows everything"], context=1000)
    prompts.tokenizer.render_chat = None
    with pytest.raises(ContextLengthError):
        prompts.messages(one_turn("messages", 500))


LONG = "n" * 400_000


def namespace(name, count, **more):
    tools = [{"type": "function", "name": f"f{n}"} for n in range(count)]
    return {"type": "namespace", "name": name, "tools": tools} | more


def results(count):
    return [say("tool", "R")] * count


RESTORED = {"tools": {"add": [{"reference": {"type": "namespace", "name": "n"}}] * 5000}}
PRODUCTS = {
    "a name may have 128": lambda p: p.responses([U], tools=[namespace(LONG, 10_000)]),
    "name may have 128": lambda p: p.responses(
        [U, {"type": "tool_search_output", "tools": [namespace(LONG, 10_000)]}]
    ),
    "may have 4096": lambda p: p.responses([U], tools=[namespace("n", 10_000)]),
    "at most 512": lambda p: p.responses([U], tools=[namespace("n", 4000, description=LONG)]),
    "65536 times": lambda p: p.responses(
        [U, {"type": "configuration_update"} | RESTORED], tools=[namespace("n", 500)]
    ),
    "name may have 1024": lambda p: p.chat([U, *step("chat", "R", name=LONG), *results(1000)]),
    "chat_template_kwargs": lambda p: p.chat([U] * 1000, chat_template_kwargs={"eos_token": LONG}),
}


@pytest.mark.parametrize("words", PRODUCTS)
def test_limits_are_checked_before_one_field_is_multiplied_by_another(tiny_model, words):
    prompts = Prompts(tiny_model, CALLING["hermes"])
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=words):
            PRODUCTS[words](prompts)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_long_id_is_not_repeated_in_each_result(tiny_model):
    shown = Prompts(tiny_model, CALLING["hermes"]).chat([U, *step("chat", "R", LONG), *results(9)])
    assert len(shown) < 1000


def test_results_count_as_messages(tiny_model):
    [result] = step("messages", "R")[1]["content"]
    with pytest.raises(RequestError, match="16384 messages"):
        Prompts(tiny_model, CALLING["hermes"]).messages([say("user", [result] * 16_385)])
