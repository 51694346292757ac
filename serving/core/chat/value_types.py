"""The JSON types that a schema allows, for formats in which every value is plain text."""

from itertools import chain, count, islice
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


def listed_in(schema: Any, root: Schema) -> dict[str, Any]:
    """The schemas of an object's listed members, by their keys."""
    listed = [part.get("properties") for part in _parts(schema, root)]
    each = [one for one in listed if isinstance(one, dict)]
    if len(each) == 1:
        return each[0]
    merged: dict[str, Any] = {}
    for key, member in (pair for one in each for pair in one.items()):
        merged.setdefault(key, {"anyOf": []})["anyOf"].append(member)
    return merged


def argument_schema(schema: Any, key: str | None, root: Schema) -> Any:
    """Of an object's member or, with no key, of a list's items."""
    if key is not None and key in (listed := listed_in(schema, root)):
        return listed[key]
    keyword = "items" if key is None else "additionalProperties"
    return next((part[keyword] for part in _parts(schema, root) if keyword in part), None)


def _parts(schema: Any, root: Schema) -> list[Schema]:
    """The schema, with those that it refers to or combines."""
    parts = [schema] if isinstance(schema, dict) else []
    for part in islice(parts, _MOST_VISITS):  # It grows as it is walked.
        branches = (part[key] for key in _BRANCHES if isinstance(part.get(key), list))
        inner = target(part.get("$ref"), root), *chain.from_iterable(branches)
        parts += (one for one in inner[:_MOST_VISITS] if isinstance(one, dict))
    return parts[:_MOST_VISITS]
