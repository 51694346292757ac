"""The grammar of arguments that fit a schema, in a notation other than JSON.

A value whose schema has no rule here is written as JSON, which the reader takes in any notation.
"""

import json
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from cluster.errors import RequestError
from serving.core.chat.formats import Literals, Tagged
from serving.core.chat.layout import KEY
from serving.core.chat.value_types import Schema, target, types_of
from serving.core.chat.writer import as_json, written_literal
from serving.core.grammar.layouts import LayoutRules
from serving.core.grammar.subschemas import CONSTRAINTS, NUMERIC, are_patterns, standing_alone

_RULED = {"type", "$ref", "anyOf", "const", "enum", "minLength", "maxLength", "pattern", "items"}
_RULED |= {"minItems", "maxItems", "properties", "required", "additionalProperties"}
_CONSTRAINTS = CONSTRAINTS | {"then", "else"}  # Any other keyword is an annotation.
_UNRULED = _CONSTRAINTS - _RULED - NUMERIC
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_MOST_IN_ANY_ORDER = 64  # The bits in a rule's parameter.
_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
# Plain text that the reader would take for a value of another type.
_LOOKS_LIKE = {"boolean": "[tT]rue|[fF]alse", "null": "null|None"}


class Notation:
    def __init__(
        self, rules: LayoutRules, syntax: Tagged | Literals, root: Schema, strict: bool
    ) -> None:
        self._rules, self._syntax, self._strict = rules, syntax, strict
        self._root = rules.enforceable(root, strict)
        self._named: dict[str, str] = {}  # So that a reference may lead back to itself.
        self.quoted: set[str] = set()  # Tagged arguments that may be text, and yet are JSON.
        self._has_json_text = False
        self._padding = self._closer = ""  # After the tagged argument at hand.

    def arguments(self) -> str:
        schema = self._root
        if isinstance(referred := target(schema.get("$ref"), schema), dict):
            schema = {key: value for key, value in schema.items() if key != "$ref"} | referred
        unknown = schema.keys() & (_UNRULED | {"$ref", "anyOf", "const", "enum"})
        if unknown and self._strict:
            problem = f"tools cannot be enforced: in this model's calls, {min(unknown):.40} "
            raise RequestError(problem + "cannot apply to the arguments as a whole", "tools")
        if isinstance(self._syntax, Tagged):
            return self._members(schema, self._rules.layout(self._syntax.comma))
        return self._object(self._syntax, schema, self._syntax.brackets)

    def _members(self, schema: Schema, comma: str) -> str:
        """Listed members in any order, each at most once, and then any others that are allowed."""
        rules, others = self._rules, schema.get("additionalProperties", True)
        listed, required = schema.get("properties"), schema.get("required")
        listed = listed if isinstance(listed, dict) else {}
        required = dict.fromkeys(map(str, required if isinstance(required, list) else ()))
        schemas = {key: listed.get(key, others) for key in (*required, *listed)}
        members = [self._member(k, one) for k, one in schemas.items() if one is not False]
        first, later = rules.fresh(), rules.fresh()
        extra = ""
        # A grammar cannot repeat a key that it does not know in the closing tag.
        is_keyed = isinstance(self._syntax, Tagged) and KEY in self._syntax.spellings[0].after
        if others is not False and not is_keyed:
            unlisted = rules.lexeme(" & ".join([_KEY, *(f"~{json.dumps(key)}" for key in listed)]))
            extra = self._member(None, others, unlisted)
        if not 0 < len(members) <= _MOST_IN_ANY_ORDER:
            optional = [*members[len(required) :], *filter(None, [extra])]
            any_one = f"({' | '.join(optional)})" if optional else ""
            head = f" {comma} ".join(members[: len(required)])
            if not (head and any_one):
                return head or (any_one and f"({any_one} ({comma} {any_one})*)?")
            return f"{head} ({comma} {any_one})*"
        may_end = f" %if is_ones([0:{len(required)}])" if required else ""
        for name, before in (first, ""), (later, comma):
            ways = [
                f"{before} {member} {later}::set_bit({bit}) %if bit_clear({bit})"
                for bit, member in enumerate(members)
            ]
            ways += [f"{before} {extra} {later}::_"] * bool(extra)
            rules.define(f"{name}::_", "\n  | ".join([f'""{may_end}', *ways]))
        return f"{first}::0"

    def _member(self, key: str | None, schema: Any, any_key: str = "") -> str:
        rules, syntax, written = self._rules, self._syntax, any_key or json.dumps(key)
        if isinstance(syntax, Literals):
            return rules.rule(f"{written} {json.dumps(syntax.assign)} {self._value(schema)}")
        types = types_of(schema, self._root)
        spelling = syntax.spelling(types)
        self._named, self._has_json_text = {}, False
        self._padding, self._closer = spelling.trail, spelling.closer(key or "")
        value = self._value(schema, types)
        # A lexeme of plain text would swallow a number, and could not be told from a list.
        is_mixed = "string" in types and not types <= {"string", *_LOOKS_LIKE}
        if syntax.is_json or (key is not None and (self._has_json_text or is_mixed)):
            self.quoted.add(key or "")
            value = self._json(schema if isinstance(schema, dict) else {})
        alike = [
            one for one in syntax.spellings if one.after == spelling.after and one.types & types
        ]
        before = " | ".join(
            rules.layout(one.before.rstrip(), written) for one in alike or [spelling]
        )
        gap = rules.layout(spelling.after[len(spelling.after.rstrip()) :] * bool(self._closer))
        return rules.rule(f"({before}) {json.dumps(spelling.lead)} {value} {gap}")

    def _value(self, schema: Any, types: frozenset[str] = frozenset()) -> str:
        """A tagged value includes its closing tag, and `types` are all that its argument allows."""
        given = schema if isinstance(schema, dict) else {}
        schema = {key: value for key, value in given.items() if key in _CONSTRAINTS}
        if (key := json.dumps(schema)) not in self._named:
            self._named[key] = name = self._rules.fresh()
            self._rules.define(name, " | ".join(self._ways(schema, types)))
        return self._named[key]

    def _ways(self, schema: Schema, types: frozenset[str]) -> list[str]:
        keys = set(schema)
        if keys == {"$ref"} and (referred := target(schema["$ref"], self._root)) is not None:
            return [self._value(referred, types)]
        if keys == {"anyOf"} and schema["anyOf"] and isinstance(schema["anyOf"], list):
            return [self._value(one, types) for one in schema["anyOf"] if one is not False]
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values and isinstance(values, list) and len(keys - {"type"}) == 1:
            return list(map(self._constant, values))
        if are_patterns(schema.get("allOf")):
            keys.remove("allOf")
        if values is not None or keys & (_UNRULED | {"$ref", "anyOf"}):
            return [self._json(schema)]
        named = schema.get("type", _ALL_TYPES)
        kinds = named if isinstance(named, list) and named else [named]
        return [self._typed(schema, str(kind), types) for kind in kinds]

    def _typed(self, schema: Schema, kind: str, types: frozenset[str]) -> str:
        syntax, own = self._syntax, schema | {"type": kind}
        if kind in ("boolean", "null"):
            return " | ".join(map(self._constant, [True, False] if kind == "boolean" else [None]))
        if kind not in ("string", "array", "object"):
            return self._json(own)
        if kind == "string":
            return self._string(schema, types) or self._json(own)
        if isinstance(syntax, Tagged) or syntax.nests_json:
            return self._json(own)
        if kind == "object":
            return self._object(syntax, schema, "{}")
        least, most = schema.get("minItems", 0), schema.get("maxItems", "")
        if most == 0 or schema.get("items") is False or not _are_counts(least, most):
            return self._json(own)
        item, later = self._value(schema.get("items")), f"{max(0, least - 1)},{most and most - 1}"
        more = "" if most == 1 else f"({json.dumps(syntax.comma)} {item}){{{later}}}"
        return f'"[" ({item} {more}){"?" * (not least)} "]"'

    def _object(self, syntax: Literals, schema: Schema, brackets: str) -> str:
        left, right = map(json.dumps, brackets)
        return f"{left} {self._members(schema, json.dumps(syntax.comma))} {right}"

    def _string(self, schema: Schema, types: frozenset[str]) -> str | None:
        rules, syntax = self._rules, self._syntax
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if not _are_counts(least, most):
            return None
        conditions = [f"/(?s:.{{{least},{most}}})/"]
        for one in (one for one in (schema, *schema.get("allOf", ())) if "pattern" in one):
            if not (pattern := _whole_match(str(one["pattern"]))):
                return None
            conditions.append(pattern)
        if isinstance(syntax, Tagged):
            conditions += [
                f"~/\\s*({_LOOKS_LIKE[kind]})\\s*/" for kind in sorted(types & _LOOKS_LIKE.keys())
            ]
            return self._tagged_text(conditions)
        if len(syntax.quote) > 1:
            return f"{rules.layout(syntax.quote)} {rules.text_until(conditions, '', syntax.quote)}"
        plain = rules.text_until([*conditions, r"/[^\\]*/"], "", syntax.quote)
        return f"{json.dumps(syntax.quote)} {plain} | {self._json(schema | {'type': 'string'})}"

    def _tagged_text(self, conditions: list[str]) -> str:
        """With no closing tag, a value ends at its padding."""
        padding, closer = (self._padding, self._closer) if self._closer else ("", self._padding)
        return self._rules.text_until(conditions, padding, closer)

    def _constant(self, value: Any) -> str:
        syntax = self._syntax
        if isinstance(syntax, Tagged):
            spellings = {value} if isinstance(value, str) else {as_json(value), repr(value)}
            return self._tagged_text([self._one_of(spellings)])
        if not isinstance(value, str):
            return self._one_of({as_json(value), written_literal(syntax, value)})
        if len(syntax.quote) == 1:
            return self._one_of({as_json(value), *({repr(value)} & {f"'{value}'"})})
        quote = self._rules.layout(syntax.quote)
        return f"{quote} {self._one_of({value})} {quote}"

    def _one_of(self, texts: set[str]) -> str:
        return f"({' | '.join(map(json.dumps, sorted(texts)))})"

    def _json(self, schema: Schema) -> str:
        self._has_json_text |= "string" in types_of(schema, self._root)
        value = self._rules.json(standing_alone(schema, self._root), self._strict)
        if isinstance(self._syntax, Tagged):
            value += f" {json.dumps(self._padding)} {self._rules.layout(self._closer)}"
        return value


def _whole_match(pattern: str) -> str | None:
    """A schema's pattern may match anywhere, but a lexeme matches all its text."""
    begins, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
    inner = pattern[begins : len(pattern) - ends]
    is_one_group = inner.startswith("(?:") and inner.endswith(")") and _lexeme(inner[3:-1])
    anything = "" if (begins or ends) and "|" in inner and not is_one_group else "(?s:.*)"
    return _lexeme(f"{anything * (not begins)}({inner}){anything * (not ends)}")


def _lexeme(regex: str) -> str | None:
    lexeme = f"/{regex_to_lark(regex, 'dw')}/"
    return None if LLMatcher.validate_grammar(f"start: {lexeme}") else lexeme


def _are_counts(least: Any, most: Any) -> bool:
    return (
        type(least) is int and least >= 0 and (most == "" or (type(most) is int and most >= least))
    )
