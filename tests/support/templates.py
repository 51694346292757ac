"""Short chat templates, each with one of the habits of published ones."""

import os
from pathlib import Path

_END = "{% if add_generation_prompt %}[assistant]{% endif %}"
_TOOLS = "{% for t in tools or [] %}[tool]{{ t.function.name }}{% endfor %}"
_CALL = "<tool_call>{{ c.function.name }} {{ c.function.arguments | tojson }}</tool_call>"
_CALLS = "{% for c in m.tool_calls %}" + _CALL + "{% endfor %}"
_TURN = "[{{ m.role }}]{{ m.content | trim }}"


def _template(turn, before=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return "{# <tool_call> #}" + before + _TOOLS + loop + _END


def _refuses(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


TEMPLATES = {
    "shows everything": _template(_TURN + _CALLS),
    "knows no calls": _template(_TURN),
    "knows no results": _template("{% if m.role != 'tool' %}" + _TURN + "{% endif %}"),
    "refuses a later system": _template(
        _refuses("m.role == 'system' and not loop.first") + _TURN + _CALLS,
        _refuses("not messages | selectattr('role', 'eq', 'user') | list"),
    ),
    "drops a later system": _template(
        "{% if m.role != 'system' or loop.first %}" + _TURN + "{% endif %}"
    ),
    "alternates, with no system": _template(
        _refuses("m.role != ['user', 'assistant'][loop.index0 % 2]") + _TURN
    ),
    "one call, and no text beside it": _template(
        _refuses("m.tool_calls and m.tool_calls | length > 1")
        + "{% if m.tool_calls %}[assistant]" + _CALLS + "{% else %}" + _TURN + "{% endif %}"
    ),
    "wants arguments as text": _template(
        _TURN
        + "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    ),
    "shows the last message": "{# <tool_call> #}" + _TOOLS + "{{ messages[-1].content }}" + _END,
}  # fmt: skip


def calling(call, before="", between="", after="", thought=("<think>", "</think>"), tools=_TOOLS):
    """In `call`, NAME is the tool's name and `a` its arguments."""
    call = call.replace("NAME", "{{ c.function.name }}")
    calls = "{% for c in m.tool_calls %}{% set a = c.function.arguments %}" + call
    calls += "{% if not loop.last %}{{ " + repr(between) + " }}{% endif %}{% endfor %}"
    reasoning = "{% if m.reasoning %}" + "{{ m.reasoning }}".join(thought) + "{% endif %}"
    turn = "[{{ m.role }}]{{ m.tool_call_id }}" + reasoning + "{{ m.content }}"
    turn += "{% if m.tool_calls %}" + before + calls + after + "{% endif %}</s>"
    return tools + "{% for m in messages %}" + turn + "{% endfor %}" + _END


def each_argument(argument, between=""):
    return (
        "{% for k, v in a.items() %}" + argument + "{{ " + repr(between) + " if not loop.last }}"
        "{% endfor %}"
    )


_OBJECT = '{"name": "NAME", "arguments": {{ a | tojson }}}'
_PLAIN = "{{ v if v is string else v | tojson }}"
_GEMMA_VALUE = (
    """{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}"""
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NESTED = (
    "{% macro show(v) %}{% if v is mapping %}{% for k, x in v.items() %}<{{ k }}>{{ show(x) }}"
    "</{{ k }}>{% endfor %}{% elif v is sequence and v is not string %}{% for x in v %}<item>"
    "{{ show(x) }}</item>{% endfor %}{% else %}" + _PLAIN + "{% endif %}{% endmacro %}"
)
_DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>", "tools": ""}
_PYTHON = {"before": "<|tool_call_start|>[", "between": ", ", "after": "]<|tool_call_end|>"}
_HARMONY = (
    "{% for t in tools or [] %}[tool]{{ t.function.name + t.function.description }}{% endfor %}"
    "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('no') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>assistant{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} "
    "to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
    "<|call|>{% else %}<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# One for each format of calls. From "typed tags" on, no entry knows them.
CALLING = {
    "hermes": calling(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"),
    "granite": calling(_OBJECT, "<|tool_call|>[", ", ", "]"),
    "mistral": calling("[TOOL_CALLS]NAME[CALL_ID]{{ c.id[:9] }}[ARGS]{{ a | tojson }}"),
    "qwen-xml": calling(
        "<tool_call>\n<function=NAME>\n"
        + each_argument("<parameter={{ k }}>\n" + _PLAIN + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "seed, with Python's values": calling(
        "<seed:tool_call>\n<function=NAME>\n"
        + each_argument("<parameter={{ k }}>{{ v }}</parameter>\n")
        + "</function>\n</seed:tool_call>",
        thought=("<seed:think>", "</seed:think>"),
    ),
    "glm, with no line ends": calling(
        "<tool_call>NAME"
        + each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + _PLAIN + "</arg_value>")
        + "</tool_call>"
    ),
    "harmony": _HARMONY,
    "gemma": _GEMMA_VALUE + calling(
        "<|tool_call>call:NAME{{ show(a) }}<tool_call|>",
        thought=("<|channel>thought\n", "\n<channel|>"),
    ),
    "deepseek": calling(
        "<｜tool▁call▁begin｜>NAME{{ '<｜tool▁sep｜>' + a }}<｜tool▁call▁end｜>", **_DEEPSEEK
    ),
    "deepseek, fenced": calling(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n"
        "```json\n{{ '' + a }}\n```<｜tool▁call▁end｜>",
        between="\n", **_DEEPSEEK,
    ),
    "kimi": calling(
        "<|tool_call_begin|>functions.NAME:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ a | tojson }}<|tool_call_end|>",
        "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>",
    ),
    "pythonic": calling(
        "NAME(" + each_argument("{{ k }}={{ '%r' % (v,) }}", ", ") + ")", **_PYTHON
    ),
    "pythonic, with no escapes": calling(
        "NAME(" + each_argument(
            """{% set arg_value = v %}{{ k }}={{ "'" + arg_value + "'" if v is string else v }}""",
            ", ",
        ) + ")",
        **_PYTHON,
    ),
    "typed tags": calling(
        '<｜X｜invoke name="NAME">\n' + each_argument(
            '<｜X｜parameter name="{{ k }}" string="{{ (v is string) | lower }}">' + _PLAIN
            + "</｜X｜parameter>\n"
        ) + "</｜X｜invoke>",
        "\n\n<｜X｜calls>\n", "\n", "\n</｜X｜calls>",
    ),
    "the name as a key": calling('{"NAME": {{ a | tojson }}}', "<|tools|>[", ", ", "]<|done|>"),
    "other keys, and a number": calling(
        '{"n": "{{ loop.index0 }}", "tool": "NAME", "input": {{ a | tojson }}}',
        "<|ACT|>[\n  ", ",\n  ", "\n]<|END_ACT|>", thought=("<|MULL|>", "<|END_MULL|>"),
    ),
    "arguments first": calling('<do>{"args": {{ a | tojson }}, "verb": "NAME"}</do>'),
    "odd brackets": calling(
        "⟦call NAME⟧" + each_argument("⟦arg {{ k }}⟧" + _PLAIN + "⟦/arg⟧") + "⟦/call⟧",
        thought=("⟦muse⟧", "⟦/muse⟧"),
    ),
    "no brackets": calling(
        "@@run NAME@@ {{ a | tojson }} @@done@@", between="\n", thought=("~~hmm~~", "~~so~~")
    ),
    "keys as nested tags": _NESTED + calling('<use tool="NAME">{{ show(a) }}</use>'),
    "the name in the closing tag": calling(
        "<tool:NAME>\n" + each_argument("<arg:{{ k }}>" + _PLAIN + "</arg>\n") + "</tool:NAME>"
    ),
    "JSON in tags": calling(
        "[CALL]NAME" + each_argument("[KEY]{{ k }}[IS]{{ v | tojson }}[/KEY]") + "[/CALL]"
    ),
    "CDATA where it is needed": calling(
        '<f name="NAME">' + each_argument(
            '<p name="{{ k }}">{% if v is string and "<" in v %}<![CDATA[{{ v }}]]>{% else %}'
            + _PLAIN + "{% endif %}</p>"
        ) + "</f>"
    ),
}  # fmt: skip


def published():
    """The `.jinja` files in the folder that `STAGECOACH_TEST_TEMPLATES` names, if it is set."""
    folder = os.environ.get("STAGECOACH_TEST_TEMPLATES")
    return {
        path.name: path.read_text() for path in (Path(folder).glob("*.jinja") if folder else ())
    }
