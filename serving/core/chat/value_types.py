"""The JSON types that a schema allows, for formats in which every value is plain text."""

from itertools import count
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

ANY = frozenset({"string", "number", "boolean", "null", "array", "object"})
_OF_VALUES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_BRANCHES = "anyOf", "oneOf", "allOf"
_MOST_VISITS = 256  # References may form a circle.


def type_of(value: Any) -> str:
    return _OF_VALUES.get(type(value), "number")


def target(reference: Any, root: Schema) -> Any:
    """What a `$ref` within this document points to, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(index): part for index, part in enumerate(found)}
        found = found.get(key) if isinstance(found, dict) else None
    return found


def types_of(schema: Any, root: Schema) -> frozenset[str]:
    """An integer counts as a number."""
    visits = count()

    def of(part: Any) -> frozenset[str]:
        if not isinstance(part, dict) or next(visits) > _MOST_VISITS:
            return ANY
        found = of(target(part["$ref"], root)) if "$ref" in part else ANY
        named = part.get("type")
        if names := [
            str(one).lower() for one in (named if type(named) is list else [named]) if one
        ]:
            found &= {"number" if name == "integer" else name for name in names}
        if isinstance(values := [part["const"]] if "const" in part else part.get("enum"), list):
            found &= set(map(type_of, values))
        for key in _BRANCHES:
            if isinstance(branches := part.get(key), list):
                each = list(map(of, branches))
                found &= ANY.intersection(*each) if key == "allOf" else frozenset().union(*each)
        return found | {"null"} if part.get("nullable") is True else found

    return of(schema) or ANY


def argument_schema(parameters: Schema, key: str) -> Any:
    if isinstance(referred := target(parameters.get("$ref"), parameters), dict):
        parameters = referred
    listed = parameters.get("properties")
    unlisted = parameters.get("additionalProperties")
    return listed.get(key, unlisted) if isinstance(listed, dict) else unlisted
