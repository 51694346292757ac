"""Every value that fits a schema, where those are few."""

import json
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from serving.core.chat.value_types import Schema, target
from serving.core.grammar.schema import is_valid
from serving.core.grammar.subschemas import CONSTRAINTS, DEFINITIONS, resolved, standing_alone
from serving.core.options import as_integer

_MOST_CANDIDATES = 4096
_MOST_VISITS = 256  # References may form a circle.
_KINDS: dict[type, str] = {str: "string", int: "integer"}


def members_of(
    schema: Any, root: Schema, most: int, count: Callable[[Schema], Schema]
) -> list[Any] | None:
    """None if there may be more than `most`. `count` is given all that the compiler is."""
    if (candidates := _candidates(schema, root, iter(range(_MOST_VISITS)))) is None:
        return None
    # To JSON Schema, 1.0 is 1.
    candidates = json.loads(json.dumps(candidates), parse_float=lambda n: as_integer(float(n)))
    values = list({json.dumps(one, sort_keys=True): one for one in candidates}.values())
    if len(values) > most:
        return None
    if not values or _is_bare_enum(schema, root):
        return values
    alone = count(standing_alone(schema, root))
    definitions = {key: alone.pop(key) for key in DEFINITIONS & alone.keys()}
    if not is_valid(alone | definitions):
        return None
    return [v for v in values if is_valid(count({"allOf": [{"const": v}, alone]} | definitions))]


def _is_bare_enum(schema: Schema, root: Schema) -> bool:
    """Then every listed value fits, and the compiler need not be asked about each."""
    if schema.keys() & CONSTRAINTS == {"$ref"}:
        schema = resolved(schema, root)
    if schema.keys() & CONSTRAINTS - {"type"} != {"enum"} or type(schema["enum"]) is not list:
        return False
    kind = schema.get("type")
    return not kind or all(_KINDS.get(type(one)) == kind for one in schema["enum"])


def _candidates(schema: Any, root: Schema, visits: Iterator[int]) -> list[Any] | None:
    """Values among which are all that fit. None if we know of no such list."""
    if not isinstance(schema, dict) or next(visits, None) is None:
        return [] if schema is False else None
    parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
    for part in target(schema.get("$ref"), root), *parts[:_MOST_VISITS]:
        if (values := _candidates(part, root, visits)) is not None:
            return values
    each: Iterator[list[Any] | None]
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        each = iter([values])
    elif isinstance(branches := schema.get("anyOf", schema.get("oneOf")), list):
        each = (_candidates(branch, root, visits) for branch in branches)
    else:
        kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        each = (_values_of_type(kind, schema) for kind in kinds)
    found = list[Any]()
    for values in each:
        if values is None or len(found) + len(values) > _MOST_CANDIDATES:
            return None
        found += values
    return found


def _values_of_type(kind: Any, schema: Schema) -> list[Any] | None:
    if kind != "integer":
        return [None] if kind == "null" else [True, False] if kind == "boolean" else None
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if not (isinstance(low, int | float) and isinstance(high, int | float)):
        return None
    return list(islice(range(math.ceil(low), math.floor(high) + 1), _MOST_CANDIDATES + 1))
