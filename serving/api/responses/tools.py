"""Every kind of tool that a client runs is shown to the model as a function."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from cluster.errors import RequestError
from serving.api import agents
from serving.api.agents import MOST_ITEMS, MOST_KNOWN_TOOLS, Json, function_tool, objects
from serving.core.tool_options import LONGEST_TOOL_NAME

SEARCH = "tool_search"
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
_CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    SEARCH: "tool_search_call",
}

_member = partial(agents.member, param="tools")


class Origin(NamedTuple):
    name: str
    namespace: str = ""
    call_type: str = "function_call"  # The type of the item that calls it.


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Tools:
    """Those of a request, and those that its input adds, finds or removes."""

    def __init__(self, given: list[Json]) -> None:
        self._known: dict[str, tuple[Origin, Json]] = {}  # By the function's name.
        self._members: dict[str, dict[str, None]] = {}  # The names in each namespace.
        self._descriptions: dict[str, str] = {}  # Of namespaces.
        self._active: set[str] = set()
        self._named: set[str] = set()  # By a search, a call or `tool_choice`.
        self._hosted: list[Any] = []
        self._mentions = 0
        if len(names := self.add(given)) > len(set(names)):
            raise RequestError("two tools have the same name", "tools")

    def add(self, tools: list[Json], is_found: bool = False) -> list[str]:
        """A tool that is known already keeps its place, since each search may find it again."""
        names = [name for entry in tools for name in self._names_of(entry)]
        self._active.update(names)
        self._named.update(names if is_found else ())
        return names

    def update(self, change: Json) -> None:
        if change.get("replace") is not None:
            self._active.clear()
        for reference in objects(change.get("remove") or [], "input"):
            self._active.difference_update(self._referred_to(reference))
        self.add(objects(change.get("replace") or change.get("add") or [], "input"))

    def name_in(self, call: Json, param: str) -> str:
        """The function that a call or a choice names, which is then no longer deferred."""
        name = SEARCH if call["type"] in (SEARCH, _CALL_TYPES[SEARCH]) else None
        namespace = agents.member(call, "namespace", str, param, "")
        self._named.add(name := flat_name(namespace, agents.member(call, "name", str, param, name)))
        return name

    def choose(self, given: Any) -> Any:
        """`tool_choice` as a chat has it."""
        if not isinstance(given, dict):
            return given
        if given.get("type") != "allowed_tools":
            return self._chosen(given)
        listed = objects(given.get("tools"), "tool_choice")
        own = [tool for tool in listed if str(tool.get("type")) in _CALL_TYPES] or listed
        tools = list(map(self._chosen, own))
        return {"allowed_tools": {"mode": given.get("mode", "auto"), "tools": tools}}

    def functions(self) -> list[Json]:
        """A deferred tool is shown once it has been named, if the client can search for it."""
        can_search = SEARCH in self._active and self.origin_of(SEARCH).call_type != "function_call"
        functions, unsaid = [], dict(self._descriptions)
        for name, (origin, tool) in self._known.items():
            is_deferred = can_search and tool.get("defer_loading") and name not in self._named
            if name in self._active and not is_deferred:
                functions.append(_function(name, tool, unsaid.pop(origin.namespace, "")))
        agents.check_hosted_tools(self._hosted, functions)
        return functions

    def origin_of(self, name: str) -> Origin:
        """A model may call a tool that there is not. The client then tells it so."""
        return self._known[name][0] if name in self._known else Origin(name)

    def _chosen(self, tool: Json) -> Json:
        if str(kind := tool.get("type")) not in _CALL_TYPES:
            problem = f"this server runs no tools itself, and knows none of type {kind!r:.40}"
            raise RequestError(f"tool_choice: {problem}", "tool_choice")
        return {"function": {"name": self.name_in(tool, "tool_choice")}}

    def _names_of(self, entry: Json) -> Iterator[str]:
        if entry.get("reference") is not None:
            yield from self._referred_to(_member(entry, "reference", dict))
        elif entry.get("type") != "namespace":
            yield from self._define(entry, "")
        else:
            namespace = _name_of(entry)
            self._descriptions[namespace] = _member(entry, "description", str, default="")
            for tool in objects(entry.get("tools"), "tools"):
                yield from self._define(tool, namespace)

    def _define(self, tool: Json, namespace: str) -> Iterator[str]:
        kind = str(tool.get("type"))
        if kind not in _CALL_TYPES or (kind == SEARCH and tool.get("execution") != "client"):
            self._hosted.append(kind)
            return
        own = SEARCH if kind == SEARCH else _name_of(tool)
        name = flat_name(namespace, own)
        self._known[name] = Origin(own, namespace, _CALL_TYPES[kind]), tool
        self._members.setdefault(namespace, {})[name] = None
        self._count(1)
        yield name

    def _referred_to(self, reference: Json) -> list[str]:
        if (kind := str(reference.get("type"))) == "namespace":
            names = list(self._members.get(_name_of(reference), ()))
        else:
            names = [self.name_in(reference, "input")] if kind in _CALL_TYPES else []
        self._count(len(names))
        return names

    def _count(self, mentions: int) -> None:
        self._mentions += mentions
        if len(self._known) > MOST_KNOWN_TOOLS or self._mentions > MOST_ITEMS:
            problem = f"a request may have {MOST_KNOWN_TOOLS}, given {MOST_ITEMS} times in all"
            raise RequestError(f"tools: {problem}", "tools")


def _name_of(tool: Json) -> str:
    """Checked here, since a namespace's name is copied into that of each of its tools."""
    if len(name := _member(tool, "name", str)) > LONGEST_TOOL_NAME:
        raise RequestError(
            f"tools: a name may have {LONGEST_TOOL_NAME} characters at most", "tools"
        )
    return name


def _function(name: str, tool: Json, of_namespace: str) -> Json:
    """What is said of a namespace comes once, with its first tool."""
    lines, parameters = [of_namespace, _member(tool, "description", str, default="")], None
    if tool["type"] == "custom":  # It takes free text.
        form, parameters = _member(tool, "format", dict, default={}), _FREE_TEXT
        if grammar := _member(form, "definition", str, default=""):
            lines.append(f"The input must follow this grammar:\n{grammar}")
    elif tool["type"] == SEARCH and not tool.get("parameters"):
        parameters = _QUERY
    description = "\n".join(filter(None, lines)) or tool.get("description")
    described = tool | {"description": description}
    return function_tool(name, described, parameters or tool.get("parameters"))
