"""Rewrite a JSON schema in the keywords that llguidance enforces.

Whatever fits the result fits the original. A keyword with no such form is left for the compiler to
refuse, unless the schema is not strict: then it is dropped.
"""

import itertools
import json
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from serving.core.chat.value_types import Schema, target
from serving.core.grammar.bounds import MOST_VALUES, too_many_values

_ONE = "items", "additionalItems", "additionalProperties"
_LISTS = "items", "prefixItems", "anyOf", "oneOf", "allOf"
_NAMED = "properties", "patternProperties", "$defs", "definitions"
_ANNOTATIONS, _STRING = {"title", "description"}, ("type", "string")

_MOST_COPIED_BYTES = 1 << 16

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# Formats that the compiler lacks. Any other is only an annotation, as JSON Schema has it.
_FORMATS = {f"uuid{version}": _UUID.replace("VERSION", version) for version in "1345678"} | {
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?$",
    "fraction": r"^-?\d+(/[1-9]\d*)?$",
    "ipvanyaddress": rf"^({_BYTE}\.){{3}}{_BYTE}$",
}
# Negative look-aheads that schema libraries write, each with a positive one that is no looser.
_LOOK_AHEADS = {
    r"^(?!\.)(?!.*\.\.)": r"^(?=([^.]+\.)*[^.]*$)",
    r"^(?!^[-+.]*$)": r"^(?=.*\d)",
    r"(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?": r"(\d+Y)?(\d+M)?(\d+D)(T(\d+H)",
}
_ATOM = r"\\.|\[(?:\\.|[^\]\\])*+\]|[^()\\\[]"
_LEADING_LOOK_AHEAD = re.compile(rf"\^\(\?=((?:{_ATOM}|\((?:{_ATOM})*+\))*+)\)(.*)", re.DOTALL)


def enforceable(root: Schema, strict: bool) -> Schema:
    visits = itertools.count()

    def rewrite(given: Any) -> Any:
        if next(visits) > MOST_VALUES:  # Listing an object's names copies its values' schema.
            raise too_many_values()
        if not isinstance(given, dict):
            return given
        if given.get("not") in ({}, True):
            return False
        schema = _with_plain_strings(_without_property_names(dict(given), root))
        if not strict:
            schema = _without_the_unenforceable(schema, root)
        for key, value in schema.items():
            if key in _LISTS and isinstance(value, list):
                schema[key] = list(map(rewrite, value))
            elif key in _NAMED and isinstance(value, dict):
                schema[key] = {name: rewrite(part) for name, part in value.items()}
            elif key in _ONE:
                schema[key] = rewrite(value)
        return schema

    return rewritten if isinstance(rewritten := rewrite(root), dict) else {"allOf": [rewritten]}


def _with_plain_strings(schema: Schema) -> Schema:
    patterns, name, more = [], schema.get("format"), schema.get("allOf", [])
    if isinstance(name, str) and not _compiles("format", name):
        del schema["format"]
        patterns += [_FORMATS[name]] if name in _FORMATS else []
    if isinstance(pattern := schema.get("pattern"), str) and "(?" in pattern:
        for negative, positive in _LOOK_AHEADS.items():
            pattern = pattern.replace(negative, positive)
        while len(patterns) < 8 and (found := _LEADING_LOOK_AHEAD.fullmatch(pattern)):
            patterns.append(f"^({found[1]})")
            pattern = f"^{found[2]}"
        schema["pattern"] = pattern
    if patterns and isinstance(more, list):
        schema["allOf"] = more + [{"pattern": pattern} for pattern in patterns]
    return schema


def _without_property_names(schema: Schema, root: Schema) -> Schema:
    names = schema.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = target(names["$ref"], root)
    if not isinstance(names := {} if names is True else names, dict):
        return schema
    rules = {k: v for k, v in names.items() if k not in _ANNOTATIONS and (k, v) != _STRING}
    rest = {key: value for key, value in schema.items() if key != "propertyNames"}
    if not rules:
        return rest
    if schema.keys() & {"properties", "patternProperties"}:
        return schema
    value, closed = schema.get("additionalProperties", {}), rest | {"additionalProperties": False}
    if rules.keys() == {"enum"} and isinstance(rules["enum"], list):
        if len(rules["enum"]) * len(json.dumps(value)) > _MOST_COPIED_BYTES:
            return schema
        return closed | {"properties": dict.fromkeys(map(str, rules["enum"]), value)}
    pattern = _pattern_for(rules)
    return closed | {"patternProperties": {pattern: value}} if pattern else schema


def _pattern_for(rules: Schema) -> str | None:
    if rules.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    if not rules.keys() <= {"pattern", "format"}:
        return None
    name = str(rules.get("format"))
    return str(rules.get("pattern") or _FORMATS.get("uuid4" if name == "uuid" else name, ""))


def _without_the_unenforceable(schema: Schema, root: Schema) -> Schema:
    """The compiler's lenient mode skips unknown keywords, but not unusable values of known ones."""
    bad: set[str] = {
        k for k in ("pattern", "type", "multipleOf") if k in schema and not _compiles(k, schema[k])
    }
    if "$ref" in schema and target(schema["$ref"], root) is None:
        bad.add("$ref")
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and not _compiles(
        "patternProperties", dict.fromkeys(patterns, True)
    ):
        bad |= {"patternProperties", "additionalProperties"}
    return {key: value for key, value in schema.items() if key not in bad}


def _compiles(key: str, value: Any) -> bool:
    return _is_valid(json.dumps({key: value}))


@lru_cache(maxsize=64)
def _is_valid(schema: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: %json {schema}")
