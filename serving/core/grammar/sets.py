"""What llguidance's JSON lacks: `uniqueItems` on items that have few values, and long integers.

Its compiler cannot call a rule of ours. So the objects and arrays around those are written here as
it would write them, and it is given each part that holds none.
"""

import json
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Protocol

from serving.core.chat.value_types import Schema, target
from serving.core.grammar.schema import is_valid
from serving.core.grammar.subschemas import DEFINITIONS, standing_alone, with_each_part
from serving.core.options import as_integer

MOST_MEMBERS = 64  # The bits in a rule's parameter.
_MOST_VISITS = 256  # References may form a circle.
_COMMA, _COLON = "/, ?/", "/: ?/"
_STRING = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'  # Each text has only one spelling in this.
_TYPES = ["null", "boolean", "number", "string", "array", "object"]
_KINDS: dict[type, str] = {str: "string", int: "integer"}
_BRANCHING = {"$ref", "anyOf", "oneOf", "allOf"}
_SHAPING = {
    "type", "items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems",
    "properties", "required", "additionalProperties",
}  # fmt: skip
_UNWRITTEN = {
    "const", "enum", "not", "if", "contains", "unevaluatedItems", "patternProperties",
    "propertyNames", "minProperties", "maxProperties", "dependencies", "dependentRequired",
    "dependentSchemas", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
}  # fmt: skip
_SCALAR = {
    "minLength", "maxLength", "pattern", "format", "minimum", "maximum", "exclusiveMinimum",
    "exclusiveMaximum", "multipleOf",
}  # fmt: skip
_CONSTRAINTS = _BRANCHING | _SHAPING | _UNWRITTEN | _SCALAR


class Definer(Protocol):
    def fresh(self) -> str: ...
    def define(self, name: str, body: str) -> str: ...
    def rule(self, body: str) -> str: ...
    def lexeme(self, body: str) -> str: ...
    def count(self, schema: Schema) -> Schema: ...


