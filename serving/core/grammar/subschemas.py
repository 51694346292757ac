"""A schema's keywords, and the schemas within it."""

from collections.abc import Callable
from typing import Any

from serving.core.chat.value_types import Schema, target

_ONE = "items", "additionalItems", "additionalProperties"
_LISTS = "items", "prefixItems", "anyOf", "oneOf", "allOf"
_NAMED = "properties", "patternProperties", "$defs", "definitions"
DEFINITIONS = {"$defs", "definitions"}
BRANCHING = {"$ref", "anyOf", "oneOf", "allOf"}
_SHAPING = {
    "type", "items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems",
    "properties", "required", "additionalProperties",
}  # fmt: skip
UNCOMMON = {
    "const", "enum", "not", "if", "contains", "unevaluatedItems", "patternProperties",
    "propertyNames", "minProperties", "maxProperties", "dependencies", "dependentRequired",
    "dependentSchemas", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
}  # fmt: skip
NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
SCALAR = {"minLength", "maxLength", "pattern", "format"} | NUMERIC
CONSTRAINTS = BRANCHING | _SHAPING | UNCOMMON | SCALAR  # Any other is an annotation.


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


def resolved(schema: Any, root: Schema) -> Any:
    has_reference = isinstance(schema, dict) and "$ref" in schema
    return target(schema["$ref"], root) if has_reference else schema


def are_patterns(parts: Any) -> bool:
    """Whether an `allOf` holds only patterns, which is what a look-ahead becomes."""
    return type(parts) is list and all(type(p) is dict and p.keys() == {"pattern"} for p in parts)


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
