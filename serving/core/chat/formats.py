"""The ways in which models write reasoning and tool calls. `layout.py` explains the strings."""

import hashlib
import re
import secrets
from typing import NamedTuple

from serving.core.chat.layout import NAME, markers_in, pieces_of


class Thinking(NamedTuple):
    opener: str
    closer: str
    is_open: bool = False  # The prompt already ends with the opener.
    frames: tuple[str, ...] = ()  # Dropped from the text after the reasoning.
    # In a format of channels, reasoning may come again, and frames need none before them.
    next_channel: str = ""
    answer_channel: str = ""

    @property
    def markers(self) -> list[str]:
        return markers_in(self.opener, self.closer, *self.frames)


class Tagged(NamedTuple):
    """Each argument is `before`, its value as plain text, and `after`. The schema has its type."""

    before: str
    after: str
    padding: str = ""  # Around the value, and no part of it.


class Literals(NamedTuple):
    """Arguments are one literal, in a notation that has types."""

    brackets: str
    assign: str
    comma: str
    quote: str
    constants: tuple[str, str, str]  # True, false and null.
    is_raw: bool = False  # An argument in these quotes has no escapes.
    nests_json: bool = False  # Otherwise an inner object is written as the outer one is.


class CallFormat(NamedTuple):
    """`opener`, each call as a head, its arguments and `tail`, and then `closer`.

    If the head has no name, a JSON object with the name and the arguments takes their place.
    """

    heads: tuple[str, ...]  # The usual one first.
    tail: str = ""
    separator: str | None = ""  # Between calls. None if the model makes one at a time.
    opener: str = ""
    closer: str = ""
    syntax: Tagged | Literals | None = None  # None is JSON.
    end: str = ""  # With this, the model waits for the results.
    arguments_key: str = "arguments"
    bare: bool = False  # At the start of an answer, a call needs no opener.
    ids: str = ""  # What the template needs as an id: "short", or a layout with `{index}`.

    @property
    def is_object(self) -> bool:
        return NAME not in self.heads[0]

    @property
    def trigger(self) -> str:
        """The first marker of the calls."""
        return pieces_of(self.opener + self.heads[0])[0]

    @property
    def markers(self) -> list[str]:
        inner = [text for text in self.syntax or () if isinstance(text, str)]
        return markers_in(self.opener, *self.heads, *inner, self.tail, self.closer, self.end)

    def new_id(self) -> str:
        return self.usable_id(f"call_{secrets.token_hex(12)}")

    def usable_id(self, given: str, name: str | None = None, index: int = 0) -> str:
        """Return an id that the template accepts. A history may hold another model's ids."""
        if self.ids == "short" and not re.fullmatch("[A-Za-z0-9]{9}", given):
            return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
        return self.ids.format(name=name, index=index) if name and NAME in self.ids else given


