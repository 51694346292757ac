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


def _calling(call, before="", between="", after="", thought=("<think>", "</think>"), tools=_TOOLS):
    """In `call`, NAME is the tool's name and `a` its arguments."""
    call = call.replace("NAME", "{{ c.function.name }}")
    calls = "{% for c in m.tool_calls %}{% set a = c.function.arguments %}" + call
    calls += "{% if not loop.last %}{{ " + repr(between) + " }}{% endif %}{% endfor %}"
    reasoning = "{% if m.reasoning %}" + "{{ m.reasoning }}".join(thought) + "{% endif %}"
    turn = "[{{ m.role }}]{{ m.tool_call_id }}" + reasoning + "{{ m.content }}"
    turn += "{% if m.tool_calls %}" + before + calls + after + "{% endif %}</s>"
    return tools + "{% for m in messages %}" + turn + "{% endfor %}" + _END


def _each(argument, between=""):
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
# One for each format of calls.
CALLING = {
    "hermes": _calling(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"),
    "granite": _calling(_OBJECT, "<|tool_call|>[", ", ", "]"),
    "mistral": _calling("[TOOL_CALLS]NAME[CALL_ID]{{ c.id[:9] }}[ARGS]{{ a | tojson }}"),
    "qwen-xml": _calling(
        "<tool_call>\n<function=NAME>\n"
        + _each("<parameter={{ k }}>\n" + _PLAIN + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "seed, with Python's values": _calling(
        "<seed:tool_call>\n<function=NAME>\n" + _each("<parameter={{ k }}>{{ v }}</parameter>\n")
        + "</function>\n</seed:tool_call>",
        thought=("<seed:think>", "</seed:think>"),
    ),
    "glm, with no line ends": _calling(
        "<tool_call>NAME" + _each("<arg_key>{{ k }}</arg_key><arg_value>" + _PLAIN + "</arg_value>")
        + "</tool_call>"
    ),
    "harmony": _HARMONY,
    "gemma": _GEMMA_VALUE + _calling(
        "<|tool_call>call:NAME{{ show(a) }}<tool_call|>",
        thought=("<|channel>thought\n", "\n<channel|>"),
    ),
    "deepseek": _calling(
        "<｜tool▁call▁begin｜>NAME{{ '<｜tool▁sep｜>' + a }}<｜tool▁call▁end｜>", **_DEEPSEEK
    ),
    "deepseek, fenced": _calling(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n"
        "```json\n{{ '' + a }}\n```<｜tool▁call▁end｜>",
        between="\n", **_DEEPSEEK,
    ),
    "kimi": _calling(
        "<|tool_call_begin|>functions.NAME:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ a | tojson }}<|tool_call_end|>",
        "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>",
    ),
    "pythonic": _calling("NAME(" + _each("{{ k }}={{ '%r' % (v,) }}", ", ") + ")", **_PYTHON),
    "pythonic, with no escapes": _calling(
        "NAME(" + _each(
            """{% set arg_value = v %}{{ k }}={{ "'" + arg_value + "'" if v is string else v }}""",
            ", ",
        ) + ")",
        **_PYTHON,
    ),
}  # fmt: skip


def published():
    """The `.jinja` files in the folder that `STAGECOACH_TEST_TEMPLATES` names, if it is set."""
    folder = os.environ.get("STAGECOACH_TEST_TEMPLATES")
    return {
        path.name: path.read_text() for path in (Path(folder).glob("*.jinja") if folder else ())
    }
