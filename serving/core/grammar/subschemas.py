"""The schemas within a schema."""

from collections.abc import Callable
from typing import Any

from serving.core.chat.value_types import Schema, target

_ONE = "items", "additionalItems", "additionalProperties"
_LISTS = "items", "prefixItems", "anyOf", "oneOf", "allOf"
_NAMED = "properties", "patternProperties", "$defs", "definitions"
DEFINITIONS = {"$defs", "definitions"}


def with_each_part(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy, with `change` applied to the schemas directly in it."""
    changed = dict(schema)
    for key, value in schema.items():
        if key in _LISTS and isinstance(value, list):
            changed[key] = list(map(change, value))
        elif key in _NAMED and isinstance(value, dict):
            changed[key] = {name: change(part) for name, part in value.items()}
        elif key in _ONE:
            changed[key] = change(value)
    return changed


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a document of its own, with all that it refers to and nothing else."""
    numbers, referred = dict[str, int](), list[Any]()

    def moved(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        part = {key: value for key, value in part.items() if key not in {*DEFINITIONS, "$id"}}
        if (found := target(reference := part.get("$ref"), root)) is not None:
            if numbers.setdefault(reference, len(referred)) == len(referred):
                referred.append(found)
            part["$ref"] = f"#/$defs/{numbers[reference]}"
        return with_each_part(part, moved)

    alone = moved(schema)
    definitions = {str(n): moved(part) for n, part in enumerate(referred)}  # It grows meanwhile.
    return alone | ({"$defs": definitions} if definitions else {})