HERMES = CallFormat(("<tool_call>\n",), "\n</tool_call>", "\n")
# Llama's templates refuse a history with two calls in one message.
LLAMA = CallFormat(("",), "", None, "<|python_tag|>", arguments_key="parameters", bare=True)
MISTRAL = CallFormat(("",), "", ", ", "[TOOL_CALLS] [", "]", ids="short")
MISTRAL_NAME_FIRST = CallFormat(
    ("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{word}[ARGS]"), ids="short"
)
GRANITE = CallFormat(("",), "", ", ", "<|tool_call|>[", "]")
QWEN_XML = CallFormat(
    ("<tool_call>\n<function={name}>\n",),
    "</function>\n</tool_call>",
    "\n",
    syntax=Tagged("<parameter={key}>", "</parameter>\n", padding="\n"),
)
SEED = CallFormat(
    ("<seed:tool_call>\n<function={name}>\n",),
    "</function>\n</seed:tool_call>",
    "\n",
    syntax=Tagged("<parameter={key}>", "</parameter>\n"),
)
GLM = CallFormat(
    ("<tool_call>{name}\n",),
    "</tool_call>",
    "\n",
    syntax=Tagged("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>\n"),
    end="<|observation|>",
)
HARMONY = CallFormat(
    (
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        "<|channel|>{word} to=functions.{name} {word}<|message|>",
        " to=functions.{name}<|channel|>{word} <|constrain|>json<|message|>",
        " to=functions.{name}<|channel|>{word} {word}<|message|>",
    ),
    separator=None,
    end="<|call|>",
)
GEMMA = CallFormat(
    ("<|tool_call>call:{name}",),
    "<tool_call|>",
    syntax=Literals("{}", ":", ",", '<|"|>', ("true", "false", "null"), is_raw=True),
    end="<|tool_response>",
)
DEEPSEEK = CallFormat(
    ("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",),
    "<｜tool▁call▁end｜>",
    opener="<｜tool▁calls▁begin｜>",
    closer="<｜tool▁calls▁end｜>",
)
DEEPSEEK_FENCED = DEEPSEEK._replace(
    heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",),
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
KIMI = CallFormat(
    ("<|tool_call_begin|>functions.{name}:{word}<|tool_call_argument_begin|>",),
    "<|tool_call_end|>",
    opener="<|tool_calls_section_begin|>",
    closer="<|tool_calls_section_end|>",
    ids="functions.{name}:{index}",
)
_PYTHON = Literals("()", "=", ", ", "'", ("True", "False", "None"), nests_json=True)
PYTHONIC = CallFormat(("{name}",), "", ", ", "<|tool_call_start|>[", "]<|tool_call_end|>", _PYTHON)
PYTHONIC_RAW = PYTHONIC._replace(syntax=_PYTHON._replace(is_raw=True))

# The name in `tool_call_parser`, what a template that uses the format contains, and the format.
# The first that fits is taken, and the last of one name is its default.
_CALLS: list[tuple[str, tuple[str, ...], CallFormat]] = [
    ("mistral", ("[TOOL_CALLS]", "[ARGS]"), MISTRAL_NAME_FIRST),
    ("mistral", ("[TOOL_CALLS]",), MISTRAL),
    ("seed", ("<seed:tool_call>",), SEED),
    ("qwen-xml", ("<tool_call>", "<function="), QWEN_XML),
    ("glm", ("<tool_call>", "<arg_key>"), GLM),
    ("hermes", ("<tool_call>",), HERMES),
    ("harmony", ("<|channel|>", "functions."), HARMONY),
    ("gemma", ("<|tool_call>",), GEMMA),
    ("deepseek", (DEEPSEEK.opener, "```json"), DEEPSEEK_FENCED),
    ("deepseek", (DEEPSEEK.opener,), DEEPSEEK),
    ("kimi", (KIMI.opener,), KIMI),
    ("granite", ("<|tool_call|>",), GRANITE),
    ("pythonic", (PYTHONIC.trigger, """"'" + arg_value + "'\""""), PYTHONIC_RAW),
    ("pythonic", (PYTHONIC.trigger,), PYTHONIC),
    ("llama", ("ipython", '"parameters"'), LLAMA),
    ("llama", (LLAMA.opener, '"parameters"'), LLAMA),
]
PARSERS = sorted({name for name, _, _ in _CALLS})

THINK = Thinking("<think>", "</think>")
CHANNELS = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    frames=(
        "<|channel|>{word}<|message|>",
        "<|channel|>{word} <|constrain|>{word}<|message|>",
        "<|start|>assistant",
        "<|end|>",
        "<|return|>",
    ),
    next_channel="<|start|>assistant",
    answer_channel="<|channel|>final<|message|>",
)
# Each with what its template contains. For the last two, a token of the tokenizer will do.
THINKING: list[tuple[str, Thinking]] = [
    ("<|channel|>analysis", CHANNELS),
    ("<|channel>thought", Thinking("<|channel>thought", "<channel|>")),
    ("</seed:think>", Thinking("<seed:think>", "</seed:think>")),
    ("<response></response>", THINK._replace(frames=("<response>", "</response>"))),
    ("</think>", THINK),
    ("[/THINK]", Thinking("[THINK]", "[/THINK]")),
]


def format_for(template: str, setting: str) -> CallFormat | None:
    """`setting` is `tool_call_parser`. None if it is "auto" and the template gives no hint."""
    named = [(hints, form) for name, hints, form in _CALLS if setting in (name, "auto")]
    fitting = (form for hints, form in named if all(hint in template for hint in hints))
    return next(fitting, None if setting == "auto" else named[-1][1])
