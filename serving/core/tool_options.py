"""Check a request's `tools` and `tool_choice`."""

import re
from typing import Any, NamedTuple

MODES = "auto", "none", "required"
LONGEST_TOOL_NAME = 128
_NAME = re.compile(f"[A-Za-z0-9_.:-]{{1,{LONGEST_TOOL_NAME}}}")
_FIELDS = {"description": str, "parameters": dict, "strict": bool}


def checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Keys keep their order, since they are rendered into the prompt."""
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise ValueError('a tool should be {"type": "function", "function": {"name": ...}}')
    function = {key: value for key, value in function.items() if value is not None}
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"a function's name should be up to {LONGEST_TOOL_NAME} letters, digits and _ . : -"
        )
    for key, kind in _FIELDS.items():
        if not isinstance(function.get(key, kind()), kind):
            raise ValueError(f"function.{key} has the wrong type")
    if function.get("parameters", {}).get("type", "object") != "object":
        raise ValueError("function.parameters should be the schema of an object")
    return {"type": "function", "function": function}


class ToolRule(NamedTuple):
    """What a `tool_choice` means."""

    mode: str
    names: frozenset[str] | None = None  # The only tools that may be called.
    is_single: bool = False

    @classmethod
    def of(cls, choice: Any) -> "ToolRule":
        if choice in MODES:
            return cls(choice)
        if name := _name_in(choice):
            return cls("required", frozenset([name]), is_single=True)
        allowed = choice.get("allowed_tools") if isinstance(choice, dict) else None
        if not isinstance(allowed, dict):
            raise ValueError(
                'should be auto, none, required, {"function": {"name": ...}} or '
                '{"allowed_tools": {"mode": ..., "tools": [...]}}'
            )
        mode, tools = allowed.get("mode", "auto"), allowed.get("tools")
        names = list(map(_name_in, tools)) if isinstance(tools, list) else [""]
        if mode not in ("auto", "required") or not all(names):
            raise ValueError(
                "allowed_tools needs a mode, auto or required, and a list of functions"
            )
        return cls(mode, frozenset(names))


def checked_choice(choice: Any) -> Any:
    ToolRule.of(choice)
    return choice


def _name_in(tool: Any) -> str:
    function = tool.get("function") if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else ""
