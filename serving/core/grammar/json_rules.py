"""JSON that fits a schema, including what llguidance's compiler of schemas cannot do.

That is `uniqueItems` on items that have few values, long integers, and strings with more conditions
than it can check. It cannot call a rule of ours. So the objects and arrays around those are written
here as it would write them, and it is given each part that holds none.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any, Protocol

from serving.core.chat.value_types import Schema, target
from serving.core.grammar.members import members_of
from serving.core.grammar.patterns.lexemes import json_string
from serving.core.grammar.patterns.syntax import Unenforceable
from serving.core.grammar.schema import is_valid, problem_with
from serving.core.grammar.subschemas import (
    BRANCHING,
    CONSTRAINTS,
    DEFINITIONS,
    SCALAR,
    UNCOMMON,
    are_patterns,
    resolved,
    standing_alone,
    with_each_part,
)

MOST_MEMBERS = 64  # The bits in a rule's parameter.
_ENDLESS = 1 << 24  # More items than any answer has.
_COMMA, _COLON = "/, ?/", "/: ?/"
_STRING = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'  # Each text has only one spelling in this.
_TYPES = ["null", "boolean", "number", "string", "array", "object"]
_OF_A_STRING = {"type", "pattern", "format", "allOf", "minLength", "maxLength"}


class Definer(Protocol):
    def fresh(self) -> str: ...
    def define(self, name: str, body: str) -> str: ...
    def rule(self, body: str) -> str: ...
    def lexeme(self, body: str) -> str: ...
    def count(self, schema: Schema) -> Schema: ...


class JsonRules:
    def __init__(self, rules: Definer, root: Schema, compiled: Callable[[Schema], str]) -> None:
        """`compiled` hands a schema to the compiler, which refuses any `uniqueItems` left in it."""
        self._rules, self._root, self._compiled = rules, root, compiled
        self._members: dict[int, list[Any]] = {}  # These three are by a schema's id.
        self._strings: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self._unwritten: list[Schema] = []
        self._holders = _leading_to(self._is_ours, root)

    def whole(self) -> str:
        if id(self._root) not in self._holders:
            return self._compiled(self._root)
        start = self._value(self._root)
        for schema in self._unwritten:  # It grows meanwhile, so no chain of references recurses.
            self._rules.define(self._names[id(schema)], self._body(schema) or self._plain(schema))
        return start

    def _is_ours(self, schema: Schema) -> bool:
        """Whether it needs a rule of ours, and we have one."""
        members = None
        if _has_long_integer(schema):
            members = members_of(schema, self._root, _ENDLESS, self._rules.count)
        elif schema.get("uniqueItems") is True:
            members = members_of(schema.get("items"), self._root, MOST_MEMBERS, self._rules.count)
        elif lexeme := _string_past_the_compiler(schema):
            self._strings[id(schema)] = lexeme
        if members is not None:
            self._members[id(schema)] = self._rules.count({"members": members})["members"]
        return id(schema) in self._members or id(schema) in self._strings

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
        keys, is_string = schema.keys() & CONSTRAINTS, id(schema) in self._strings
        if _has_long_integer(schema) and id(schema) in self._members:
            return " | ".join(map(self._constant, self._members[id(schema)]))
        if keys & BRANCHING and not is_string:
            branches = self._branches(schema, keys) or ()
            return " | ".join(self._value(one) for one in branches if one is not False)
        if keys & UNCOMMON:
            return None
        kinds, ways = schema.get("type", _TYPES), list[str | None]()
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            if kind in ("array", "object"):
                ways.append(self._array(schema) if kind == "array" else self._object(schema))
            elif kind == "string" and is_string:
                ways.append(self._rules.lexeme(self._strings[id(schema)]))
            else:
                ways.append(
                    self._plain({k: schema[k] for k in sorted(keys & SCALAR)} | {"type": kind})
                )
        return " | ".join(filter(None, ways)) if all(ways) else None

    def _branches(self, schema: Schema, keys: set[str]) -> list[Any] | None:
        [key, *others] = keys - {"type"}
        branches = [target(schema[key], self._root)] if key == "$ref" else schema[key]
        if others or not isinstance(branches, list) or (key == "allOf" and branches[1:]):
            return None
        if "type" in keys:  # It says nothing new, as a rule.
            opened = (resolved(branch, self._root) for branch in branches)
            if not all(isinstance(b, dict) and b.get("type") == schema["type"] for b in opened):
                return None
        if key != "oneOf":
            return branches
        # The compiler takes it only if no value fits two branches.
        return branches if is_valid(self._rules.count(_without_sets(self._alone(schema)))) else None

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
        least, most = schema.get("minItems", 0), schema.get("maxItems", _ENDLESS)
        if not (isinstance(fixed, list) and type(least) is type(most) is int):
            return None
        most = min(most, len(fixed) if rest is False else _ENDLESS)
        if not 0 <= least <= most or not most:
            return None
        if schema.get("uniqueItems") is True:
            members = self._members.get(id(schema))
            return None if fixed or members is None else self._set(members, least, most)
        items, tail = [self._value(one) for one in (fixed or [rest])[:most]], ""
        if most > len(items):
            counts = max(0, least - len(items)), "" if most == _ENDLESS else most - len(items)
            tail = f"({_COMMA} {self._value(rest)}){{{counts[0]},{counts[1]}}}"
        for index, item in reversed(list(enumerate(items))):
            tail = self._rules.rule(
                f"({_COMMA * bool(index)} {item} {tail}){'?' * (index >= least)}"
            )
        return f'"[" {tail} "]"'

    def _set(self, members: list[Any], least: int, most: int) -> str | None:
        """The rule's parameter has a bit for each member, which is set once that is written."""
        if len(members) < least:
            return None
        rules, most = self._rules, min(most, len(members))
        first, later = rules.fresh(), rules.fresh()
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


def _leading_to(is_wanted: Callable[[Schema], bool], root: Schema) -> set[int]:
    """The ids of the wanted schemas, and of all that hold one or refer to one."""
    parents: dict[int, list[int]] = {id(root): []}
    unseen, found = [root], list[int]()

    def visit(part: Any) -> None:
        if isinstance(part, dict):
            unseen.extend([part] * (id(part) not in parents))
            parents.setdefault(id(part), []).append(id(schema))

    while unseen:
        schema = unseen.pop()
        found += [id(schema)] * is_wanted(schema)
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


def _string_past_the_compiler(schema: Schema) -> str | None:
    """It first proves that some text fits, and soon gives up. A lexeme is checked as it is written.

    The patterns then stand for any `format`, whose regex only the compiler has.
    """
    keys, more = schema.keys() & CONSTRAINTS, schema.get("allOf", [])
    if not ("pattern" in keys and keys - {"pattern", "type"} and keys <= _OF_A_STRING):
        return None
    if not are_patterns(more):
        return None
    text = {key: value for key, value in schema.items() if key in keys} | {"type": "string"}
    if "Unable to determine" not in problem_with(text).partition("\n")[0]:
        return None
    length = rf"^[\s\S]{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}$"
    with contextlib.suppress(Unenforceable):
        return json_string([length, *(one["pattern"] for one in (schema, *more))])
    return None


def _without_sets(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return with_each_part({k: v for k, v in schema.items() if k != "uniqueItems"}, _without_sets)


def _literal(value: Any) -> str:
    return json.dumps(json.dumps(value, ensure_ascii=False))
