"""Every kind of tool that a client runs is shown to the model as a function."""

from typing import Any, NamedTuple

from serving.api.agents import Json, check_hosted_tools, function_tool, member, objects, unsupported

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Origin(NamedTuple):
    name: str
    namespace: str
    is_custom: bool  # It takes free text, as the argument `input`.


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Tools:
    def __init__(self, given: list[Json]) -> None:
        self.functions: list[Json] = []
        self.origins: dict[str, Origin] = {}  # By the function's name.
        self._hosted: list[Any] = []
        for tool in given:
            if tool.get("type") != "namespace":
                self._add(tool, "")
                continue
            for inner in objects(tool.get("tools"), "tools"):
                self._add(inner, member(tool, "name", str, "tools"))
        check_hosted_tools(self._hosted, self.functions)

    def _add(self, tool: Json, namespace: str) -> None:
        if tool.get("type") not in ("function", "custom"):
            return self._hosted.append(tool.get("type"))
        origin = Origin(member(tool, "name", str, "tools"), namespace, tool["type"] == "custom")
        self.origins[name := flat_name(namespace, origin.name)] = origin
        if not origin.is_custom:
            return self.functions.append(function_tool(name, tool, tool.get("parameters")))
        grammar = member(member(tool, "format", dict, "tools", {}), "definition", str, "tools", "")
        description = member(tool, "description", str, "tools", "")
        description += f"\nThe input must follow this grammar:\n{grammar}" * bool(grammar)
        return self.functions.append(function_tool(name, {"description": description}, _FREE_TEXT))


def choice_of(given: Any) -> Any:
    """`tool_choice` as a chat has it."""
    if not isinstance(given, dict):
        return given
    if given.get("type") == "allowed_tools":
        tools = list(map(_named, objects(given.get("tools"), "tool_choice")))
        return {"allowed_tools": {"mode": given.get("mode", "auto"), "tools": tools}}
    return _named(given)


def _named(tool: Json) -> Json:
    if tool.get("type") not in ("function", "custom"):
        raise unsupported("a tool", tool.get("type"), "tool_choice")
    namespace = member(tool, "namespace", str, "tool_choice", "")
    return {"function": {"name": flat_name(namespace, member(tool, "name", str, "tool_choice"))}}
