"""Rewrite a JSON schema in the keywords that llguidance enforces.

Whatever fits the result fits the original. A keyword with no such form is left for the compiler to
refuse, unless the schema is not strict: then it is dropped.
"""

import itertools
import json
from functools import lru_cache, partial
from typing import Any

from llguidance import LLMatcher

from cluster.errors import RequestError
from serving.core.chat.value_types import Schema, target
from serving.core.grammar.bounds import MOST_VALUES, on_deep_stack, too_many_values
from serving.core.grammar.patterns.rewriting import plain_patterns, with_quotes_kept_out
from serving.core.grammar.patterns.syntax import Unenforceable
from serving.core.grammar.subschemas import standing_alone, with_each_part
from serving.core.threads import checkpoint

_ANNOTATIONS, _STRING = {"title", "description"}, ("type", "string")

_MOST_COPIED_BYTES = 1 << 16
# Of all a request's patterns that need rewriting: how many differ, and the length of the results.
_MOST_PATTERNS, _MOST_PATTERN_BYTES = 64, 1 << 20

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# Formats that the compiler lacks. Any other is only an annotation, as JSON Schema has it.
_FORMATS = {f"uuid{version}": _UUID.replace("VERSION", version) for version in "1345678"} | {
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?$",
    "fraction": r"^-?\d+(/[1-9]\d*)?$",
    "ipvanyaddress": rf"^({_BYTE}\.){{3}}{_BYTE}$",
}


class Rewriter:
    """One for each request, whose limits it keeps."""

    def __init__(self) -> None:
        self._patterns, self._pattern_bytes = set[str](), 0
        self._problems: dict[str, str] = {}  # By pattern.

    def enforceable(self, root: Schema, strict: bool) -> Schema:
        schema = self._rewritten(root, strict)
        if strict and self._problems:  # One in a definition that nothing refers to is harmless.
            self._refuse_patterns(standing_alone(schema, schema))
        return schema

    def _refuse_patterns(self, schema: Any) -> None:
        if not isinstance(schema, dict):
            return
        named = schema.get("patternProperties")
        for pattern in str(schema.get("pattern")), *(named if isinstance(named, dict) else ()):
            if problem := self._problems.get(pattern):
                raise RequestError(f"the pattern {pattern!r:.200} cannot be enforced: {problem}")
        with_each_part(schema, self._refuse_patterns)

    def _rewritten(self, root: Schema, strict: bool) -> Schema:
        visits = itertools.count()

        def rewrite(given: Any) -> Any:
            checkpoint()
            if next(visits) > MOST_VALUES:  # Listing an object's names copies its values' schema.
                raise too_many_values()
            if not isinstance(given, dict):
                return given
            if given.get("not") in ({}, True):
                return False
            schema = self._with_plain_names(_without_property_names(dict(given), root))
            schema = _without_idle_uniqueness(self._with_plain_strings(schema))
            if strict:
                schema = _with_known_branches(schema, root)
            else:
                schema = _without_the_unenforceable(schema, root)
            return with_each_part(schema, rewrite)

        return whole if isinstance(whole := rewrite(root), dict) else {"allOf": [whole]}

    def _with_plain_strings(self, schema: Schema) -> Schema:
        patterns, name, more = [], schema.get("format"), schema.get("allOf", [])
        if not isinstance(more, list):
            return schema
        if isinstance(name, str) and not _compiles("format", name):
            del schema["format"]
            patterns += [_FORMATS[name]] if name in _FORMATS else []
        if isinstance(pattern := schema.get("pattern"), str):
            schema["pattern"], *others = self._plain(pattern)
            patterns += others
        if patterns:
            schema["allOf"] = more + [{"pattern": pattern} for pattern in patterns]
        return schema

    def _with_plain_names(self, schema: Schema) -> Schema:
        if isinstance(named := schema.get("patternProperties"), dict):
            plain = {self._plain(key, as_one=True)[0]: value for key, value in named.items()}
            schema["patternProperties"] = plain if len(plain) == len(named) else named
        return schema

    def _plain(self, pattern: str, as_one: bool = False) -> tuple[str, ...]:
        """Patterns that the compiler takes, or else this one, with its problem noted."""
        if pattern in self._problems:
            return (pattern,)
        if _compiles("pattern", pattern):
            return (with_quotes_kept_out(pattern),)
        try:
            if len(self._patterns) >= _MOST_PATTERNS and pattern not in self._patterns:
                raise Unenforceable(f"a request may have {_MOST_PATTERNS} with look-aheads")
            self._patterns.add(pattern)
            plain = plain_patterns(pattern, as_one)
            self._pattern_bytes += sum(map(len, plain))
            if self._pattern_bytes > _MOST_PATTERN_BYTES:
                raise Unenforceable("the request's patterns are too large without look-aheads")
            if not all(_compiles("pattern", one) for one in plain):
                raise Unenforceable
        except Unenforceable as error:
            self._problems[pattern] = str(error)
            return (pattern,)
        return plain


def _without_idle_uniqueness(schema: Schema) -> Schema:
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    return schema


def _with_known_branches(schema: Schema, root: Schema) -> Schema:
    """The compiler takes `oneOf` if no value fits two branches, but looks behind no bare `$ref`."""

    def opened(branch: Any) -> Any:
        referred = target(branch.get("$ref"), root) if isinstance(branch, dict) else None
        kind = referred.get("type") if isinstance(referred, dict) else None
        return {"type": kind} | branch if kind else branch

    if isinstance(branches := schema.get("oneOf"), list) and branches[1:]:
        schema["oneOf"] = list(map(opened, branches))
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
    return is_valid({key: value})


def is_valid(schema: Schema) -> bool:
    """Whether the compiler takes it, and some value fits it."""
    return not problem_with(schema)


def problem_with(schema: Schema) -> str:
    checkpoint()
    return _problem_with(json.dumps(schema))


@lru_cache(maxsize=64)
def _problem_with(schema: str) -> str:
    check = partial(LLMatcher.validate_grammar, f"start: %json {schema}")
    return on_deep_stack(check) if "$ref" in schema else check()
