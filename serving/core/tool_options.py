"""Check a request's `tools` and `tool_choice`."""

import re
from typing import Any

MODES = "auto", "none", "required"
_FIELDS = {"description": str, "parameters": dict, "strict": bool}


def checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Keys keep their order, since they are rendered into the prompt."""
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise ValueError('a tool should be {"type": "function", "function": {"name": ...}}')
    function = {key: value for key, value in function.items() if value is not None}
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.:-]{1,128}", name):
        raise ValueError("a function's name should be up to 128 letters, digits and _ . : -")
    for key, kind in _FIELDS.items():
        if not isinstance(function.get(key, kind()), kind):
            raise ValueError(f"function.{key} has the wrong type")
    if function.get("parameters", {}).get("type", "object") != "object":
        raise ValueError("function.parameters should be the schema of an object")
    return {"type": "function", "function": function}


def checked_choice(choice: Any) -> Any:
    function = choice.get("function") if isinstance(choice, dict) else None
    if choice in MODES or (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return choice
    raise ValueError('should be auto, none, required or {"function": {"name": ...}}')
