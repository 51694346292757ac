"""Short chat templates, each with one of the habits of published ones."""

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