class JsonWithSets:
    def __init__(self, rules: Definer, root: Schema, compiled: Callable[[Schema], str]) -> None:
        """`compiled` hands a schema to the compiler, which refuses any `uniqueItems` left in it."""
        self._rules, self._root, self._compiled = rules, root, compiled
        self._holders = _holders_of_sets(root)
        self._names: dict[int, str] = {}
        self._unwritten: list[Schema] = []

    def whole(self) -> str:
        if id(self._root) not in self._holders:
            return self._compiled(self._root)
        start = self._value(self._root)
        for schema in self._unwritten:  # It grows meanwhile, so no chain of references recurses.
            self._rules.define(self._names[id(schema)], self._body(schema) or self._plain(schema))
        return start

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._holders:
            return self._plain(schema)
        if id(schema) not in self._names:
            self._names[id(schema)] = self._rules.fresh()
            self._unwritten.append(schema)
        return self._names[id(schema)]

    def _plain(self, schema: Any) -> str:
        return self._compiled(self._alone(schema))

    def _alone(self, schema: Any) -> Schema:
        return standing_alone(
            schema if isinstance(schema, dict) else {"allOf": [schema]}, self._root
        )

    def _body(self, schema: Schema) -> str | None:
        """None if it has a keyword that only the compiler knows."""
        keys = schema.keys() & _CONSTRAINTS
        if keys & _BRANCHING:
            branches = self._branches(schema, keys)
            return branches and " | ".join(self._value(b) for b in branches if b is not False)
        if _has_long_integer(schema) and len(keys - {"type"}) == 1:
            return " | ".join(map(self._constant, self._members(schema, math.inf) or ()))
        if keys & _UNWRITTEN:
            return None
        kinds, ways = schema.get("type", _TYPES), []
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            scalar = {key: schema[key] for key in sorted(keys & _SCALAR)} | {"type": kind}
            write = self._array if kind == "array" else self._object if kind == "object" else None
            ways.append(write(schema) if write else self._plain(scalar))
        return " | ".join(filter(None, ways)) if all(ways) else None

    def _branches(self, schema: Schema, keys: set[str]) -> list[Any] | None:
        [key, *others] = keys - {"type"}
        branches = [target(schema[key], self._root)] if key == "$ref" else schema[key]
        if others or not isinstance(branches, list) or (key == "allOf" and branches[1:]):
            return None
        if "type" in keys:  # It says nothing new, as a rule.
            resolved = (self._resolved(branch) for branch in branches)
            if not all(isinstance(b, dict) and b.get("type") == schema["type"] for b in resolved):
                return None
        if key != "oneOf":
            return branches
        # The compiler takes it only if no value fits two branches.
        return branches if is_valid(self._rules.count(_without_sets(self._alone(schema)))) else None

    def _resolved(self, schema: Any) -> Any:
        has_reference = isinstance(schema, dict) and "$ref" in schema
        return target(schema["$ref"], self._root) if has_reference else schema

    def _object(self, schema: Schema) -> str | None:
        rules, others = self._rules, schema.get("additionalProperties", True)
        listed, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(listed, dict) and isinstance(required, list)):
            return None
        listed = listed | {name: others for name in map(str, required) if name not in listed}
        # What may follow from here on: as an object's first members, and after some.
        first = later = ""
        if others is not False:
            key = rules.lexeme(" & ".join([_STRING, *(f"~{_literal(name)}" for name in listed)]))
            member = f"{key} {_COLON} {self._value(others)}"
            later = rules.rule(f"({_COMMA} {member})*")
            first = rules.rule(f"({member} {later})?")
        for name, value in reversed(listed.items()):
            if value is False and name not in required:
                continue
            member = f"{_literal(name)} {_COLON} {self._value(value)}"
            without = "" if name in required else "| " + (first or '""')
            first = rules.rule(f"{member} {later} {without}")
            later = rules.rule(f"({_COMMA} {member}){'?' * (name not in required)} {later}")
        return f'"{{" {first} "}}"'

    def _array(self, schema: Schema) -> str | None:
        fixed, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):
            fixed, rest = rest, schema.get("additionalItems", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems", math.inf)
        if not (isinstance(fixed, list) and type(least) is int and type(most) in (int, float)):
            return None
        most = min(most, len(fixed)) if rest is False else most
        if not 0 <= least <= most or not most:
            return None
        if schema.get("uniqueItems") is True:
            return None if fixed else self._set(rest, least, most)
        items, tail = [self._value(one) for one in (fixed or [rest])[: int(min(most, 1e6))]], ""
        if most > len(items):
            counts = max(0, least - len(items)), "" if most == math.inf else int(most) - len(items)
            tail = f"({_COMMA} {self._value(rest)}){{{counts[0]},{counts[1]}}}"
        for index, item in reversed(list(enumerate(items))):
            tail = self._rules.rule(
                f"({_COMMA * bool(index)} {item} {tail}){'?' * (index >= least)}"
            )
        return f'"[" {tail} "]"'

    def _set(self, items: Any, least: int, most: float) -> str | None:
        """The rule's parameter has a bit for each member, which is set once that is written."""
        rules, members = self._rules, self._members(items, MOST_MEMBERS)
        if members is None or len(members) < least:
            return None
        first, later, most = rules.fresh(), rules.fresh(), int(min(most, len(members)))
        written = list(map(self._constant, members))
        # A count in a condition may be 63 at most.
        may_end = "is_ones(_)" if least == MOST_MEMBERS else f"bit_count_ge(_, {least})"
        has_room = f"bit_count_le(_, {max(0, most - 1)})"
        for name, before in (first, ""), (later, _COMMA):
            ways = [
                f"{before} {member} {later}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})"
                for bit, member in enumerate(written)
            ]
            rules.define(f"{name}::_", "\n  | ".join([f'"]" %if {may_end}', *ways]))
        return f'"[" {first}::0'

    def _constant(self, value: Any) -> str:
        return self._plain({"const": value}) if isinstance(value, dict | list) else _literal(value)

    def _is_bare_enum(self, schema: Schema) -> bool:
        """Then every listed value fits, and the compiler need not be asked about each."""
        if schema.keys() & _CONSTRAINTS == {"$ref"}:
            schema = self._resolved(schema)
        if schema.keys() & _CONSTRAINTS - {"type"} != {"enum"} or type(schema["enum"]) is not list:
            return False
        kind = schema.get("type")
        return not kind or all(_KINDS.get(type(one)) == kind for one in schema["enum"])

    def _members(self, items: Any, most: float) -> list[Any] | None:
        """Every value that fits `items`. None if there are too many."""
        visits = iter(range(_MOST_VISITS))
        if (candidates := _candidates(items, self._root, visits)) is None:
            return None
        distinct = {json.dumps(one, sort_keys=True): one for one in _whole_numbers(candidates)}
        if len(distinct) > most:
            return None
        values = list(distinct.values())
        if not values or self._is_bare_enum(items):
            return self._rules.count({"members": values})["members"]
        alone = self._rules.count(self._alone(items))
        definitions = {key: alone.pop(key) for key in DEFINITIONS & alone.keys()}
        if not is_valid(alone | definitions):
            return None
        each = [
            self._rules.count({"allOf": [{"const": one}, alone]} | definitions) for one in values
        ]
        return [one for one, schema in zip(values, each, strict=True) if is_valid(schema)]


def _holders_of_sets(root: Schema) -> set[int]:
    """The ids of the schemas that have `uniqueItems`, or lead to one that has."""
    parents: dict[int, list[int]] = {id(root): []}
    unseen, found = [root], list[int]()

    def visit(part: Any) -> None:
        if isinstance(part, dict):
            unseen.extend([part] * (id(part) not in parents))
            parents.setdefault(id(part), []).append(id(schema))

    while unseen:
        schema = unseen.pop()
        found += [id(schema)] * (schema.get("uniqueItems") is True or _has_long_integer(schema))
        with_each_part({k: v for k, v in schema.items() if k not in DEFINITIONS}, visit)
        visit(target(schema.get("$ref"), root))
    holders = set[int]()
    while found:
        holders.add(holder := found.pop())
        found += parents.pop(holder, ())
    return holders


def _has_long_integer(schema: Schema) -> bool:
    """The compiler would round it to a float, and so force another number."""
    values = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    return any(type(value) is int and abs(value) > 2**53 for value in values)


def _candidates(schema: Any, root: Schema, visits: Iterator[int]) -> list[Any] | None:
    """Values among which are all that fit. None if we know of no such list."""
    if not isinstance(schema, dict) or next(visits, None) is None:
        return [] if schema is False else None
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return values[: MOST_MEMBERS * _MOST_VISITS]
    parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
    for part in target(schema.get("$ref"), root), *parts:
        if (values := _candidates(part, root, visits)) is not None:
            return values
    if isinstance(branches := schema.get("anyOf", schema.get("oneOf")), list):
        each = [_candidates(branch, root, visits) for branch in branches]
    else:
        kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        each = [_values_of_type(kind, schema) for kind in kinds]
    return None if None in each else [value for values in each for value in values or ()]


def _values_of_type(kind: Any, schema: Schema) -> list[Any] | None:
    if kind != "integer":
        return [None] if kind == "null" else [True, False] if kind == "boolean" else None
    low, high = (
        schema.get(f"m{end}", schema.get(f"exclusiveM{end}")) for end in ("inimum", "aximum")
    )
    if not (isinstance(low, int | float) and isinstance(high, int | float)):
        return None
    return list(islice(range(math.ceil(low), math.floor(high) + 1), MOST_MEMBERS + 1))


def _without_sets(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return with_each_part({k: v for k, v in schema.items() if k != "uniqueItems"}, _without_sets)


def _whole_numbers(value: Any) -> Any:
    """To JSON Schema, 1.0 is 1."""
    return json.loads(json.dumps(value), parse_float=lambda text: as_integer(float(text)))


def _literal(value: Any) -> str:
    return json.dumps(json.dumps(value, ensure_ascii=False))
